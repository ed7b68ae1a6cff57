//! A session's settings.

use super::Session;
use super::check::Check;
use super::device_pool::DeviceMemory;
use super::pinned_pool::PinnedMemory;
use super::schedule::Schedule;
use super::staging::{Settings, Staging};
use super::state::{Core, Shared, State};
use super::stream::Stream;
use crate::backend::{self, Backend};
use crate::driver::{Driver, Queue};
use crate::tracking::registry::Registry;
use crate::types::buffer::SessionId;
use crate::{Error, Result};
use std::sync::Arc;

#[derive(Debug, Clone, Copy)]
enum Place {
    Cpu,
    Gpu(usize),
}

/// The settings of a session that is not open yet.
///
/// ```
/// let session = devsession::Session::builder().budget(1 << 20).open()?;
/// assert!(session.alloc::<u8>(2 << 20).is_err());
/// # devsession::Result::Ok(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    place: Option<Place>,
    budget: Option<usize>,
    heap_size: Option<usize>,
    staging: Settings,
    check: Option<Check>,
}

impl Builder {
    /// Uses the CPU backend, whatever `DEVSESSION_BACKEND` says.
    pub fn cpu(self) -> Self {
        Self { place: Some(Place::Cpu), ..self }
    }

    /// Uses this GPU, whatever `DEVSESSION_BACKEND` says.
    pub fn cuda(self, ordinal: usize) -> Self {
        Self { place: Some(Place::Gpu(ordinal)), ..self }
    }

    /// Limits the device memory that the session reserves. Sizes count in steps of 256 bytes.
    pub fn budget(self, bytes: usize) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Makes the heap behind kernels' `malloc` at least this large; it starts at 8 MiB.
    ///
    /// The process has one heap per device, and it can't grow once a kernel has used it. A size
    /// that the device can't give is an [`Error::Limit`].
    pub fn heap_size(self, bytes: usize) -> Self {
        Self { heap_size: Some(bytes), ..self }
    }

    /// The most threads that work on one large pageable copy, counting the caller. The default is
    /// one per core, up to 12.
    pub fn staging_threads(mut self, threads: usize) -> Self {
        self.staging.threads = Some(threads);
        self
    }

    /// The most that a large pageable copy sends over the link at a time: a power of two from 4 KiB
    /// to 32 MiB, and 4 MiB by default. The session pins up to 16 such chunks, and 60 MiB at most.
    pub fn staging_chunk(mut self, bytes: usize) -> Self {
        self.staging.chunk = Some(bytes);
        self
    }

    /// Sets the checking mode, whatever `DEVSESSION_CHECK` says.
    pub fn check(self, check: Check) -> Self {
        Self { check: Some(check), ..self }
    }

    /// Opens the session.
    pub fn open(self) -> Result<Session> {
        let backend = match self.place.map_or_else(place_from_environment, Ok)? {
            Place::Cpu => Box::new(backend::cpu::Cpu::new()),
            Place::Gpu(ordinal) => backend::gpu(ordinal)?,
        };
        self.open_on(backend)
    }

    pub(crate) fn open_on(self, backend: Box<dyn Backend>) -> Result<Session> {
        let check = self.check.map_or_else(Check::from_environment, Ok)?;
        let (id, driver) = (SessionId::next(backend.device()), Driver::new(backend));
        let staging = Staging::new(&driver, self.staging)?;
        if let Some(bytes) = self.heap_size {
            driver.call(|backend| backend.heap_size(bytes))?;
        }
        let state = State {
            buffers: Registry::new(id),
            device: DeviceMemory::default(),
            pinned: PinnedMemory::default(),
            schedule: Schedule::new(&driver),
            claims: Default::default(),
            outbox: None,
            closed: false,
        };
        let core = Shared(Arc::new(Core {
            id,
            check,
            budget: self.budget,
            state: state.into(),
            unclaimed: Default::default(),
            growth: Default::default(),
            staging,
            builtin: Default::default(),
            driver,
        }));
        Ok(Session { default: Stream::open(&core, Queue::new(&core.driver, true)?, None)? })
    }
}

fn place_from_environment() -> Result<Place> {
    match std::env::var_os("DEVSESSION_BACKEND")
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
        .trim()
    {
        "" if cfg!(feature = "cuda") => Ok(Place::Gpu(0)),
        "" | "cpu" => Ok(Place::Cpu),
        "cuda" => Ok(Place::Gpu(0)),
        other => Err(Error::invalid(
            "DEVSESSION_BACKEND",
            format!("{other:?} is neither `cpu` nor `cuda`"),
        )),
    }
}
