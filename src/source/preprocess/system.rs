//! What the headers that are left out would have defined, for the conditions that ask.

use crate::source::headers;
use crate::source::target::Target;
use smallvec::SmallVec;
use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::LazyLock;

/// `kernels/list_macros.py` makes it, and says how it is laid out.
const MACROS: &str = include_str!("../../../kernels/support/library/macros.txt");
/// For each name, the headers that define it with each value.
static BY_NAME: LazyLock<HashMap<&str, SmallVec<[Definition; 1]>>> = LazyLock::new(|| {
    let mut by_name = HashMap::<_, SmallVec<_>>::with_capacity(MACROS.len() / 16);
    for (headers, macros) in MACROS.lines().filter_map(|line| line.split_once('\t')) {
        for entry in macros.split(' ') {
            let (name, value) =
                entry.split_once('=').map_or((entry, None), |(name, value)| (name, Some(value)));
            by_name.entry(name).or_default().push((headers, value));
        }
    }
    by_name
});
type Definition = (&'static str, Option<&'static str>);

/// The most files of installed libraries that are searched.
const MAX_FILES: usize = 256;

/// If a standard header among `left_out`, or one that nvcc includes itself, defines the macro: its value, if known.
pub(super) fn standard_macro(
    name: &str,
    left_out: &[String],
    year: u32,
) -> Option<Option<&'static str>> {
    let is_included = |header: &str| {
        let header = if year >= 20 { header.trim_start_matches("20:") } else { header };
        header == "-" || left_out.iter().any(|included| included == header)
    };
    let mut entries = BY_NAME
        .get(name)
        .into_iter()
        .flatten()
        .filter(|(headers, _)| headers.split(' ').any(is_included));
    // The values are those of one kind of processor.
    entries.next().map(|(_, value)| value.filter(|_| cfg!(target_arch = "x86_64")))
}

/// The texts of the installed libraries' headers that have been left out, with what those include.
#[derive(Default)]
pub(super) struct Libraries {
    seen: HashSet<String>,
    /// Each with the header that the source includes.
    texts: Vec<(String, String)>,
}

impl Libraries {
    /// The library's header among `left_out` that may define the macro. One that is not installed may define any
    /// macro with its own name, unless that `is_guard` of the user's.
    pub fn definer(
        &mut self,
        name: &str,
        is_guard: bool,
        left_out: &[String],
        target: &Target,
    ) -> Option<String> {
        for header in left_out {
            let mut unread = vec![(header.clone(), None::<PathBuf>)];
            while let Some((next, beside)) = unread.pop().filter(|_| self.texts.len() < MAX_FILES) {
                if headers::is_standard(&next)
                    || headers::device_names(&next).is_some()
                    || !self.seen.insert(next.clone())
                {
                    continue;
                }
                let path = beside.map(|folder| folder.join(&next)).filter(|path| path.is_file());
                let Some(path) = path.or_else(|| headers::installed(&next, target)) else {
                    continue;
                };
                let text =
                    String::from_utf8_lossy(&std::fs::read(&path).unwrap_or_default()).into_owned();
                let included = directives(&text, "include")
                    .filter_map(|rest| rest.split(['<', '>', '"']).nth(1));
                unread.extend(included.map(|name| (name.into(), path.parent().map(PathBuf::from))));
                self.texts.push((header.clone(), text));
            }
        }
        let is_named = |rest: &str| {
            rest.strip_prefix(name)
                .is_some_and(|after| after.is_empty() || after.starts_with([' ', '\t', '(']))
        };
        let defines = |text: &str| text.contains(name) && directives(text, "define").any(is_named);
        let installed =
            self.texts.iter().find(|(_, text)| defines(text)).map(|(header, _)| &**header);
        let mut missing = left_out
            .iter()
            .map(String::as_str)
            .filter(|header| self.texts.iter().all(|(read, _)| read != header));
        installed
            .or_else(|| headers::version_owner(name, left_out))
            .or_else(|| missing.find(|header| !is_guard && headers::is_named_for(header, name)))
            .map(String::from)
    }
}

fn directives<'t>(text: &'t str, kind: &str) -> impl Iterator<Item = &'t str> {
    text.lines().filter_map(move |line| {
        Some(line.trim_start().strip_prefix('#')?.trim_start().strip_prefix(kind)?.trim_start())
    })
}
