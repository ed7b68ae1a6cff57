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
    compile_with(nvrtc, &Source::from_text(source, options)?, 90)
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
