//! The headers that are not the user's own: ours, the toolkit's, and the system's.
//!
//! Those that device code can use are passed to the compiler. All others are left out, and
//! `kernels/support/library` stands in for the parts of the standard library that nvcc lets a kernel use.

use super::target::Target;
use std::path::{Path, PathBuf};

macro_rules! support {
    ($file:literal) => {
        (concat!("devsession/", $file), include_str!(concat!("../../kernels/support/", $file)))
    };
}

/// A name and its text.
type Header = (&'static str, &'static str);

/// Stand-ins for the C library, read before every source. Only those that it uses reach the compiler.
pub(super) const C_NAMES: &str = support!("library/c.h").1;
/// Stand-ins for the C++ library, read before a source that names `std`.
pub(super) const STD_NAMES: &str = concat!(
    include_str!("../../kernels/support/library/traits.h"),
    include_str!("../../kernels/support/library/std.h"),
);
/// The macros of `<stdint.h>` and `<float.h>` that nvcc does not define by itself.
pub(super) const LIMITS: &str = include_str!("../../kernels/support/library/limits.h");

/// The macros of three headers that are left out, for conditions to see.
pub(super) const STDIO_MACROS: &str =
    "EOF (-1)\nBUFSIZ 8192\nSEEK_SET 0\nSEEK_CUR 1\nSEEK_END 2\nFILENAME_MAX 4096";
pub(super) const PARAM_MACROS: &str =
    "MIN(a, b) ((a) < (b) ? (a) : (b))\nMAX(a, b) ((a) > (b) ? (a) : (b))";
pub(super) const ERRNO_MACROS: &str = "EPERM 1\nENOENT 2\nEIO 5\nEAGAIN 11\nENOMEM 12\nEBUSY 16\nEINVAL 22\nENOSPC 28\nEDOM 33\nERANGE 34";

const SHARED: [Header; 4] = [
    support!("describe.h"),
    support!("prelude.h"),
    support!("probe.h"),
    ("devsession.cuh", include_str!("../../include/devsession.cuh")),
];

const CPU_ONLY: [Header; 20] = [
    support!("cpu/block.h"),
    support!("cpu/polling.h"),
    support!("cpu/watch.cpp"),
    support!("cpu/runtime.h"),
    support!("cpu/checks.h"),
    support!("cpu/vectors.h"),
    support!("cpu/maths.h"),
    support!("cpu/intrinsics.h"),
    support!("cpu/packed.h"),
    support!("cpu/atomics.h"),
    support!("cpu/warp.h"),
    support!("cpu/small_floats.h"),
    ("cuda_fp16.h", support!("cpu/half.h").1),
    ("cuda_bf16.h", support!("cpu/bfloat16.h").1),
    ("cuComplex.h", support!("cpu/complex.h").1),
    ("math_constants.h", support!("cpu/constants.h").1),
    ("cooperative_groups.h", support!("cpu/groups.h").1),
    ("cooperative_groups/reduce.h", support!("cpu/collectives.h").1),
    ("cooperative_groups/scan.h", "#include <cooperative_groups/reduce.h>\n"),
    ("cooperative_groups/memcpy_async.h", "#include <cooperative_groups/reduce.h>\n"),
];

// In these lists, a `*` stands for any ending.

const C_LIBRARY: &str = "assert.h complex.h ctype.h errno.h fenv.h float.h inttypes.h iso646.h limits.h \
    locale.h math.h setjmp.h signal.h stdalign.h stdarg.h stdbool.h stddef.h stdint.h stdio.h stdlib.h \
    string.h time.h wchar.h wctype.h malloc.h memory.h cassert cctype cerrno cfenv cfloat cinttypes \
    climits clocale cmath csetjmp csignal cstdarg cstddef cstdint cstdio cstdlib cstring ctime cwchar";

const CPP_LIBRARY: &str = "algorithm any array atomic barrier bit bitset charconv chrono codecvt compare \
    complex concepts condition_variable coroutine deque exception execution filesystem format \
    forward_list fstream functional future initializer_list iomanip ios iosfwd iostream istream iterator \
    latch limits list locale map memory memory_resource mutex new numbers numeric optional ostream queue \
    random ranges ratio regex semaphore set shared_mutex source_location span sstream stack stdexcept \
    streambuf string string_view system_error thread tuple type_traits typeindex typeinfo unordered_map \
    unordered_set utility valarray variant vector version bits/* experimental/*";

const SYSTEM: &str = "alloca.h dirent.h dlfcn.h execinfo.h fcntl.h getopt.h glob.h libgen.h netdb.h poll.h \
    pthread.h sched.h semaphore.h spawn.h strings.h termios.h unistd.h arpa/* linux/* netinet/* sys/* \
    omp.h mpi.h cxxabi.h immintrin.h x86intrin.h xmmintrin.h emmintrin.h GL/* EGL/* GLFW/* X11/*";

/// What both compilers have built in.
const RUNTIME: &str = "cuda.h cuda_runtime.h cuda_runtime_api.h cuda_device_runtime_api.h \
    cuda_profiler_api.h builtin_types.h channel_descriptor.h common_functions.h device_atomic_functions.h \
    device_double_functions.h device_functions.h device_launch_parameters.h device_types.h \
    driver_functions.h driver_types.h host_config.h host_defines.h math_functions.h sm_20_* sm_30_* sm_32_* \
    sm_35_* sm_60_* sm_61_* surface_functions.h surface_indirect_functions.h surface_types.h texture_fetch_functions.h \
    texture_indirect_functions.h texture_types.h vector_functions.h vector_types.h";

const HOST_LIBRARIES: &str = "cublas.h cublas_v2.h cublas_api.h cublasLt.h cublasXt.h cudnn.h cudnn_frontend.h \
    cudnn_backend.h cudnn_version.h cufft.h cufftXt.h cufftw.h cufftMp.h cufile.h cupti.h curand.h curand_mtgp32_host.h \
    cusolverDn.h cusolverSp.h cusolverRf.h cusolverMg.h cusolver_common.h cusparse.h cusparse_v2.h cusparseLt.h cutensor.h \
    cuda_egl_interop.h cuda_gl_interop.h cuda_occupancy.h cudaGL.h cudaEGL.h cudaVDPAU.h cudaProfiler.h cudaTypedefs.h \
    nccl.h npp.h nppi.h npps.h nppdefs.h nvjpeg.h nvJitLink.h nvml.h nvrtc.h nvToolsExt.h nvToolsExtCuda.h \
    nvToolsExtCudaRt.h nvtx3/* cub/device/* cub/util_allocator.cuh thrust/*";

/// PyTorch's and Python's headers for the host, which are left out wherever they are.
const FRAMEWORKS: &str = "torch/* pybind11/* Python.h ATen/ATen.h ATen/Tensor.h ATen/Dispatch.h ATen/cuda/CUDAContext.h \
    ATen/cuda/Exceptions.h c10/cuda/CUDAException.h c10/cuda/CUDAGuard.h c10/cuda/CUDAStream.h";

/// The frameworks' namespaces, which are also the first words of their macros.
const FRAMEWORK_NAMES: [&str; 4] = ["torch", "at", "c10", "py"];

/// The toolkit's headers for device code, each with the prefixes of the names that it declares.
const DEVICE: [(&str, &[&str]); 12] = [
    (
        "cuda_fp16.h",
        &["half", "__half", "__h", "__float2half", "__floats2half", "__nv_half", "nv_half"],
    ),
    ("cuda_bf16.h", &["__nv_bfloat", "nv_bfloat", "__bfloat", "__float2bfloat", "__floats2bfloat"]),
    ("cuComplex.h", &["cuComplex", "cuFloatComplex", "cuDoubleComplex", "make_cu", "cufft"]),
    ("cooperative_groups*", &["cooperative_groups"]),
    ("mma.h crt/mma.h", &["nvcuda", "wmma"]),
    (
        "curand_kernel.h curand_uniform.h curand_normal.h curand_globals.h curand_discrete.h curand_discrete2.h curand_lognormal.h curand_poisson.h curand_precalc.h curand_philox4x32_x.h curand_mrg32k3a.h curand_mtgp32*",
        &["curand", "skipahead"],
    ),
    ("cub/*", &["cub", "CUB_"]),
    (
        "thrust/complex.h thrust/functional.h thrust/pair.h thrust/swap.h thrust/tuple.h thrust/version.h \
         thrust/iterator/*",
        &["thrust", "THRUST_"],
    ),
    ("cuda/* nv/*", &["cuda", "nv", "NV_", "CCCL_", "_CCCL_", "_LIBCUDACXX_"]),
    ("cuda_fp4.h cuda_fp6.h cuda_fp8.h", &["__nv_"]),
    (
        "cuda_awbarrier* cuda_pipeline* nvfunctional",
        &["nvcuda", "__pipeline", "__mbarrier", "nvstd"],
    ),
    ("library_types.h math_constants.h devsession.cuh", &[""]),
];

const SYSTEM_FOLDERS: [&str; 4] = [
    "/usr/include",
    "/usr/local/include",
    "/usr/include/x86_64-linux-gnu",
    "/usr/include/aarch64-linux-gnu",
];

#[derive(PartialEq)]
pub(super) enum Origin {
    /// The header is passed on to the compiler.
    Device,
    /// The header is left out.
    Host,
    Missing,
}

fn lists(list: &str, name: &str) -> bool {
    list.split(' ')
        .any(|entry| entry.strip_suffix('*').map_or(entry == name, |start| name.starts_with(start)))
}

pub(super) fn is_standard(name: &str) -> bool {
    [C_LIBRARY, CPP_LIBRARY, SYSTEM, RUNTIME].iter().any(|list| lists(list, name))
}

/// Whether a file with only device code might include this header, so that it is no sign of host code.
pub(super) fn is_built_in(name: &str) -> bool {
    lists(RUNTIME, name)
        || lists(C_LIBRARY, name)
        || lists("algorithm limits type_traits utility", name)
}

/// Whether a device header compiles so quickly that leaving it out gains nothing.
pub(super) fn is_quick(name: &str) -> bool {
    lists("cuda_fp16.h cuda_bf16.h cuComplex.h", name)
}

/// The prefixes of the names that a toolkit header declares, or `None` if device code can't use it.
pub(super) fn device_names(name: &str) -> Option<&'static [&'static str]> {
    // The names of libcu++'s headers have no extension.
    let is_host = lists(HOST_LIBRARIES, name) && !name.starts_with("thrust/")
        || lists("cuda/* nv/*", name)
            && name.contains('.')
            && !name.contains("/__")
            && !name.ends_with("experimental.cuh");
    DEVICE.iter().find(|(list, _)| !is_host && lists(list, name)).map(|(_, names)| *names)
}

pub(super) fn is_known(name: &str) -> bool {
    is_standard(name)
        || lists(HOST_LIBRARIES, name)
        || is_framework(name)
        || device_names(name).is_some()
}

pub(super) fn is_framework(name: &str) -> bool {
    lists(FRAMEWORKS, name)
}

/// Whether a header that is left out may have declared a name.
pub(super) fn may_declare(header: &str, name: &str) -> bool {
    let stem = header.split(['/', '.', '_']).next().unwrap_or(header).to_lowercase();
    match device_names(header) {
        Some(starts) => starts.iter().any(|start| {
            name.starts_with(start) && (!start.is_empty() || name.starts_with("CUDA"))
        }),
        None if is_framework(header) => FRAMEWORK_NAMES.contains(&name),
        None if is_standard(header) => !is_built_in(header) && name == "std",
        None => !is_known(header) || name.to_lowercase().starts_with(&stem[..stem.len().min(5)]),
    }
}

/// Whether the user named a folder whose known headers are the system's or the toolkit's.
pub(super) fn is_system_folder(folder: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system)) || is_toolkit_folder(folder)
}

pub(crate) fn is_toolkit_folder(folder: &Path) -> bool {
    let signs = [
        "cuda_fp16.hpp",
        "cuda/std/version",
        "cub/config.cuh",
        "thrust/version.h",
        "curand_kernel.h",
    ];
    signs.iter().any(|sign| folder.join(sign).is_file())
}

pub(super) fn installed(name: &str, target: &Target) -> Option<PathBuf> {
    let folders =
        SYSTEM_FOLDERS.iter().map(Path::new).chain(target.toolkit.iter().map(|folder| &**folder));
    folders.map(|folder| folder.join(name)).find(|path| path.is_file())
}

pub(super) fn origin(name: &str, target: &Target) -> Origin {
    if device_names(name).is_some() && (target.is_gpu || for_cpu().any(|(ours, _)| ours == name)) {
        Origin::Device
    } else if is_known(name) || installed(name, target).is_some() {
        Origin::Host
    } else {
        Origin::Missing
    }
}

/// What `__has_include` gives for a header that is not the user's.
pub(super) fn exists(name: &str, target: &Target) -> bool {
    is_known(name) && !is_separate(name) || installed(name, target).is_some()
}

/// Whether a known header comes with neither the compiler nor the toolkit.
fn is_separate(name: &str) -> bool {
    lists("mpi.h GL/* EGL/* GLFW/* X11/* cudnn* cutensor* nccl.h experimental/*", name)
        || is_framework(name)
}

/// The device headers that header `name` includes, and that a source may therefore use without including.
pub(super) fn brought_by(name: &str, target: &Target) -> impl Iterator<Item = &'static str> {
    let brought: &[_] = match name {
        _ if name.starts_with("thrust/") && device_names(name).is_none() => &[
            "cuda_fp16.h",
            "cuda_bf16.h",
            "thrust/functional.h",
            "thrust/pair.h",
            "thrust/tuple.h",
        ],
        _ if name.starts_with("cub/device/") => &["cuda_fp16.h", "cuda_bf16.h", "cub/cub.cuh"],
        _ if lists("cublas* cufft* cusolver* cusparse*", name) => {
            &["cuda_fp16.h", "cuda_bf16.h", "cuComplex.h"]
        }
        _ if lists("cooperative_groups* mma.h cub/* cuda_fp8.h nccl.h", name) => {
            &["cuda_fp16.h", "cuda_bf16.h"]
        }
        _ if is_framework(name) && !lists("pybind11/* Python.h", name) => {
            &["cuda_fp16.h", "cuda_bf16.h"]
        }
        "cuda_bf16.h" => &["cuda_fp16.h"],
        _ => &[],
    };
    brought.iter().copied().filter(|name| origin(name, target) == Origin::Device)
}

/// Whether `LIMITS` comes with this header.
pub(super) fn brings_limits(name: &str) -> bool {
    lists("stdint.h inttypes.h float.h cstdint cinttypes cfloat cuda.h", name)
        || lists(CPP_LIBRARY, name)
        || lists(HOST_LIBRARIES, name)
        || is_framework(name)
}

/// The header among `left_out` whose version a macro of this name would give.
pub(super) fn version_owner<'h>(name: &str, left_out: &'h [String]) -> Option<&'h str> {
    let name = name.to_lowercase();
    let (library, rest) = name.split_once('_')?;
    let is_version =
        rest.split('_').any(|part| ["version", "ver", "major", "minor"].contains(&part));
    // The headers in this list include `<cuda.h>` in some versions.
    let owns = |header: &str| match library {
        "cuda" => lists("cudnn* cupti* cufile.h cudaGL.h cudaTypedefs.h nvtx3/*", header),
        _ => library.len() > 2 && header.to_lowercase().starts_with(library),
    };
    left_out
        .iter()
        .map(String::as_str)
        .find(|header| is_version && !is_standard_library(header) && owns(header))
}

/// Whether a macro's first word names the header's library, as `NCCL` does `nccl.h`'s.
pub(super) fn is_named_for(header: &str, name: &str) -> bool {
    let word = name.trim_start_matches('_').split('_').next().unwrap_or(name).to_lowercase();
    let is_library = !is_standard(header) || is_separate(header) && !is_standard_library(header);
    let is_first_word = header.split_at_checked(word.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(&word) && !rest.starts_with(char::is_lowercase)
    });
    // Many programs start their own macros with these.
    let is_common = ["", "cuda", "nv"].contains(&&*word);
    is_library && is_first_word && !is_common
        || is_framework(header) && FRAMEWORK_NAMES.contains(&&*word)
}

fn is_standard_library(name: &str) -> bool {
    lists(C_LIBRARY, name) || lists(CPP_LIBRARY, name)
}

/// What NVRTC is given besides the toolkit's headers, some of which ask for standard ones.
pub(crate) fn for_gpu() -> impl Iterator<Item = Header> {
    let stand_ins = [
        ("cub/cub.cuh", support!("cub.h").1),
        ("complex", support!("complex.h").1),
        ("cfloat", LIMITS),
    ];
    let others = C_LIBRARY
        .split(' ')
        .chain(["sstream", "limits", "utility", "algorithm"])
        .filter(|&name| name != "cfloat");
    SHARED.into_iter().chain(stand_ins).chain(others.map(|name| (name, "\n")))
}

pub(crate) fn for_cpu() -> impl Iterator<Item = Header> {
    SHARED.into_iter().chain(CPU_ONLY)
}
