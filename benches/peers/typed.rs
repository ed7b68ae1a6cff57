//! Kernels that were generated at build time: a launch, and a program's first.

use crate::race::{Clock, Outcome, Race};
use crate::rig::check;
use devsession::{CompileOptions, DevicePtr, Grid, Handle, Session};
use std::process::Command;
use std::time::Instant;
use typed_kernels::twenty::Twenty;
use typed_kernels::wrappers::Wrappers;

/// Tells a child of this group to time a first launch: of embedded code if it is 1, and else of new source.
const SEED: &str = "DEVSESSION_BENCH_SEED";
const LAUNCHES: usize = 2000;

fn first_launch(session: &Session, mark: Handle<u32>, seed: u32) -> Outcome {
    let (grid, rows) = (Grid::new(1, 32), DevicePtr::<f32>::NULL);
    if seed == 1 {
        let kernels = Twenty::load(session)?;
        unsafe { kernels.k19(session, grid, mark, rows, 0) }?;
        return check(session.get(mark, 0)? == seed);
    }
    let source = include_str!("../../tests/typed/kernels/twenty.cu");
    let module =
        session.compile_with(source, &CompileOptions::new().define("SEED", format!("{seed}u")))?;
    unsafe { session.launch(&module.kernel("k19")?, grid, (mark, rows, 0)) }?;
    check(session.get(mark, 0)? == seed)
}

pub fn run() -> Outcome {
    let session = Session::cuda(0)?;
    if let Ok(seed) = std::env::var(SEED) {
        let (mark, start) = (session.zeros(1)?, Instant::now());
        first_launch(&session, mark.handle(), seed.parse()?)?;
        println!("{}", start.elapsed().as_secs_f64());
        return Ok(());
    }

    let (kernels, grid) = (Wrappers::load(&session)?, Grid::new(1, 1));
    let add5 = kernels.module().kernel("add5")?;
    let launches = |clock: &mut Clock, is_typed: bool| {
        let mut data = session.zeros(1)?;
        clock.time(|| {
            for _ in 0..LAUNCHES {
                match is_typed {
                    true => unsafe { kernels.add5(&session, grid, &mut data, 1usize) },
                    false => unsafe { session.launch(&add5, grid, (&data, 1usize)) },
                }?;
            }
            Ok(session.synchronize()?)
        })?;
        check(session.get(&data, 0)? == 5 * LAUNCHES as i32)
    };
    Race::new("A typed launch", |clock| launches(clock, true))
        .beside("devsession's launch", 1.0, |clock| launches(clock, false))
        .repeats(LAUNCHES)
        .run(101)?;

    let in_new_process = |clock: &mut Clock, seed: u32| {
        let mut child = Command::new(std::env::current_exe()?);
        child.args(["--child", "typed"]).env(SEED, seed.to_string());
        child.env("DEVSESSION_CACHE", "off").env("CUDA_CACHE_DISABLE", "1");
        child.envs((seed == 1).then_some(("DEVSESSION_NVRTC", "/nowhere")));
        let seconds = String::from_utf8(child.output()?.stdout)?.trim().parse()?;
        clock.add(seconds, seconds);
        Ok(())
    };
    Race::new(
        "Loading 20 typed kernels and the first launch, with no cache and no NVRTC",
        |clock| in_new_process(clock, 1),
    )
    .beside("devsession, a cold compile", 30.0, |clock| in_new_process(clock, fastrand::u32(2..)))
    .run(5)
    .map(drop)
}
