//! A process for each rank runs both wrappers on its share, and then all of them add up a checksum.
//!
//! `cargo run --release --features nccl --example ranks [RANKS]`
//!
//! Ranks that must share a GPU pose as separate machines and talk over the loopback interface. That
//! shows that the calls are right, and says nothing of their speed.

use anyhow::{Context, Result, ensure};
use devsession::nccl::{Communicator, Reduction, UniqueId};
use devsession::{Grid, Session};
use std::io::{Read, Write};
use std::process::{Command, Stdio};

const SHARE: usize = 100_000;
const CHECKSUM: &str =
    "__global__ void checksum(unsigned long long* sum, const int* values, size_t len) {
    const size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    if (i < len) atomicAdd(sum, (unsigned long long)values[i]); }";

fn run_rank(id: &UniqueId, rank: usize, ranks: usize) -> Result<()> {
    let session = Session::cuda(rank % devsession::devices()?.len())?;
    let module = session.compile(&[include_str!("../kernels/wrappers.cu"), CHECKSUM].join("\n"))?;
    let communicator = Communicator::new(&session, id, rank, ranks)?;

    let share: Vec<_> = (rank * SHARE..(rank + 1) * SHARE).map(|value| value as i32).collect();
    let (data, sum) = (session.upload(&share)?, session.zeros::<u64>(1)?);
    // SAFETY: each kernel touches `len` values, and the last one sum.
    unsafe {
        session.launch(&module.kernel("add5")?, Grid::covering(SHARE / 4), (&data, SHARE))?;
        session.launch(&module.kernel("mul5")?, Grid::covering(SHARE / 4), (&data, SHARE))?;
        session.launch(&module.kernel("checksum")?, Grid::covering(SHARE), (&sum, &data, SHARE))?;
    }
    communicator.all_reduce(&session, &sum, &sum, Reduction::Sum)?;

    let (total, expected) = (
        session.get(&sum, 0)?,
        (0..(ranks * SHARE) as u64).map(|value| (value + 5) * 5).sum::<u64>(),
    );
    ensure!(total == expected, "rank {rank} got {total}, not {expected}");
    println!("Rank {rank} of {ranks}, on {}: the checksum {total} is right.", session.device());
    Ok(())
}

fn main() -> Result<()> {
    let numbers =
        std::env::args().skip(1).map(|arg| arg.parse()).collect::<Result<Vec<usize>, _>>()?;
    if let [ranks, rank] = numbers[..] {
        let mut id = UniqueId([0; 128]);
        std::io::stdin().read_exact(&mut id.0)?;
        return run_rank(&id, rank, ranks);
    }

    // SAFETY: no other thread has started.
    unsafe { std::env::set_var("NCCL_SOCKET_IFNAME", "lo") };
    let (ranks, gpus) = (numbers.first().copied().unwrap_or(2), devsession::devices()?.len());
    ensure!((1..=64).contains(&ranks), "there can be 1 to 64 ranks");
    let (id, mut children) = (UniqueId::new()?, vec![]);
    for rank in 0..ranks {
        let mut command = Command::new(std::env::current_exe()?);
        if ranks > gpus {
            command.env("NCCL_HOSTID", rank.to_string()).env("NCCL_IB_DISABLE", "1");
        }
        let mut child = command
            .args([ranks, rank].map(|number| number.to_string()))
            .stdin(Stdio::piped())
            .spawn()?;
        child.stdin.take().context("no pipe")?.write_all(&id.0)?;
        children.push(child);
    }
    for mut child in children {
        ensure!(child.wait()?.success(), "a rank failed");
    }
    Ok(())
}
