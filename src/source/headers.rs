//! The headers that every source can include, on both backends. Neither compiler sees the system's,
//! so what one refuses, the other does too.

macro_rules! support {
    ($file:literal) => {
        (concat!("devsession/", $file), include_str!(concat!("../../kernels/support/", $file)))
    };
}

type Header = (&'static str, &'static str);

const OURS: [Header; 5] = [
    support!("prelude.h"),
    support!("probe.h"),
    support!("stdint.h"),
    support!("std.h"),
    ("devsession.cuh", include_str!("../../include/devsession.cuh")),
];

const CPU_ONLY: [Header; 16] = [
    support!("cpu/runtime.h"),
    support!("cpu/vectors.h"),
    support!("cpu/maths.h"),
    support!("cpu/intrinsics.h"),
    support!("cpu/atomics.h"),
    support!("cpu/warp.h"),
    support!("cpu/packed.h"),
    support!("cpu/small_floats.h"),
    ("cuda_fp16.h", include_str!("../../kernels/support/cpu/half.h")),
    ("cuda_bf16.h", include_str!("../../kernels/support/cpu/bfloat16.h")),
    ("cuComplex.h", include_str!("../../kernels/support/cpu/complex.h")),
    ("math_constants.h", include_str!("../../kernels/support/cpu/constants.h")),
    ("cooperative_groups.h", include_str!("../../kernels/support/cpu/groups.h")),
    ("cooperative_groups/reduce.h", include_str!("../../kernels/support/cpu/collectives.h")),
    ("cooperative_groups/scan.h", "#include <cooperative_groups/reduce.h>\n"),
    ("cooperative_groups/memcpy_async.h", "#include <cooperative_groups/reduce.h>\n"),
];

/// Names, and what stands in for them. The last group is built in or of no use to a kernel.
const STAND_INS: [(&str, &str); 3] = [
    ("stdint.h cstdint inttypes.h cinttypes", "#include \"devsession/stdint.h\"\n"),
    ("algorithm cmath cstddef cstdio cstdlib cstring limits", "#include \"devsession/std.h\"\n"),
    (
        "assert.h float.h limits.h math.h memory.h stdbool.h stddef.h stdio.h stdlib.h string.h \
         time.h unistd.h cassert cfloat climits ctime chrono fstream iostream string vector \
         cuda.h cuda_runtime.h cuda_runtime_api.h device_functions.h device_launch_parameters.h",
        "\n",
    ),
];

pub(crate) fn shared() -> impl Iterator<Item = Header> {
    let stand_ins = STAND_INS
        .into_iter()
        .flat_map(|(names, text)| names.split(' ').map(move |name| (name, text)));
    OURS.into_iter().chain(stand_ins)
}

pub(crate) fn for_cpu() -> impl Iterator<Item = Header> {
    let vectors = ["vector_types.h", "vector_functions.h"].map(|name| (name, "\n"));
    shared().chain(CPU_ONLY).chain(vectors)
}
