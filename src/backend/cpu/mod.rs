//! Stands in for a GPU: host memory, streams that really run behind the caller, and the same
//! kernel source through the system's C++ compiler.

mod addresses;
mod block;
pub(crate) mod compile;
mod graph;
mod grid;
mod heap;
mod library;
mod memory;
pub(crate) mod object_file;
mod polling;
mod program;
mod queue;
mod raw;
mod shared;
mod stacks;
mod strided;
mod traps;
mod unwritten;
mod watch;

pub(crate) use addresses::is_cpu_device_address;
pub(crate) use heap::is_cpu_heap_address;

use super::{Backend, Change, Direction, Foreign, Goal, Loaded, Node, Op, Raw, Repeat, Resource};
use crate::host::pages;
use crate::host::{cores, memcpy};
use crate::source::Source;
use crate::source::image::Image;
use crate::types::capture::Capture;
use crate::types::grid::Geometry;
use crate::types::lock::{Lock, Rank};
use crate::types::pitched::Pitched;
use crate::{Device, Error, Result};
use addresses::Listed;
use graph::Graph;
use memory::Memory;
use program::{CpuKernel, CpuModule};
use queue::{Fault, Position, Worker};
use raw::{borrow, into_raw};
use std::mem::MaybeUninit;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use unwritten::Unwritten;
use watch::Watcher;

pub(crate) struct Cpu {
    device: Device,
    memory: Lock<Memory>,
    fault: Fault,
    /// It is there from the first new buffer of a checking mode on.
    unwritten: OnceLock<Arc<Lock<Unwritten>>>,
    /// Whether work runs only when something waits for it: the latest that a GPU could run it.
    lazy: bool,
}

struct Event {
    timed: bool,
    recorded: Lock<Option<(Position, Arc<OnceLock<Instant>>)>>,
}

impl Event {
    fn position(&self) -> Option<Position> {
        self.recorded.lock().as_ref().map(|(position, _)| position.clone())
    }

    fn time(&self) -> Option<Instant> {
        self.recorded.lock().as_ref()?.1.get().copied()
    }
}

impl Cpu {
    pub fn new() -> Self {
        let (memory, processors) = (pages::physical_memory(), cores());
        let device =
            Device { ordinal: None, name: format!("{processors} cores"), memory, processors };
        Self {
            device,
            memory: Lock::new(Rank::CpuMemory, Memory::new(memory)),
            fault: Fault::default(),
            unwritten: OnceLock::new(),
            lazy: false,
        }
    }

    #[cfg(test)]
    pub fn lazy() -> Self {
        Self { lazy: true, ..Self::new() }
    }

    /// Claims to be GPU `ordinal`, for tests that would otherwise need a second GPU.
    #[cfg(test)]
    pub fn posing_as_gpu(ordinal: usize) -> Self {
        let mut cpu = Self::lazy();
        cpu.device.ordinal = Some(ordinal);
        cpu
    }

    fn unwritten(&self) -> Arc<Lock<Unwritten>> {
        self.unwritten
            .get_or_init(|| Arc::new(Lock::new(Rank::CpuUnwritten, Unwritten::default())))
            .clone()
    }

    fn health(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }
}

/// # Safety
/// Both ranges are valid, and free of races, when the task runs.
unsafe fn copy(to: u64, from: u64, bytes: usize) -> impl FnOnce() -> Result<()> {
    move || {
        // SAFETY: the caller's promise.
        unsafe { memcpy::cached(to as *mut u8, from as *const u8, bytes) };
        Ok(())
    }
}

/// `None` for an event that was never recorded.
///
/// # Safety
/// The goal's handle is live.
unsafe fn position_of(goal: Goal) -> Option<Position> {
    // SAFETY: the caller's promise.
    unsafe {
        match goal {
            Goal::Stream(0) | Goal::Device => None,
            Goal::Stream(raw) => Some(borrow::<Worker>(raw).position()),
            Goal::Event(raw) => borrow::<Event>(raw).position(),
        }
    }
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn alloc(&self, bytes: usize) -> Result<Option<u64>> {
        Ok(self.memory.lock().alloc(bytes))
    }

    fn free_memory(&self) -> Result<usize> {
        Ok(self.memory.lock().free())
    }

    fn has_virtual_memory(&self) -> bool {
        true
    }

    fn reserve(&self, bytes: usize) -> Result<Option<u64>> {
        let list = |&start: &u64| {
            _ = self.memory.lock().reservations.insert(start, Listed::new(start, bytes))
        };
        Ok(memory::reserve(bytes).inspect(list))
    }

    fn create_chunk(&self, bytes: usize) -> Result<Option<Raw>> {
        Ok(self.memory.lock().create_chunk(bytes))
    }

    unsafe fn map(&self, address: u64, _: Raw, bytes: usize) -> Result<bool> {
        // SAFETY: the caller's promise.
        Ok(unsafe { memory::map(address, bytes) })
    }

    unsafe fn pin(&self, start: *mut u8, bytes: usize) -> Result<()> {
        self.memory.lock().pins.insert(start as usize, bytes);
        Ok(())
    }

    fn is_pinned(&self, _: *const u8, _: usize) -> Result<bool> {
        Ok(false)
    }

    fn create_stream(&self, _: bool, _: u32) -> Result<Raw> {
        Ok(into_raw(Worker::new(self.fault.clone(), self.lazy)?))
    }

    fn create_event(&self, timed: bool) -> Result<Raw> {
        Ok(into_raw(Event { timed, recorded: Lock::new(Rank::CpuEvent, None) }))
    }

    unsafe fn release(&self, resource: Resource) -> Result<()> {
        // SAFETY: each was made by this backend as that type, and is not used again.
        unsafe {
            match resource {
                Resource::Memory(address) => {
                    let pages = self.memory.lock().remove_allocation(address);
                    drop(pages);
                }
                Resource::Addresses { address, bytes } => {
                    self.memory.lock().reservations.remove(&address);
                    memory::release_addresses(address, bytes)?
                }
                Resource::Chunk(chunk) => self.memory.lock().release_chunk(chunk),
                Resource::Mapping { address, bytes } => memory::unmap(address, bytes)?,
                Resource::Pin(start) => _ = self.memory.lock().pins.remove(&start),
                Resource::Stream(raw) => drop(Box::from_raw(raw as *mut Worker)),
                Resource::Event(raw) => drop(Box::from_raw(raw as *mut Event)),
                Resource::Module(raw) => drop(Box::from_raw(raw as *mut CpuModule)),
                Resource::Graph(raw) => drop(Box::from_raw(raw as *mut Graph)),
            }
        }
        Ok(())
    }

    unsafe fn enqueue(&self, stream: Raw, op: &Op<'_>) -> Result<()> {
        self.health()?;
        // One that poses as a GPU is asked to use the legacy stream, where no work can be.
        if cfg!(test) && stream == 0 {
            return Ok(());
        }
        // SAFETY: the handles are live, and the caller keeps the memory valid until the task has run.
        unsafe {
            let worker = borrow::<Worker>(stream);
            if let Some((maps, (to, rows))) =
                self.unwritten.get().cloned().zip(unwritten::written_by(op))
            {
                worker.push(move || {
                    let (mut maps, starts) = (maps.lock(), rows.rows().map(|row| to + row as u64));
                    starts.for_each(|start| maps.note_write(start..start + rows.size[0] as u64));
                    Ok(())
                });
            }
            match *op {
                Op::Upload { to, from, bytes, pinned: false } => {
                    let mut held = pages::reserve::<MaybeUninit<u8>>(bytes)?;
                    held.extend_from_slice(std::slice::from_raw_parts(from.cast(), bytes));
                    worker.push(move || copy(to, held.as_ptr() as u64, bytes)());
                }
                Op::Upload { to, from, bytes, .. } => worker.push(copy(to, from as u64, bytes)),
                Op::Download { to, from, bytes } => worker.push(copy(to as u64, from, bytes)),
                Op::Copy { to, from, bytes } | Op::CopyFromGpu { to, from, bytes, .. } => {
                    worker.push(copy(to, from, bytes))
                }
                Op::Fill { to, bytes, pattern, width } => {
                    worker.push(strided::fill(to, Pitched::flat(bytes), pattern, width));
                }
                Op::StridedCopy { to, from, copy, direction: Direction::Up { pinned: false } } => {
                    worker.push(strided::copy_buffered(to, from, *copy)?);
                }
                Op::StridedCopy { to, from, copy, .. } => {
                    worker.push(strided::copy(to, from, *copy))
                }
                Op::StridedFill { to, layout, pattern, width } => {
                    worker.push(strided::fill(to, *layout, pattern, width));
                }
                Op::Launch { function, geometry, arguments } => {
                    worker.push(borrow::<CpuKernel>(function).launch(
                        *geometry,
                        arguments,
                        |_, _| Ok(None),
                    ));
                }
                Op::Watched { function, geometry, arguments, watch } => {
                    let (watch, maps) = (watch.clone(), self.unwritten());
                    let pins = self
                        .memory
                        .lock()
                        .pins
                        .iter()
                        .map(|(&start, bytes)| start..start + bytes)
                        .collect();
                    worker.push(borrow::<CpuKernel>(function).launch(
                        *geometry,
                        arguments,
                        move |library, arguments| {
                            Watcher::new(library, watch, arguments, &mut maps.lock(), pins)
                        },
                    ));
                }
                Op::Poison { to, bytes } => {
                    let (maps, fill) =
                        (self.unwritten(), strided::fill(to, Pitched::flat(bytes), 0xff, 1));
                    worker.push(move || fill().map(|()| maps.lock().add(to, bytes)));
                }
                Op::Graph(graph) => {
                    let queue = |node: &Node| node.with_op(|op| self.enqueue(stream, &op));
                    borrow::<Graph>(graph).in_order().try_for_each(queue)?;
                }
                Op::Record(event) => {
                    let (event, time) = (borrow::<Event>(event), Arc::new(OnceLock::new()));
                    if event.timed {
                        let time = time.clone();
                        worker.push(move || {
                            time.get_or_init(Instant::now);
                            Ok(())
                        });
                    }
                    *event.recorded.lock() = Some((worker.position(), time));
                }
                Op::Wait(event) => {
                    if let Some(position) = borrow::<Event>(event).position() {
                        worker.push(move || {
                            position.reach();
                            Ok(())
                        });
                    }
                }
            }
        }
        Ok(())
    }

    unsafe fn wait(&self, goal: Goal) -> Result<()> {
        // SAFETY: the handle is live.
        unsafe { position_of(goal) }.inspect(Position::reach);
        self.health()
    }

    unsafe fn is_reached(&self, goal: Goal) -> Result<bool> {
        // SAFETY: the handle is live.
        let reached = unsafe { position_of(goal) }.is_none_or(|position| position.is_reached());
        self.health().map(|()| reached)
    }

    unsafe fn capture(&self, _: Raw) -> Result<Option<Capture>> {
        Ok(None)
    }

    fn can_repeat(&self) -> bool {
        false
    }

    unsafe fn build_graph(
        &self,
        nodes: &[Node],
        edges: &[Vec<usize>],
        _: Option<&Repeat>,
    ) -> Result<Raw> {
        Ok(into_raw(Graph::new(nodes, edges)))
    }

    unsafe fn change_graph(&self, graph: Raw, change: Change<'_>) -> Result<()> {
        if let Change::Node(index, node) = change {
            // SAFETY: the caller's promise.
            unsafe { &mut *(graph as *mut Graph) }.nodes[index] = node.clone();
        }
        Ok(())
    }

    unsafe fn capture_graph(&self, _: Raw, _: &mut dyn FnMut()) -> Result<Option<Raw>> {
        let reason = "a borrower there works at once, on the host, so there is nothing to replay; \
                      launch a kernel instead, or call `lend` between two replays";
        Err(Error::Unsupported {
            what: "recording `lend` on the CPU backend",
            reason: reason.into(),
        })
    }

    unsafe fn elapsed(&self, start: Raw, end: Raw) -> Result<Duration> {
        // SAFETY: the handles are live.
        let times = unsafe { borrow::<Event>(start).time().zip(borrow::<Event>(end).time()) };
        Ok(times.map_or(Duration::ZERO, |(start, end)| end.saturating_duration_since(start)))
    }

    fn compile(&self, source: &Source) -> Result<Image> {
        Ok(compile::compile(source)?.image)
    }

    fn load(&self, image: &Image) -> Result<Loaded> {
        program::load(image)
    }

    fn capability(&self) -> Option<u32> {
        None
    }

    unsafe fn resident_blocks(&self, _: Raw, geometry: &Geometry) -> Result<usize> {
        Ok(grid::resident_blocks(geometry.threads.iter().product::<u32>() as usize))
    }

    fn heap_size(&self, at_least: usize) -> Result<usize> {
        heap::resize(at_least, self.device.memory)
    }

    fn caller_device(&self) -> Result<Option<usize>> {
        Ok(self.device.ordinal.map(|_| 0))
    }

    fn in_context(&self, work: &mut dyn FnMut()) -> Result<()> {
        work();
        Ok(())
    }

    unsafe fn check_foreign(&self, foreign: Foreign) -> Result<()> {
        match foreign {
            Foreign::Memory { .. } => Ok(()),
            Foreign::Stream(_) => Err(Error::Unsupported {
                what: "a foreign stream",
                reason: "the CPU backend has no CUDA streams".into(),
            }),
        }
    }
}
