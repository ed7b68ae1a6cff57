//! PTX, cubins and fatbins. The CPU backend reads an image before it says that it can't run one.

#![no_main]

use devsession::{Error, Session};
use std::sync::LazyLock;

static SESSION: LazyLock<Session> = LazyLock::new(|| Session::cpu().unwrap());

libfuzzer_sys::fuzz_target!(|image: &[u8]| {
    assert!(matches!(SESSION.load(image), Err(Error::BadImage { .. } | Error::Unsupported { .. })));
});
