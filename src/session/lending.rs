//! Lends buffers and streams to other code, whose work then counts as the session's own.

use super::Stream;
use super::check::Check;
use super::order::{Use, Uses};
use super::state::Locked;
use crate::types::buffer::Span;
use crate::{DevicePtr, Error, Handle, Result};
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
crate::types::tuples::for_each_tuple!(lend_tuple);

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
