//! Turns C++ names into Rust identifiers that don't clash.

use std::collections::HashSet;

/// Rust's keywords in any edition.
const KEYWORDS: &str = "_ abstract as async await become box break const continue crate do dyn else enum \
    extern false final fn for gen if impl in let loop macro match mod move mut override priv pub ref return \
    self Self static struct super trait true try type typeof unsafe unsized use virtual where while yield";

/// The names that are taken in one Rust namespace.
#[derive(Clone, Default)]
pub(super) struct Scope {
    /// Names that the generated code needs for itself, between spaces.
    reserved: &'static str,
    taken: HashSet<String>,
}

impl Scope {
    pub fn without(reserved: &'static str) -> Self {
        Self { reserved, ..Self::default() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.taken.contains(name)
    }

    /// A keyword or a reserved name gets `_`, and one that is taken `_2`, `_3` and so on.
    pub fn claim(&mut self, wanted: &str) -> String {
        let plain = identifier(wanted);
        let first = if self.is_reserved(&plain) { format!("{plain}_") } else { plain.clone() };
        let mut names = std::iter::once(first).chain((2..).map(|count| format!("{plain}_{count}")));
        names.find(|name| self.taken.insert(name.clone())).expect("the names have no end")
    }

    /// Claims each in order, but first those that Rust takes as they are.
    pub fn claim_all(&mut self, wanted: &[impl AsRef<str>]) -> Vec<String> {
        let mut as_it_is = |name: &str| {
            let is_free = identifier(name) == name && !self.is_reserved(name) && !self.has(name);
            is_free.then(|| self.claim(name))
        };
        let kept: Vec<_> = wanted.iter().map(|name| as_it_is(name.as_ref())).collect();
        let names = kept.into_iter().zip(wanted);
        names.map(|(kept, wanted)| kept.unwrap_or_else(|| self.claim(wanted.as_ref()))).collect()
    }

    fn is_reserved(&self, name: &str) -> bool {
        KEYWORDS.split(' ').chain(self.reserved.split(' ')).any(|word| word == name)
    }
}

/// The words of a name, joined by `_`.
fn identifier(name: &str) -> String {
    let words = name.split(|c| !unicode_ident::is_xid_continue(c)).filter(|word| !word.is_empty());
    let joined = words.collect::<Vec<_>>().join("_");
    let starts_well = joined.starts_with(|c| c == '_' || unicode_ident::is_xid_start(c));
    if starts_well { joined } else { format!("_{joined}") }
}

/// `two_wrappers` gives `TwoWrappers`.
pub(super) fn capitalised(name: &str) -> String {
    let words = name.split('_').map(str::chars);
    words
        .flat_map(|mut word| word.next().into_iter().flat_map(char::to_uppercase).chain(word))
        .collect()
}
