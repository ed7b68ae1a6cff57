//! Opening a session, and its settings.

use super::check::{Check, report};
use super::core::Core;
use super::lifecycle::Session;
use super::stream::Stream;
use crate::backend::Backend;
use crate::backend::cpu::Cpu;
use crate::backend::cuda::{Cuda, has_driver};
use crate::driver::Driver;
use crate::driver::queue::Queue;
use crate::engine::{self, Engine};
use crate::source::disk;
use crate::transfer::{self, Transfer};
use crate::types::fork::Shared;
use crate::types::lock::{Lock, Rank};
use crate::{Error, Result};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

/// Which backend to open.
#[derive(Debug, Clone, Copy)]
enum Choice {
    Cpu,
    Gpu(usize),
    GpuOrCpu,
}

/// The settings of a session that is not open yet.
///
/// ```
/// let session = devsession::Session::builder().budget(1 << 20).open()?;
/// assert!(session.zeros::<u8>(2 << 20).is_err());
/// # devsession::Result::Ok(())
/// ```
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Builder {
    choice: Option<Choice>,
    budget: Option<usize>,
    max_idle: Option<usize>,
    spill: Option<usize>,
    virtual_memory: Option<bool>,
    heap_size: Option<usize>,
    staging: transfer::Settings,
    check: Option<Check>,
    compile_cache: Option<Option<PathBuf>>,
    trace: Option<PathBuf>,
}

impl Session {
    /// Opens GPU 0, and blocks while the driver starts. A driver that fails is an error. On a machine
    /// without NVIDIA's driver it opens the CPU backend and says so once on standard error, unless
    /// the feature `cuda` insists on a GPU. `DEVSESSION_BACKEND=cpu`, `cuda` or `auto` overrides all that.
    pub fn new() -> Result<Self> {
        Self::builder().open()
    }

    /// Opens the GPU with this number. The first session on it blocks while the driver starts.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::builder().cuda(ordinal).open()
    }

    /// Opens the CPU backend, which runs the same kernel source without a GPU. Does not block.
    pub fn cpu() -> Result<Self> {
        Self::builder().cpu().open()
    }

    /// Settings for a session: its device, memory, heap, staging and checking.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl Builder {
    /// Uses the CPU backend, whatever `DEVSESSION_BACKEND` says.
    pub fn cpu(self) -> Self {
        Self { choice: Some(Choice::Cpu), ..self }
    }

    /// Uses this GPU, whatever `DEVSESSION_BACKEND` says.
    pub fn cuda(self, ordinal: usize) -> Self {
        Self { choice: Some(Choice::Gpu(ordinal)), ..self }
    }

    /// Uses GPU 0 if the driver starts and finds one, and the CPU backend if not, without a note and
    /// whatever `DEVSESSION_BACKEND` says. A GPU that is found but fails to open is an error.
    pub fn gpu_or_cpu(self) -> Self {
        Self { choice: Some(Choice::GpuOrCpu), ..self }
    }

    /// Keeps compiled code in this folder for later processes, or nowhere, whatever
    /// `DEVSESSION_CACHE` says. The default is `devsession` in the user's cache folder.
    pub fn compile_cache(self, folder: Option<PathBuf>) -> Self {
        Self { compile_cache: Some(folder), ..self }
    }

    /// Limits the device memory that the session reserves. Sizes count in steps of 512 bytes.
    /// The driver maps whole granules of 2 MiB, so the last granule may reach past the budget.
    pub fn budget(self, bytes: usize) -> Self {
        Self { budget: Some(bytes), ..self }
    }

    /// Returns idle device memory beyond this much to the driver, as soon as a `free`, a `synchronize`
    /// or an allocation that grows the pool finds its work done. The same cap holds for idle
    /// [`Pinned`](crate::Pinned) memory. Without one, memory stays until it is needed elsewhere.
    /// Idle host memory for spilling has that cap too. Host memory goes back only when all streams
    /// are idle, as they are after [`Session::synchronize`].
    pub fn max_idle(self, bytes: usize) -> Self {
        Self { max_idle: Some(bytes), ..self }
    }

    /// When the budget or the device is full, moves the least recently used buffers to at most
    /// `host_budget` bytes of pinned memory. Any use brings a buffer back, under the same handle.
    ///
    /// A buffer stays on the device if its address has been given out, or while a table may point
    /// to it. One whose address a kernel computes needs [`keep_resident`](Stream::keep_resident).
    ///
    /// A buffer that comes back keeps its host copy until `trim`, or until the host needs the room.
    /// When both budgets are full, bringing a buffer back blocks, and exceeds `host_budget` for a
    /// while by at most that buffer's size.
    ///
    /// ```
    /// let session = devsession::Session::builder().budget(5 << 20).spill(1 << 30).open()?;
    /// let (first, second) = (session.upload(&vec![1; 1 << 20])?, session.upload(&vec![2; 1 << 20])?);
    /// assert_eq!(session.stats()?.spilled_bytes, 4 << 20);
    /// assert_eq!((session.get(&first, 0)?, session.get(&second, 0)?), (1, 2));
    /// # devsession::Result::Ok(())
    /// ```
    pub fn spill(self, host_budget: usize) -> Self {
        Self { spill: Some(host_budget), ..self }
    }

    /// Whether the pool uses the driver's virtual memory where there is any, whatever
    /// `DEVSESSION_VIRTUAL_MEMORY` says. It does by default. Turn it off for an MPI library that
    /// is slow on such memory; the pool can then give back only whole driver allocations.
    pub fn virtual_memory(self, on: bool) -> Self {
        Self { virtual_memory: Some(on), ..self }
    }

    /// Makes the heap behind kernels' `malloc` at least this large; it starts at 8 MiB.
    ///
    /// The process has one heap per device, and it can't grow once a kernel has used it. A size
    /// that the device can't give is an [`Error::Limit`].
    pub fn heap_size(self, bytes: usize) -> Self {
        Self { heap_size: Some(bytes), ..self }
    }

    /// The most threads that work on one large pageable copy, counting the caller: from 1 to 256. The
    /// default is one for each core that the caller may use, up to 16. Only those that find an idle
    /// core work.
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

    /// Writes a timeline of the session's work and memory to this file, whatever `DEVSESSION_TRACE` says.
    /// Perfetto opens it. A `%p` in its name stands for the process's id.
    pub fn trace(self, file: impl Into<PathBuf>) -> Self {
        Self { trace: Some(file.into()), ..self }
    }

    /// Opens the session. The first on a GPU blocks while the driver starts.
    pub fn open(self) -> Result<Session> {
        let backend: Box<dyn Backend> =
            match self.choice.map_or_else(choice_from_environment, Ok)? {
                Choice::Cpu => Box::new(Cpu::new()),
                Choice::Gpu(ordinal) => Box::new(Cuda::open(ordinal)?),
                Choice::GpuOrCpu => match Cuda::open(0) {
                    Err(Error::NoGpu { .. }) => Box::new(Cpu::new()),
                    gpu => Box::new(gpu?),
                },
            };
        self.open_on(backend)
    }

    pub(crate) fn open_on(self, backend: Box<dyn Backend>) -> Result<Session> {
        let check = self.check.map_or_else(Check::from_environment, Ok)?;
        let virtual_memory =
            self.virtual_memory.map_or_else(virtual_memory_from_environment, Ok)?
                && backend.has_virtual_memory()
                && check != Check::Separate;
        let driver = Driver::new(backend);
        let transfer = Transfer::new(&driver, self.staging)?;
        let settings = engine::Settings {
            budget: self.budget,
            max_idle: self.max_idle,
            spill: self.spill,
            virtual_memory,
            guard_bytes: check.guard_bytes(),
            separate: check == Check::Separate,
        };
        let named = || std::env::var_os("DEVSESSION_TRACE").map(PathBuf::from);
        let trace = self.trace.or_else(named).filter(|file| !file.as_os_str().is_empty());
        let engine = Shared::new(Engine::new(driver.clone(), settings, trace.as_deref())?);
        if let Some(bytes) = self.heap_size {
            engine.retrying_with_room(|| driver.call(|backend| backend.heap_size(bytes)))?;
        }
        let queue = engine.retrying_with_room(|| Queue::new(&driver, true))?;
        let builtin = Lock::new(Rank::Builtin, None);
        let compile_cache = self
            .compile_cache
            .unwrap_or_else(disk::default_folder)
            .and_then(|folder| std::path::absolute(folder).ok());
        let core = Shared::new(Core {
            engine,
            check,
            compile_cache,
            transfer,
            builtin,
            repeat_test: Lock::new(Rank::Builtin, None),
            capture_queues: Lock::new(Rank::CaptureQueues, vec![]),
        });
        let default = Stream::open_default(&core, queue)?;
        core.engine.open_spill_streams(core.transfer.crew())?;
        Engine::list(&core.engine);
        Ok(Session::over(default))
    }
}

fn choice_from_environment() -> Result<Choice> {
    match std::env::var_os("DEVSESSION_BACKEND")
        .unwrap_or_default()
        .to_string_lossy()
        .to_lowercase()
        .trim()
    {
        "" if cfg!(feature = "cuda") || has_driver() => Ok(Choice::Gpu(0)),
        "" => {
            static SAID: AtomicBool = AtomicBool::new(false);
            if !SAID.swap(true, Ordering::Relaxed) {
                report(format_args!(
                    "NVIDIA's driver is not installed, so kernels run on the CPU, far more slowly; \
                     DEVSESSION_BACKEND=cpu chooses that without this note"
                ));
            }
            Ok(Choice::Cpu)
        }
        "cpu" => Ok(Choice::Cpu),
        "cuda" => Ok(Choice::Gpu(0)),
        "auto" => Ok(Choice::GpuOrCpu),
        other => Err(Error::invalid(
            "DEVSESSION_BACKEND",
            format!("{other:?} is none of `cpu`, `cuda` and `auto`"),
        )),
    }
}

fn virtual_memory_from_environment() -> Result<bool> {
    const NAME: &str = "DEVSESSION_VIRTUAL_MEMORY";
    match std::env::var_os(NAME).unwrap_or_default().to_string_lossy().trim() {
        "" | "1" => Ok(true),
        "0" => Ok(false),
        other => Err(Error::invalid(NAME, format!("{other:?} is neither `0` nor `1`"))),
    }
}
