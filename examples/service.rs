//! A service under tokio. Tasks serve requests of changing sizes, and wait for room under a budget. Some requests
//! are bad, and a tenth are cancelled half way. Nothing is freed by hand, device and host memory stay flat, and no
//! task holds a thread for long.
//!
//! `cargo run --release --example service -- [REQUESTS] [TASKS]`

use devsession::{Error, Grid, Kernel, Result, Session, Stream};
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

/// What six of the largest requests need.
const BUDGET: usize = 12 << 20;
/// The most values in a good request. Sizes are spread evenly over their powers of two.
const MAX_LEN: usize = 1 << 18;
const PATIENCE: Duration = Duration::from_secs(60);
/// Memory is measured after each of these parts of the run.
const ROUNDS: usize = 10;
/// What the C library's heap may still grow by after the first round.
const HOST_SLACK: usize = 48 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    TooLarge,
    WrongLength,
    BadGrid,
}

struct Service {
    kernels: [Kernel; 2],
    values: Vec<i32>,
}

#[derive(Default)]
struct Tally {
    refused: usize,
    cancelled: usize,
    /// The longest that a poll or a cancellation has held its thread, and how many have for a millisecond.
    longest: Duration,
    long: usize,
}

impl Service {
    /// Any `?` or `.await` here may leave with buffers half made and work queued. Dropping them is enough.
    async fn serve(&self, stream: &Stream, input: &[i32], flaw: Option<Flaw>) -> Result<Vec<i32>> {
        let len = input.len();
        let result_len = match flaw {
            Some(Flaw::TooLarge) => BUDGET,
            Some(Flaw::WrongLength) => len + 1,
            _ => len,
        };
        let allocate = || Ok((stream.zeros::<i32>(len)?, stream.zeros::<i32>(result_len)?));
        let (data, result) =
            stream.wait_for_room_async(4 * (len + result_len), PATIENCE, allocate).await?;
        stream.write_async(&data, input).await?;
        stream.copy(&result, &data)?;
        let threads = if flaw == Some(Flaw::BadGrid) { 5000 } else { 256 };
        for kernel in &self.kernels {
            // SAFETY: both kernels change `len` values and touch nothing else.
            unsafe {
                stream.launch(kernel, Grid::new(len.div_ceil(1024), threads), (&result, len))
            }?;
        }
        stream.download_async(&result).await
    }

    async fn run(self: Arc<Self>, stream: Stream, requests: usize) -> Result<Tally> {
        let mut tally = Tally::default();
        for _ in 0..requests {
            let len = (MAX_LEN as f64).powf(fastrand::f64()) as usize;
            let input = &self.values[fastrand::usize(..=MAX_LEN - len)..][..len];
            let flaw = [Flaw::TooLarge, Flaw::WrongLength, Flaw::BadGrid]
                .get(fastrand::usize(..30))
                .copied();
            let is_impatient = fastrand::usize(..10) == 0;
            match (tally.watch(self.serve(&stream, input, flaw), is_impatient).await, flaw) {
                (None, _) => tally.cancelled += 1,
                (Some(Ok(output)), None) => {
                    let expected = input.iter().map(|value| value.wrapping_add(5).wrapping_mul(5));
                    assert!(output.into_iter().eq(expected));
                }
                (Some(Err(Error::OutOfMemory { .. })), Some(Flaw::TooLarge))
                | (Some(Err(Error::LengthMismatch { .. })), Some(Flaw::WrongLength))
                | (Some(Err(Error::BadGrid { .. })), Some(Flaw::BadGrid)) => tally.refused += 1,
                (Some(outcome), _) => return outcome.map(|_| panic!("a bad request was served")),
            }
            tokio::task::yield_now().await;
        }
        Ok(tally)
    }
}

impl Tally {
    /// Awaits a request, and times its polls. An impatient caller drops it when it first has to wait.
    async fn watch<R>(
        &mut self,
        request: impl Future<Output = R>,
        is_impatient: bool,
    ) -> Option<R> {
        let mut request = Some(Box::pin(request));
        std::future::poll_fn(|context| {
            let start = Instant::now();
            let polled = request.as_mut().map_or(Poll::Pending, |it| it.as_mut().poll(context));
            let is_cancelled = request.take_if(|_| is_impatient && polled.is_pending()).is_some();
            self.longest = self.longest.max(start.elapsed());
            self.long += usize::from(start.elapsed() >= Duration::from_millis(1));
            if is_cancelled { Poll::Ready(None) } else { polled.map(Some) }
        })
        .await
    }

    fn add(&mut self, other: Self) {
        self.refused += other.refused;
        self.cancelled += other.cancelled;
        self.longest = self.longest.max(other.longest);
        self.long += other.long;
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
            .ok_or("usage: service [REQUESTS] [TASKS]"),
        None => Ok(default),
    };
    let (requests, tasks) = (number(1, 20_000)?, number(2, 16)?);
    let session = Session::builder().budget(BUDGET).open()?;
    let module = session.compile(include_str!("../kernels/wrappers.cu"))?;
    // Getting memory from the driver holds up other threads for milliseconds, so the pools are filled first.
    drop((session.zeros::<u8>(BUDGET)?, session.pinned::<i32>(2 * tasks * MAX_LEN)?));
    let values = std::iter::repeat_with(|| fastrand::i32(..)).take(MAX_LEN).collect();
    let service =
        Arc::new(Service { kernels: [module.kernel("add5")?, module.kernel("mul5")?], values });
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).build()?;
    println!("{}", session.device());
    println!(
        "  requests  cancelled  reserved MiB  pinned MiB  host MiB  longest poll  of 1 ms or more"
    );

    let (share, mut first_host, mut refused) = (requests.div_ceil(ROUNDS * tasks), None, 0);
    for round in 1..=ROUNDS {
        let start = |_| Ok(runtime.spawn(service.clone().run(session.stream()?, share)));
        let mut tally = Tally::default();
        for task in (0..tasks).map(start).collect::<Result<Vec<_>>>()? {
            tally.add(runtime.block_on(task)??);
        }
        let stats = session.stats()?;
        // The CPU backend's device memory is the host's.
        let on_host = if session.device().is_gpu() { 0 } else { stats.reserved_bytes };
        let host = resident_bytes()?.saturating_sub(on_host + stats.pinned_bytes);
        let [reserved, pinned, other] =
            [stats.reserved_bytes, stats.pinned_bytes, host].map(|bytes| bytes >> 20);
        let Tally { cancelled, longest, long, .. } = tally;
        println!(
            "{:10}{cancelled:11}{reserved:14}{pinned:12}{other:10}{:11.2} ms{long:17}",
            round * share * tasks,
            longest.as_secs_f64() * 1e3
        );
        assert_eq!(stats.live_buffers, 0);
        assert!(stats.pinned_bytes <= tasks * 4 * 4 * MAX_LEN + (16 << 20));
        assert!(host <= *first_host.get_or_insert(host) + HOST_SLACK);
        refused += tally.refused;
    }
    println!("{refused} bad requests were refused, the others were right, and memory stayed flat.");
    Ok(session.close()?)
}
