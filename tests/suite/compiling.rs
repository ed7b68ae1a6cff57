//! Source as people write and save it, and what is said when it is wrong.

use crate::support::*;
use devsession::{CompileOptions, Session};
use std::fs;

#[test]
fn kernels_are_found_however_they_are_declared() -> Outcome {
    let source = r#"
        extern "C" __global__ void plain(int* out) { *out = 1; }
        namespace outer { namespace inner { __global__ void nested(int* out) { *out = 2; } } }
        static __global__ void local(int* out) { *out = 3; }
        namespace { __global__ void hidden(int* out) { *out = 4; } }
        #define MAKE(name, value) __global__ void name(int* out) { *out = value; }
        MAKE(made, 5)
        template <class U, int N> __global__ void sized(int* out) { *out = sizeof(U) * N; }
        template __global__ void sized<char, 7>(int*);
        __global__ void __launch_bounds__(64) bounded(int* __restrict__ out) { *out = [] { return T; }(); }
        __global__ void twice(int*) {}
        __global__ void twice(float*) {}
        // __global__ void commented(int*);
    "#;
    let session = Session::new()?;
    let module = session
        .compile_with(source, &CompileOptions::new().instance("sized<short, 3>").define("T", 8))?;
    let names = [
        "plain",
        "outer::inner::nested",
        "local",
        "hidden",
        "made",
        "sized<short,3>",
        "sized<char, 7>",
        "bounded",
    ];
    for (expected, name) in (1..).zip(names) {
        assert_eq!(stored(&session, &module, name)?, expected, "{name}");
    }
    assert_error!(module.kernel("twice"), AmbiguousKernel);
    assert_error!(
        module.kernel("commented"),
        UnknownKernel,
        "`bounded`, `hidden`, `local`, `made`, `outer::inner::nested`"
    );
    assert_error!(module.kernel(""), UnknownKernel);
    Ok(())
}

#[test]
fn the_usual_includes_and_their_names_work() -> Outcome {
    let source = "
        #include <stdio.h>
        #include <stdlib.h>
        #include <stdint.h>
        #include <math.h>
        #include <float.h>
        #include <limits.h>
        #include <assert.h>
        #include <cstdint>
        #include <cmath>
        #include <limits>
        #include <cuda.h>
        #include \"cuda_runtime.h\"
        #include <device_launch_parameters.h>
        using namespace std;
        __global__ void check(int* out) {
            const uint32_t one = 1;
            const std::int64_t big = INT64_MAX;
            assert(out != NULL);
            *out = (INT_MAX / 2 + one == 1u << 30) + (big > UINT_MAX) + (FLT_MAX < INFINITY) + isnan(NAN) + (int)M_PI
                 + (int)std::sqrt(4.0f) + (std::numeric_limits<float>::max() == FLT_MAX) + std::min(1, 2);
        }";
    let session = Session::new()?;
    assert_eq!(stored(&session, &session.compile(source)?, "check")?, 11);
    Ok(())
}

#[test]
fn files_work_as_editors_save_them_and_a_changed_header_is_noticed() -> Outcome {
    let (session, folder) =
        (Session::new()?, tempfile::Builder::new().prefix("my kernels; $(x) ").tempdir()?);
    let (file, far) = (folder.path().join("ké rnel.cu"), folder.path().join("far"));
    fs::create_dir(&far)?;
    fs::write(far.join("far.cuh"), "#pragma once\n#define FAR 100")?;
    let text = "\u{feff}#include \"near.cuh\"\r\n#include <far.cuh>\r\n#define SUM NEAR + \\\r\n FAR\r\n\
                __global__ void sum(int* out) { *out = SUM; } // naïve";
    let utf16: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for (near, saved) in [(1, text.as_bytes()), (2, text.as_bytes()), (2, &utf16)] {
        fs::write(folder.path().join("near.cuh"), format!("\u{feff}#define NEAR {near}\r\n"))?;
        fs::write(&file, saved)?;
        let module = session.compile_file(&file, &CompileOptions::new().include_dir(&far))?;
        assert_eq!(stored(&session, &module, "sum")?, 100 + near);
    }
    assert_error!(
        session.compile_file(folder.path().join("none.cu"), &CompileOptions::new()),
        File,
        "none.cu"
    );
    assert_error!(session.compile_file(folder.path(), &CompileOptions::new()), File);
    Ok(())
}

#[test]
fn an_error_has_the_users_own_line_number() -> Outcome {
    let session = Session::new()?;
    let source = "#include <stdint.h>\r\n__global__ void k(int* out) {\r\n  *out = missing;\r\n}";
    let line = if session.device().is_gpu() { "source.cu(3)" } else { "source.cu:3:" };
    assert_error!(
        session.compile_with(source, &CompileOptions::new().define("A", 1)),
        Compile,
        line,
        "missing"
    );
    Ok(())
}

#[test]
fn what_a_gpu_refuses_is_refused_on_both_backends() -> Outcome {
    let session = Session::new()?;
    let refused = [
        "__device__ int f() { return clock(); } __device__ int x = f();",
        "__global__ void k(int* out) { __shared__ int s[20000]; s[*out] = 1; __syncthreads(); *out = s[out[1]]; }",
        "__constant__ int big[20000]; __global__ void k(int* out) { *out = big[*out]; }",
        "#include <no/such/header.h>",
    ];
    for source in refused {
        assert_error!(session.compile(source), Compile);
    }
    Ok(())
}

#[test]
fn what_the_cpu_backend_cannot_run_is_named() -> Outcome {
    let session = Session::cpu()?;
    let inline_ptx =
        r#"__global__ void k(unsigned* out) { asm("mov.u32 %0, %%laneid;" : "=r"(*out)); }"#;
    assert_error!(session.compile(inline_ptx), Unsupported, "inline PTX");
    let matrices = "#include <mma.h>\nusing namespace nvcuda::wmma;\n__global__ void k() { fragment<accumulator, 16, 16, 16, float> f; }";
    assert_error!(session.compile(matrices), Unsupported, "<mma.h>");
    assert_error!(
        session.load(include_str!("../../kernels/builtin.ptx")),
        Unsupported,
        "source only"
    );
    Ok(())
}

#[test]
fn unchanged_source_needs_no_compiler_the_second_time() {
    in_child(&[], || {
        Session::cpu()?.compile(WRAPPERS)?;
        // The child runs only this test, and no other thread reads the environment.
        unsafe { std::env::set_var("CXX", "/no/such/c++") };
        Session::cpu()?.compile(WRAPPERS)?.kernel("add5")?;
        assert_error!(
            Session::cpu()?.compile_with(WRAPPERS, &CompileOptions::new().define("A", 1)),
            NoCompiler
        );
        Ok(())
    });
}

#[test]
fn names_and_defines_stay_data() -> Outcome {
    let (session, options) = (Session::new()?, CompileOptions::new);
    let source = "__global__ void k(int* out) { *out = sizeof(TEXT); }";
    let module = session.compile_with(source, &options().define("TEXT", r#""$(a); `b` -o c""#))?;
    assert_eq!(stored(&session, &module, "k")?, 15);
    for (name, value) in [
        ("-o", "x"),
        ("A B", "1"),
        ("", ""),
        ("A", "1\n#error"),
        ("A", "1 \\"),
        ("A", "/*"),
        ("A", "\0"),
    ] {
        assert_error!(
            session.compile_with(source, &options().define(name, value)),
            Invalid,
            "define"
        );
    }
    for instance in ["k", "k<int>; int x<1>", "k<int>>(); //<int>", "k<\"\">", "<int>"] {
        assert_error!(
            session.compile_with(source, &options().instance(instance)),
            Invalid,
            "instance"
        );
    }
    assert_error!(session.compile_with(source, &options().include_dir("a\0b")), File);
    Ok(())
}

#[test]
fn input_past_the_limits_is_refused() -> Outcome {
    let session = Session::new()?;
    assert_error!(session.compile(&" ".repeat((16 << 20) + 1)), Limit, "size");
    assert_error!(session.compile(&"(".repeat(257)), Limit, "nesting", "256");
    assert_error!(session.compile("a\0b"), Invalid, "NUL");
    assert_error!(session.compile("")?.kernel(&"k".repeat(5000)), Limit);
    for image in [&b""[..], WRAPPERS.as_bytes(), b"\x7fELF", b".version 8.0 .entry k(.param x)"] {
        assert_error!(session.load(image), BadImage);
    }
    Ok(())
}

#[test]
fn headers_and_defines_are_held_to_the_limits_too() -> Outcome {
    let (session, folder) = (Session::new()?, tempfile::tempdir()?);
    let options = CompileOptions::new().include_dir(folder.path());
    let with_header = |text: &str| {
        fs::write(folder.path().join("inner.h"), text).unwrap();
        fs::write(folder.path().join("outer.h"), "#include \"inner.h\"").unwrap();
        session.compile_with("#include \"outer.h\"", &options)
    };
    let nested = |depth| format!("{}7{}", "(".repeat(depth), ")".repeat(depth));
    let kernel = |depth| format!("__global__ void k(int* out) {{ *out = {}; }}", nested(depth));
    assert_eq!(stored(&session, &with_header(&kernel(255))?, "k")?, 7);
    assert_error!(with_header(&kernel(256)), Limit, "nesting");
    assert_error!(with_header(&kernel(200_000)), Limit, "nesting");
    assert_error!(session.compile_with("", &options.clone().define("A", nested(257))), Limit);
    with_header(&"#ifdef A\nnamespace a {\n#else\nnamespace b {\n#endif\n}\n".repeat(300))?;

    fs::File::create(folder.path().join("huge.h"))?.set_len(17 << 20)?;
    let mut source = String::new();
    for index in 0..4097 {
        fs::write(folder.path().join(format!("{index}.h")), "")?;
        source += &format!("#include \"{index}.h\"\n");
    }
    assert_error!(session.compile_with(&source, &options), Limit, "included files");
    assert_error!(session.compile_with("#include \"huge.h\"", &options), Limit, "size");
    assert_error!(with_header("#include \"outer.h\""), Limit, "nested includes");
    let doubling: String = (1..40).map(|n| format!("#define M{n} M{0} M{0}\n", n - 1)).collect();
    assert_error!(session.compile(&format!("#define M0\n{doubling}M39")), Limit, "tokens");
    Ok(())
}

gpu_tests! {
    fn the_toolkits_own_headers_are_found() -> Outcome {
        let source = "#include <stdint.h>\n#include <cooperative_groups.h>\n#include <cuda_fp16.h>\n#include <cuda/std/cstdint>\n\
            __global__ void k(int* out) { *out = cooperative_groups::this_thread_block().size() + (int)__half2float(__half(2.0f)); }";
        let session = Session::cuda(0)?;
        assert_eq!(stored(&session, &session.compile(source)?, "k")?, 3);
        Ok(())
    }
}
