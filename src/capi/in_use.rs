//! Tells a thread that releases an object when no call is using it any more.
//!
//! Each thread posts the ids that its call uses, passes a fence, and only then checks that they are
//! alive. A releaser kills the id, passes a fence, and waits until no thread has it posted. So one of
//! the two sees the other. A call pays one fence, where a lock would cost two atomic operations for
//! each object.

use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU64, Ordering, fence};

/// The most objects that one call uses at a time.
const PLACES: usize = 4;

#[derive(Default)]
#[repr(align(64))]
struct Board([AtomicU64; PLACES]);

#[derive(Default)]
struct Boards {
    all: Vec<&'static Board>,
    /// Those whose threads have ended.
    spare: Vec<&'static Board>,
}

/// A forked child starts without any, since what its parent's threads posted is never taken down.
static BOARDS: PerProcess<Lock<Boards>> = PerProcess::new(|| {
    extern "C" fn forget_board() {
        BOARD.set(None);
    }
    // SAFETY: the handler sets a thread-local that has no destructor, on the thread that forked.
    unsafe { libc::pthread_atfork(None, None, Some(forget_board)) };
    Lock::new(Rank::CThreads, Boards::default())
});

struct HandBack;

impl Drop for HandBack {
    fn drop(&mut self) {
        BOARDS.get().lock().spare.extend(BOARD.take());
    }
}

thread_local! {
    /// Has no destructor, so that it also serves calls from a thread's last moments.
    static BOARD: Cell<Option<&'static Board>> = const { Cell::new(None) };
    static HAND_BACK: HandBack = const { HandBack };
}

#[cold]
fn first_board() -> &'static Board {
    let Boards { all, spare } = &mut *BOARDS.get().lock();
    let board = spare.pop().unwrap_or_else(|| {
        all.push(Box::leak(Box::default()));
        all[all.len() - 1]
    });
    BOARD.set(Some(board));
    _ = HAND_BACK.try_with(|_| ());
    board
}

/// One id on the calling thread's board.
pub(super) struct Posted(&'static AtomicU64, PhantomData<*const ()>);

impl Drop for Posted {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(0, Ordering::Release);
    }
}

/// Any of these objects that is found alive afterwards stays so while its post lives.
#[inline(always)]
pub(super) fn post<const N: usize>(ids: [u64; N]) -> [Posted; N] {
    let mut places = BOARD
        .get()
        .unwrap_or_else(first_board)
        .0
        .iter()
        .filter(|place| place.load(Ordering::Relaxed) == 0);
    let posted = ids.map(|id| {
        let place = places.next().expect("no call uses this many objects at once");
        // A zeroed handle takes a place too.
        place.store(id.max(1), Ordering::Relaxed);
        Posted(place, PhantomData)
    });
    fence(Ordering::SeqCst);
    posted
}

/// Blocks until no call uses an id that has been killed. The caller has not posted it.
pub(super) fn await_users(id: u64) {
    fence(Ordering::SeqCst);
    while BOARDS
        .get()
        .lock()
        .all
        .iter()
        .flat_map(|board| &board.0)
        .any(|place| place.load(Ordering::Acquire) == id)
    {
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
}
