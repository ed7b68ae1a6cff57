//! Each compiler option reaches the compiler, and a bad one is named.

use crate::support::*;
use devsession::{CompileOptions, Session};

fn value(session: &Session, expression: &str, options: CompileOptions) -> devsession::Result<i32> {
    let source =
        format!("__global__ void k(int* out) {{ const float zero = *out; *out = {expression}; }}");
    stored(session, &session.compile_with(&source, &options)?, "k")
}

#[test]
fn the_standard_the_architecture_and_raw_defines_are_what_the_source_sees() -> Outcome {
    let (session, options) = (Session::new()?, CompileOptions::new);
    for (year, month) in [(11, 201103), (14, 201402), (17, 201703), (20, 202002)] {
        assert_eq!(value(&session, "__cplusplus", options().standard(year))?, month);
    }
    let concept = "7 * requires { zero + 1; }";
    assert_eq!(value(&session, concept, options().flag("-std=c++20"))?, 7);
    let constrained = "template <class T> requires requires(T x) { x % 2; } __device__ int odd(T) { return 1; }
        template <class T> __device__ int odd(T) requires std::floating_point<T> && requires { T(); } { return 20; }
        __global__ void k(int* out) { *out = odd(1) + odd(1.0); }
        int main() {}";
    assert_eq!(
        stored(&session, &session.compile_with(constrained, &options().standard(20))?, "k")?,
        21
    );
    assert_eq!(value(&session, "__CUDA_ARCH__", options().architecture("compute_75"))?, 750);
    assert_eq!(
        value(
            &session,
            "A + B + __CUDA_ARCH__",
            options().flag("-DA").flag("-DB=2").flag("-arch=sm_75")
        )?,
        753
    );
    Ok(())
}

/// 1 if the product is rounded before the sum.
const UNFUSED: &str = "(zero + 1 + 0x1p-12f) * (zero + 1 + 0x1p-12f) - (1 + 0x1p-11f) == 0";

#[test]
fn without_fmad_the_backends_round_alike() -> Outcome {
    assert_eq!(value(&Session::new()?, UNFUSED, CompileOptions::new().fmad(false))?, 1);
    Ok(())
}

#[test]
fn a_bad_option_is_named() -> Outcome {
    let (session, options) = (Session::new()?, CompileOptions::new);
    let refused = [
        (options().standard(98), "C++ standard"),
        (options().architecture("hopper"), "`sm_90a`"),
        (options().architecture("sm_9é"), "`sm_90a`"),
        (options().max_registers(0), "register cap"),
        (options().flag("fast"), "starts with `-`"),
        (options().flag("-G\0"), "one option"),
        (options().flag("--pre-include=x.h"), "`#include`"),
        (options().flag("-D1=2"), "define"),
    ];
    for (options, phrase) in refused {
        assert_error!(session.compile_with("", &options), Invalid, phrase);
    }
    Ok(())
}

gpu_tests! {
    fn the_options_change_the_code() -> Outcome {
        let (session, options) = (Session::cuda(0)?, CompileOptions::new);
        let flushes = "(zero + 1e-38f) * 0.125f == 0";
        assert_eq!(value(&session, UNFUSED, options())?, 0);
        assert_eq!(value(&session, flushes, options())?, 0);
        assert_eq!(value(&session, flushes, options().fast_math(true))?, 1);
        assert_eq!(value(&session, flushes, options().flag("--ftz=true"))?, 1);
        let template = "__device__ int by = 1; template <int N> __global__ void k(int* out) { *out = N + by; }";
        assert_eq!(stored(&session, &session.compile_with(template, &options().flag("-G").instance("k<2>"))?, "k<2>")?, 3);
        assert_error!(value(&session, "1", options().flag("--no-such")), Compile, "--no-such");
        assert_error!(value(&session, "1", options().architecture("sm_990")), Invalid, "can't run");

        let hungry = "__global__ void k(float* v) { float r[100];
            for (int i = 0; i < 100; ++i) r[i] = v[i];
            for (int n = 0; n < v[0]; ++n) for (int i = 0; i < 100; ++i) r[i] = r[i] * r[(i + 7) % 100] + n;
            for (int i = 0; i < 100; ++i) v[i] = r[i]; }";
        let blocks = |options| session.compile_with(hungry, &options)?.kernel("k")?.resident_grid(Some(256), 0).map(|grid| grid.blocks());
        assert!(blocks(options().max_registers(32))? >= 2 * blocks(options())?);
        Ok(())
    }

    fn code_for_exactly_this_device_is_built_on_request() -> Outcome {
        let session = Session::cuda(0)?;
        let capability = value(&session, "__CUDA_ARCH__", CompileOptions::new())? / 10;
        let source = format!("__global__ void k(int* out) {{\n#ifdef __CUDA_ARCH_FEAT_SM{capability}_ALL\n*out = 1;\n#endif\n}}");
        let exact = session.compile_with(&source, &CompileOptions::new().architecture(format!("sm_{capability}a")));
        match capability {
            90.. => assert_eq!(stored(&session, &exact?, "k")?, 1),
            _ => assert_error!(exact, Compile),
        }
        assert_eq!(stored(&session, &session.compile(&source)?, "k")?, 0);
        Ok(())
    }

    fn compute_sanitizer_names_the_line_in_a_checking_mode() -> Outcome {
        if std::env::var_os("DEVSESSION_TEST_CHILD").is_some() {
            let session = Session::builder().cuda(0).check(devsession::Check::Separate).open()?;
            _ = stored(&session, &session.compile("void host() {}\n__global__ void k(int* out) {\n out[9] = 1;\n}")?, "k");
            return Ok(());
        }
        let mut command = std::process::Command::new("compute-sanitizer");
        command.arg(std::env::current_exe()?);
        let report = printed(&this_test(command).output()?);
        assert!(report.contains("source.cu:3"), "{report}");
        Ok(())
    }
}
