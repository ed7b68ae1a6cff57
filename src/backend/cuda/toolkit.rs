//! Where NVRTC and the toolkit's headers may be installed.

use std::path::{Path, PathBuf};

pub(super) const ROOT_VARIABLES: [&str; 5] =
    ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_LIBRARY_PATH", "CONDA_PREFIX"];
const USUAL_ROOTS: [&str; 4] =
    ["/usr/local/cuda", "/opt/cuda", "/usr/local/cuda-13", "/usr/local/cuda-12"];
const FILE_NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];

/// The user's choices first.
fn roots() -> Vec<PathBuf> {
    let named = ROOT_VARIABLES.iter().filter_map(std::env::var_os).map(PathBuf::from);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let with_nvcc = std::env::split_paths(&path).filter(|folder| folder.join("nvcc").is_file());
    let with_nvcc = with_nvcc.filter_map(|folder| folder.parent().map(Path::to_path_buf));
    let local = std::fs::read_dir("/usr/local").into_iter().flatten().flatten();
    let mut versioned: Vec<_> = local
        .filter(|entry| entry.file_name().to_string_lossy().starts_with("cuda-"))
        .map(|entry| entry.path())
        .collect();
    versioned.sort_by(|one, other| other.cmp(one));
    named.chain(with_nvcc).chain(USUAL_ROOTS.map(PathBuf::from)).chain(versioned).collect()
}

/// The paths to try, and last the bare names, for the library path.
pub(super) fn libraries() -> Vec<PathBuf> {
    let folders = roots().into_iter().flat_map(|root| [root.join("lib64"), root.join("lib")]);
    folders
        .chain([PathBuf::new()])
        .flat_map(|folder| FILE_NAMES.map(|name| folder.join(name)))
        .collect()
}

/// The headers that go with the library at this path: those beside it, if there are any.
pub(super) fn include_dirs(library: &Path) -> Vec<PathBuf> {
    let beside = library.ancestors().nth(2).map(Path::to_path_buf);
    // NVIDIA's Python packages for CUDA 12 have a folder each.
    let packages = ["cuda_runtime", "cuda_cccl", "cuda_nvcc", "curand"]
        .map(|name| Some(library.ancestors().nth(3)?.join(name).join("include")));
    let packages: Vec<_> =
        packages.into_iter().flatten().filter(|folder| folder.is_dir()).collect();
    if packages.first().is_some_and(|folder| folder.join("cuda_fp16.h").is_file()) {
        return packages;
    }
    let target = format!("targets/{}-linux/include", std::env::consts::ARCH);
    let mut folders = beside
        .into_iter()
        .chain(roots())
        .flat_map(|root| [root.join("include"), root.join(&target)]);
    let folder = folders.find(|folder| folder.join("cuda_fp16.h").is_file());
    folder.map_or(vec![], |folder| vec![folder.join("cccl"), folder])
}
