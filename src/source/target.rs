//! What a source may ask about the compiler and the device.

use super::options::CompileOptions;
use std::fmt::Write;
use std::path::PathBuf;

/// What nvcc and its implicit includes define on any Linux machine.
const NVCC_MACROS: &str = "__CUDACC__ 1\n__NVCC__ 1\n__linux__ 1\n__linux 1\n__gnu_linux__ 1\n__unix__ 1\n\
    __unix 1\n__ELF__ 1\n__LP64__ 1\n_LP64 1\n__GNUC__ 12\n__GNUC_MINOR__ 0\n__GNUC_PATCHLEVEL__ 0\n\
    __ORDER_LITTLE_ENDIAN__ 1234\n__ORDER_BIG_ENDIAN__ 4321\n__BYTE_ORDER__ 1234\n__SIZEOF_POINTER__ 8\n\
    __CUDA_RUNTIME_H__\n__CUDA_RUNTIME_API_H__\n__DRIVER_TYPES_H__\n__VECTOR_TYPES_H__\n__SIZEOF_INT128__ 16\n";

/// The macros from glibc and libstdc++ that nvcc's implicit includes bring, and that sources test.
const SYSTEM_MACROS: &str = "__GLIBC__ 2\n__GLIBC_MINOR__ 36\n__GLIBCXX__ 20220819\n_GNU_SOURCE 1\n__WORDSIZE 64\n\
    __LITTLE_ENDIAN 1234\n__BIG_ENDIAN 4321\n__PDP_ENDIAN 3412\n__BYTE_ORDER 1234\nLITTLE_ENDIAN 1234\n\
    BIG_ENDIAN 4321\nBYTE_ORDER 1234\n__SIZEOF_INT__ 4\n__SIZEOF_LONG__ 8\n__SIZEOF_SIZE_T__ 8\n\
    __CHAR_BIT__ 8\n__STDC_HOSTED__ 1\n__cpp_lib_void_t 201411L\n__cpp_lib_bool_constant 201505L\n\
    __cpp_lib_integer_sequence 201304L\n__cpp_lib_type_trait_variable_templates 201510L\n";

/// The Tegra GPUs, whose machine code no other runs, and which run no other's.
const TEGRAS: [u32; 7] = [32, 53, 62, 72, 87, 101, 110];

/// Whether a device runs code for this compute capability, which may have the suffix `a` or `f`.
pub(crate) fn runs_on(device: u32, capability: u32, suffix: Option<char>, is_ptx: bool) -> bool {
    let in_family = capability / 10 == device / 10
        && !TEGRAS.contains(&device)
        && !TEGRAS.contains(&capability);
    capability == device
        || capability < device && suffix != Some('a') && (in_family || is_ptx && suffix.is_none())
}

pub(crate) struct Target {
    pub is_gpu: bool,
    /// The compute capability that the code is for, such as 90.
    pub capability: u32,
    /// CUDA's major and minor version.
    pub version: (u32, u32),
    /// The folders of the toolkit's headers.
    pub toolkit: Vec<PathBuf>,
}

impl Target {
    /// Like the CPU backend's, which poses as CUDA 13.0.
    pub fn without_toolkit(is_gpu: bool, capability: u32) -> Self {
        Self { is_gpu, capability, version: (13, 0), toolkit: vec![] }
    }

    /// The predefined macros, one on each line, in the form that follows `#define`.
    pub(super) fn macros(&self, options: &CompileOptions) -> String {
        let (major, minor) = self.version;
        let standard = match options.standard_year() {
            11 => "201103L",
            14 => "201402L",
            17 => "201703L",
            _ => "202002L",
        };
        let mut lines = format!(
            "{NVCC_MACROS}{SYSTEM_MACROS}__{}__ 1\n__cplusplus {standard}\n",
            std::env::consts::ARCH
        );
        _ = writeln!(lines, "__CUDA_ARCH__ {0}0\n__CUDA_ARCH_LIST__ {0}0", self.capability);
        _ = writeln!(lines, "__CUDACC_VER_MAJOR__ {major}\n__CUDACC_VER_MINOR__ {minor}");
        _ = writeln!(lines, "CUDART_VERSION {}", major * 1000 + minor * 10);
        // NVRTC defines these itself.
        let suffix = options
            .chosen_architecture()
            .ok()
            .flatten()
            .and_then(|chosen| chosen.suffix)
            .filter(|_| !self.is_gpu);
        if suffix.is_some() {
            _ = writeln!(lines, "__CUDA_ARCH_FAMILY_SPECIFIC__ {}0", self.capability);
        }
        if suffix == Some('a') {
            _ = writeln!(
                lines,
                "__CUDA_ARCH_SPECIFIC__ {0}0\n__CUDA_ARCH_FEAT_SM{0}_ALL 1",
                self.capability
            );
        }
        if cfg!(target_arch = "x86_64") {
            lines += "__amd64__ 1\n__SSE__ 1\n__SSE2__ 1\n";
        }
        lines
            + if self.is_gpu {
                "__CUDACC_RTC__ 1"
            } else {
                "DEVSESSION_CPU 1\n__CUDACC_VER_BUILD__ 88"
            }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn code_runs_only_where_its_kind_does() {
        // For each device and target: whether machine code runs, and whether PTX does.
        let cases = [
            (89, 86, None, [true, true]),
            (89, 87, None, [false, true]),
            (87, 86, None, [false, true]),
            (87, 87, None, [true, true]),
            (103, 101, None, [false, true]),
            (103, 100, Some('f'), [true, true]),
            (120, 100, Some('f'), [false, false]),
            (103, 100, Some('a'), [false, false]),
            (90, 80, None, [false, true]),
            (80, 86, None, [false, false]),
        ];
        for (device, capability, suffix, expected) in cases {
            assert_eq!(
                [false, true].map(|is_ptx| super::runs_on(device, capability, suffix, is_ptx)),
                expected,
                "{capability} on {device}"
            );
        }
    }
}
