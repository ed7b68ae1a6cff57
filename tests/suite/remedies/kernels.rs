//! Remedies for sources, names and launches.

use super::advised;
use crate::support::*;
use devsession::{Arg, CompileOptions, Error, Grid, Session};

/// What `k(int*)` stores.
fn value(session: &Session, source: &str, options: CompileOptions) -> devsession::Result<i32> {
    stored(session, &session.compile_with(source, &options)?, "k")
}

fn plain(session: &Session, source: &str) -> devsession::Result<i32> {
    value(session, source, CompileOptions::new())
}

#[test]
fn host_code_is_marked_for_the_device_or_its_value_is_passed() -> Outcome {
    let session = Session::new()?;
    for declaration in ["int seven() { return 7; }", "int seven = 7;"] {
        let call = if declaration.contains('(') { "()" } else { "" };
        let source = |mark| {
            format!("{mark} {declaration} __global__ void k(int* o) {{ *o = seven{call}; }}")
        };
        let marks = advised(plain(&session, &source("")), "mark that ", "pass its value");
        for mark in marks.split('`').skip(1).step_by(2) {
            if !call.is_empty() || !mark.contains("host") {
                assert_eq!(plain(&session, &source(mark))?, 7, "{mark} {declaration}");
            }
        }
    }
    Ok(())
}

#[test]
fn each_overload_that_the_error_lists_is_found_by_that_name() -> Outcome {
    let source =
        "struct P { int x; }; namespace n { enum E { a }; template <class T> struct W { T t; };
        __global__ void k() {}
        __global__ void k(const float* __restrict__, unsigned) {}
        __global__ void k(P, E, long long, W<unsigned char>*) {}
        __global__ void k(int (*)[4], size_t, volatile short**) {} }";
    let module = Session::new().and_then(|session| Ok((session.compile(source)?, session)))?;
    let Err(Error::AmbiguousKernel { overloads, .. }) = module.0.kernel("n::k") else {
        panic!("the name is not ambiguous");
    };
    assert_eq!(overloads.len(), 4);
    overloads.iter().try_for_each(|name| module.0.kernel(name).map(drop))?;
    Ok(())
}

#[test]
fn the_instance_that_the_error_names_is_compiled_and_found() -> Outcome {
    let session = Session::new()?;
    let source = "namespace n { template <class T, int N> __global__ void k(int* o) { *o = sizeof(T) * N; } }";
    let module = session.compile(source)?;
    assert_error!(module.kernel("n::k"), UnknownKernel, "instance(\"n::k<...>\")");
    let name = " n::k<unsigned short, 3>";
    let options = CompileOptions::new().instance(advised(module.kernel(name), "(\"", "\")"));
    assert_eq!(stored(&session, &session.compile_with(source, &options)?, name)?, 6);
    Ok(())
}

#[test]
fn a_missing_header_and_a_librarys_version_are_given_as_options() -> Outcome {
    let (session, folder) = (Session::new()?, tempfile::tempdir()?);
    std::fs::write(folder.path().join("mine.h"), "#define MINE 3")?;
    let source = "#include \"mine.h\"\n#include <cublas_v2.h>
        #if CUBLAS_VER_MAJOR >= 12
        __global__ void k(int* o) { *o = MINE; }
        #endif";
    assert_error!(plain(&session, source), Compile, "`CompileOptions::include_dir`");
    let options = CompileOptions::new().include_dir(folder.path());
    assert_error!(value(&session, source, options.clone()), Compile, "`CompileOptions::define`");
    assert_eq!(value(&session, source, options.define("CUBLAS_VER_MAJOR", 12))?, 3);
    Ok(())
}

#[test]
fn a_refused_flag_is_written_as_the_error_says() -> Outcome {
    let session = Session::new()?;
    let source = "#ifdef GONE\n#error still there\n#endif\n__global__ void k(int* o) { *o = 1; }";
    let defined = CompileOptions::new().define("GONE", 1);
    assert_error!(value(&session, source, defined.clone().flag("-UGONE")), Invalid, "`#undef`");
    assert_eq!(value(&session, &format!("#undef GONE\n{source}"), defined)?, 1);

    let apart = CompileOptions::new().flag("--ftz").flag("true");
    assert_error!(value(&session, source, apart), Invalid, "`--name=value`");
    assert_eq!(value(&session, source, CompileOptions::new().flag("--ftz=true"))?, 1);
    Ok(())
}

#[test]
fn what_the_cpu_backend_lacks_is_left_out_by_its_macro() -> Outcome {
    let session = Session::cpu()?;
    for (outside, inside) in [
        ("", "*o = tex1Dfetch<int>(0, 0);"),
        ("#include <curand_kernel.h>", "curandState s; curand_init(1, 0, 0, &s);"),
        ("", "asm(\"mov.u32 %0, %%smid;\" : \"=r\"(*o));"),
    ] {
        let source = |guard: &str| {
            format!(
                "{outside}\n__global__ void k(int* o) {{ *o = 1;\n{guard}\n{inside}\n#endif\n}}"
            )
        };
        let guard = advised(plain(&session, &source("#if 1")), "use a GPU, or `", "`");
        assert_eq!(plain(&session, &source(&guard))?, 1, "{inside}");
    }
    Ok(())
}

#[test]
fn too_much_shared_memory_is_asked_for_at_the_launch() -> Outcome {
    let session = Session::new()?;
    let source = |declaration| {
        format!(
            "__global__ void k(int* o) {{ {declaration}; s[19999 - *o] = 4; __syncthreads(); *o = s[19999]; }}"
        )
    };
    let refused = Session::cpu()?.compile(&source("__shared__ int s[20000]"));
    assert_error!(refused, Compile, "`extern __shared__` and `Grid::shared_bytes`");
    let (kernel, out) =
        (kernel(&session, &source("extern __shared__ int s[]"), "k")?, session.zeros::<i32>(1)?);
    unsafe { session.launch(&kernel, Grid::new(1, 1).shared_bytes(80_000), (&out,)) }?;
    assert_eq!(session.get(&out, 0)?, 4);
    Ok(())
}

#[test]
fn a_grid_with_a_barrier_is_taken_from_resident_grid() -> Outcome {
    let source = "#include <cooperative_groups.h>
        __global__ void k(int* o) { cooperative_groups::this_grid().sync(); *o = gridDim.x; }";
    let session = Session::new()?;
    let (kernel, out) = (kernel(&session, source, "k")?, session.zeros::<i32>(1)?);
    let launch = |grid| unsafe { session.launch(&kernel, grid, (&out,)) };
    assert_error!(launch(Grid::new(1 << 20, 32)), BadGrid, "`Kernel::resident_grid`");
    let grid = kernel.resident_grid(Some(32), 0)?;
    launch(grid)?;
    assert_eq!(session.get(&out, 0)? as usize, grid.blocks());
    Ok(())
}

#[test]
fn a_constant_is_made_writable_copied_or_passed_as_read_only() -> Outcome {
    let session = Session::new()?;
    let source = |qualifier| {
        format!(
            "__device__ {qualifier} int table[1] = {{5}}; __global__ void k(int* o, int* from) {{ *o = *from + table[*o]; }}"
        )
    };
    let (module, out) = (session.compile(&source("const"))?, session.zeros::<i32>(1)?);
    let table = module.symbol::<i32>("table")?;
    let launch =
        |from| unsafe { session.launch(&module.kernel("k")?, Grid::new(1, 1), (&out, from)) };
    assert_error!(launch(Arg::new(&table)), ReadOnly, "`const`", "a copy", "`Arg::read_only`");
    launch(Arg::read_only(table))?;
    assert_eq!(session.get(&out, 0)?, 10);

    session.copy(&out, table)?;
    assert_eq!(session.get(&out, 0)?, 5);
    let writable = session.compile(&source(""))?;
    session.set(writable.symbol::<i32>("table")?, 0, 6)?;
    Ok(())
}

#[test]
fn source_that_was_given_to_load_compiles() -> Outcome {
    let (session, source) = (Session::new()?, "__global__ void k(int* o) { *o = 2; }");
    let message = session.load(source).map(drop).unwrap_err().to_string();
    assert!(message.contains("`compile`"), "{message}");
    assert_eq!(plain(&session, source)?, 2);
    Ok(())
}
