//! Worker threads serve requests of changing sizes under a budget. Some requests are bad, and fail
//! half way. Nothing is freed by hand, and device and host memory stay flat.
//!
//! `cargo run --release --example service -- [REQUESTS] [THREADS]`

use devsession::{Buffer, Error, Grid, Kernel, Result, Session, Stream};
use std::collections::VecDeque;

const BUDGET: usize = 256 << 20;
/// The most values in a good request. Sizes are spread evenly over their powers of two.
const MAX_LEN: usize = 1 << 20;
/// How many of its latest results a worker keeps on the device.
const KEPT: usize = 3;
/// Memory is measured after each of these parts of the run.
const ROUNDS: usize = 10;
/// What the C library's heap and the staging memory may still grow by after the first round.
const HOST_SLACK: usize = 48 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    TooLarge,
    WrongLength,
    BadGrid,
}

struct Worker<'a> {
    stream: Stream,
    kernels: &'a [Kernel; 2],
    random: fastrand::Rng,
    kept: VecDeque<Buffer<i32>>,
    refused: usize,
}

impl Worker<'_> {
    /// Any `?` here leaves with buffers half made, and dropping them frees them.
    fn serve(&mut self, input: &[i32], flaw: Option<Flaw>) -> Result<Vec<i32>> {
        let (stream, len) = (&self.stream, input.len());
        let data = stream.upload(input)?;
        let result_len = match flaw {
            Some(Flaw::TooLarge) => BUDGET,
            Some(Flaw::WrongLength) => len + 1,
            _ => len,
        };
        let result = stream.zeros::<i32>(result_len)?;
        stream.copy(&result, &data)?;
        let threads = if flaw == Some(Flaw::BadGrid) { 5000 } else { 256 };
        for kernel in self.kernels {
            // SAFETY: both kernels change `len` values and touch nothing else.
            unsafe {
                stream.launch(kernel, Grid::new(len.div_ceil(1024), threads), (&result, len))
            }?;
        }
        let output = stream.download(&result)?;
        self.kept.push_front(result);
        self.kept.truncate(KEPT);
        Ok(output)
    }

    fn run(&mut self, requests: usize, values: &[i32]) -> Result<()> {
        for _ in 0..requests {
            let len = (MAX_LEN as f64).powf(self.random.f64()) as usize;
            let input = &values[self.random.usize(..=MAX_LEN - len)..][..len];
            let flaw = [Flaw::TooLarge, Flaw::WrongLength, Flaw::BadGrid]
                .get(self.random.usize(..30))
                .copied();
            match (self.serve(input, flaw), flaw) {
                (Ok(output), None) => {
                    let expected = input.iter().map(|value| value.wrapping_add(5).wrapping_mul(5));
                    assert!(output.into_iter().eq(expected));
                }
                (Err(Error::OutOfMemory { .. }), Some(Flaw::TooLarge))
                | (Err(Error::LengthMismatch { .. }), Some(Flaw::WrongLength))
                | (Err(Error::BadGrid { .. }), Some(Flaw::BadGrid)) => self.refused += 1,
                (outcome, _) => return outcome.map(|_| panic!("a bad request was served")),
            }
        }
        Ok(())
    }
}

fn resident_bytes() -> std::io::Result<usize> {
    let pages = std::fs::read_to_string("/proc/self/statm")?;
    let resident = pages.split(' ').nth(1).and_then(|pages| pages.parse::<usize>().ok());
    Ok(resident.ok_or(std::io::ErrorKind::InvalidData)? * 4096)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let number = |place, default| match std::env::args().nth(place) {
        Some(arg) => arg
            .parse::<usize>()
            .ok()
            .filter(|&number| number > 0)
            .ok_or("usage: service [REQUESTS] [THREADS]"),
        None => Ok(default),
    };
    let (requests, threads) = (number(1, 20_000)?, number(2, 4)?);
    let session = Session::builder().budget(BUDGET).open()?;
    let module = session.compile(include_str!("../kernels/wrappers.cu"))?;
    let kernels = [module.kernel("add5")?, module.kernel("mul5")?];
    let values: Vec<_> = std::iter::repeat_with(|| fastrand::i32(..)).take(MAX_LEN).collect();
    let worker = |seed| {
        let (stream, random) = (session.stream()?, fastrand::Rng::with_seed(seed));
        Ok(Worker { stream, kernels: &kernels, random, kept: VecDeque::new(), refused: 0 })
    };
    let mut workers = (0..threads as u64).map(worker).collect::<Result<Vec<_>>>()?;
    println!("{}\n  requests  reserved MiB  host MiB", session.device());

    let (share, mut first_host) = (requests.div_ceil(ROUNDS * threads), None);
    for round in 1..=ROUNDS {
        std::thread::scope(|scope| {
            let running: Vec<_> = workers
                .iter_mut()
                .map(|worker| scope.spawn(|| worker.run(share, &values)))
                .collect();
            running.into_iter().try_for_each(|thread| thread.join().expect("a worker panicked"))
        })?;
        // The CPU backend's device memory is the host's.
        let stats = session.stats()?;
        let on_host = if session.device().is_gpu() { 0 } else { stats.reserved_bytes };
        let host = resident_bytes()?.saturating_sub(on_host + stats.staging_bytes);
        println!(
            "{:10}{:14}{:10}",
            round * share * threads,
            stats.reserved_bytes >> 20,
            host >> 20
        );
        assert_eq!(stats.live_buffers, workers.iter().map(|worker| worker.kept.len()).sum());
        // No worker ever has more than its kept results and two buffers.
        assert!(stats.reserved_bytes <= threads * (KEPT + 2) * 4 * MAX_LEN + (16 << 20));
        assert!(host <= *first_host.get_or_insert(host) + HOST_SLACK);
    }
    let refused: usize = workers.drain(..).map(|worker| worker.refused).sum();
    assert_eq!(session.stats()?.live_bytes, 0);
    println!("{refused} bad requests were refused, the others were right, and memory stayed flat.");
    Ok(session.close()?)
}
