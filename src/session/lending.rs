//! Lends buffers and streams to other code, whose work then counts as the session's own.

use super::check::Check;
use super::stream::Stream;
use crate::types::buffer::Span;
use crate::{DevicePtr, Error, Handle, Result};
use std::ffi::c_void;

/// What [`lend`](Stream::lend) takes: a [`Handle`], a tuple of them, or a slice of them.
pub trait Lend: Spans {
    /// A [`DevicePtr`] for each handle, in the same shape.
    type Addresses;

    #[doc(hidden)]
    fn addresses(&self, stream: &Stream) -> Result<Self::Addresses>;
}

pub trait Spans {
    fn spans(&self, spans: &mut Vec<Span>);
}

impl<H: Handle> Lend for H {
    type Addresses = DevicePtr<H::Target>;

    fn addresses(&self, stream: &Stream) -> Result<Self::Addresses> {
        stream.present_address(*self)
    }
}

impl<H: Handle> Spans for H {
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

impl<H: Handle> Spans for &[H] {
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

        impl<$($item: Spans),*> Spans for ($($item,)*) {
            fn spans(&self, spans: &mut Vec<Span>) {
                $(self.$index.spans(spans);)*
            }
        }
    };
}
crate::types::tuples::for_each_tuple!(lend_tuple);

impl Stream {
    /// Runs `work` with the addresses of one or several buffers and this stream's `CUstream`. What
    /// it queues on that stream counts as one operation that may write all of them.
    ///
    /// `work` may call the session. Other threads' calls on the same bytes wait for it, but only for
    /// a second, in case it is waiting for them: they then count as made inside it. A buffer that is
    /// freed meanwhile keeps its memory until `work` returns.
    ///
    /// In a session that spills, the addresses hold only for what `work` queues.
    ///
    /// It fails if the thread's current device is not the session's. While `work` runs, the session's
    /// context is current. On the CPU backend it blocks first, and `work` gets host addresses and a
    /// null stream.
    ///
    /// In a [`recording`](Self::recording) on a GPU, `work` gets a stream that is being captured. It must
    /// queue its work there, and neither wait for that nor make a call that would be recorded.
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
        let mut spans = vec![];
        handles.spans(&mut spans);
        self.check_device()?;
        if let Some(log) = &self.log {
            let (mut work, mut result) = (Some(work), None);
            let loan = self.record_loan(log, &spans, &mut |raw| {
                result = work.take().map(|work| Ok(work(handles.addresses(self)?, raw)));
            });
            return result
                .transpose()
                .and_then(|result| loan.map(|()| result.expect("the work has run")));
        }
        let raw = self.raw()?;
        let mut loan = self.engine().lend(self.place()?, &spans)?;
        let addresses = handles.addresses(self)?;
        let (mut call, mut result) = (Some(move || work(addresses, raw)), None);
        self.driver()
            .call(|backend| backend.in_context(&mut || result = call.take().map(|call| call())))?;
        if let (Some(used), Check::Guards | Check::Separate) =
            (loan.take_back()?, self.core().check)
        {
            self.check_work(&used, "the code that borrowed it")?;
        }
        Ok(result.expect("the backend has run the work"))
    }

    /// Lends a buffer for the rest of its life. Other code may use the address at any time, in work
    /// on this stream or, if this is the default stream, in plain `<<<>>>` launches.
    ///
    /// The session's other streams then take turns with this one whenever they use the buffer, so
    /// [`lend`](Self::lend) overlaps better. It fails, and blocks, as that does.
    ///
    /// Buffers share the driver's allocations, so `cudaIpcGetMemHandle` on this address fails, or shows
    /// another process a neighbour. For that, use [`alloc_shareable`](Self::alloc_shareable).
    pub fn expose<H: Handle>(&self, handle: H) -> Result<DevicePtr<H::Target>> {
        self.refuse_recording_foreign_work()?;
        let address = self.device_ptr(handle)?;
        self.check_device()?;
        self.engine().expose(self.place()?, &handle.span()).map(|()| address)
    }

    /// The `CUstream`, which is also a `cudaStream_t`. It is null on the CPU backend.
    pub fn raw(&self) -> Result<*mut c_void> {
        self.refuse_recording_foreign_work()?;
        let raw = self.engine().share_stream(self.place()?)?;
        Ok(if self.device().is_gpu() { raw as *mut c_void } else { std::ptr::null_mut() })
    }

    fn refuse_recording_foreign_work(&self) -> Result<()> {
        let remedy =
            "the work that follows would run now, and not be recorded; queue it under `lend`";
        self.refuse_recording("giving out a stream or a buffer for good in a recording", remedy)
    }

    /// Fails if the calling thread's own launches would run on another GPU.
    fn check_device(&self) -> Result<()> {
        match (self.driver().call(|backend| backend.caller_device())?, self.device().ordinal) {
            (Some(current), Some(session)) if current != session => {
                Err(Error::WrongDevice { current, session })
            }
            _ => Ok(()),
        }
    }
}
