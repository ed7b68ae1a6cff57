//! What the driver says of an address. It knows only the block, so its answers are changed to the buffer's.

use super::books::{Buffer, Origin};
use super::call::Call;
use super::ipc::IpcHandle;
use super::real::{Code, OK};
use std::ffi::c_int;

/// An address that the driver does not know, to ask about in place of one that it should not know.
const NOWHERE: u64 = 8;

const HOST_POINTER: c_int = 4;
const PEER_TOKENS: c_int = 5;
const BUFFER_ID: c_int = 7;
const RANGE_START: c_int = 11;
const RANGE_SIZE: c_int = 12;

/// Has `ask` put a question to the driver, and `correct` change its answer for a buffer in a block.
fn answer(
    call: &Call<'_>,
    address: u64,
    ask: impl FnOnce(u64) -> Code,
    correct: impl FnOnce(&Buffer),
) -> Code {
    let books = call.layer.books.lock();
    let (is_in_block, buffer) = (books.is_in_block(address), books.buffer_at(address));
    drop(books);
    match buffer.filter(|buffer| buffer.freed.is_none()) {
        _ if !is_in_block => call.pass(),
        None => ask(NOWHERE),
        Some(buffer) => {
            let code = call.pass();
            if code == OK {
                correct(&buffer);
            }
            code
        }
    }
}

unsafe fn correct_attribute(call: &Call<'_>, buffer: &Buffer, attribute: c_int, out: *mut u64) {
    let value = match attribute {
        // Others keep registrations by this number, which the driver counts up from 0.
        BUFFER_ID => 1 << 62 | buffer.serial,
        RANGE_START => buffer.address,
        RANGE_SIZE => buffer.bytes as u64,
        PEER_TOKENS => return call.layer.books.lock().export(buffer),
        _ => return,
    };
    if !out.is_null() {
        // SAFETY: the driver has just written that many bytes there.
        unsafe { out.write_unaligned(value) };
    }
}

pub(super) unsafe fn attribute(call: &Call<'_>, out: *mut u64, which: c_int, address: u64) -> Code {
    // SAFETY: the arguments are the program's.
    unsafe {
        let ask = |address| driver!(cuPointerGetAttribute(out, which, address));
        answer(call, address, ask, |buffer| correct_attribute(call, buffer, which, out))
    }
}

pub(super) unsafe fn attributes(
    call: &Call<'_>,
    count: u32,
    which: *const c_int,
    outs: *const *mut u64,
    address: u64,
) -> Code {
    // SAFETY: the arguments are the program's, and are read once the driver has accepted them.
    unsafe {
        let each = || (0..count as usize).map(|index| (*which.add(index), *outs.add(index)));
        let ask = |other| {
            let code = driver!(cuPointerGetAttributes(count, which, outs, other));
            let echoes =
                each().take_while(|_| code == OK).filter(|(which, _)| *which == HOST_POINTER);
            echoes.filter(|(_, out)| **out == other).for_each(|(_, out)| *out = address);
            code
        };
        answer(call, address, ask, |buffer| {
            each().for_each(|(which, out)| correct_attribute(call, buffer, which, out))
        })
    }
}

pub(super) unsafe fn range(
    call: &Call<'_>,
    start: *mut u64,
    bytes: *mut u64,
    address: u64,
) -> Code {
    // SAFETY: the arguments are the program's.
    unsafe {
        answer(
            call,
            address,
            |address| driver!(cuMemGetAddressRange_v2(start, bytes, address)),
            |buffer| {
                correct_attribute(call, buffer, RANGE_START, start);
                correct_attribute(call, buffer, RANGE_SIZE, bytes);
            },
        )
    }
}

/// A call that gives something outside the process a hold on the memory. `refuse` makes it for another address.
pub(super) fn export(call: &Call<'_>, address: u64, refuse: impl FnOnce(u64) -> Code) -> Code {
    answer(call, address, refuse, |buffer| call.layer.books.lock().export(buffer))
}

/// The driver sets an attribute for a whole block, so no further buffer joins one.
pub(super) fn set_attribute(
    call: &Call<'_>,
    address: u64,
    refuse: impl FnOnce(u64) -> Code,
) -> Code {
    call.layer.books.lock().is_shared = true;
    export(call, address, refuse)
}

/// `cuIpcGetMemHandle`. Any process can open the result, with the layer or without.
pub(super) unsafe fn ipc_handle(call: &Call<'_>, out: *mut IpcHandle, address: u64) -> Code {
    // SAFETY: the arguments are the program's.
    unsafe {
        answer(
            call,
            address,
            |address| driver!(cuIpcGetMemHandle(out, address)),
            |buffer| {
                call.layer.books.lock().export(buffer);
                if let Origin::Block(block, _) = buffer.origin {
                    out.write_unaligned(
                        out.read_unaligned().part(buffer.address - block, buffer.bytes),
                    );
                }
            },
        )
    }
}
