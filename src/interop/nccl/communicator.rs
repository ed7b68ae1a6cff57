//! A session's place among its ranks, and the one way in which a call reaches NCCL.

use super::average::Averager;
use super::connection::Connection;
use crate::backend::Raw;
use crate::backend::nccl::{Comm, Id, Nccl};
use crate::engine::Uses;
use crate::host::threads::{self, Thread};
use crate::session::check::Check;
use crate::session::stream::Stream;
use crate::types::fork::{Process, Shared};
use crate::types::handle::SessionId;
use crate::types::limits::RANKS;
use crate::{Error, Result};
use std::ffi::c_int;
use std::fmt;
use std::time::Duration;

/// What the ranks of one communicator find each other by. One process makes it, and gives its bytes to
/// the others. It serves once.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    /// Makes one. The process must then live until all ranks have joined.
    pub fn new() -> Result<Self> {
        let (nccl, mut id) = (Nccl::get()?, Id([0; 128]));
        // SAFETY: the output is a local.
        match unsafe { (nccl.unique_id)(&mut id) } {
            0 => Ok(Self(id.0)),
            code => {
                Err(Error::Driver { call: "ncclGetUniqueId", code, reason: nccl.explain(code) })
            }
        }
    }
}

/// One rank of a group of sessions that exchange data.
///
/// Every rank must make the same calls in the same order. Each call is queued on a stream of the rank's
/// session, and ordered by its buffers like any other. Threads can share a communicator. If NCCL fails,
/// or a call stays unfinished for the timeout, that becomes the session's [`Error::Fault`].
/// Each call that is still queued then takes up to 0.1 s to give up, or longer on a shared GPU.
///
/// A call does not block, with three exceptions. The first calls that need a connection to a rank wait
/// for that rank, and the first average of integers for the session's kernels. A call waits while an
/// unfinished one is more than 128 of the session's calls behind it. In a checking mode, a call blocks until
/// the ranks have compared their calls. Dropping a communicator blocks until its calls are done or have failed.
pub struct Communicator {
    connection: Shared<Connection>,
    watcher: Option<Thread<()>>,
    process: Process,
    session: SessionId,
    pub(super) averager: Averager,
    pub(super) rank: usize,
    pub(super) ranks: usize,
}

impl Communicator {
    /// Joins as `rank` of `ranks`, and blocks until all have. The timeout is ten minutes.
    pub fn new(session: &Stream, id: &UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        Self::with_timeout(session, id, rank, ranks, Duration::from_secs(600))
    }

    /// Like [`new`](Self::new), and blocks likewise, with the longest that joining or any one call may
    /// take. A call's time includes that of the earlier work on its stream.
    pub fn with_timeout(
        session: &Stream,
        id: &UniqueId,
        rank: usize,
        ranks: usize,
        timeout: Duration,
    ) -> Result<Self> {
        RANKS.check(ranks).and(check_rank("rank", rank, ranks))?;
        if !session.device().is_gpu() {
            let reason =
                "NCCL needs a GPU; move the data through the host, with MPI for example".into();
            return Err(Error::Unsupported { what: "a communicator on the CPU backend", reason });
        }
        if id.0 == [0; 128] {
            let reason = "it is all zeros; give every rank the bytes of one `UniqueId::new`";
            return Err(Error::invalid("id", reason));
        }
        session.engine().check_open()?;
        let place = [rank, ranks].map(|number| number as c_int);
        let connection = Shared::new(Connection::open(session.driver(), Id(id.0), place, timeout)?);
        let (watched, process, session) =
            (connection.clone(), Process::current(), session.engine().id());
        let mut new = Self {
            connection,
            watcher: None,
            process,
            session,
            averager: Averager::default(),
            rank,
            ranks,
        };
        let watcher = threads::spawn(c"devsession-nccl", move || watched.watch());
        new.watcher = Some(watcher.map_err(|error| Error::system("pthread_create", &error))?);
        Ok(new)
    }

    /// Which of the ranks this is, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub(super) fn check_rank(&self, what: &'static str, rank: usize) -> Result<c_int> {
        check_rank(what, rank, self.ranks)
    }

    /// Admits a call on the stream. Returns whether the ranks compare their calls first, as they do in a
    /// checking mode.
    pub(super) fn admit(&self, stream: &Stream) -> Result<bool> {
        self.session.admit(stream.engine().id())?;
        stream.unrecorded("recording a communicator's call", "make it between two replays")?;
        Ok(stream.core().check != Check::Off)
    }

    /// Claims what `declare` declares, and gives its result to NCCL calls that queue on the stream.
    ///
    /// # Safety
    /// Those calls touch nothing but the uses, in the way that they say.
    pub(super) unsafe fn submit<A>(
        &self,
        stream: &Stream,
        name: &'static str,
        declare: impl FnMut(&mut Uses<'_>) -> Result<A>,
        work: impl FnOnce(&Nccl, A, Comm, Raw) -> c_int,
    ) -> Result<()> {
        let (connection, (mut claim, declared)) =
            (&self.connection, stream.engine().acquire(stream.for_work()?, declare)?);
        let number = claim.ticket();
        connection.await_room(number)?;
        claim.describe("collective", name, 0);
        claim.queue_foreign(|raw, behind| {
            connection.call(
                (name, number),
                |comm| work(connection.nccl, declared, comm, raw),
                behind,
            )
        })?;
        claim.end()
    }
}

fn check_rank(what: &'static str, rank: usize, ranks: usize) -> Result<c_int> {
    if rank >= ranks {
        return Err(Error::invalid(
            what,
            format!("{rank} is not one of {ranks} ranks, counted from 0"),
        ));
    }
    Ok(rank as c_int)
}

impl Drop for Communicator {
    fn drop(&mut self) {
        if self.process.has_forked() {
            return std::mem::forget(self.watcher.take());
        }
        self.connection.close();
        _ = self.watcher.take().map(Thread::join);
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Communicator(rank {} of {}, in {})", self.rank, self.ranks, self.session)
    }
}

impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("UniqueId")
    }
}
