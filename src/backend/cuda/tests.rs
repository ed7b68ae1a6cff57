//! Compiles with real NVRTC libraries, which needs no GPU. `DEVSESSION_TEST_NVRTC` lists their
//! paths as `PATH` does, from the oldest to the newest; `.ci/without-gpu` sets it.

#[path = "../../../tests/files/cases.rs"]
mod cases;

use super::compile::compile_with;
use super::nvrtc::Nvrtc;
use crate::source::image::Image;
use crate::source::{Source, names};
use crate::types::grid::GridSync;
use crate::{CompileOptions, Error, Result};
use std::sync::LazyLock;

static ALL: LazyLock<Vec<Nvrtc>> = LazyLock::new(|| {
    let paths =
        std::env::var_os("DEVSESSION_TEST_NVRTC").expect("DEVSESSION_TEST_NVRTC is not set");
    // SAFETY: they are NVRTC.
    std::env::split_paths(&paths).map(|path| unsafe { Nvrtc::open(&path) }.unwrap()).collect()
});

fn compile(nvrtc: &'static Nvrtc, source: &str, options: &CompileOptions) -> Result<Image> {
    Ok(compile_with(nvrtc, &Source::from_text(source, options)?, 90)?.image)
}

#[test]
#[ignore = "needs DEVSESSION_TEST_NVRTC"]
fn every_version_takes_and_refuses_what_the_cpu_backend_does() {
    for nvrtc in &*ALL {
        for (name, _, source) in cases::programs() {
            let image = compile(nvrtc, source, &CompileOptions::new());
            let image =
                image.unwrap_or_else(|error| panic!("{:?}: {source}{error}", nvrtc.version));
            let mut known =
                image.kernels.iter().flat_map(|kernel| kernel.aliases.iter().chain([&kernel.name]));
            assert!(
                known.any(|known| names::canonical(known) == names::canonical(name)),
                "{source}"
            );
        }
        let refuse = |source: &str| {
            compile(nvrtc, source, &CompileOptions::new())
                .map(drop)
                .map_err(|error| cases::described!(Error, error))
        };
        assert_eq!(cases::wrong_refusals(refuse), [""; 0], "{:?}", nvrtc.version);
    }
}

#[test]
#[ignore = "needs DEVSESSION_TEST_NVRTC"]
fn every_version_and_standard_tells_fields_and_barriers() -> Result<()> {
    crate::element! { struct Short { id: i32, at: [f32; 2], mass: f64 } }
    let source = "#include <devsession.cuh>
        struct P { int id; float2 at; double mass; };
        __device__ P first;
        __global__ void k(P p, devsession::Arena<uint32_t>) { first.mass = offsetof(P, at) + std::numeric_limits<float>::infinity(); }";
    for (nvrtc, year) in ALL.iter().flat_map(|nvrtc| [11, 14, 17, 20].map(|year| (nvrtc, year))) {
        let image = compile(nvrtc, source, &CompileOptions::new().standard(year))?;
        for param in [&image.kernels[0].params.as_ref().unwrap()[0], &image.variables[0].element] {
            let misfit = param.check(const { &<Short as crate::Element>::TYPE }).unwrap_err();
            assert!(misfit.0.ends_with("`at`, 2 × f32, at byte 8"), "{misfit:?}");
        }
    }
    let source = "#include <cooperative_groups.h>
        __device__ __noinline__ void wait() { cooperative_groups::this_grid().sync(); }
        extern \"C\" __global__ void a(int* p) { atomicAdd(p, cooperative_groups::this_grid().thread_rank()); }
        extern \"C\" __global__ void b() { wait(); }";
    for nvrtc in &*ALL {
        let kernels = compile(nvrtc, source, &CompileOptions::new())?.kernels;
        assert_eq!(
            [kernels[0].grid_sync, kernels[1].grid_sync],
            [GridSync::Never, GridSync::Surely]
        );
    }
    Ok(())
}

#[test]
#[ignore = "needs DEVSESSION_TEST_NVRTC"]
fn the_choice_suits_the_driver_and_the_device() {
    let choice = |capability, driver| {
        Nvrtc::best(ALL.iter().rev(), capability, driver).map(|nvrtc| nvrtc.version.0)
    };
    assert_eq!([choice(90, 13), choice(90, 12), choice(70, 13)], [Ok(13), Ok(12), Ok(12)]);
    assert!(choice(90, 11).unwrap_err().unwrap().contains("too new for a driver for CUDA 11"));
    assert!(choice(20, 13).unwrap_err().unwrap().contains("too new for sm_20"));
    // An old one is passed over for one that knows the device.
    assert!(Nvrtc::best(ALL.iter(), 100, 13).unwrap().version > ALL[0].version);
}

/// For each parameter: `f` if its contents are followed, `s` if it is stored, `r` if it receives, and
/// otherwise `-`. An integer that is used as an address is `a`.
fn flows(image: &Image, name: &str) -> String {
    let kernel = image.kernels.iter().find(|kernel| kernel.name == name).unwrap();
    let (functions, params) = (image.functions.as_ref().unwrap(), kernel.params.as_ref().unwrap());
    let (each, shared) =
        crate::source::ptx_flow::analyse(functions, &kernel.symbol, params).unwrap();
    let flows = crate::types::flow::Flows::of_code(each, shared, &[]).each;
    let describe = |(flow, param): (&crate::types::flow::Flow, &crate::types::param::Param)| {
        let is_address = param.of.shape().is_integer() && flow.follows[0];
        let marks = [
            (is_address, 'a'),
            (flow.follows[1], 'f'),
            (flow.stores[0], 's'),
            (flow.receives.contains(&true), 'r'),
        ];
        let marks: String = marks.into_iter().filter_map(|(is, mark)| is.then_some(mark)).collect();
        if marks.is_empty() { "-".into() } else { marks }
    };
    flows.iter().zip(params).map(describe).collect::<Vec<_>>().join(" ")
}

#[test]
#[ignore = "needs DEVSESSION_TEST_NVRTC"]
fn every_versions_code_shows_what_a_kernel_does_with_addresses() -> Result<()> {
    let cases = [
        (
            "- - - -",
            "(float* to, const float* from, const long* index, size_t n) { for (size_t i = 0; i < n; ++i) to[i] = from[index[i]]; }",
        ),
        (
            "- - - -",
            "(char* to, const char* from, const long* index, size_t skip) { to[skip] = from[index[skip] + skip]; }",
        ),
        (
            "- - -",
            "(double* to, const double* from, int n) { to[n] = pow(sin(from[n]), from[0]); printf(\"%p %d\", to, n); }",
        ),
        (
            "- -",
            "(float4* to, const float* from) { __shared__ float4 tile[32]; tile[threadIdx.x] = ((const float4*)from)[threadIdx.x]; __syncthreads(); *to = tile[(int)*from]; }",
        ),
        ("- - -", "(long* count, const int* begin, const int* end) { *count = end - begin; }"),
        (
            "- -",
            "(unsigned* bins, const unsigned char* text) { atomicAdd(bins + text[threadIdx.x], 1); }",
        ),
        ("f -", "(int** rows, int* out) { *out = rows[blockIdx.x][threadIdx.x]; }"),
        ("f -", "(const size_t* table, int at) { ((short*)table[0])[at] = 1; }"),
        ("a -", "(size_t address, int n) { ((int*)address)[n] = 1; }"),
        (
            "f",
            "(const int* halves) { *(int*)((size_t)(unsigned)halves[0] | (size_t)halves[1] << 32) = 1; }",
        ),
        (
            "f -",
            "(int** rows, int n) { __shared__ int* seen[32]; seen[threadIdx.x] = rows[threadIdx.x]; __syncthreads(); *seen[n] = 1; }",
        ),
        ("f", "(int** rows) { *(int*)__shfl_sync(~0u, (size_t)rows[threadIdx.x], 0) = 1; }"),
        ("f -", "(int** rows, int* spare) { *(threadIdx.x ? rows[0] : spare) = 1; }"),
        ("r s", "(int** rows, int* row) { rows[threadIdx.x] = row + threadIdx.x; }"),
        (
            "r s",
            "(unsigned long long* slot, float* row) { atomicExch(slot, (unsigned long long)row); }",
        ),
        ("fr s", "(int*** nodes, int* row) { **nodes = row; }"),
        ("f", "(int** rows) { set(rows); }"),
        ("r s -", "(size_t* slot, int* row, size_t n) { memcpy(slot, &row, n); }"),
        (
            "r s",
            "(volatile unsigned* halves, int* row) { halves[0] = (size_t)row; halves[1] = (size_t)row >> 32; }",
        ),
        ("r s -", "(size_t* slot, int* row, int n) { *slot = (size_t)row / n * n; }"),
        ("r - -", "(void** to, int** from, size_t n) { memcpy(to, from, n); }"),
        (
            "- - -",
            "(char* to, const char* from, int n) { for (int i = 0; i < n; ++i) to[i] = from[i] + 1; }",
        ),
    ];
    let kernels = cases
        .iter()
        .enumerate()
        .map(|(index, (_, kernel))| format!("__global__ void k{index}{kernel}\n"));
    let source = format!(
        "__device__ __noinline__ void set(int** rows) {{ **rows = 1; }}\n{}",
        String::from_iter(kernels)
    );
    for nvrtc in &*ALL {
        let image = compile(nvrtc, &source, &CompileOptions::new())?;
        let found = cases.iter().enumerate().map(|(index, &(expected, kernel))| {
            (flows(&image, &format!("k{index}")), expected, kernel)
        });
        let wrong: Vec<_> = found.filter(|(found, expected, _)| found != expected).collect();
        assert!(wrong.is_empty(), "{:?}: {wrong:#?}", nvrtc.version);
    }
    Ok(())
}
