//! Every call gives the same on both backends: the same types, the same special values, and the
//! same bits unless the GPU only approximates the function. One NaN counts as another.

use super::definitions::words;
use super::evaluate::{Column, evaluate};
use super::inputs::{EACH, LETTERS, THREADS, input, real, show};
use crate::support::{printed, this_test};
use devsession::Session;
use std::process::{Command, Stdio};

/// Two results agree if they are within `steps` values of their type, or else within a distance,
/// which is given for floats and for doubles.
#[derive(Clone, Copy, Default)]
struct Tolerance {
    steps: u64,
    distances: [f64; 2],
}

/// The functions that a GPU approximates, without the suffix `f`. All others are exact.
const APPROXIMATE: [(&str, u64, [f64; 2]); 7] = [
    ("htanh_approx h2tanh_approx", 1, [0.0; 2]),
    (
        "acos acosh asin asinh atan atan2 atanh cbrt cos cosh cospi erf exp exp10 exp2 expm1 hypot \
         log log10 log1p log2 norm norm3d norm4d pow rcbrt rhypot rnorm rnorm3d rnorm4d rsqrt sin \
         sincos sincospi sinh sinpi tan tanh __exp __exp10 __fdivide",
        4,
        [0.0; 2],
    ),
    (
        "cyl_bessel_i0 cyl_bessel_i1 erfc erfcinv erfcx erfinv normcdf normcdfinv tgamma",
        10,
        [0.0; 2],
    ),
    ("lgamma", 10, [1e-6, 2e-15]),
    ("j0 j1 y0 y1", 10, [2e-6, 5e-12]),
    ("__cos __log __log10 __log2 __sin __sincos __tan", 4, [5e-7, 0.0]),
    ("__pow __tanh", 256, [0.0; 2]),
];

fn tolerance(call: &str) -> Tolerance {
    let is_called =
        |name| words(call).any(|word| word == name || word.strip_suffix('f') == Some(name));
    let found = APPROXIMATE.iter().rfind(|(names, ..)| names.split_whitespace().any(is_called));
    found.map(|&(_, steps, distances)| Tolerance { steps, distances }).unwrap_or_default()
}

/// Infinity is the value after the largest, so an approximate result may overflow a little early.
fn agree(letter: char, cpu: u64, gpu: u64, tolerance: Tolerance) -> bool {
    let (Some(ours), Some(theirs)) = (real(letter, cpu), real(letter, gpu)) else {
        return cpu == gpu;
    };
    if ours.is_nan() || theirs.is_nan() || ours == 0.0 && theirs == 0.0 {
        return cpu == gpu || ours.is_nan() && theirs.is_nan();
    }
    let distance = tolerance.distances[usize::from(letter == 'd')];
    cpu.abs_diff(gpu) <= tolerance.steps || (ours - theirs).abs() <= distance
}

fn arguments(call: &str, thread: usize) -> String {
    let all = LETTERS.into_iter().flat_map(|letter| (0..EACH).map(move |index| (letter, index)));
    let named = all.map(|(letter, index)| (format!("{letter}{index}"), letter, index));
    let used = named.filter(|(name, ..)| words(call).any(|word| word == name));
    used.map(|(name, letter, index)| {
        format!(", {name} = {}", show(letter, input(thread, letter, index)))
    })
    .collect()
}

fn difference(call: &str, cpu: &[Column], gpu: &[Column]) -> Option<String> {
    let kinds = |columns: &[Column]| columns.iter().map(|column| column.kind).collect::<Vec<_>>();
    if kinds(cpu) != kinds(gpu) {
        return Some(format!("{call} has types {:x?}, on the GPU {:x?}", kinds(cpu), kinds(gpu)));
    }
    let tolerance = tolerance(call);
    cpu.iter().zip(gpu).enumerate().find_map(|(index, (cpu, gpu))| {
        let letter = char::from(cpu.kind as u8);
        let mut wrong =
            (0..THREADS).filter(|&t| !agree(letter, cpu.bits[t], gpu.bits[t], tolerance));
        let t = wrong.next()?;
        Some(format!(
            "{call}: result {index} is {}, on the GPU {}, for t = {t}{}, and {} more differ",
            show(letter, cpu.bits[t]),
            show(letter, gpu.bits[t]),
            arguments(call, t),
            wrong.count()
        ))
    })
}

fn differences(calls: &[String]) -> devsession::Result<Vec<String>> {
    let cpu = evaluate(&Session::cpu()?, calls)?;
    let gpu = evaluate(&Session::cuda(0)?, calls)?;
    let results = calls.iter().zip(cpu.iter().zip(&gpu));
    Ok(results.filter_map(|(call, (cpu, gpu))| difference(call, cpu, gpu)).collect())
}

gpu_tests! {
    /// Compiling takes nearly all of the time, and NVRTC compiles one source at a time. So each
    /// share of the calls has a process of its own.
    fn every_function_gives_what_the_gpu_gives() -> Outcome {
        const SHARE: &str = "DEVSESSION_TEST_SHARE";
        const SHARES: usize = 12;
        if let Ok(share) = std::env::var(SHARE) {
            let calls = super::calls::all()?.into_iter().skip(share.parse()?).step_by(SHARES);
            let found = differences(&calls.collect::<Vec<_>>())?;
            assert!(found.is_empty(), "{}", found.join("\n"));
            return Ok(());
        }
        let mut child = this_test(Command::new(std::env::current_exe()?));
        child.stdout(Stdio::piped()).stderr(Stdio::piped());
        let children: Vec<_> = (0..SHARES).map(|share| child.env(SHARE, share.to_string()).spawn()).collect();
        let mut failures = String::new();
        for child in children {
            let printed = printed(&child?.wait_with_output()?);
            if !printed.contains("1 passed") {
                failures += &printed;
            }
        }
        assert!(failures.is_empty(), "{failures}");
        Ok(())
    }
}
