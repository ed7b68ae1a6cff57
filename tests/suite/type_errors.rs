//! Mistakes that must not compile, each pinned to the compiler's reason.

#[test]
#[cfg_attr(feature = "cuda", ignore = "runs cargo, and does not depend on the backend")]
fn host_and_device_memory_cannot_be_mixed() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
