//! Runs the generator of typed kernels as a `build.rs` would, each time in a process of its own.

use crate::support::*;
use devsession::CompileOptions;
use devsession::build::Kernels;
use std::collections::BTreeSet;
use std::path::Path;

#[path = "../typed/build.rs"]
mod fixture;

/// Runs `build` in a new folder that has these files. In the parent, returns what it printed.
fn in_crate(files: &[(&str, &[u8])], build: impl FnOnce() -> Outcome) -> Option<String> {
    in_child(&[("OUT_DIR", "out")], || {
        let folder = tempfile::tempdir()?;
        std::env::set_current_dir(&folder)?;
        for (name, text) in files {
            std::fs::create_dir_all(folder.path().join(name).parent().unwrap())?;
            std::fs::write(name, text)?;
        }
        build()
    })
}

fn generated(name: &str) -> String {
    std::fs::read_to_string(format!("out/devsession/{name}.rs")).unwrap()
}

#[test]
fn a_mistake_fails_the_build_with_its_file_and_line() {
    let files: [(_, &[u8]); 4] = [
        ("typo.cu", b"#include \"lib/typo.cuh\"\n__global__ void k(int* out) { *out = f(); }"),
        ("lib/typo.cuh", b"\n\n__device__ int f() { return nothing; }"),
        ("host.cu", b"int f() { return 1; }\n__global__ void k(int* out) { *out = f(); }"),
        ("fine.cu", b"__global__ void k() {}"),
    ];
    in_crate(&files, || {
        let log = Kernels::new("typo.cu").generate().unwrap_err().to_string();
        assert!(log.contains("lib/typo.cuh:3") || log.contains("lib/typo.cuh(3)"), "{log}");
        assert_error!(
            Kernels::new("host.cu").architecture("compute_80").generate(),
            HostCode,
            "host.cu:2"
        );
        assert_error!(Kernels::new("absent.cu").generate(), File, "absent.cu");
        assert_error!(
            Kernels::new("fine.cu").name("a").architecture("90").generate(),
            Invalid,
            "sm_90"
        );
        Kernels::new("fine.cu").generate()?;
        assert_error!(Kernels::new("lib/fine.cu").generate(), Invalid, "both become `fine`");
        Ok(())
    });
}

#[test]
fn cargo_watches_the_files_that_are_used_and_no_others() {
    let files: [(_, &[u8]); 7] = [
        ("out/made.h", b""),
        ("out/devsession/stale.rs", b""),
        ("a.cu", b"#include \"out/made.h\"\n#include <cstdio>\n#include <b.h>\n#ifdef NEVER\n#include \"c.h\"\n#include \"absent.h\"\n#endif"),
        ("lib/b.h", b"// #include \"unused.h\""),
        ("lib/unused.h", b""),
        ("c.h", b""),
        ("linked.cu", b""),
    ];
    let options = CompileOptions::new().include_dir("lib").link("linked.cu");
    let printed = in_crate(&files, || {
        Kernels::new("a.cu").options(options).generate()?;
        assert!(!Path::new("out/devsession/stale.rs").exists());
        Ok(())
    });
    if let Some(printed) = printed {
        let watched = printed.lines().filter_map(|line| line.split_once("rerun-if-changed="));
        let names: BTreeSet<_> = watched.filter_map(|(_, path)| path.rsplit('/').next()).collect();
        assert_eq!(Vec::from_iter(names), ["a.cu", "b.h", "c.h", "linked.cu"]);
    }
}

#[test]
fn comments_and_names_are_kept_however_the_file_was_saved() {
    let source = "// Licence.\n\nint before; // Not its own.\n/**\n * Größe of *all*.\n *\n * More.\n */\n\
        template <class T>\n__global__ void k(T* values, int count) {}\ntemplate __global__ void k(int*, int);\n\
        struct S {\n  // Above.\n  int a;\n  int b; ///< Beside.\n  int c;\n};\n__global__ void l(S s) {}\n";
    let windows = format!("\u{feff}{}", source.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files =
        [("a/k.cu", source.as_bytes()), ("b c/k.cu", windows.as_bytes()), ("2-ü.cu", &wide)];
    in_crate(&files, || {
        Kernels::new("a/k.cu").generate()?;
        Kernels::new("b c/k.cu").name("mod").generate()?;
        Kernels::new("2-ü.cu").generate()?;
        for text in ["k", "mod_", "_2_ü"].map(generated) {
            let docs = text
                .lines()
                .filter_map(|line| line.trim().strip_prefix("#[doc = \" ")?.strip_suffix("\"]"));
            let own = ["Größe of \\\\*all\\\\*.", "", "More."];
            assert_eq!(docs.collect::<Vec<_>>(), [&own[..], &own, &["Above.", "Beside."]].concat());
            assert!(
                text.contains(
                    "values: impl ds::Writable<Of = T>,\n        count: impl ds::Integer,"
                ),
                "{text}"
            );
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs the libraries in DEVSESSION_TEST_NVRTC, separated by `:`"]
fn every_nvrtc_gives_the_modules_that_the_cpu_compiler_does() -> Outcome {
    let (libraries, mut all) = (std::env::var("DEVSESSION_TEST_NVRTC")?, vec![]);
    for library in std::iter::once("/nowhere").chain(libraries.split(':')) {
        let out = tempfile::tempdir()?;
        let environment =
            [("OUT_DIR", out.path().to_str().unwrap()), ("DEVSESSION_NVRTC", library)];
        let build =
            || Ok(std::env::set_current_dir(Path::new("tests/typed")).map(|()| fixture::main())??);
        let Some(printed) = in_child(&environment, build) else { return Ok(()) };
        assert_eq!(printed.contains("only as source"), all.is_empty(), "{printed}");
        let mut lines = vec![];
        for name in ["headers", "layouts", "names", "parameters", "templates", "twenty", "wrappers"]
        {
            let text = std::fs::read_to_string(out.path().join(format!("devsession/{name}.rs")))?;
            assert_eq!(text.contains("include_bytes!"), !all.is_empty());
            lines.extend(text.lines().filter(|line| !line.contains("::Code {")).map(String::from));
        }
        all.push(lines);
        assert_eq!(all.first(), all.last(), "{library}");
    }
    Ok(())
}
