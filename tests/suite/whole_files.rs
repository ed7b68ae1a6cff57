//! Kernels are taken from files that also hold host code, with nvcc's answer or an error.

#[path = "../files/cases.rs"]
mod cases;

use crate::support::*;
use devsession::{CompileOptions, Error, Session};
use std::fs;

#[test]
fn each_program_gives_its_value() -> Outcome {
    let session = Session::new()?;
    let wrong = cases::programs().into_iter().filter_map(|(name, value, source)| {
        let found = session.compile(source).and_then(|module| stored(&session, &module, name));
        (found != Ok(value.parse().unwrap()))
            .then(|| format!("{source}gave {found:?}, not {value}\n"))
    });
    let wrong: String = wrong.collect();
    assert!(wrong.is_empty(), "{wrong}");
    Ok(())
}

#[test]
fn a_refusal_gives_the_cause_in_a_few_lines() -> Outcome {
    let session = Session::new()?;
    let wrong = cases::wrong_refusals(|source| {
        session.compile(source).map(drop).map_err(|error| cases::described!(Error, error))
    });
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
    Ok(())
}

#[test]
fn a_template_that_is_not_found_says_which_instance_to_name() -> Outcome {
    let source = "template <class T, int N> __global__ void sum(T* out) { *out = N; }
        template <class T> void launch(T* out) { sum<T, 512><<<1, 1>>>(out); }";
    let session = Session::new()?;
    let module = session.compile(source)?;
    let note = "source.cu:2 uses `sum<T, 512>`, which is `template <class T, int N>`";
    assert_error!(module.kernel("sum"), UnknownKernel, note);
    assert_error!(module.kernel("sum<int, 512>"), UnknownKernel, r#"instance("sum<int, 512>")"#);
    let module = session.compile_with(source, &CompileOptions::new().instance("sum<int, 512>"))?;
    assert_eq!(stored(&session, &module, "sum<int32_t,512>")?, 512);
    assert_error!(
        session.compile_with(source, &CompileOptions::new().instance("sum<int>")),
        Compile,
        "<instances>"
    );
    Ok(())
}

#[test]
fn a_version_that_only_a_host_library_knows_can_be_given() -> Outcome {
    let source = "#include <cudnn.h>
        #if CUDNN_MAJOR < 8
        #error too old
        #endif
        #if CUDNN_MAJOR > 8
        void host() {}
        #endif
        #ifdef WANTED
        #if CUDNN_MAJOR > 8
        #define VALUE 2
        #endif
        #endif
        #ifndef VALUE
        #define VALUE 1
        #endif
        __global__ void k(int* out) { *out = VALUE; }";
    let (session, wanted) = (Session::new()?, CompileOptions::new().define("WANTED", ""));
    assert_eq!(stored(&session, &session.compile(source)?, "k")?, 1);
    assert_error!(
        session.compile_with(source, &wanted),
        Compile,
        "source.cu:9",
        "`CUDNN_MAJOR`",
        "define"
    );
    assert_eq!(
        stored(&session, &session.compile_with(source, &wanted.define("CUDNN_MAJOR", 9))?, "k")?,
        2
    );
    Ok(())
}

#[test]
fn code_that_counts_on_nvrtcs_64_bit_types_still_works() -> Outcome {
    let source = "#include <stdint.h>
        __device__ uint64_t total = 4;
        __global__ void k(int* out) { atomicAdd(&total, 1); *out = total; }";
    let session = Session::new()?;
    assert_eq!(stored(&session, &session.compile(source)?, "k")?, 5);
    Ok(())
}

#[test]
fn headers_are_read_as_nvcc_reads_them_however_they_were_saved() -> Outcome {
    let (session, folder) = (Session::new()?, tempfile::tempdir()?);
    let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes);
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>();
    write(
        "wide.h",
        &utf16("\u{feff}#pragma once\r\nstruct Wide { int x = 100; };\r\nvoid host(Wide) {}"),
    )?;
    write("each.h", b"__device__ int NAME() { return VALUE; } // \xe9\nint JOIN(NAME, _host);")?;
    write("math.h", b"#error not the system's")?;
    let main = "#include <math.h>\n#include \"wide.h\"\n#include \"./wide.h\"\n#define EACH \"each.h\"\n\
        #define JOIN2(a, b) a##b\n#define JOIN(a, b) JOIN2(a, b)\n\
        #define NAME one\n#define VALUE 1\n#include EACH\n#undef NAME\n#define NAME twenty\n#define VALUE 20\n#include EACH\n\
        __global__ void k(int* out) { *out = Wide().x + one() + twenty(); }";
    write("main.cu", main.as_bytes())?;
    let compile = || session.compile_file(folder.path().join("main.cu"), &CompileOptions::new());
    assert_eq!(stored(&session, &compile()?, "k")?, 121);

    write("each.h", b"void host() {}\n\n__device__ int NAME() {\n  return missing;\n}")?;
    assert_error!(
        compile(),
        Compile,
        if session.device().is_gpu() { "each.h(4)" } else { "each.h:4:" }
    );
    write("each.h", "// \u{a0}\n#define\u{a0}X".as_bytes())?;
    assert_error!(compile(), Compile, "each.h:2", "a no-break space (U+00A0)");
    write("each.h", b"int\xa0x;")?;
    assert_error!(compile(), Compile, "each.h:1", "no-break space");
    Ok(())
}

#[test]
fn assert_is_off_where_the_source_or_the_caller_says_so() -> Outcome {
    let (session, kernel) = (Session::new()?, "__global__ void k(int* out) { assert(++*out); }");
    let own = session.compile(&format!("#define NDEBUG\n#include <cassert>\n{kernel}"))?;
    let given = session.compile_with(kernel, &CompileOptions::new().define("NDEBUG", 1))?;
    let found = [own, given, session.compile(kernel)?].map(|module| stored(&session, &module, "k"));
    assert_eq!(found, [Ok(0), Ok(0), Ok(1)]);
    Ok(())
}

gpu_tests! {
    fn nvcc_gives_each_program_the_same_value() -> Outcome {
        let (session, folder) = (Session::cuda(0)?, tempfile::tempdir()?);
        std::thread::scope(|scope| {
            for (index, (_, value, source)) in cases::programs().into_iter().enumerate() {
                let (session, file) = (&session, folder.path().join(format!("{index}.cu")));
                let name = cases::programs()[index].0;
                scope.spawn(move || {
                    fs::write(&file, source).unwrap();
                    run(std::process::Command::new("nvcc").args(["-cubin", "-arch=native", "--expt-relaxed-constexpr", "-o"]).args([&file.with_extension("cubin"), &file]));
                    let module = session.load(fs::read(file.with_extension("cubin")).unwrap()).unwrap();
                    let symbol = session.compile(source).unwrap().kernel(name).unwrap();
                    let spellings = [name, symbol.name(), "k", "lib::sized<double, 3>", "k<1, unsigned>", "a::v1::max"];
                    let found = spellings.iter().find_map(|name| stored(session, &module, name).ok());
                    assert_eq!(found, value.parse().ok(), "{source}");
                });
            }
        });
        Ok(())
    }

    fn the_toolkits_libraries_work_in_a_whole_program() -> Outcome {
        let source = "#include <cub/cub.cuh>
            #include <cuda/std/cstdint>
            #include <curand_kernel.h>
            #include <thrust/complex.h>
            #include <thrust/device_vector.h>
            static_assert(cuda::std::is_same<cuda::std::int64_t, long>::value && std::is_same<int64_t, long>::value, \"\");
            __global__ void k(int* out) {
                curandState state;
                curand_init(1, 0, 0, &state);
                __shared__ cub::BlockReduce<int, 1>::TempStorage room;
                *out = cub::BlockReduce<int, 1>(room).Sum(1) + thrust::abs(thrust::complex<float>(3, 4)) + (curand_uniform(&state) <= 1);
            #if CUB_VERSION >= 200000
                *out += 10;
            #endif
            }
            int main() { thrust::device_vector<int> v(1); k<<<1, 1>>>(v.data().get()); }";
        let session = Session::cuda(0)?;
        assert_eq!(stored(&session, &session.compile(source)?, "k")?, 17);
        Ok(())
    }
}
