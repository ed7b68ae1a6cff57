//! The toolkit's headers that NVRTC is given a changed copy of, so that it reads them as nvcc does.

use std::path::PathBuf;

/// Headers, and in each the text to replace and its replacement.
type Patch = (&'static [&'static str], &'static [(&'static str, &'static str)]);

/// Under NVRTC, these make `int64_t` a `long long`, in one version or another.
const LONG_INTEGERS: Patch = (
    &[
        "cuda/std/cstdint",
        "cuda/std/__cuda/cstdint_prelude.h",
        "cuda_awbarrier_helpers.h",
        "cuda_pipeline_helpers.h",
    ],
    &[
        ("signed long long;", "signed long;"),
        ("long long int64_t;", "long int64_t;"),
        ("long long uint64_t;", "long uint64_t;"),
    ],
);

/// These declare a few host functions, which NVRTC refuses even if nothing calls them.
const THRUST_COMPLEX: Patch = (
    &["thrust/complex.h", "thrust/detail/complex/stream.h"],
    &[
        ("\nstd::basic_", "\n__device__ std::basic_"),
        ("_CCCL_HOST std::", "__device__ std::"),
        ("_CCCL_HOST operator", "__device__ operator"),
    ],
);

/// Each changed header's name and text. `long_long` leaves `int64_t` as it is.
pub(super) fn patched(toolkit: &[PathBuf], long_long: bool) -> Vec<(&'static str, String)> {
    let patches = [THRUST_COMPLEX].into_iter().chain((!long_long).then_some(LONG_INTEGERS));
    let headers =
        patches.flat_map(|(names, changes)| names.iter().map(move |&name| (name, changes)));
    let changed = headers.filter_map(|(name, changes)| {
        let text =
            toolkit.iter().find_map(|folder| std::fs::read_to_string(folder.join(name)).ok())?;
        let changed = changes.iter().fold(text.clone(), |text, (from, to)| text.replace(from, to));
        (changed != text).then_some((name, changed))
    });
    changed.collect()
}
