//! CUDA's maths, intrinsics and 16-bit floats give the GPU's answers. The values here are a sample
//! of each kind; `on_a_gpu` compares every function.

mod calls;
mod definitions;
mod evaluate;
mod inputs;
mod on_a_gpu;

use crate::support::*;
use devsession::{Grid, Session};

const NAN: f64 = f64::NAN;
const INFINITY: f64 = f64::INFINITY;

/// Checks what each expression gives the first thread of a warp. `z` is a zero that the compiler
/// can't see.
fn check(preamble: &str, cases: &[(&str, f64)]) -> Outcome {
    let mut source = format!("{preamble}\n__global__ void k(double* out, int z) {{\n");
    for (index, (case, _)) in cases.iter().enumerate() {
        source += &format!("out[{index} + threadIdx.x * {}] = (double)({case});\n", cases.len());
    }
    let session = Session::new()?;
    let out = session.zeros::<f64>(32 * cases.len())?;
    unsafe {
        session.launch(&kernel(&session, &(source + "}"), "k")?, Grid::new(1, 32), (&out, 0))
    }?;
    for ((case, expected), got) in cases.iter().zip(session.download(&out)?) {
        assert_eq!(format!("{got:?}"), format!("{expected:?}"), "{case}");
    }
    Ok(())
}

#[test]
fn conversions_saturate_and_round_as_told() -> Outcome {
    let cases = [
        ("__float2int_rn(NAN + z)", 0.0),
        ("__double2int_rn(NAN + z)", i32::MIN.into()),
        ("__float2ll_rn(NAN + z)", i64::MIN as f64),
        ("__float2uint_rd(-0.5f + z)", 0.0),
        ("llrintf(1e20f + z)", i64::MAX as f64),
        ("__int2float_rd(-16777217 + z)", -16_777_218.0),
        ("__double2float_rz(1e300 + z)", f32::MAX.into()),
        ("__fadd_ru(1.f + z, 1e-30f) - 1", f32::EPSILON.into()),
        ("__fsub_rd(1.f + z, 1.f)", -0.0),
        ("__fma_rz(1. + z, 1., -1e-300)", 1f64.next_down()),
    ];
    check("", &cases)
}

#[test]
fn maths_has_the_gpus_special_values_and_types() -> Outcome {
    let cases = [
        ("sinpif(1.f + z)", 0.0),
        ("cospi(1e19 + z)", 1.0),
        ("fminf(z, -float(z))", -0.0),
        ("fmax(-double(z), double(z))", 0.0),
        ("ilogbf(NAN + z)", i32::MIN.into()),
        ("erfcinv(2. + z)", -INFINITY),
        ("rint(1e9 * erfinv(0.5 + z))", 476_936_276.0),
        ("rint(1e9 * normcdfinv(1e-20 + z))", -9_262_340_090.0),
        ("norm4df(NAN, INFINITY, z, z)", INFINITY),
        ("pow(2.f + z, z - 160) > 0", 1.0),
        ("__powf(-2.f + z, z)", NAN),
        ("__fdividef(1e38f + z, 1e38f + z)", 0.0),
        ("__sinf(1e-7f + z)", 0.0),
        ("sizeof(ldexp(1.f, z)) + sizeof(modf(1.f, (float*)out))", 8.0),
        ("sizeof(sqrt(z)) + alignof(double4_32a)", 40.0),
    ];
    check("", &cases)
}

#[test]
fn integer_intrinsics_work_on_bits_and_lanes() -> Outcome {
    let cases = [
        ("__hadd(z + 2, z)", 1.0),
        ("__rhadd(INT_MAX, INT_MAX - 1 + z)", i32::MAX.into()),
        ("__fns(0xf0 + z, 31, -2)", 6.0),
        ("__funnelshift_lc(7, 9, 40 + z)", 7.0),
        ("__dp4a(0x01ff0203 + z, 0x01020304, 100)", 117.0),
        ("__vaddss4(0x7f80017f + z, 0x01ff0180)", 0x7f80_02ff.into()),
        ("__vcmpgtu2(0x80000001 + z, 0x00010002)", 0xffff_0000u32.into()),
        ("__shfl_down_sync(~0u, (int)threadIdx.x, 33 + z)", 1.0),
        ("sizeof(__shfl_sync(~0u, char(z), 0))", 4.0),
        ("atomicCAS_block((int*)out + 600, z, z)", 0.0),
    ];
    check("", &cases)
}

#[test]
fn small_floats_round_once_and_saturate() -> Outcome {
    let cases = [
        ("(unsigned char)__float2half(300.f + z)", 255.0),
        ("(unsigned)__float2half(-1.f + z)", 0.0),
        ("(short)__float2half(70000.f + z)", 32767.0),
        ("__float2half_rz(1e9f + z)", 65504.0),
        ("__float2half_ru(1e-20f + z)", 2f64.powi(-24)),
        ("sizeof(-__half(z) * __half(z)) + alignof(nv_bfloat162)", 6.0),
        ("__hadd2_sat(half2(2, NAN), half2(z, z)).y", 0.0),
        ("half2(1, 2) != half2(1, z)", 0.0),
        ("__hfma(nv_bfloat16(7), nv_bfloat16(37), nv_bfloat16(-1e-30f + z))", 258.0),
        ("__ll2bfloat16_rn((257ll << 52) + 1 + z)", 258.0 * 2f64.powi(52)),
        ("__half(nv_bfloat16(1e9f + z))", INFINITY),
    ];
    let macros = "#define T 1\n#define N 2\n#define min(a, b) 3";
    check(&format!("{macros}\n#include <cuda_bf16.h>\n#include <cuda_fp16.h>"), &cases)
}

#[test]
fn complex_numbers_and_constants_are_there() -> Outcome {
    let cases = [
        ("cuCimagf(cuCmulf(make_cuComplex(1, 2 + z), make_cuComplex(3, 4)))", 10.0),
        ("cuCdiv(make_cuDoubleComplex(0x1p1000, z), make_cuDoubleComplex(z, 0x1p999)).y", -2.0),
        ("cuCabsf(make_cuComplex(0x3p100f, 0x4p100f + z))", 5.0 * 2f64.powi(100)),
        ("CUDART_PI_F", std::f32::consts::PI.into()),
        ("CUDART_INF", INFINITY),
    ];
    check("#include <cuComplex.h>\n#include <math_constants.h>", &cases)
}

#[test]
fn programs_may_take_the_names_of_maths_functions() -> Outcome {
    let preamble = "__device__ float norm(float2 v) { return v.x + v.y; }
        __device__ int corner(int y0, int y1) { const int j0 = y0 * y1; return j0; }";
    check(preamble, &[("norm(make_float2(1, 2)) + corner(3, 4) + j0(0. + z)", 16.0)])
}

#[test]
fn what_nvrtc_refuses_is_refused() -> Outcome {
    let session = Session::new()?;
    let mixed = "#include <cuda_fp16.h>\n__global__ void k(__half* p) { *p = *p * 2.0f; }";
    assert!(session.compile(mixed).is_err_and(|error| error.to_string().contains("operator")));
    for (call, name) in
        [("__ldg((float3*)p)", "__ldg"), ("__shfl_sync(~0u, float2(), 0)", "__shfl_sync")]
    {
        let source = format!("__global__ void k(void* p) {{ {call}; }}");
        assert_error!(session.compile(&source), Compile, name);
    }
    Ok(())
}
