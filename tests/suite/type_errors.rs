//! Mistakes that must not compile, each pinned to the compiler's reason.

/// Release builds and builds with cust are copied to GPU hosts, which may have no Rust toolchain.
#[test]
#[cfg_attr(
    any(feature = "cuda", not(debug_assertions)),
    ignore = "runs cargo, and does not depend on the backend"
)]
fn misuses_of_memory_do_not_compile() {
    trybuild::TestCases::new().compile_fail("tests/compile_fail/*.rs");
}
