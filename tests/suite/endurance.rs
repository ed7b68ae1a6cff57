//! Sizes and durations that only a large GPU can take. Run them with `--ignored --test-threads=1`.

use crate::support::*;
use devsession::Session;

/// A figure from `/proc/self/status`: KiB for memory, or a count.
fn process(figure: &str) -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    status
        .lines()
        .find_map(|line| line.strip_prefix(figure)?.split_whitespace().next()?.parse().ok())
        .unwrap()
}

/// Opens a session, uses everything that holds memory or threads, and drops it.
fn one_session() -> devsession::Result<()> {
    let session = Session::builder().staging_chunk(64 << 10).staging_threads(3).open()?;
    let (stream, mut pinned) = (session.stream()?, session.pinned::<i32>(100_000)?);
    let data = session.upload(&vec![1; 100_000])?;
    Wrappers::new(&session)?.run(&stream, "add5", &data)?;
    session.download_into(&data, &mut pinned)?;
    assert_eq!(pinned.as_slice()?[99_999], 6);
    // One buffer is left to the session, and the other outlives it.
    _ = session.zeros::<u8>(100_000)?.into_handle();
    drop((stream, pinned, session));
    drop(data);
    Ok(())
}

fn sessions_leak_nothing(count: usize, device_memory: impl Fn() -> usize) -> Outcome {
    (0..20).try_for_each(|_| one_session())?;
    let (threads, host, device) = (process("Threads:"), process("VmRSS:"), device_memory());
    (0..count).try_for_each(|_| one_session())?;
    // The system may still be removing the last threads that were joined.
    assert!(process("Threads:") <= threads + 4, "{threads} threads became {}", process("Threads:"));
    assert!(process("VmRSS:") < host + (16 << 10), "{host} KiB became {}", process("VmRSS:"));
    assert_eq!(device_memory(), device);
    Ok(())
}

#[test]
fn a_hundred_sessions_leak_neither_memory_nor_threads() {
    in_child(&[], || sessions_leak_nothing(100, || 0));
}

fn free_device_memory() -> usize {
    let _context = cudarc::driver::CudaContext::new(0).unwrap();
    cudarc::driver::result::mem_get_info().unwrap().0
}

gpu_tests! {
    #[ignore = "needs the GPU to itself"]
    fn a_thousand_sessions_leak_neither_memory_nor_threads() -> Outcome {
        sessions_leak_nothing(1000, free_device_memory)
    }

    #[ignore = "needs 5 GiB on the GPU and 9 on the host"]
    fn more_than_four_billion_elements_go_there_and_back() -> Outcome {
        let (session, len) = (Session::cuda(0)?, (1 << 32) + 12_345);
        let mut values = random::<u8>(1, 1_000_003).repeat(len / 1_000_003 + 1);
        values.truncate(len);
        let data = session.upload(&values)?;
        let source = "__global__ void last(unsigned char* values, size_t len) {
            if (blockIdx.x * (size_t)blockDim.x + threadIdx.x == len - 1) values[len - 1] ^= 1; }";
        unsafe { session.launch(&kernel(&session, source, "last")?, devsession::Grid::covering(len), (&data, len)) }?;
        values[len - 1] ^= 1;
        assert!(session.download(&data)? == values);
        Ok(())
    }

    #[ignore = "needs 10 GiB on the GPU and 5 on the host"]
    fn rows_pass_four_billion_bytes() -> Outcome {
        let source = "#include <devsession.cuh>
            __global__ void make(devsession::Arena<unsigned char> out, size_t len) {
                __shared__ unsigned char* row;
                if (threadIdx.x == 0) row = out.take(blockIdx.x, len);
                __syncthreads();
                if (row) for (size_t i = threadIdx.x; i < len; i += blockDim.x) row[i] = blockIdx.x + i / 1000000;
            }";
        let (session, count, len) = (Session::cuda(0)?, 4100, (1 << 20) + 1);
        let make = kernel(&session, source, "make")?;
        let rows = session.with_arena::<u8>(count, 0, |arena| unsafe { session.launch(&make, devsession::Grid::new(count, 256), (arena, len)) })?;
        let host = session.download_rows(&rows)?;
        assert!(host.values().len() > 1 << 32 && host.len() == count);
        for (index, row) in host.iter().enumerate() {
            assert!(row[..1_000_000] == vec![index as u8; 1_000_000] && row[1_000_000..] == vec![(index + 1) as u8; len - 1_000_000]);
        }
        Ok(())
    }

    #[ignore = "fills the GPU"]
    fn filling_the_card_is_a_clean_error_and_the_session_goes_on() -> Outcome {
        let session = Session::cuda(0)?;
        let (wrappers, kept, mut ballast) = (Wrappers::new(&session)?, session.upload(&[1, 2])?, vec![]);
        for bytes in [1 << 30, 32 << 20, 1 << 20] {
            ballast.extend(std::iter::from_fn(|| unsafe { session.alloc::<u8>(bytes) }.ok()));
            assert_error!(unsafe { session.alloc::<u8>(bytes) }, OutOfMemory, "the device's");
        }
        assert!(session.stats()?.live_bytes > session.device().memory() / 10 * 9);
        drop(ballast);
        let _most = session.zeros::<u8>(session.device().memory() / 10 * 9)?;
        wrappers.run(&session, "add5", &kept)?;
        assert_eq!(session.download(&kept)?, [6, 7]);
        Ok(())
    }

    #[ignore = "fills the GPU"]
    fn a_full_card_takes_another_sessions_idle_memory_and_then_spills() -> Outcome {
        let (first, second) = (Session::cuda(0)?, Session::builder().cuda(0).spill(16 << 30).open()?);
        let (wrappers, most) = (Wrappers::new(&second)?, first.device().memory() / 10 * 6);
        drop(first.zeros::<u8>(most)?);
        drop(second.zeros::<u8>(most)?);
        assert_eq!(first.stats()?.reserved_bytes, 0);

        let mut ballast: Vec<_> = std::iter::from_fn(|| unsafe { first.alloc::<u8>(1 << 30) }.ok()).collect();
        assert!(second.stats()?.reserved_bytes == 0 && ballast.len() << 30 > most);
        ballast.drain(..3).for_each(drop);
        let values = random::<i32>(1, 100_000_000);
        let buffers = (0..20).map(|part| second.upload(&values[part * 999_999..])).collect::<Result<Vec<_>, _>>()?;
        buffers.iter().try_for_each(|buffer| wrappers.run(&second, "add5", buffer))?;
        assert!(second.stats()?.spilled_bytes > 2 << 30);
        for (part, buffer) in buffers.iter().enumerate() {
            assert!(second.download(buffer)?.into_iter().eq(values[part * 999_999..].iter().map(|value| value.wrapping_add(5))));
        }
        Ok(())
    }

    #[ignore = "takes a minute"]
    fn a_minute_on_eight_threads_leaves_data_right_and_memory_flat() -> Outcome {
        use std::time::{Duration, Instant};
        let session = Session::cuda(0)?;
        let (wrappers, pool) = (Wrappers::new(&session)?, random::<i32>(1, 4 << 20));
        let work = |seed: u64, seconds: u64| -> devsession::Result<()> {
            let (mut random, stream, end) = (fastrand::Rng::with_seed(seed), session.stream()?, Instant::now() + Duration::from_secs(seconds));
            while Instant::now() < end {
                let (start, len) = (random.usize(..1 << 20), random.usize(..3 << 20) >> random.u32(..20));
                let values = &pool[start..start + len];
                let (buffer, rows);
                let data = if random.bool() {
                    buffer = stream.upload(values)?;
                    buffer.handle()
                } else {
                    rows = stream.upload_rows(&values.chunks(100).collect::<Vec<_>>())?;
                    rows.values()
                };
                wrappers.run(if random.bool() { &session } else { &stream }, "add5", data)?;
                let mut pinned = stream.pinned(len)?;
                stream.download_into(data, &mut pinned)?;
                assert!(pinned.as_slice()?.iter().copied().eq(values.iter().map(|value| value.wrapping_add(5))));
                assert!(session.download(data)? == pinned.as_slice()?);
            }
            Ok(())
        };
        let phase = |seconds| -> devsession::Result<[usize; 3]> {
            std::thread::scope(|scope| (0..8).for_each(|seed| _ = scope.spawn(move || work(seed + seconds, seconds).unwrap())));
            let reserved = session.stats()?.reserved_bytes;
            session.trim()?;
            unsafe { libc::malloc_trim(0) };
            Ok([reserved, process("VmRSS:") << 10, session.device().memory() - free_device_memory()])
        };
        let (early, late) = (phase(8)?, phase(52)?);
        println!("reserved, resident and used on the device: {early:?}, then {late:?}");
        assert!(early.iter().zip(late).all(|(early, late)| late < early + (64 << 20)));
        assert_eq!(session.stats()?.live_bytes, 0);
        Ok(())
    }
}
