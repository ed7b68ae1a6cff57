//! Every driver call that the layer answers, under each name that the driver exports it by.
//!
//! An argument without a type is a word: a size, a handle, or something that only the driver reads.

#![allow(non_snake_case, reason = "these are the driver's names")]
#![allow(missing_docs, clippy::too_many_arguments, reason = "these are the driver's calls")]

use super::arguments::Given;
use super::call::Call;
use super::contexts::{self, New};
use super::copies::When::{Later, Now, Queued};
use super::copies::{batch, copy};
use super::ipc::IpcHandle;
use super::journal::{self, Kind};
use super::layer::{LAYER, load_backend};
use super::real::{Code, NOT_FOUND, OK, Real};
use super::settings::SETTINGS;
use super::shapes::Said::{Device, Either, Host};
use super::shapes::{BatchCopy, Shape};
use super::{ending, kernels, memory, pointers, signals};
use crate::backend::cuda::api::LaunchConfig;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

/// What every hook does around its own `work`.
#[inline(always)]
fn answer(
    name: &'static str,
    real: &dyn Fn() -> Code,
    work: impl FnOnce(&Call<'_>) -> Code,
) -> Code {
    let (counted, kernel) = ((Kind::Other, 0).into(), Default::default());
    let call = Call { layer: LAYER.get(), name, real, counted, kernel };
    let start = (!SETTINGS.is_plain()).then(Instant::now);
    let was_torn_down = call.layer.is_torn_down.load(Relaxed);
    let code = work(&call);
    if !was_torn_down && call.layer.is_torn_down.load(Relaxed) {
        ending::hold_back(name);
    }
    if let Some(start) = start {
        journal::add(
            call.kernel.get().map_or(name, |kernel| kernel),
            call.counted.get(),
            code,
            start.elapsed(),
        );
    }
    if SETTINGS.checks {
        kernels::report_overruns(call.layer);
    }
    if code != OK {
        kernels::report_fault(call.layer, code);
    }
    code
}

/// The first context is where the program begins to use the GPU.
unsafe fn start_context(call: &Call<'_>, out: *const usize, new: New) -> Code {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    // SAFETY: the program gave `out` for the context, and the layer stays loaded.
    unsafe {
        let code = contexts::start(call, out, new);
        if code == OK && !HAS_BEGUN.swap(true, Relaxed) {
            load_backend();
            signals::watch();
            libc::atexit(ending::begin_exit);
        }
        code
    }
}

macro_rules! hook {
    (@type) => { usize };
    (@type $type:ty) => { $type };
    ($name:ident ($($argument:ident $(: $type:ty)?),*) $call:ident $work:expr) => {
        #[allow(unused_unsafe)]
        pub unsafe extern "C-unwind" fn $name($($argument: hook!(@type $($type)?)),*) -> Code {
            // SAFETY: the arguments are the program's, for this call.
            unsafe {
                let real = || call_at!(real!($name).in_driver() => Code, NOT_FOUND; $($argument),*);
                answer(stringify!($name), &real, |$call| $work)
            }
        }
    };
}

macro_rules! hooks {
    (|$call:ident| $($($name:ident)|+: $arguments:tt => $work:expr;)*) => {
        $($(hook!($name $arguments $call $work);)+)*

        pub(super) static ALL: &[(&Real, fn() -> usize)] = &[$($((real!($name), || $name as *const () as usize),)+)*];

        /// The part of `export_layer!` that has a symbol for each hook.
        #[doc(hidden)]
        #[macro_export]
        macro_rules! export_hooks {
            () => { $($($crate::export_layer!($name = $crate::run::hooks::$name);)+)* };
        }
    };
}

hooks! { |call|
    cuMemAlloc_v2: (out: *mut u64, bytes) => memory::allocate(call, out, bytes);
    cuMemAllocPitch_v2: (out: *mut u64, pitch: *mut usize, width, rows, element: u32) =>
        memory::allocate_rows(call, out, pitch, [width, rows], element);
    cuMemAllocAsync | cuMemAllocAsync_ptsz: (out: *mut u64, bytes, stream) =>
        memory::allocate_in_order(call, out, bytes);
    cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz: (out: *mut u64, bytes, pool, stream) =>
        memory::allocate_in_order(call, out, bytes);
    cuMemAllocManaged | cuMemHostAlloc: (out: *mut u64, bytes, flags) => signals::giving_address(out, || call.pass());
    cuGraphAddMemAllocNode: (a, b, c, d, e) => memory::allocate_for_graph(call);
    cuMemFree_v2: (address: u64) => memory::free(call, address, None);
    cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: u64, stream) =>
        memory::free(call, address, Some(call.stream(stream)));
    cuMemGetInfo_v2: (free: *mut usize, total) => memory::describe(call, free);
    cuMemHostRegister_v2: (start: u64, bytes, flags) => memory::register(call, start, Some(bytes));
    cuMemHostUnregister: (start: u64) => memory::register(call, start, None);

    // These may need the memory of idle blocks.
    cuArrayCreate_v2 | cuArray3DCreate_v2 | cuCtxSetLimit | cuModuleLoad | cuModuleLoadData: (a, b) => call.pass();
    cuMipmappedArrayCreate | cuGraphInstantiateWithFlags | cuGraphInstantiateWithParams
        | cuGraphInstantiateWithParams_ptsz: (a, b, c) => call.pass();
    cuMemCreate: (a, b, c, d) => call.pass();
    cuModuleLoadDataEx: (a, b, c, d, e) => call.pass();

    cuPointerGetAttribute: (out: *mut u64, which: i32, address: u64) => pointers::attribute(call, out, which, address);
    cuPointerGetAttributes: (count: u32, which: *const i32, outs: *const *mut u64, address: u64) =>
        pointers::attributes(call, count, which, outs, address);
    cuMemGetAddressRange_v2: (start: *mut u64, bytes: *mut u64, address: u64) =>
        pointers::range(call, start, bytes, address);
    cuIpcGetMemHandle: (out: *mut IpcHandle, address: u64) => pointers::ipc_handle(call, out, address);
    cuPointerSetAttribute: (value, which, address: u64) =>
        pointers::set_attribute(call, address, |other| driver!(cuPointerSetAttribute(value, which, other)));
    cuMemGetHandleForAddressRange: (out, address: u64, bytes, kind, flags) =>
        pointers::export(call, address, |other| driver!(cuMemGetHandleForAddressRange(out, other, bytes, kind, flags)));

    cuMemcpy | cuMemcpy_ptds: (to: u64, from: u64, bytes) =>
        copy(call, Shape::flat((Either, to), (Either, from), bytes), Now);
    cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds: (to: u64, from: u64, bytes) =>
        copy(call, Shape::flat((Device, to), (Host, from), bytes), Now);
    cuMemcpyDtoH_v2 | cuMemcpyDtoH_v2_ptds: (to: u64, from: u64, bytes) =>
        copy(call, Shape::flat((Host, to), (Device, from), bytes), Now);
    cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds: (to: u64, from: u64, bytes) =>
        copy(call, Shape::flat((Device, to), (Device, from), bytes), Now);
    cuMemcpyAsync | cuMemcpyAsync_ptsz: (to: u64, from: u64, bytes, stream) =>
        copy(call, Shape::flat((Either, to), (Either, from), bytes), Queued(stream));
    cuMemcpyHtoDAsync_v2 | cuMemcpyHtoDAsync_v2_ptsz: (to: u64, from: u64, bytes, stream) =>
        copy(call, Shape::flat((Device, to), (Host, from), bytes), Queued(stream));
    cuMemcpyDtoHAsync_v2 | cuMemcpyDtoHAsync_v2_ptsz: (to: u64, from: u64, bytes, stream) =>
        copy(call, Shape::flat((Host, to), (Device, from), bytes), Queued(stream));
    cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz: (to: u64, from: u64, bytes, stream) =>
        copy(call, Shape::flat((Device, to), (Device, from), bytes), Queued(stream));
    cuMemcpyPeer | cuMemcpyPeer_ptds: (to: u64, to_context, from: u64, from_context, bytes) =>
        copy(call, Shape::flat((Device, to), (Device, from), bytes), Later);
    cuMemcpyPeerAsync | cuMemcpyPeerAsync_ptsz: (to: u64, to_context, from: u64, from_context, bytes, stream) =>
        copy(call, Shape::flat((Device, to), (Device, from), bytes), Later);
    cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds: (rows) =>
        copy(call, Shape::of_2d(at(rows)), Now);
    cuMemcpy2DAsync_v2 | cuMemcpy2DAsync_v2_ptsz: (rows, stream) =>
        copy(call, Shape::of_2d(at(rows)), Queued(stream));
    cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds: (planes) => copy(call, Shape::of_3d(at(planes)), Now);
    cuMemcpy3DAsync_v2 | cuMemcpy3DAsync_v2_ptsz: (planes, stream) =>
        copy(call, Shape::of_3d(at(planes)), Queued(stream));
    cuMemcpy3DPeer | cuMemcpy3DPeer_ptds: (planes) => copy(call, Shape::of_3d(at(planes)), Later);
    cuMemcpy3DPeerAsync | cuMemcpy3DPeerAsync_ptsz: (planes, stream) =>
        copy(call, Shape::of_3d(at(planes)), Later);
    cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds: (to: u64, array, offset, bytes) =>
        copy(call, Shape::writing(to, bytes), Later);
    cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds: (array, offset, from: u64, bytes) =>
        copy(call, Shape::reading(from, bytes), Later);
    cuMemcpyBatchAsync | cuMemcpyBatchAsync_ptsz: (to: *const u64, from: *const u64, bytes: *const usize, count, a, b, c, d, e) =>
        batch(call, Shape::of_lists(to, from, bytes, count));
    cuMemcpyBatchAsync_v2 | cuMemcpyBatchAsync_v2_ptsz: (to: *const u64, from: *const u64, bytes: *const usize, count, a, b, c, d) =>
        batch(call, Shape::of_lists(to, from, bytes, count));
    cuMemcpy3DBatchAsync | cuMemcpy3DBatchAsync_ptsz: (count, copies: *const BatchCopy, a, b, c) =>
        batch(call, Shape::of_batch(copies, count));
    cuMemcpy3DBatchAsync_v2 | cuMemcpy3DBatchAsync_v2_ptsz: (count, copies: *const BatchCopy, a, b) =>
        batch(call, Shape::of_batch(copies, count));

    cuMemsetD8_v2 | cuMemsetD8_v2_ptds | cuMemsetD16_v2 | cuMemsetD16_v2_ptds | cuMemsetD32_v2
        | cuMemsetD32_v2_ptds: (to: u64, value, count) => copy(call, fill(call, to, 0, count, 1), Later);
    cuMemsetD8Async | cuMemsetD8Async_ptsz | cuMemsetD16Async | cuMemsetD16Async_ptsz | cuMemsetD32Async
        | cuMemsetD32Async_ptsz: (to: u64, value, count, stream) => copy(call, fill(call, to, 0, count, 1), Later);
    cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds | cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds | cuMemsetD2D32_v2
        | cuMemsetD2D32_v2_ptds: (to: u64, pitch, value, count, rows) => copy(call, fill(call, to, pitch, count, rows), Later);
    cuMemsetD2D8Async | cuMemsetD2D8Async_ptsz | cuMemsetD2D16Async | cuMemsetD2D16Async_ptsz | cuMemsetD2D32Async
        | cuMemsetD2D32Async_ptsz: (to: u64, pitch, value, count, rows, stream) =>
        copy(call, fill(call, to, pitch, count, rows), Later);

    cuGraphAddMemcpyNode: (a, b, c, d, planes, e) => copy(call, Shape::of_3d(at(planes)), Later);
    cuGraphMemcpyNodeSetParams: (a, planes) => copy(call, Shape::of_3d(at(planes)), Later);
    cuGraphExecMemcpyNodeSetParams: (a, b, planes, c) => copy(call, Shape::of_3d(at(planes)), Later);
    cuGraphAddMemsetNode: (a, b, c, d, rows, e) => copy(call, Shape::of_fill(at(rows)), Later);
    cuGraphMemsetNodeSetParams: (a, rows) => copy(call, Shape::of_fill(at(rows)), Later);
    cuGraphExecMemsetNodeSetParams: (a, b, rows, c) => copy(call, Shape::of_fill(at(rows)), Later);
    cuGraphAddNode: (a, b, c, d, node: *const u64) => copy(call, Shape::of_node(node), Later);
    cuGraphAddNode_v2: (a, b, c, d, e, node: *const u64) => copy(call, Shape::of_node(node), Later);
    cuGraphNodeSetParams: (a, node: *const u64) => copy(call, Shape::of_node(node), Later);
    cuGraphExecNodeSetParams: (a, b, node: *const u64) => copy(call, Shape::of_node(node), Later);

    cuLaunchKernel | cuLaunchKernel_ptsz: (function, a, b, c, d, e, f, g, stream, pointers: *const *const u8, extra: *const usize) =>
        kernels::launch(call, Some(Given { function, pointers, extra }), stream);
    cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (function, a, b, c, d, e, f, g, stream, pointers: *const *const u8) =>
        kernels::launch(call, Some(Given { function, pointers, extra: std::ptr::null() }), stream);
    cuLaunchKernelEx | cuLaunchKernelEx_ptsz: (config, function, pointers: *const *const u8, extra: *const usize) =>
        kernels::launch(call, Some(Given { function, pointers, extra }), at::<LaunchConfig>(config).map_or(0, |it| it.stream as usize));
    cuGraphLaunch | cuGraphLaunch_ptsz: (graph, stream) => kernels::launch(call, None, stream);
    cuLaunchHostFunc | cuLaunchHostFunc_ptsz: (a, b, c) => call.pass_work();
    cuStreamAddCallback | cuStreamAddCallback_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz
        | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz | cuStreamBatchMemOp_v2
        | cuStreamBatchMemOp_v2_ptsz: (a, b, c, d) => call.pass_work();

    // After these, the program may learn what a kernel did.
    cuCtxSynchronize: () => call.pass();
    cuCtxSynchronize_v2 | cuStreamSynchronize | cuStreamSynchronize_ptsz | cuEventSynchronize: (a) => call.pass();

    cuStreamBeginCapture | cuStreamBeginCapture_ptsz: (a) => contexts::begin_capture(call);
    cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz: (a, b) => contexts::begin_capture(call);
    cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz: (a, b, c, d, e, f) => contexts::begin_capture(call);
    cuStreamEndCapture | cuStreamEndCapture_ptsz: (stream, graph) => contexts::end_capture(call, stream);

    cuDevicePrimaryCtxRetain: (out: *const usize, device: i32) => start_context(call, out, New::Primary(device));
    cuCtxCreate_v2: (out: *const usize, a, b) => start_context(call, out, New::Own);
    cuCtxCreate_v3: (out: *const usize, a, b, c, d) => start_context(call, out, New::Own);
    cuCtxCreate_v4: (out: *const usize, a, b, c) => start_context(call, out, New::Own);
    cuCtxFromGreenCtx: (out: *const usize, a) => start_context(call, out, New::Green);
    cuGreenCtxCreate: (a, b, c, d) => contexts::share(call);
    cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach: (context) => contexts::destroy(call, context);
    cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxReset
        | cuDevicePrimaryCtxReset_v2: (device: i32) => contexts::release(call, device);
    cuCtxEnablePeerAccess: (peer, flags) => contexts::set_peer(call, peer, true);
    cuCtxDisablePeerAccess: (peer) => contexts::set_peer(call, peer, false);
}

/// A fill's name has the bits of its element.
#[inline(always)]
fn fill(call: &Call<'_>, to: u64, pitch: usize, count: usize, rows: usize) -> Shape {
    let element = [("D32", 4), ("D16", 2)].into_iter().find(|(bits, _)| call.name.contains(bits));
    Shape::filling(to, pitch, element.map_or(1, |(_, bytes)| bytes), count, rows)
}

/// The struct that the program has at this address, unless that is null.
unsafe fn at<'a, T>(address: usize) -> Option<&'a T> {
    // SAFETY: the call's rules.
    unsafe { (address as *const T).as_ref() }
}
