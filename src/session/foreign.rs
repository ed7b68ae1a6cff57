//! Addresses and streams that pass between the session and other code.

use super::check::Check;
use super::driver::Queue;
use super::order::{Use, Uses};
use super::state::{Locked, State};
use super::{Session, Stream};
use crate::backend::{Foreign, Raw};
use crate::books::registry::{Key, Origin, Tag};
use crate::buffer::{Span, element_size};
use crate::limits::byte_size;
use crate::{Buffer, DevicePtr, Element, Error, Handle, Result};
use std::ffi::c_void;

/// What [`lend`](Stream::lend) takes: a [`Handle`], a tuple of them, or a slice of them.
pub trait Lend: Loan {
    /// A [`DevicePtr`] for each handle, in the same shape.
    type Addresses;

    #[doc(hidden)]
    fn addresses(&self, stream: &Stream) -> Result<Self::Addresses>;
}

pub trait Loan {
    fn spans(&self, spans: &mut Vec<Span>);
}

impl<H: Handle> Lend for H {
    type Addresses = DevicePtr<H::Target>;

    fn addresses(&self, stream: &Stream) -> Result<Self::Addresses> {
        stream.device_ptr(*self)
    }
}

impl<H: Handle> Loan for H {
    fn spans(&self, spans: &mut Vec<Span>) {
        spans.push(self.span());
    }
}

impl<H: Handle> Lend for &[H] {
    type Addresses = Vec<DevicePtr<H::Target>>;

    fn addresses(&self, stream: &Stream) -> Result<Self::Addresses> {
        self.iter().map(|handle| handle.addresses(stream)).collect()
    }
}

impl<H: Handle> Loan for &[H] {
    fn spans(&self, spans: &mut Vec<Span>) {
        spans.extend(self.iter().map(H::span));
    }
}

macro_rules! lend_tuple {
    ($($item:ident $index:tt)*) => {
        impl<$($item: Lend),*> Lend for ($($item,)*) {
            type Addresses = ($($item::Addresses,)*);

            fn addresses(&self, stream: &Stream) -> Result<Self::Addresses> {
                Ok(($(self.$index.addresses(stream)?,)*))
            }
        }

        impl<$($item: Loan),*> Loan for ($($item,)*) {
            fn spans(&self, spans: &mut Vec<Span>) {
                $(self.$index.spans(spans);)*
            }
        }
    };
}
crate::tuples::for_each_tuple!(lend_tuple);

/// Takes back what `lend` lent, on a panic too.
struct Return<'a> {
    stream: &'a Stream,
    lent: Vec<(Span, Use)>,
}

impl Return<'_> {
    fn take_back(&mut self) -> Result<()> {
        let (stream, core) = (self.stream.index(), self.stream.core());
        let (lent, mut state) = (std::mem::take(&mut self.lent), core.lock()?);
        let alive = lent.into_iter().filter(|(span, _)| state.buffers.resolve(span).is_ok());
        let uses: Vec<_> = alive.map(|(_, used)| used).collect();
        for used in &uses {
            let exposed = &mut state.buffers[used.key].extras().exposed;
            exposed
                .iter()
                .position(|&other| other == stream)
                .map(|place| exposed.swap_remove(place));
        }
        let tick = state.schedule.timeline.advance(stream);
        state.after(tick, &uses)?;
        if core.check == Check::Off {
            Ok(())
        } else {
            self.stream.check_work(state, &uses, "the code that borrowed it")
        }
    }
}

impl Drop for Return<'_> {
    fn drop(&mut self) {
        if !self.lent.is_empty() {
            _ = self.take_back();
        }
    }
}

impl Stream {
    /// The address that a kernel would get for the handle, to put in a struct or a table. It orders
    /// nothing: for launches of your own, use [`lend`](Self::lend) or [`expose`](Self::expose).
    pub fn device_ptr<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        let mut state = self.core().lock()?;
        state.schedule.shared = true;
        Ok(DevicePtr::from_address(
            state.address(&state.using(&handle.span(), false)?) + handle.start() as u64,
        ))
    }

    /// Stores the address of `target` in `slot`: one pointer of a table, or a pointer variable from
    /// [`Module::symbol`](crate::Module::symbol). Launches that use the slot's buffer, or the
    /// variable's module, then count as writing `target`.
    pub fn store_address<H: Handle>(
        &self,
        slot: Buffer<DevicePtr<H::Target>>,
        target: H,
    ) -> Result<()> {
        let address = self.address_of(&target.span())? + target.start() as u64;
        self.write(slot, &[DevicePtr::from_address(address)])?;
        self.link(&slot.span, target.span())
    }

    /// Runs `work` with the addresses of one or several buffers and this stream's `CUstream`. What
    /// it queues on that stream counts as one operation that may write all of them.
    ///
    /// It fails if the thread's current device is not the session's. On the CPU backend it blocks
    /// first, and `work` gets host addresses and a null stream.
    ///
    /// ```
    /// # let session = devsession::Session::new()?;
    /// # fn saxpy(_: u64, _: u64, _: *mut std::ffi::c_void) {}
    /// let (x, y) = (session.zeros::<f32>(100)?, session.zeros::<f32>(100)?);
    /// session.lend((x, y), |(x, y), stream| saxpy(x.address(), y.address(), stream))?;
    /// # devsession::Result::Ok(())
    /// ```
    pub fn lend<L: Lend, R>(
        &self,
        handles: L,
        work: impl FnOnce(L::Addresses, *mut c_void) -> R,
    ) -> Result<R> {
        let (addresses, mut spans) = (handles.addresses(self)?, vec![]);
        handles.spans(&mut spans);
        let (mut state, uses) = self.hand_over(&spans)?;
        let mut loan = Return { stream: self, lent: vec![] };
        for used in uses {
            state.buffers[used.key].extras().exposed.push(self.index());
            loan.lent.push((state.buffers.whole(used.key), used));
        }
        drop(state);
        self.wait_on_the_cpu_backend()?;
        let result = work(addresses, self.raw()?);
        loan.take_back().map(|()| result)
    }

    /// Lends a buffer for the rest of its life. Other code may use the address at any time, in work
    /// on this stream or, if this is the default stream, in plain `<<<>>>` launches.
    ///
    /// The session's other streams then take turns with this one whenever they use the buffer, so
    /// [`lend`](Self::lend) overlaps better. It fails, and blocks, as that does.
    pub fn expose<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        let address = self.device_ptr(handle)?;
        let whole = {
            let state = self.core().lock()?;
            state.buffers.whole(state.buffers.resolve(&handle.span())?)
        };
        let (mut state, uses) = self.hand_over(&[whole])?;
        for used in uses {
            let extras = state.buffers[used.key].extras();
            if !extras.exposed_for_good.contains(&self.index()) {
                extras.exposed_for_good.push(self.index());
                extras.exposed.push(self.index());
            }
        }
        drop(state);
        self.wait_on_the_cpu_backend().map(|()| address)
    }

    /// The `CUstream`, which is also a `cudaStream_t`. It is null on the CPU backend.
    pub fn raw(&self) -> Result<*mut c_void> {
        let mut state = self.core().lock()?;
        state.schedule.shared = true;
        state.schedule.prepare(self.index())?;
        Ok(if self.device().is_gpu() {
            self.queue().raw as *mut c_void
        } else {
            std::ptr::null_mut()
        })
    }

    /// Makes a buffer of `len` elements that another library owns. Other code may go on using it as
    /// if it were [`expose`](Self::expose)d on this stream. [`free`](Self::free) blocks until the
    /// session's work on it is done, and leaves the memory alone.
    ///
    /// # Safety
    /// The memory must stay allocated until the buffer is freed or the session is closed, and work
    /// on other streams that uses it must have finished. On the CPU backend it is host memory,
    /// which must be initialised.
    #[track_caller]
    pub unsafe fn adopt<T: Element>(&self, pointer: DevicePtr<T>, len: usize) -> Result<Buffer<T>> {
        let (address, bytes) = (pointer.address(), byte_size(len, element_size::<T>())?);
        let refuse = |reason: String| Err(Error::invalid("memory to adopt", reason));
        let Some(end) = address.checked_add(bytes as u64).filter(|_| address != 0 || bytes == 0)
        else {
            return refuse(format!("{bytes} bytes can't start at {address:#x}"));
        };
        if !address.is_multiple_of(align_of::<T>() as u64) {
            return refuse(format!("{address:#x} is not a multiple of {}", align_of::<T>()));
        }
        if bytes > 0 {
            // SAFETY: it is no stream.
            self.core().driver.call(|backend| unsafe {
                backend.check_foreign(Foreign::Memory { address, bytes })
            })?;
        }
        let mut state = self.core().lock()?;
        let shares = |start: u64, size: usize| start.max(address) < end.min(start + size as u64);
        if state.buffers.iter().any(|(_, entry)| shares(entry.address, entry.bytes))
            || state.device.pool.contains(address)
        {
            return refuse("the session has some of it already; slice that buffer instead".into());
        }
        let (span, key) = state.buffers.insert(address, bytes, Origin::Adopted, Tag::of::<T>());
        let extras = state.buffers[key].extras();
        (extras.exposed, extras.exposed_for_good) = (vec![self.index()], vec![self.index()]);
        state.schedule.shared = true;
        self.scope.iter().for_each(|scope| scope.add(span));
        Ok(span.typed())
    }

    /// Like `device_ptr`, for an address that goes only into the session's own buffers.
    pub(crate) fn address_of(&self, span: &Span) -> Result<u64> {
        self.annotate(span, |entry| entry.address + span.offset as u64)
    }

    /// Notes that the first word of `slot` points into `target`.
    pub(crate) fn link(&self, slot: &Span, target: Span) -> Result<()> {
        let mut state = self.core().lock()?;
        let key = state.buffers.resolve(slot)?;
        state.buffers[key].extras().links.insert(slot.offset, target);
        state.buffers.has_links = true;
        Ok(())
    }

    /// The buffer that a stored pointer leads to, or `None` for null and for foreign memory.
    pub(crate) fn buffer_at(&self, address: u64) -> Result<Option<Span>> {
        let mut state = self.core().lock()?;
        Ok(state.owner_of(address)?.map(|key| state.buffers.whole(key)))
    }

    /// Puts the stream behind all work on the spans, and on what they link to.
    fn hand_over(&self, spans: &[Span]) -> Result<(Locked<'_>, Uses)> {
        let core = self.core();
        if let (Some(current), Some(session)) =
            (core.driver.call(|backend| backend.caller_device())?, self.device().ordinal)
            && current != session
        {
            return Err(Error::WrongDevice { current, session });
        }
        let mut state = core.lock()?;
        let mut uses = Uses::new();
        core.admit_all(&mut state, &mut uses, |state, uses| {
            for span in spans {
                let used =
                    state.using(span, false).map(|read| state.using(span, true).unwrap_or(read))?;
                uses.push(if state.buffers[used.key].is_nested() {
                    state.using_whole(used.key, true)
                } else {
                    used
                });
            }
            state.follow_links(uses);
            Ok(())
        })?;
        state.before(self.index(), &uses)?;
        state.schedule.prepare(self.index())?;
        Ok((state, uses))
    }

    /// There, other code has no stream to queue on, and follows the address at once.
    fn wait_on_the_cpu_backend(&self) -> Result<()> {
        if self.device().is_gpu() { Ok(()) } else { self.synchronize() }
    }
}

impl State {
    /// The buffer that `address` is in or just past, or `None` if it is not the session's memory.
    pub fn owner_of(&mut self, address: u64) -> Result<Option<Key>> {
        if address == 0 {
            return Ok(None);
        }
        match self.buffers.find(address).or_else(|| self.buffers.find(address - 1)) {
            None if self.device.pool.contains(address) => Err(Error::UnknownAddress { address }),
            found => Ok(found),
        }
    }
}

impl Session {
    /// Works on another library's `CUstream` or `cudaStream_t`, which stays that library's. Null is
    /// CUDA's legacy stream.
    ///
    /// # Safety
    /// It must be a live stream until the returned one is dropped or the session is closed.
    pub unsafe fn adopt_stream(&self, stream: *mut c_void) -> Result<Stream> {
        let core = self.core();
        // SAFETY: the caller's promise.
        let queue = unsafe {
            core.driver.call(|backend| backend.check_foreign(Foreign::Stream(stream as Raw)))?;
            Queue::adopt(stream as Raw)
        };
        core.lock()?.schedule.shared = true;
        Stream::open(core, queue, self.scope.clone())
    }
}
