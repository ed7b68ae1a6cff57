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
fn a_missing_librarys_macro_is_not_taken_to_be_undefined() -> Outcome {
    let session = Session::new()?;
    let source = |header: &str, before: &str, name: &str| {
        format!(
            "#include <{header}>\n{before}\n#ifdef {name}\n#define VALUE 2\n#else\n#define VALUE 1\n#endif
            __global__ void k(int* out) {{ *out = VALUE; }}"
        )
    };
    let value = |source: String| stored(&session, &session.compile(&source)?, "k");
    for (header, name) in [
        ("nccl.h", "NCCL_UNIQUE_ID_BYTES"),
        ("cudnn.h", "CUDNN_DIM_MAX"),
        ("cublasLt.h", "CUBLAS_API_H_"),
        ("cufft.h", "_CUFFT_H_"),
        ("mpi.h", "MPI_COMM_WORLD"),
        ("GL/gl.h", "GL_TRUE"),
        ("torch/extension.h", "AT_ASSERT"),
    ] {
        assert_error!(session.compile(&source(header, "", name)), Compile, name, "`#undef`");
        assert_eq!(value(source(header, &format!("#undef {name}"), name))?, 1);
    }
    for (header, own) in
        [("curand.h", "CUR_LEVEL"), ("cudnn.h", "USE_CUDNN"), ("sys/time.h", "SYS_WIDE")]
    {
        assert_eq!(value(source(header, "", own))?, 1);
    }
    let guarded = "#ifndef CUDNN_LAYERS_H\n#define CUDNN_LAYERS_H\n#define OWN\n#endif";
    assert_eq!(value(source("cudnn.h", guarded, "OWN"))?, 2);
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
    fn a_tensor_map_stores_a_tile() -> Outcome {
        let source = r#"#include <cuda.h>
            __global__ void k(const __grid_constant__ CUtensorMap map) {
                __shared__ alignas(128) int tile[2][4];
                for (int i = 0; i < 8; ++i) tile[i / 4][i % 4] = 1 + i;
                asm volatile("fence.proxy.async; cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {4, 1}], [%1];"
                             "cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"
                             :: "l"(&map), "r"((unsigned)__cvta_generic_to_shared(tile)) : "memory");
            }"#;
        #[repr(align(128))]
        struct Aligned([u64; 16]);
        let (session, mut map) = (Session::cuda(0)?, Aligned([0; 16]));
        let (image, sizes, pitch, tile, steps) = (session.zeros::<i32>(24)?, [8u64, 3], 32u64, [4u32, 2], [1u32; 2]);
        session.lend(&image, |start, _| driver!(cuTensorMapEncodeTiled(
            &mut map => *mut Aligned, 3 => i32, 2 => u32, start.address() => u64, &sizes => *const [u64; 2], &pitch => *const u64,
            &tile => *const [u32; 2], &steps => *const [u32; 2], 0 => i32, 0 => i32, 0 => i32, 0 => i32
        )))?;
        unsafe { session.launch(&kernel(&session, source, "k")?, devsession::Grid::new(1, 1), (map.0, devsession::Arg::also_writes(&image))) }?;
        assert_eq!(session.download(image.slice(8..)?)?, [0, 0, 0, 0, 1, 2, 3, 4, 0, 0, 0, 0, 5, 6, 7, 8]);
        Ok(())
    }

    fn nvcc_gives_each_program_the_same_value() -> Outcome {
        let (session, folder) = (Session::cuda(0)?, tempfile::tempdir()?);
        std::thread::scope(|scope| {
            for (index, (_, value, source)) in cases::programs().into_iter().enumerate() {
                let (session, file) = (&session, folder.path().join(format!("{index}.cu")));
                let name = cases::programs()[index].0;
                if source.contains("<torch/") {
                    continue;
                }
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

/// Compiles `k.cu` among these files, and gives what its kernel `k` stores.
fn stored_from(
    files: &[(&str, &[u8])],
    options: impl FnOnce(&std::path::Path) -> CompileOptions,
) -> devsession::Result<i32> {
    let (session, folder) = (Session::new()?, tempfile::tempdir().unwrap());
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap())
            .and_then(|()| std::fs::write(path, bytes))
            .unwrap();
    }
    stored(
        &session,
        &session.compile_file(folder.path().join("k.cu"), &options(folder.path()))?,
        "k",
    )
}

#[test]
fn a_byte_that_is_not_utf8_matters_only_in_device_code() -> Outcome {
    let compile = |source: &[u8]| stored_from(&[("k.cu", source)], |_| CompileOptions::new());
    let shift_jis = b"__global__ void k(int* v) {\r\n *v = 5; // \x95\xcf\x8d\x58\x89\xc2\x94\x5c\r\n *v += 2; /* \xe9 */ }\r\nint main() { puts(\"\xb0C\"); }";
    assert_eq!(compile(shift_jis)?, 7);
    assert_error!(
        compile(b"\n__global__ void k(int* v) { *v = '\xe9'; }"),
        Compile,
        "k.cu:2",
        "not UTF-8"
    );
    assert_error!(
        compile(b"#define UNIT \"\xb0C\"\n__global__ void k(int* v) { *v = sizeof UNIT; }"),
        Compile,
        "k.cu:2",
        "not UTF-8"
    );
    assert_error!(compile(b"_\0_\0g\0l\0o\0"), Invalid, "UTF-16 with no byte order mark");
    Ok(())
}

#[test]
fn a_header_that_is_named_as_on_windows_is_an_error_that_says_so() {
    for name in ["surface_params.h", "Sub\\Surface_Params.h", "sub/surface_params.h"] {
        let source = format!("#include \"{name}\"\n__global__ void k(int*) {{}}");
        let files =
            [("k.cu", source.as_bytes()), ("Surface_Params.h", b""), ("Sub/Surface_Params.h", b"")];
        assert_error!(
            stored_from(&files, |_| CompileOptions::new()),
            Compile,
            "Surface_Params.h\"; here letter case counts"
        );
    }
}

#[test]
fn a_kernel_uses_a_linked_files_functions_and_each_file_keeps_its_own_names() -> Outcome {
    let files: [(_, &[u8]); 3] = [
        ("force.cuh", b"struct Body { int mass; };\n#define G 10\n__device__ int force(Body);\nextern __device__ int bias;"),
        ("k.cu", b"#include \"force.cuh\"\n#define N 1\nstatic __device__ int own(int) { return 1000; } const int size = 0;
            __global__ void k(int* v) { *v = force({2}) + own(N) + bias + size; }\nint main() {}"),
        ("force.cu", b"#include \"force.cuh\"\n#ifndef N\n#define N 3\n#endif\n__device__ int bias = 4; const int size = 1;
            static __device__ int own(double) { return 100; }\n__device__ int force(Body b) { return G * N * b.mass + own(size); }"),
    ];
    assert_eq!(
        stored_from(&files, |folder| CompileOptions::new().link(folder.join("force.cu")))?,
        1164
    );
    let link = |folder: &std::path::Path| CompileOptions::new().link(folder.join("other.cu"));
    let main = b"#include \"own.h\"\nstatic __device__ int v = 10; __device__ int o(int) { return 1; } __device__ int f(int);
        __global__ void k(int* out) { *out = f(0) + o(0) + v++; }";
    let other = b"static __device__ int v = 200; __device__ int o(double) { return 2000; } __device__ int f(int a) { return o(a) + v++; }";
    assert_eq!(stored_from(&[("k.cu", main), ("own.h", b""), ("other.cu", other)], link)?, 2211);
    let sharing = b"#include \"own.h\"\n__device__ int f(int) { return ++count; }";
    let sharing: [(_, &[u8]); 3] =
        [("k.cu", main), ("own.h", b"static __device__ int count;"), ("other.cu", sharing)];
    assert_error!(stored_from(&sharing, link), Compile, "`static` `count`");
    assert_error!(
        stored_from(&files, |folder| CompileOptions::new().link(folder.join("gone.cu"))),
        File,
        "gone.cu"
    );
    Ok(())
}

#[test]
fn headers_can_be_given_as_text() -> Outcome {
    let files: [(_, &[u8]); 2] = [
        (
            "k.cu",
            b"#include <lib/a.h>\n#include \"lib/a.h\"\n__global__ void k(int* v) { *v = a + b; }",
        ),
        ("b.h", b"#error"),
    ];
    let options = |b: &'static str| {
        move |_: &_| {
            CompileOptions::new()
                .header("lib/a.h", "#pragma once\n#include \"../b.h\"\nconst int a = 1;")
                .header("b.h", b)
        }
    };
    assert_eq!(
        [
            stored_from(&files, options("const int b = 2;"))?,
            stored_from(&files, options("const int b = 3;"))?
        ],
        [3, 4]
    );
    assert_error!(stored_from(&files, options("\nconst int b = c;")), Compile, "b.h");
    Ok(())
}

#[test]
fn errors_blame_no_header_and_no_template_that_has_no_part_in_them() -> Outcome {
    let session = Session::new()?;
    let mistake = session.compile("#include <cuda_fp8.h>\n#include <cublas_v2.h>\n__global__ void put(int* x) { *x = misspelt; }");
    assert!(
        matches!(&mistake, Err(error @ devsession::Error::Compile { .. }) if !error.to_string().contains(".h>")),
        "{mistake:?}"
    );
    let module =
        session.compile("__device__ int helper();\n__global__ void other() {}\nvoid order() {}")?;
    assert_error!(module.kernel("order"), UnknownKernel, "source.cu:3 is a host function");
    assert_error!(module.kernel("helper"), UnknownKernel, "is a `__device__` function");
    Ok(())
}

#[test]
fn a_process_that_ignores_its_children_is_told_why_it_cannot_compile() {
    in_child(&[], || {
        unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
        assert_error!(
            Session::builder().cpu().compile_cache(None).open()?.compile("__global__ void k() {}"),
            NoCompiler,
            "SIGCHLD"
        );
        Ok(())
    });
}

#[test]
fn a_tensor_map_is_passed_as_its_words() -> Outcome {
    let (session, source) = (
        Session::new()?,
        "#include <cuda.h>\n__global__ void k(char, const __grid_constant__ CUtensorMap map, int* out) { *out = map.opaque[15] + (size_t)&map % 64; }",
    );
    let out = session.zeros::<i32>(1)?;
    unsafe {
        session.launch(
            &kernel(&session, source, "k")?,
            devsession::Grid::new(1, 1),
            (0u8, [7u64; 16], &out),
        )
    }?;
    assert_eq!(session.get(&out, 0)?, 7);
    Ok(())
}
