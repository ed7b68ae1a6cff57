//! Times contenders in turn, and reports each result as one line of JSON.

use serde_json::json;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Barrier;
use std::time::{Duration, Instant};

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The CPU time of all of the process's threads.
pub fn cpu_time() -> Duration {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

/// One contender's samples, in seconds. Whatever it does outside `time` is not counted.
#[derive(Default)]
pub struct Clock {
    wall: Vec<f64>,
    cpu: Vec<f64>,
}

impl Clock {
    pub fn time<T>(&mut self, work: impl FnOnce() -> Outcome<T>) -> Outcome<T> {
        let (cpu, wall) = (cpu_time(), Instant::now());
        let result = work()?;
        self.add(wall.elapsed().as_secs_f64(), (cpu_time() - cpu).as_secs_f64());
        Ok(result)
    }

    /// Times `work` on `threads` threads at once, each of which gets its index.
    pub fn time_threads(&mut self, threads: usize, work: &(dyn Fn(usize) + Sync)) -> Outcome {
        let (start, end) = (&Barrier::new(threads + 1), &Barrier::new(threads + 1));
        std::thread::scope(|scope| {
            for thread in 0..threads {
                scope.spawn(move || {
                    start.wait();
                    // A thread that panics must still reach the barrier, or the others would wait for ever.
                    let outcome = catch_unwind(AssertUnwindSafe(|| work(thread)));
                    end.wait();
                    outcome.unwrap_or_else(|panic| resume_unwind(panic))
                });
            }
            self.time(|| {
                start.wait();
                end.wait();
                Ok(())
            })
        })
    }

    pub fn add(&mut self, wall: f64, cpu: f64) {
        self.wall.push(wall);
        self.cpu.push(cpu);
    }
}

fn quartiles(samples: &mut [f64]) -> [f64; 3] {
    samples.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| samples[(samples.len() - 1) * quarter / 4])
}

struct Contender<'a> {
    name: &'a str,
    /// How many times as fast as this one the first contender should be.
    target: Option<f64>,
    run: Box<dyn FnMut(&mut Clock) -> Outcome + 'a>,
    clock: Clock,
}

#[must_use]
pub struct Race<'a> {
    work: String,
    bytes: Option<usize>,
    repeats: usize,
    by_mean: bool,
    contenders: Vec<Contender<'a>>,
}

impl<'a> Race<'a> {
    pub fn new(work: impl Into<String>, ours: impl FnMut(&mut Clock) -> Outcome + 'a) -> Self {
        Self { work: work.into(), bytes: None, repeats: 1, by_mean: false, contenders: vec![] }
            .beside("devsession", None, ours)
    }

    /// Each sample does the work this many times.
    pub fn repeats(self, repeats: usize) -> Self {
        Self { repeats, ..self }
    }

    /// Goes by the mean, where rare stalls are what is measured.
    pub fn by_mean(self) -> Self {
        Self { by_mean: true, ..self }
    }

    /// The work moves this many bytes.
    pub fn bytes(self, bytes: usize) -> Self {
        Self { bytes: Some(bytes), ..self }
    }

    pub fn beside(
        mut self,
        name: &'a str,
        target: impl Into<Option<f64>>,
        run: impl FnMut(&mut Clock) -> Outcome + 'a,
    ) -> Self {
        self.contenders.push(Contender {
            name,
            target: target.into(),
            run: Box::new(run),
            clock: Clock::default(),
        });
        self
    }

    /// Runs a round to warm up, then `rounds` in which the contenders take turns to go first.
    /// Returns their times in seconds.
    pub fn run(mut self, rounds: usize) -> Outcome<Vec<f64>> {
        let count = self.contenders.len();
        for contender in &mut self.contenders {
            (contender.run)(&mut Clock::default())?;
        }
        for turn in 0..rounds * count {
            let contender = &mut self.contenders[(turn + turn / count) % count];
            (contender.run)(&mut contender.clock)?;
        }
        let (mut times, mut reports, repeats) = (vec![], vec![], self.repeats as f64);
        for Contender { name, target, mut clock, .. } in self.contenders {
            let ([low, median, high], [_, cpu, _]) =
                (quartiles(&mut clock.wall), quartiles(&mut clock.cpu));
            let mean = clock.wall.iter().sum::<f64>() / clock.wall.len() as f64;
            let time = if self.by_mean { mean } else { median };
            times.push(time / repeats);
            let ratio = time / repeats / times[0];
            reports.push(json!({
                "name": name,
                "time_s": time / repeats,
                "spread": (high - low) / median,
                "cpu_s": cpu / repeats,
                "gb_per_s": self.bytes.map(|bytes| bytes as f64 * repeats / time / 1e9),
                "ratio": ratio,
                "target": target,
                "met": target.map(|target| ratio >= target),
            }));
        }
        println!("{}", json!({ "work": self.work, "rounds": rounds, "contenders": reports }));
        Ok(times)
    }
}

/// Reports a figure that should not pass `most`.
pub fn limit(work: &str, value: f64, most: f64, unit: &str) {
    println!(
        "{}",
        json!({ "work": work, "value": value, "most": most, "unit": unit, "met": value <= most })
    );
}
