//! Source text, defines and template instances, up to where a compiler would start: the
//! preprocessor, and taking the device code out.

#![no_main]

use devsession::{Check, CompileOptions, Error, Session};
use std::sync::LazyLock;

/// A byte past ASCII stands for one of these, so that mutations stay close to C++.
const WORDS: &str = "__global__ __device__ __host__ __constant__ __shared__ __launch_bounds__( template< \
    template<> template typename class struct union enum namespace using typedef extern \"C\" inline static \
    const constexpr volatile virtual friend operator public: void int float auto decltype( __attribute__(( \
    static_assert( _Pragma( asm try catch std:: :: <<< >>> >> ... -> && ++ += =delete; =0; () {} [] [[ ]] k k( k< \
    S S:: T N \n#define \n#undef \n#if \n#ifdef \n#elif \n#else\n \n#endif\n \n#pragma \n#line \n#include defined \
    __has_include( ## __VA_ARGS__ __VA_OPT__( __COUNTER__ __LINE__ push_macro(\"N\") pop_macro(\"N\") \
    <cublas_v2.h>\n <cuda_fp16.h>\n CUBLAS_VER_MAJOR \u{a0} é";

static SESSION: LazyLock<Session> = LazyLock::new(|| {
    // SAFETY: no other thread reads the environment. Without a scratch folder, no compiler runs.
    unsafe { std::env::set_var("TMPDIR", "/no/such/folder") };
    Session::builder().cpu().check(Check::Guards).compile_cache(None).open().unwrap()
});

libfuzzer_sys::fuzz_target!(|input: (Option<(&str, &str)>, Option<&str>, &[u8])| {
    let (define, instance, bytes) = input;
    let words: Vec<_> = WORDS.split(' ').collect();
    let spell = |&byte: &u8| match byte.checked_sub(128) {
        Some(index) => format!("{} ", words[usize::from(index) % words.len()]),
        // Without these, no path leads out of the source.
        None if byte == b'/' && bytes.windows(2).any(|pair| pair == b"\"/" || pair == b"</") => {
            "|".into()
        }
        None => char::from(byte).into(),
    };
    let options = define
        .into_iter()
        .fold(CompileOptions::new(), |all, (name, value)| all.define(name, value));
    let options = instance.into_iter().fold(options, CompileOptions::instance);
    let outcome = SESSION.compile_with(&bytes.iter().map(spell).collect::<String>(), &options);
    assert!(matches!(
        outcome,
        Err(Error::File { .. }
            | Error::Invalid { .. }
            | Error::Limit { .. }
            | Error::Compile { .. }
            | Error::Unsupported { .. })
    ));
    if define.is_some_and(|(name, value)| [name, value].concat().contains(['\n', '\r', '\0'])) {
        assert!(
            matches!(outcome, Err(Error::Invalid { .. } | Error::Limit { .. })),
            "a define broke out of its line"
        );
    }
});
