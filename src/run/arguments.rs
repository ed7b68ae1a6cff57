//! A launch's kernel and arguments, and which of those the kernel can't follow.

use super::books::Origin;
use super::launches::{Doubt, Problem};
use super::layer::Layer;
use super::real::OK;
use crate::backend::cuda::pointers::is_unknown;
use crate::host::pages::is_readable;
use crate::source::{mangled, names};
use crate::types::fork::PerProcess;
use crate::types::lock::{Lock, Rank};
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::ops::Range;
use std::sync::Arc;

/// A word that is not declared as a pointer is taken for one only among the addresses of heaps, stacks and devices.
const LIKELY_ADDRESSES: Range<u64> = 1 << 40..1 << 47;

/// The three arguments of a launch that say what runs. The first is a `CUfunction` or a `CUkernel`.
#[derive(Clone, Copy)]
pub(super) struct Given {
    pub function: usize,
    pub pointers: *const *const u8,
    pub extra: *const usize,
}

pub(super) struct Signature {
    pub name: Arc<str>,
    /// Whether each parameter is a pointer. A C name does not tell.
    pointers: Option<Vec<bool>>,
}

impl Given {
    /// Drivers before CUDA 12.3 don't tell.
    pub fn signature(&self) -> Arc<Signature> {
        type Known = HashMap<CString, Arc<Signature>>;
        static KNOWN: PerProcess<Lock<Known>> =
            PerProcess::new(|| Lock::new(Rank::LayerReports, HashMap::new()));
        let mut name = std::ptr::null::<c_char>();
        // SAFETY: each call refuses the other's kind of handle, and gives a C string for its own.
        let symbol = unsafe {
            let is_named = driver!(cuKernelGetName(&mut name, self.function)) == OK
                || driver!(cuFuncGetName(&mut name, self.function)) == OK;
            if is_named { CStr::from_ptr(name) } else { c"(unnamed)" }
        };
        let mut known = KNOWN.get().lock();
        known.get(symbol).cloned().unwrap_or_else(|| {
            let text = symbol.to_string_lossy();
            let signature = Signature {
                name: names::demangle(&text).into(),
                pointers: mangled::pointers(&text),
            };
            known.entry(symbol.into()).or_insert(Arc::new(signature)).clone()
        })
    }

    /// Each argument's offset among the packed ones, and its bytes. Drivers before CUDA 12.4 give none.
    ///
    /// # Safety
    /// The driver has accepted the launch.
    unsafe fn arguments(&self) -> Vec<(usize, &[u8])> {
        const PACKED: usize = 1;
        const PACKED_SIZE: usize = 2;
        // SAFETY: the caller's promise. `extra` is pairs of a key and a value, up to a key of 0.
        unsafe {
            let pairs = (0..)
                .step_by(2)
                .take_while(|&at| !self.extra.is_null() && *self.extra.add(at) != 0);
            let value = |key| {
                pairs
                    .clone()
                    .find(|&at| *self.extra.add(at) == key)
                    .map(|at| *self.extra.add(at + 1))
            };
            let packed = value(PACKED).zip(value(PACKED_SIZE)).map(|(start, size)| {
                std::slice::from_raw_parts(start as *const u8, *(size as *const usize))
            });
            let argument = |index: usize| {
                let (mut offset, mut bytes) = (0usize, 0usize);
                let is_there =
                    driver!(cuKernelGetParamInfo(self.function, index, &mut offset, &mut bytes))
                        == OK
                        || driver!(cuFuncGetParamInfo(
                            self.function,
                            index,
                            &mut offset,
                            &mut bytes
                        )) == OK;
                match packed {
                    _ if !is_there => None,
                    Some(packed) => packed.get(offset..offset + bytes),
                    None => (!self.pointers.is_null())
                        .then(|| std::slice::from_raw_parts(*self.pointers.add(index), bytes)),
                }
                .map(|value| (offset, value))
            };
            (0..).map_while(argument).collect()
        }
    }

    /// The serial numbers of the buffers that the arguments point to, and what is wrong with them.
    ///
    /// # Safety
    /// The driver has accepted the launch.
    pub unsafe fn inspect(
        &self,
        layer: &Layer,
        context: usize,
        signature: &Signature,
    ) -> (Vec<u64>, Vec<Doubt>) {
        // SAFETY: the caller's promise.
        let (arguments, mut buffers, mut doubts) = (unsafe { self.arguments() }, vec![], vec![]);
        let pointers =
            signature.pointers.as_ref().filter(|pointers| pointers.len() == arguments.len());
        for (argument, (_, value)) in
            arguments.into_iter().enumerate().filter(|(_, it)| it.0 % 8 == 0)
        {
            let is_pointer = pointers.map(|pointers| pointers[argument]);
            let words = value.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word));
            for address in
                words.filter(|word| is_pointer == Some(true) || LIKELY_ADDRESSES.contains(word))
            {
                let (buffer, is_in_block) = {
                    let books = layer.books.lock();
                    (books.buffer_at(address), books.is_in_block(address))
                };
                // A pointer to the end of pinned memory is as good as one into it.
                let is_nowhere =
                    || [address, address.saturating_sub(1)].into_iter().all(is_unknown);
                let problem = match buffer {
                    Some(buffer) if buffer.freed.is_none() => {
                        buffers.push(buffer.serial);
                        let has_access = buffer.context == context
                            || buffer.origin == Origin::Pool
                            || layer.contexts.lock().has_access(context, buffer.context);
                        (!has_access).then_some(Problem::Elsewhere(buffer))
                    }
                    _ if !is_in_block && !is_nowhere() => None,
                    _ if is_readable(address as _) => Some(Problem::Host),
                    _ => buffer.map(Problem::Freed),
                };
                // A struct often has the host's pointer beside the device's, and its padding may hold anything.
                let is_guess = !is_pointer.unwrap_or(value.len() == 8)
                    && buffer
                        .is_none_or(|buffer| buffer.address != address || buffer.freed.is_none());
                doubts.extend(problem.map(|problem| Doubt {
                    argument,
                    address,
                    problem,
                    is_guess,
                }));
            }
        }
        (buffers, doubts)
    }
}
