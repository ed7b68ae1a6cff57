//! Source text, defines and template instances, up to where a compiler would start.

#![no_main]

use devsession::{CompileOptions, Error, Session};
use std::sync::LazyLock;

static SESSION: LazyLock<Session> = LazyLock::new(|| {
    // SAFETY: no other thread reads the environment. Without a scratch folder, no compiler runs.
    unsafe { std::env::set_var("TMPDIR", "/no/such/folder") };
    Session::cpu().unwrap()
});

libfuzzer_sys::fuzz_target!(|input: (Option<(&str, &str)>, Option<&str>, &str)| {
    let (define, instance, source) = input;
    let options = define
        .into_iter()
        .fold(CompileOptions::new(), |all, (name, value)| all.define(name, value));
    let outcome =
        SESSION.compile_with(source, &instance.into_iter().fold(options, CompileOptions::instance));
    assert!(matches!(
        outcome,
        Err(Error::File { .. } | Error::Invalid { .. } | Error::Limit { .. })
    ));
    if define.is_some_and(|(name, value)| [name, value].concat().contains(['\n', '\r', '\0'])) {
        assert!(!matches!(outcome, Err(Error::File { .. })), "a define broke out of its line");
    }
});
