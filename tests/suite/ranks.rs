//! Communicators. Two ranks share one GPU as two processes that talk over the loopback interface.
//! NCCL refuses that unless each has its own `NCCL_HOSTID`, and so seems to be on another machine.

use crate::support::*;
use devsession::Session;
use devsession::nccl::{Communicator, UniqueId};

#[test]
fn a_missing_library_is_an_error_with_a_remedy() {
    in_child(&[("DEVSESSION_NCCL", "/no/libnccl.so.2")], || {
        assert_error!(UniqueId::new(), Unsupported, "DEVSESSION_NCCL", "/no/libnccl.so.2");
        Ok(())
    });
}

#[test]
fn a_wrong_rank_and_the_cpu_backend_are_refused() -> Outcome {
    let (session, id) = (Session::cpu()?, UniqueId([0; 128]));
    assert_error!(Communicator::new(&session, &id, 2, 2), Invalid, "2 is not one of 2");
    assert_error!(Communicator::new(&session, &id, 0, usize::MAX), Limit, "number of ranks");
    assert_error!(Communicator::new(&session, &id, 0, 2), Unsupported, "needs a GPU");
    Ok(())
}

mod pair {
    use super::*;
    pub use devsession::Check;
    pub use devsession::nccl::{Reduction, Transfer};
    use std::io::{Read, Write};
    use std::process::{Command, Stdio};
    pub use std::time::Duration;

    pub const LOOPBACK: [(&str, &str); 3] =
        [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1"), ("NCCL_HOSTID", "first")];

    /// Runs `rank` in two processes. The second's failure fails the first.
    pub fn with_two(
        check: Check,
        timeout: u64,
        rank: impl FnOnce(&Session, &Communicator) -> Outcome,
    ) -> Outcome {
        in_child(&LOOPBACK, || {
            let (is_second, mut id, mut second) =
                (std::env::var("NCCL_HOSTID")? == "second", UniqueId([0; 128]), None);
            if is_second {
                std::io::stdin().read_exact(&mut id.0)?;
            } else {
                id = UniqueId::new()?;
                let mut command = this_test(Command::new(std::env::current_exe()?));
                let child = second
                    .insert(command.env("NCCL_HOSTID", "second").stdin(Stdio::piped()).spawn()?);
                child.stdin.take().ok_or("no pipe")?.write_all(&id.0)?;
            }
            let session = Session::builder().cuda(0).check(check).open()?;
            let ranks = Communicator::with_timeout(
                &session,
                &id,
                is_second.into(),
                2,
                Duration::from_secs(timeout),
            )?;
            rank(&session, &ranks)?;
            drop(ranks);
            assert!(
                second
                    .map_or(Ok(true), |mut second| second.wait().map(|status| status.success()))?
            );
            Ok(())
        });
        Ok(())
    }

    pub fn every_call(session: &Session, ranks: &Communicator) -> Outcome {
        let (rank, peer, stream) = (ranks.rank(), 1 - ranks.rank(), session.stream()?);
        let slow_set = kernel(session, crate::streams::SOURCE, "slow_set")?;
        let (data, out) = (session.upload(&[0, 2, 3, 4 + rank as i32])?, session.zeros::<i32>(4)?);
        unsafe {
            session.launch(&slow_set, devsession::Grid::new(1, 1), (&data, 10 + rank as i32))
        }?;
        ranks.all_reduce(&stream, &out, &data, Reduction::Sum)?;
        assert_eq!(session.download(&out)?, [21, 4, 6, 9]);
        ranks.reduce_scatter(session, out.slice(2 * rank..2 * rank + 2)?, &data, Reduction::Min)?;
        ranks.all_gather(&stream, &out, out.slice(2 * rank..2 * rank + 2)?)?;
        assert_eq!(session.download(&out)?, [10, 2, 3, 4]);
        ranks.broadcast(session, &data, 1)?;
        ranks.all_reduce(session, out.slice(..0)?, out.slice(..0)?, Reduction::Max)?;
        let mean = session.upload(&[rank as f64])?;
        ranks.all_reduce(session, &mean, &mean, Reduction::Average)?;
        assert_eq!((session.download(&data)?, session.get(&mean, 0)?), (vec![11, 2, 3, 5], 0.5));
        let (bytes, wide) =
            (session.upload(&[200u8, 255])?, session.upload(&[i64::MIN + rank as i64, i64::MAX])?);
        ranks.all_reduce(&stream, &bytes, &bytes, Reduction::Average)?;
        ranks.reduce_scatter(session, wide.slice(rank..=rank)?, &wide, Reduction::Average)?;
        assert_eq!(session.download(&bytes)?, [200, 255]);
        assert_eq!(session.get(&wide, rank)?, [i64::MIN + 1, i64::MAX][rank]);

        let (sent, received) =
            (session.upload(&random::<u16>(rank as u64, 1 << 20))?, session.zeros::<u16>(1 << 20)?);
        ranks.exchange(
            &stream,
            &[Transfer::receive(&received, peer), Transfer::send(&sent, peer)],
        )?;
        ranks.exchange(session, &[Transfer::send(&data, rank), Transfer::receive(&out, rank)])?;
        assert!(
            session.download(&received)? == random::<u16>(peer as u64, 1 << 20)
                && session.get(&out, 0)? == 11
        );

        assert_error!(
            ranks.all_reduce(session, &out, data.slice(1..)?, Reduction::Sum),
            LengthMismatch
        );
        assert_error!(
            ranks.all_gather(session, &out, &data),
            LengthMismatch,
            "times the number of ranks"
        );
        assert_error!(ranks.all_gather(session, &out, out.slice(1..3)?), Invalid, "overlap");
        assert_error!(ranks.broadcast(session, &out, 2), Invalid, "root");
        assert_error!(ranks.exchange(session, &[Transfer::send(&out, rank)]), Invalid, "itself");
        assert_error!(ranks.exchange(session, &[Transfer::send(&out, 2)]), Invalid, "peer");
        assert_error!(session.recording(|stream| ranks.broadcast(stream, &out, 0)), Unsupported);
        let stale = out.handle();
        drop(out);
        assert_error!(ranks.broadcast(session, stale, 0), Freed);
        Ok(session.synchronize()?)
    }
}

gpu_tests! {
    fn every_call_gives_the_right_data_in_order_with_other_streams() -> Outcome {
        use pair::*;
        with_two(Check::Off, 60, |session, ranks| {
            every_call(session, ranks)?;
            let total = session.upload(&[1u64])?;
            (0..300).try_for_each(|_| ranks.all_reduce(session, &total, &total, Reduction::Max))?;
            assert_eq!(session.get(&total, 0)?, 1);
            Ok(())
        })
    }

    fn the_checking_mode_finds_ranks_that_disagree_and_goes_on() -> Outcome {
        use pair::*;
        with_two(Check::Guards, 60, |session, ranks| {
            let (rank, data) = (ranks.rank(), session.zeros::<i32>(2)?);
            assert_error!(ranks.broadcast(session, data.slice(rank..)?, 0), Invalid, "4", "8");
            assert_error!(ranks.broadcast(session, &data, rank), Invalid, "root");
            let transfer = if rank == 0 { Transfer::send(&data, 1) } else { Transfer::receive(data.slice(1..)?, 0) };
            assert_error!(ranks.exchange(session, &[transfer]), Invalid, "sends 8 bytes", "receives 4 bytes");
            let [send, receive] = [Transfer::send(&data, 1 - rank), Transfer::receive(&data, 1 - rank)];
            for lists in [[&[send][..], &[send]], [&[receive], &[receive]], [&[send, send], &[receive]]] {
                assert_error!(ranks.exchange(session, lists[rank]), Invalid, "which receives");
            }
            ranks.exchange(session, &[])?;
            assert_eq!(session.download(&data)?, [0, 0]);
            every_call(session, ranks)
        })
    }

    fn a_peer_that_dies_is_a_fault_and_no_hang() -> Outcome {
        use pair::*;
        with_two(Check::Off, 10, |session, ranks| {
            let data = session.upload(&[1])?;
            ranks.all_reduce(session, &data, &data, Reduction::Sum)?;
            assert_eq!(session.get(&data, 0)?, 2);
            if ranks.rank() == 1 {
                std::thread::sleep(Duration::from_millis(200));
                unsafe { libc::_exit(0) };
            }
            let outcome = (0..5000).try_for_each(|_| ranks.all_reduce(session, &data, &data, Reduction::Sum));
            assert_error!(outcome.and_then(|()| session.get(&data, 0)), Fault, "the communicator failed in `all_reduce`");
            let fresh = Session::cuda(0)?;
            let (alone, data) = (Communicator::new(&fresh, &UniqueId::new()?, 0, 1)?, fresh.upload(&[3])?);
            alone.all_reduce(&fresh, &data, &data, Reduction::Sum)?;
            assert_eq!(fresh.download(&data)?, [3]);
            Ok(())
        })
    }

    fn a_rank_that_never_joins_is_an_error_after_the_timeout() -> Outcome {
        use pair::*;
        in_child(&[&LOOPBACK[..], &[("NCCL_COMM_BLOCKING", "1")]].concat(), || {
            let joined = Communicator::with_timeout(&*Session::cuda(0)?, &UniqueId::new()?, 0, 2, Duration::from_secs(2));
            assert_error!(joined, Driver, "no answer in 2s", "the id has served before");
            assert_error!(Communicator::new(&*Session::cuda(0)?, &UniqueId([0; 128]), 0, 1), Invalid, "all zeros");
            Ok(())
        });
        Ok(())
    }
}
