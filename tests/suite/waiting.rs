//! Asking whether work is done, awaiting it, and sleeping until then.

use crate::gate::*;
use crate::support::*;
use devsession::{Check, Done, Error, Grid, Session};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

const MINUTE: Duration = Duration::from_secs(60);

struct Bell(Option<Sender<()>>);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        _ = self.0.as_ref().expect("this waker panics").send(());
    }
}

fn poll(done: &mut Done, bell: Bell) -> Poll<devsession::Result<()>> {
    Pin::new(done).poll(&mut Context::from_waker(&Waker::from(Arc::new(bell))))
}

/// Polls a future that can't be ready, and returns where its waker reports.
fn pending(done: &mut Done) -> Receiver<()> {
    let (sender, receiver) = channel();
    assert!(poll(done, Bell(Some(sender))).is_pending());
    receiver
}

#[test]
fn each_answer_is_about_its_own_work_only() {
    with_gate(|session, gate| {
        let (held, free) = (session.stream()?, session.stream()?);
        let (data, mut host) = (session.upload(&[10, 0])?, session.pinned::<i32>(2)?);
        held.download_into(data.slice(..1)?, host.slice_mut(..1)?)?;
        let (before, earlier_work) = (held.record()?, held.done());
        gate.hold(&held, data.slice(..1)?, data.slice(1..)?)?;
        held.download_into(data.slice(1..)?, host.slice_mut(1..)?)?;
        let after = held.record()?;

        for done in [earlier_work, before.done(), free.done(), host.slice(..1)?.done()] {
            done.wait()?;
        }
        assert!(before.is_done()? && free.is_done()? && host.slice(..1)?.is_done()?);
        assert!(!after.is_done()? && !held.is_done()? && !host.is_done()?);
        assert!(!host.slice_mut(1..)?.is_done()?);
        gate.open(session)?;
        assert!(after.is_done()? && held.is_done()? && host.is_done()?);
        assert_eq!(host.as_slice()?, [10, 11]);
        Ok(())
    });
}

#[test]
fn asking_again_and_again_sees_the_work_end() {
    within_a_minute(|| -> devsession::Result<()> {
        let session = Session::new()?;
        let (data, mut host) = (session.zeros::<u8>(1 << 20)?, session.pinned::<u8>(1 << 20)?);
        for is_shared in [false, true] {
            if is_shared {
                session.expose(&data)?;
            }
            session.download_into(&data, &mut host)?;
            while !host.is_done()? {}
            session.fill(&data, 1)?;
            while !session.is_done()? {}
        }
        Ok(())
    })
    .unwrap();
}

#[test]
fn one_thread_of_tokio_runs_other_tasks_while_many_futures_wait() {
    with_gate(|session, gate| {
        let (data, mut host) = (session.upload(&[10, 0])?, session.pinned::<i32>(2)?);
        gate.hold(session, data.slice(..1)?, data.slice(1..)?)?;
        session.download_into(&data, &mut host)?;
        let event = session.record()?;
        tokio::runtime::Builder::new_current_thread().enable_time().build()?.block_on(async {
            let futures = (0..100).flat_map(|_| [session.done(), event.done(), host.done()]);
            let tasks: Vec<_> = futures.map(tokio::spawn).collect();
            let given_up = tokio::time::timeout(Duration::from_millis(20), session.done()).await;
            assert!(given_up.is_err() && !tasks.iter().any(|task| task.is_finished()));
            gate.release();
            for task in tasks {
                tokio::time::timeout(MINUTE, task).await???;
            }
            Outcome::Ok(())
        })?;
        assert!(host.is_done()? && host.as_slice()? == [10, 11]);
        gate.open(session)
    });
}

#[test]
fn only_the_latest_waker_of_a_live_future_is_woken_even_after_another_panics() {
    with_gate(|session, gate| {
        let data = session.upload(&[10, 0])?;
        gate.hold(session, data.slice(..1)?, data.slice(1..)?)?;
        let [mut panics, mut dropped, mut moved] = [(); 3].map(|()| session.done());
        assert!(poll(&mut panics, Bell(None)).is_pending());
        let [forgotten, replaced] = [pending(&mut dropped), pending(&mut moved)];
        let latest = pending(&mut moved);
        drop(dropped);
        gate.open(session)?;
        latest.recv_timeout(MINUTE)?;
        assert!(forgotten.recv().is_err() && replaced.recv().is_err());
        assert_eq!(poll(&mut moved, Bell(None)), Poll::Ready(Ok(())));
        Ok(())
    });
}

#[test]
fn a_fault_wakes_every_future_with_the_error() {
    in_child(&[], || {
        let session = Session::builder().check(Check::Off).open()?;
        let (gate, traps) =
            (Gate::new(&session)?, kernel(&session, "__global__ void k() { __trap(); }", "k")?);
        let (data, mut host) = (session.zeros::<i32>(2)?, session.pinned::<i32>(2)?);
        gate.hold(&session, data.slice(..1)?, data.slice(1..)?)?;
        unsafe { session.launch(&traps, Grid::new(1, 1), ()) }?;
        session.download_into(&data, &mut host)?;
        let event = session.record()?;
        let mut futures = [session.done(), event.done(), host.done()];
        let bells = futures.each_mut().map(pending);
        gate.release();
        for (mut done, bell) in futures.into_iter().zip(bells) {
            bell.recv_timeout(MINUTE)?;
            let Poll::Ready(outcome) = poll(&mut done, Bell(None)) else { panic!("still waiting") };
            assert_error!(outcome, Fault, "`k`");
        }
        for answer in [session.is_done(), event.is_done(), host.is_done()] {
            assert_error!(answer, Fault, "`k`");
        }
        assert_error!(session.done().wait(), Fault, "`k`");
        Ok(())
    });
}

#[test]
fn it_outlives_its_session_and_is_refused_in_a_forked_child() {
    in_child(&[], || {
        let session = Session::new()?;
        let (stream, mut host) = (session.stream()?, session.pinned::<u8>(1 << 20)?);
        let data = stream.zeros(1 << 20)?;
        stream.download_into(&data, &mut host)?;
        let futures = [stream.done(), stream.record()?.done(), host.done()];
        let mut inherited = Some(stream.done());
        assert!(holds_in_a_fork(|| inherited.take().unwrap().wait() == Err(Error::Forked)));
        drop(host);
        session.close()?;
        assert_eq!(futures.map(Done::wait), [Ok(()), Ok(()), Ok(())]);
        assert_eq!(
            (stream.is_done(), stream.done().wait()),
            (Err(Error::Closed), Err(Error::Closed))
        );
        Ok(())
    });
}
