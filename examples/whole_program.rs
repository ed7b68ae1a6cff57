//! Runs the two wrappers' kernels out of `whole_program.cu`, an ordinary CUDA program with its own
//! launchers and `main`, on a GPU if there is one.
//!
//! `cargo run --release --example whole_program -- [FILE]`

use devsession::{CompileOptions, Result, Session};

fn main() -> Result<()> {
    let session = Session::builder().gpu_or_cpu().open()?;
    let module = match std::env::args_os().nth(1) {
        Some(path) => session.compile_file(path, &CompileOptions::new())?,
        None => session.compile(include_str!("whole_program.cu"))?,
    };
    println!("{module:?} on {}", session.device());

    let data = session.upload(&[0; 10])?;
    // The template's instance is found because the file's own launcher names it.
    for name in ["add5", "multiply<5>"] {
        let kernel = module.kernel(name)?;
        // SAFETY: both kernels change `len` values and touch nothing else.
        unsafe { session.launch(&kernel, kernel.covering_grid(data.len())?, (&data, data.len())) }?;
    }
    let output = session.download(&data)?;
    assert_eq!(output, [25; 10]);
    println!("{output:?}");
    session.close()
}
