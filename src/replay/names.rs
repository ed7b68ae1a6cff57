//! What a recording's buffers were, to name them once they are gone.

use crate::engine::Engine;
use crate::engine::Origin;
use crate::session::buffer_info::BufferInfo;
use crate::types::handle::Span;
use crate::{Error, Result};
use std::collections::HashMap;

struct Name {
    description: String,
    label: Option<String>,
}

/// The name of each buffer, by its key.
#[derive(Default)]
pub(super) struct Names(HashMap<u64, Name>);

fn look_up(engine: &Engine, span: &Span) -> Result<Name> {
    let (variable, info) = engine.inspect(span, |entry, _| {
        (
            matches!(entry.origin, Origin::Variable { .. }).then(|| entry.name()),
            BufferInfo::of(entry),
        )
    })?;
    Ok(Name { description: variable.unwrap_or_else(|| info.to_string()), label: info.label })
}

impl Names {
    /// Notes what the buffer is now, unless it is gone.
    pub fn update(&mut self, engine: &Engine, span: &Span) {
        self.0.extend(look_up(engine, span).map(|name| (span.key, name)));
    }

    /// Like `update`, for a buffer that has no name yet.
    pub fn add(&mut self, engine: &Engine, span: &Span) {
        if !self.0.contains_key(&span.key) {
            self.update(engine, span);
        }
    }

    /// Forgets all buffers but those in `uses`, which is sorted by key.
    pub fn keep_only(&mut self, uses: &[(Span, bool)]) {
        self.0.retain(|key, _| uses.binary_search_by_key(key, |(span, _)| span.key).is_ok());
    }

    pub fn forget(&mut self, span: &Span) {
        self.0.remove(&span.key);
    }

    pub fn has(&self, span: &Span) -> bool {
        self.0.contains_key(&span.key)
    }

    pub fn describe(&self, span: &Span) -> String {
        self.0.get(&span.key).map_or("the buffer".into(), |name| name.description.clone())
    }

    /// The buffer's present label or, if the buffer is gone, its last.
    pub fn label(&self, engine: &Engine, span: &Span) -> Option<String> {
        let last = |_| self.0.get(&span.key)?.label.clone();
        engine.inspect(span, |entry, _| entry.label().map(String::from)).unwrap_or_else(last)
    }

    /// Says which buffer an error about the span is about.
    #[cold]
    pub fn explain(&self, error: Error, span: &Span) -> Error {
        match error {
            Error::Freed => Error::FreedSinceRecording { what: self.describe(span) },
            other => other,
        }
    }
}
