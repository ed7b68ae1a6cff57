//! Runs the system's C++ compiler on CUDA source, in a private folder and without a shell.

use super::object_file;
use crate::source::Source;
use crate::source::build::{Compiler, build};
use crate::source::cache::Output;
use crate::source::extract::Unit;
use crate::source::headers;
use crate::source::image::Image;
use crate::source::input::TEXT_NAME;
use crate::source::target::Target;
use crate::{Error, Result};
use std::ffi::OsString;
use std::fmt::Write;
use std::path::Path;
use std::process::{Command, Stdio};

/// The compute capability and the CUDA version that the source sees in its macros.
const CAPABILITY: u32 = 75;
const CUDA_VERSION: (u32, u32) = (13, 0);

/// Kernels alias freely and let signed integers wrap; they have no exceptions, no arrays of variable
/// length and no system headers.
/// Hidden visibility keeps templates' statics from being shared between modules.
const COMPILE: &str = "-c -O2 -Werror=vla -Wno-narrowing -fPIC -pipe -nostdinc -DDEVSESSION_CPU -fno-exceptions -fno-rtti \
    -fno-threadsafe-statics -fno-strict-aliasing -fwrapv -fcheck-new -ffp-contract=off -fno-math-errno \
    -fsigned-char -fvisibility=hidden -ffunction-sections -fdata-sections \
    -fsanitize=integer-divide-by-zero,signed-integer-overflow,return";
/// Extra sanitizers for the checking modes. `kernels/support/cpu/checks.h` has all sanitizers' handlers.
const CHECKING: &str = "-fsanitize=shift-exponent,float-cast-overflow";
/// Unused sections are dropped, so that a function that no kernel reaches may call an undefined one.
const LINK: &str =
    "-shared -nodefaultlibs -Wl,--gc-sections,-z,defs,-z,noexecstack,-Bsymbolic -lm -lc -lgcc";

struct Cpu<'a> {
    source: &'a Source,
    target: Target,
    options: String,
}

pub(super) fn compile(source: &Source) -> Result<Image> {
    let capability =
        source.options.chosen_architecture()?.map_or(CAPABILITY, |chosen| chosen.capability);
    // Our own headers need C++17.
    let (standard, checking) =
        (source.options.standard_year().max(17), if source.checking { CHECKING } else { "" });
    let options =
        format!("{COMPILE} {checking} -std=gnu++{standard} -D__CUDA_ARCH__={capability}0");
    let target = Target { is_gpu: false, capability, version: CUDA_VERSION, toolkit: vec![] };
    build(source, &Cpu { source, target, options })
}

impl Compiler for Cpu<'_> {
    fn target(&self) -> &Target {
        &self.target
    }

    fn settings(&self) -> String {
        format!("{} {LINK}", self.options)
    }

    fn identity(&self, _: &Unit) -> Result<String> {
        let version = run(|command| command.arg("--version"))?.stdout;
        let ours: String = headers::for_cpu().flat_map(|(name, text)| [name, text]).collect();
        let shared = super::program::MAX_SHARED;
        Ok(format!(
            "{} {} {shared} {ours}",
            std::env::consts::ARCH,
            String::from_utf8_lossy(&version)
        ))
    }

    fn run(&self, unit: &Unit) -> Result<Output> {
        let folder = tempfile::Builder::new().prefix("devsession-").tempdir();
        let folder = folder.map_err(|error| Error::file(std::env::temp_dir(), error))?;
        let [include, input, object, shared, library] =
            ["include", "unit.cpp", "unit.o", "shared.s", "unit.so"]
                .map(|name| folder.path().join(name));
        for (name, text) in headers::for_cpu() {
            write(&include.join(name), text)?;
        }
        write(&input, &unit.text)?;
        // The compiler quotes lines from the file that `#line` names.
        write(&folder.path().join(TEXT_NAME), &self.source.text)?;
        let home = if self.source.path.is_some() { Path::new(".") } else { folder.path() };
        let read = |path: &Path| std::fs::read(path).map_err(|error| Error::file(path, error));

        let compiled = run(|command| {
            command
                .current_dir(home)
                .arg("-I")
                .args([&include, &input])
                .arg("-o")
                .arg(&object)
                .args(self.options.split_whitespace())
        })?;
        if !compiled.status.success() {
            return Ok(refused(&compiled));
        }
        let code = read(&object)?;
        let arrays = object_file::dynamic_shared(&code)?;
        write(&shared, &define_shared(&arrays))?;
        let inputs = [&object].into_iter().chain((!arrays.is_empty()).then_some(&shared));
        let linked = run(|command| {
            command.args(inputs).arg("-o").arg(&library).args(LINK.split_whitespace())
        })?;
        Ok(if linked.status.success() {
            Output::Built(vec![code, read(&library)?])
        } else {
            refused(&linked)
        })
    }

    fn image(&self, unit: &Unit, parts: &[Vec<u8>]) -> Result<Image> {
        let [object, library] = parts else {
            return Err(Error::bad_image("the compiler's output is incomplete"));
        };
        let image = object_file::describe(self.source, unit, object)?;
        Ok(Image { code: library.clone(), warnings: unit.warnings.clone(), ..image })
    }
}

/// Assembly that puts every `extern __shared__` array at the start of one thread-local area.
fn define_shared(symbols: &[String]) -> String {
    let mut text = String::from(".section .tbss,\"awT\",%nobits\n.balign 1024\n");
    for symbol in symbols {
        _ = writeln!(text, ".globl {symbol}\n.hidden {symbol}\n{symbol}:");
    }
    text + &format!(".zero {}\n", super::program::MAX_SHARED)
}

fn run(arguments: impl FnOnce(&mut Command) -> &mut Command) -> Result<std::process::Output> {
    let compiler =
        std::env::var_os("CXX").filter(|name| !name.is_empty()).unwrap_or(OsString::from("c++"));
    let output =
        arguments(&mut Command::new(&compiler)).env("LC_ALL", "C").stdin(Stdio::null()).output();
    output.map_err(|error| Error::NoCompiler {
        compiler: compiler.to_string_lossy().into_owned(),
        reason: error.to_string(),
    })
}

fn refused(output: &std::process::Output) -> Output {
    Output::Refused(String::from_utf8_lossy(&output.stderr).into_owned())
}

fn write(path: &Path, text: &str) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created.and_then(|()| std::fs::write(path, text)).map_err(|error| Error::file(path, error))
}
