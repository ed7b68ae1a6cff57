//! Runs the system's C++ compiler on CUDA source, in a private folder and without a shell.

use super::object_file;
use crate::source::image::Image;
use crate::source::{Source, TEXT_NAME, diagnosis, headers, survey};
use crate::{Error, Result};
use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// Kernels alias freely and let signed integers wrap; they have no exceptions and no system headers.
const COMMON: &str = "-std=gnu++17 -w -fPIC -pipe -nostdinc -DDEVSESSION_CPU -fno-exceptions -fno-rtti \
    -fno-threadsafe-statics -fno-strict-aliasing -fwrapv -fcheck-new -ffp-contract=off -fno-math-errno -fsigned-char";
const FIRST_PASS: &str = "-DDEVSESSION_SURVEY -O0 -c -ffunction-sections -fdata-sections";
/// Hidden visibility keeps templates' statics from being shared between modules.
const SECOND_PASS: &str =
    "-O2 -shared -fvisibility=hidden -nodefaultlibs -Wl,-z,defs,-Bsymbolic -lm -lc -lgcc";

/// Signs in the compiler's log of what only a GPU can run.
const GPU_ONLY: [(&[&str], &str); 4] = [
    (&["Assembler messages", "in 'asm'", "in asm", "<inline asm>"], "inline PTX"),
    (&["cooperative_groups"], "cooperative groups"),
    (
        &["tex1D", "tex2D", "tex3D", "cudaTextureObject_t", "cudaSurfaceObject_t"],
        "textures and surfaces",
    ),
    (
        &["mma.h", "cuda_bf16.h", "cuda_fp8.h", "half2", "curand", "<cub/", "<cuda/", "<thrust/"],
        "the toolkit's libraries",
    ),
];

pub(super) fn compile(source: &Source) -> Result<Image> {
    let folder = tempfile::Builder::new().prefix("devsession-").tempdir();
    let folder = folder.map_err(|error| Error::file(std::env::temp_dir(), error))?;
    let folder = folder.path();
    for (name, text) in headers::for_cpu() {
        write(&folder.join("include").join(name), text)?;
    }
    // The compiler quotes lines from the file that `#line` names.
    write(&folder.join(TEXT_NAME), &source.text)?;

    let found = object_file::survey(source, &run(source, folder, "", FIRST_PASS)?)?;
    survey::complete(source, found.image, |image, probes| {
        let appendix = format!("{probes}{}", exports(image, &found.dynamic_shared));
        image.code = run(source, folder, &appendix, SECOND_PASS)?;
        image.has_hidden_variables = object_file::has_hidden_variables(image)?;
        object_file::symbols(&image.code)
    })
}

/// The table that `program::load` reads, and the definitions of `extern __shared__` arrays.
fn exports(image: &Image, dynamic_shared: &[String]) -> String {
    let mut text = String::new();
    for symbol in dynamic_shared {
        _ = writeln!(text, "asm(\".set {symbol}, devsession_shared\");");
    }
    text += "struct devsession_export { const volatile void* devsession_address; size_t devsession_bytes; };\n\
             extern \"C\" __attribute__((visibility(\"default\"))) const devsession_export devsession_exports[] = {\n";
    for kernel in &image.kernels {
        _ = writeln!(text, "{{(void*)&devsession_entry<&::{}>, 0}},", kernel.name);
    }
    for variable in &image.variables {
        _ = writeln!(text, "{{__builtin_addressof(::{0}), sizeof(::{0})}},", variable.name);
    }
    text + "{nullptr, 0}};\n"
}

fn run(source: &Source, folder: &Path, appendix: &str, pass: &str) -> Result<Vec<u8>> {
    let (input, output) = (folder.join("unit.cpp"), folder.join("unit.out"));
    write(&input, &source.unit(appendix))?;
    let compiler =
        std::env::var_os("CXX").filter(|name| !name.is_empty()).unwrap_or(OsString::from("c++"));
    let mut command = Command::new(&compiler);
    if source.name == TEXT_NAME {
        command.current_dir(folder);
    }
    for include in source.options.include_dirs.iter().chain([&folder.join("include")]) {
        command.arg("-I").arg(include);
    }
    command
        .arg(&input)
        .arg("-o")
        .arg(&output)
        .args(COMMON.split_whitespace())
        .args(pass.split_whitespace());
    let result = command.env("LC_ALL", "C").stdin(Stdio::null()).output().map_err(|error| {
        Error::NoCompiler {
            compiler: compiler.to_string_lossy().into_owned(),
            reason: error.to_string(),
        }
    })?;
    if result.status.success() {
        return std::fs::read(&output).map_err(|error| Error::file(output, error));
    }

    let log = String::from_utf8_lossy(&result.stderr);
    let gpu_only = GPU_ONLY.iter().find(|(signs, _)| signs.iter().any(|sign| log.contains(sign)));
    Err(match (diagnosis::refusal(source, &log), gpu_only) {
        (Error::Compile { log, .. }, Some((_, what))) => Error::Unsupported {
            what: "this source",
            reason: format!(
                "the CPU backend can't run {what}; use a GPU, or `#ifndef DEVSESSION_CPU`\n{log}"
            ),
        },
        (refusal, _) => refusal,
    })
}

fn write(path: &Path, text: &str) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created.and_then(|()| std::fs::write(path, text)).map_err(|error| Error::file(path, error))
}
