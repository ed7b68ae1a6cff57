//! The driver's calls, loaded at run time so that a program starts where there is no driver, and
//! declared to return a plain integer.
//!
//! cust's own bindings would link every program to the driver, and return a closed enum from CUDA
//! 11.4, in which a newer driver's code would be undefined behaviour.

use crate::types::grid::Geometry;
use crate::{Error, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

/// Declares the driver's handles, each a pointer to a type of its own.
macro_rules! handles {
    ($($name:ident => $target:ident),*) => {$(
        pub(crate) enum $target {}
        pub(crate) type $name = *mut $target;
    )*};
}

handles!(
    CUcontext => ContextData, CUevent => EventData, CUfunction => FunctionData, CUgraph => GraphData,
    CUgraphExec => ExecutableData, CUgraphNode => NodeData, CUlinkState => LinkData,
    CUmodule => ModuleData, CUstream => StreamData, CUuserObject => UserObjectData
);

const LIBRARY: &str = "libcuda.so.1";
const NOT_INSTALLED: &str = "NVIDIA's driver is not installed";

pub(crate) const INVALID_VALUE: c_int = 1;
pub(crate) const OUT_OF_MEMORY: c_int = 2;
pub(super) const NOT_INITIALIZED: c_int = 3;
pub(super) const INVALID_CONTEXT: c_int = 201;
pub(super) const INVALID_HANDLE: c_int = 400;
pub(crate) const NOT_FOUND: c_int = 500;
pub(crate) const NOT_READY: c_int = 600;
pub(super) const CONTEXT_DESTROYED: c_int = 709;
pub(super) const ALREADY_PINNED: c_int = 712;
pub(super) const LEGACY_STREAM_CAPTURED: c_int = 906;
/// After one of these, every call in the process fails with it. The first is the driver's exit. For other
/// codes, `Backend::diagnose` finds out.
const STICKY: [c_int; 16] =
    [4, 214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911];

pub(crate) const RELAXED_CAPTURE: c_int = 2;

/// `CUlaunchConfig`.
#[repr(C)]
pub(crate) struct LaunchConfig {
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub stream: CUstream,
    pub attributes: *const LaunchAttribute,
    pub attribute_count: c_uint,
}

/// `CUlaunchAttribute`, for one that is made of integers.
#[repr(C, align(8))]
pub(crate) struct LaunchAttribute {
    pub id: [c_uint; 2],
    pub value: [c_int; 16],
}

/// The attributes of a launch, or of a graph's node.
#[cold]
pub(super) fn attributes(geometry: &Geometry) -> Vec<LaunchAttribute> {
    const COOPERATIVE: c_uint = 2;
    const CLUSTER: c_uint = 4;
    let attribute = |id, values: [u8; 3]| LaunchAttribute {
        id: [id, 0],
        value: std::array::from_fn(|index| values.get(index).map_or(0, |&value| value.into())),
    };
    let all = [(COOPERATIVE, [geometry.cooperative.into(), 0, 0]), (CLUSTER, geometry.cluster)];
    all.into_iter()
        .filter(|(_, values)| values[0] != 0)
        .map(|(id, values)| attribute(id, values))
        .collect()
}

impl LaunchConfig {
    #[inline(always)]
    pub fn new(geometry: &Geometry, stream: CUstream, attributes: &[LaunchAttribute]) -> Self {
        let Geometry { blocks, threads, shared_bytes, .. } = *geometry;
        Self {
            blocks,
            threads,
            shared_bytes,
            stream,
            attributes: attributes.as_ptr(),
            attribute_count: attributes.len() as c_uint,
        }
    }
}

/// `CUDA_KERNEL_NODE_PARAMS_v1`.
#[repr(C)]
pub(super) struct KernelNode {
    pub function: CUfunction,
    pub blocks: [c_uint; 3],
    pub threads: [c_uint; 3],
    pub shared_bytes: c_uint,
    pub arguments: *const *const c_void,
    pub extra: *const c_void,
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub(crate) struct MemsetNode {
    pub to: u64,
    pub pitch: usize,
    pub value: c_uint,
    /// The size of an element.
    pub width: c_uint,
    pub count: usize,
    pub height: usize,
}

/// `CUgraphNodeParams`, for a conditional node that loops.
#[repr(C)]
pub(super) struct WhileNode {
    node_type: [c_int; 4],
    condition: u64,
    condition_type: c_int,
    body_count: c_uint,
    pub bodies: *const CUgraph,
    context: CUcontext,
    reserved: [u64; 26],
}

impl WhileNode {
    pub fn new(condition: u64, context: CUcontext) -> Self {
        let (node_type, bodies, reserved) = ([13, 0, 0, 0], std::ptr::null(), [0; 26]);
        Self { node_type, condition, condition_type: 1, body_count: 1, bodies, context, reserved }
    }
}

/// `CUmemLocation`.
#[repr(C)]
#[derive(Default, Clone, Copy)]
pub(super) struct Location {
    pub kind: c_int,
    pub id: c_int,
}

/// `CUmemAllocationProp`.
#[repr(C)]
#[derive(Default)]
pub(super) struct ChunkProperties {
    pub kind: c_int,
    pub handle_kinds: c_int,
    pub location: Location,
    pub windows_only: usize,
    pub compression: u8,
    pub rdma: u8,
    pub unused: [u8; 6],
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub(super) struct AccessRule {
    pub location: Location,
    pub flags: c_int,
}

/// The values of `CUmemorytype`.
pub(crate) const HOST_MEMORY: c_uint = 1;
pub(crate) const DEVICE_MEMORY: c_uint = 2;
pub(crate) const UNIFIED_MEMORY: c_uint = 4;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub(crate) struct Copy2d {
    pub from: Side2d,
    pub to: Side2d,
    pub size: [usize; 2],
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct Side2d {
    pub corner: [usize; 2],
    pub memory_type: c_uint,
    pub host: usize,
    pub device: u64,
    pub array: usize,
    pub pitch: usize,
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub(crate) struct Copy3d {
    pub from: Side3d,
    pub to: Side3d,
    pub size: [usize; 3],
}

#[repr(C)]
#[derive(Default)]
pub(crate) struct Side3d {
    pub corner: [usize; 3],
    pub level: usize,
    pub memory_type: c_uint,
    pub host: usize,
    pub device: u64,
    pub array: usize,
    pub reserved: usize,
    pub pitch: usize,
    /// The plane pitch, in rows.
    pub height: usize,
}

const _: () = assert!(size_of::<Copy2d>() == 128 && size_of::<Copy3d>() == 200);
const _: () = assert!(size_of::<KernelNode>() == 56 && size_of::<MemsetNode>() == 40);
const _: () = assert!(size_of::<WhileNode>() == 256);

static TABLE: OnceLock<std::result::Result<Table, String>> = OnceLock::new();

/// Must succeed before any other call here. The error says what is missing.
pub(crate) fn load() -> std::result::Result<(), String> {
    TABLE.get_or_init(Table::load).as_ref().map(drop).map_err(String::clone)
}

/// Whether the machine has NVIDIA's driver, even one that does not work.
pub(crate) fn has_driver() -> bool {
    !load().is_err_and(|reason| reason.starts_with(NOT_INSTALLED))
}

/// The loader names a library that it has found by its path, and one that it has not as it was asked for.
fn explain_unloadable(cause: String) -> String {
    match cause.starts_with(LIBRARY) {
        true => format!("{NOT_INSTALLED} ({cause})"),
        false => format!("NVIDIA's driver can't be loaded ({cause})"),
    }
}

/// A call that only some drivers have.
///
/// # Safety
/// `F` is a pointer to a function with the call's signature in that version of CUDA.
pub(super) unsafe fn optional<F: Copy>(name: &CStr, version: c_int) -> Option<F> {
    let mut address = std::ptr::null_mut();
    // SAFETY: the caller's promise, and the output is a local.
    unsafe {
        cuGetProcAddress(name.as_ptr(), &mut address, version, 0);
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

macro_rules! table {
    ($(pub fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> c_int;)*) => {
        #[allow(non_snake_case, reason = "these are the driver's names")]
        struct Table {
            $($name: unsafe extern "C" fn($($type),*) -> c_int,)*
            _library: Library,
        }

        impl Table {
            fn load() -> std::result::Result<Self, String> {
                let cause = |error: libloading::Error| std::error::Error::source(&error).map_or(error.to_string(), ToString::to_string);
                let too_old = |error| format!("NVIDIA's driver is older than CUDA 12.0 ({})", cause(error));
                // SAFETY: this is the driver's file name, and each symbol gets its documented signature.
                unsafe {
                    let library = Library::new(LIBRARY).map_err(|error| explain_unloadable(cause(error)))?;
                    Ok(Self { $($name: *library.get(stringify!($name)).map_err(too_old)?,)* _library: library })
                }
            }
        }

        $(
            /// # Safety
            /// As the driver's manual says.
            #[inline(always)]
            #[allow(non_snake_case, clippy::too_many_arguments, reason = "these are the driver's")]
            pub(super) unsafe fn $name($($argument: $type),*) -> c_int {
                match TABLE.get() {
                    // SAFETY: the caller's promise.
                    Some(Ok(table)) => unsafe { (table.$name)($($argument),*) },
                    _ => NOT_INITIALIZED,
                }
            }
        )*
    };
}

table! {
    pub fn cuInit(flags: c_uint) -> c_int;
    pub fn cuGetErrorString(code: c_int, text: *mut *const c_char) -> c_int;
    pub fn cuGetProcAddress(
        name: *const c_char,
        function: *mut *mut c_void,
        version: c_int,
        flags: u64,
    ) -> c_int;
    pub fn cuDriverGetVersion(version: *mut c_int) -> c_int;
    pub fn cuDeviceGetCount(count: *mut c_int) -> c_int;
    pub fn cuDeviceGetName(name: *mut u8, len: c_int, device: c_int) -> c_int;
    pub fn cuDeviceTotalMem_v2(bytes: *mut usize, device: c_int) -> c_int;
    pub fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_int, device: c_int) -> c_int;
    pub fn cuDeviceCanAccessPeer(can: *mut c_int, device: c_int, peer: c_int) -> c_int;
    pub fn cuDevicePrimaryCtxRetain(context: *mut CUcontext, device: c_int) -> c_int;
    pub fn cuCtxGetCurrent(context: *mut CUcontext) -> c_int;
    pub fn cuCtxGetId(context: CUcontext, id: *mut u64) -> c_int;
    pub fn cuCtxGetDevice(device: *mut c_int) -> c_int;
    pub fn cuCtxPushCurrent_v2(context: CUcontext) -> c_int;
    pub fn cuCtxPopCurrent_v2(context: *mut CUcontext) -> c_int;
    pub fn cuCtxGetLimit(value: *mut usize, limit: c_int) -> c_int;
    pub fn cuCtxSetLimit(limit: c_int, value: usize) -> c_int;

    pub fn cuMemAlloc_v2(address: *mut u64, bytes: usize) -> c_int;
    pub fn cuMemFree_v2(address: u64) -> c_int;
    pub fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize) -> c_int;
    pub fn cuMemGetAllocationGranularity(
        granule: *mut usize,
        properties: *const ChunkProperties,
        option: c_int,
    ) -> c_int;
    pub fn cuMemAddressReserve(
        address: *mut u64,
        bytes: usize,
        alignment: usize,
        wanted: u64,
        flags: u64,
    ) -> c_int;
    pub fn cuMemAddressFree(address: u64, bytes: usize) -> c_int;
    pub fn cuMemCreate(
        chunk: *mut u64,
        bytes: usize,
        properties: *const ChunkProperties,
        flags: u64,
    ) -> c_int;
    pub fn cuMemRelease(chunk: u64) -> c_int;
    pub fn cuMemMap(address: u64, bytes: usize, offset: usize, chunk: u64, flags: u64) -> c_int;
    pub fn cuMemUnmap(address: u64, bytes: usize) -> c_int;
    pub fn cuMemSetAccess(
        address: u64,
        bytes: usize,
        rules: *const AccessRule,
        count: usize,
    ) -> c_int;
    pub fn cuMemHostRegister_v2(start: *mut u8, bytes: usize, flags: c_uint) -> c_int;
    pub fn cuMemHostUnregister(start: *mut u8) -> c_int;
    pub fn cuPointerGetAttributes(
        count: c_uint,
        which: *const c_int,
        values: *const *mut c_void,
        address: u64,
    ) -> c_int;
    pub fn cuMemcpyHtoDAsync_v2(to: u64, from: *const u8, bytes: usize, stream: CUstream) -> c_int;
    pub fn cuMemcpyDtoHAsync_v2(to: *mut u8, from: u64, bytes: usize, stream: CUstream) -> c_int;
    pub fn cuMemcpyAsync(to: u64, from: u64, bytes: usize, stream: CUstream) -> c_int;
    pub fn cuMemcpyPeerAsync(
        to: u64,
        to_context: CUcontext,
        from: u64,
        from_context: CUcontext,
        bytes: usize,
        stream: CUstream,
    ) -> c_int;
    pub fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: CUstream) -> c_int;
    pub fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: CUstream) -> c_int;
    pub fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: CUstream) -> c_int;
    pub fn cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: CUstream) -> c_int;
    pub fn cuMemcpy3DAsync_v2(copy: *const Copy3d, stream: CUstream) -> c_int;
    pub fn cuMemsetD2D8Async(
        to: u64,
        pitch: usize,
        value: u8,
        count: usize,
        height: usize,
        stream: CUstream,
    ) -> c_int;
    pub fn cuMemsetD2D16Async(
        to: u64,
        pitch: usize,
        value: u16,
        count: usize,
        height: usize,
        stream: CUstream,
    ) -> c_int;
    pub fn cuMemsetD2D32Async(
        to: u64,
        pitch: usize,
        value: u32,
        count: usize,
        height: usize,
        stream: CUstream,
    ) -> c_int;

    pub fn cuStreamCreateWithPriority(stream: *mut CUstream, flags: c_uint, priority: c_int) -> c_int;
    pub fn cuStreamDestroy_v2(stream: CUstream) -> c_int;
    pub fn cuStreamGetCtx(stream: CUstream, context: *mut CUcontext) -> c_int;
    pub fn cuCtxSynchronize() -> c_int;
    pub fn cuStreamSynchronize(stream: CUstream) -> c_int;
    pub fn cuStreamQuery(stream: CUstream) -> c_int;
    pub fn cuStreamWaitEvent(stream: CUstream, event: CUevent, flags: c_uint) -> c_int;
    pub fn cuEventCreate(event: *mut CUevent, flags: c_uint) -> c_int;
    pub fn cuEventDestroy_v2(event: CUevent) -> c_int;
    pub fn cuEventRecord(event: CUevent, stream: CUstream) -> c_int;
    pub fn cuEventSynchronize(event: CUevent) -> c_int;
    pub fn cuEventQuery(event: CUevent) -> c_int;
    pub fn cuEventElapsedTime(milliseconds: *mut f32, start: CUevent, end: CUevent) -> c_int;

    pub fn cuThreadExchangeStreamCaptureMode(mode: *mut c_int) -> c_int;
    pub fn cuStreamGetCaptureInfo_v2(
        stream: CUstream,
        status: *mut c_int,
        id: *mut u64,
        graph: *mut CUgraph,
        dependencies: *mut c_void,
        count: *mut usize,
    ) -> c_int;
    pub fn cuUserObjectCreate(
        object: *mut CUuserObject,
        pointer: *const (),
        destroy: unsafe extern "C" fn(*const ()),
        references: c_uint,
        flags: c_uint,
    ) -> c_int;
    pub fn cuGraphRetainUserObject(
        graph: CUgraph,
        object: CUuserObject,
        references: c_uint,
        flags: c_uint,
    ) -> c_int;

    pub fn cuStreamBeginCapture_v2(stream: CUstream, mode: c_int) -> c_int;
    pub fn cuStreamEndCapture(stream: CUstream, graph: *mut CUgraph) -> c_int;
    pub fn cuGraphCreate(graph: *mut CUgraph, flags: c_uint) -> c_int;
    pub fn cuGraphDestroy(graph: CUgraph) -> c_int;
    pub fn cuGraphGetNodes(graph: CUgraph, nodes: *mut CUgraphNode, count: *mut usize) -> c_int;
    pub fn cuGraphAddEmptyNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
    ) -> c_int;
    pub fn cuGraphAddKernelNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        kernel: *const KernelNode,
    ) -> c_int;
    pub fn cuGraphAddMemcpyNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        copy: *const Copy3d,
        context: CUcontext,
    ) -> c_int;
    pub fn cuGraphAddMemsetNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        fill: *const MemsetNode,
        context: CUcontext,
    ) -> c_int;
    pub fn cuGraphAddChildGraphNode(
        node: *mut CUgraphNode,
        graph: CUgraph,
        after: *const CUgraphNode,
        count: usize,
        child: CUgraph,
    ) -> c_int;
    pub fn cuGraphKernelNodeSetAttribute(node: CUgraphNode, id: c_uint, value: *const c_int) -> c_int;
    pub fn cuGraphInstantiateWithFlags(graph: *mut CUgraphExec, template: CUgraph, flags: u64) -> c_int;
    pub fn cuGraphExecKernelNodeSetParams(
        graph: CUgraphExec,
        node: CUgraphNode,
        kernel: *const KernelNode,
    ) -> c_int;
    pub fn cuGraphExecMemcpyNodeSetParams(
        graph: CUgraphExec,
        node: CUgraphNode,
        copy: *const Copy3d,
        context: CUcontext,
    ) -> c_int;
    pub fn cuGraphExecMemsetNodeSetParams(
        graph: CUgraphExec,
        node: CUgraphNode,
        fill: *const MemsetNode,
        context: CUcontext,
    ) -> c_int;
    pub fn cuGraphKernelNodeGetAttribute(node: CUgraphNode, id: c_uint, value: *mut c_int) -> c_int;
    pub fn cuGraphUpload(graph: CUgraphExec, stream: CUstream) -> c_int;
    pub fn cuGraphLaunch(graph: CUgraphExec, stream: CUstream) -> c_int;
    pub fn cuGraphExecDestroy(graph: CUgraphExec) -> c_int;

    pub fn cuModuleLoadDataEx(
        module: *mut CUmodule,
        image: *const u8,
        count: c_uint,
        options: *const c_int,
        values: *mut *mut c_void,
    ) -> c_int;
    pub fn cuLinkCreate_v2(
        count: c_uint,
        options: *const c_int,
        values: *mut *mut c_void,
        linker: *mut CUlinkState,
    ) -> c_int;
    pub fn cuLinkAddData_v2(
        linker: CUlinkState,
        kind: c_int,
        data: *const u8,
        bytes: usize,
        name: *const c_char,
        count: c_uint,
        options: *const c_int,
        values: *mut *mut c_void,
    ) -> c_int;
    pub fn cuLinkComplete(linker: CUlinkState, cubin: *mut *const u8, bytes: *mut usize) -> c_int;
    pub fn cuLinkDestroy(linker: CUlinkState) -> c_int;
    pub fn cuModuleUnload(module: CUmodule) -> c_int;
    pub fn cuModuleGetFunction(
        function: *mut CUfunction,
        module: CUmodule,
        name: *const c_char,
    ) -> c_int;
    pub fn cuModuleGetGlobal_v2(
        address: *mut u64,
        bytes: *mut usize,
        module: CUmodule,
        name: *const c_char,
    ) -> c_int;
    pub fn cuFuncGetAttribute(value: *mut c_int, attribute: c_int, function: CUfunction) -> c_int;
    pub fn cuFuncSetAttribute(function: CUfunction, attribute: c_int, value: c_int) -> c_int;
    pub fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
        blocks: *mut c_int,
        function: CUfunction,
        threads: c_int,
        shared_bytes: usize,
    ) -> c_int;
    pub fn cuOccupancyMaxActiveClusters(clusters: *mut c_int, function: CUfunction, config: *const LaunchConfig) -> c_int;
    pub fn cuLaunchKernelEx(
        config: *const LaunchConfig,
        function: CUfunction,
        arguments: *const *const c_void,
        extra: *const c_void,
    ) -> c_int;
}

/// Makes a driver call and turns its code into a `Result`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::backend::cuda::api::check(stringify!($function), $crate::backend::cuda::api::$function($($argument),*))
    };
}
pub(super) use call;

#[inline]
pub(super) fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(failure(call, code)) }
}

/// Whether a kernel has faulted, if a call fails with this.
#[cfg(feature = "run")]
pub(crate) fn is_fault(code: c_int) -> bool {
    STICKY[1..].contains(&code)
}

pub(crate) fn reason(code: c_int) -> String {
    let mut text = std::ptr::null();
    // SAFETY: the driver gives a static C string, or leaves the null.
    unsafe {
        cuGetErrorString(code, &mut text);
        if text.is_null() {
            "unknown error".into()
        } else {
            CStr::from_ptr(text).to_string_lossy().into_owned()
        }
    }
}

#[cold]
fn failure(call: &'static str, code: c_int) -> Error {
    let reason = reason(code);
    if STICKY.contains(&code) {
        return fault(code, &reason);
    }
    Error::Driver { call: call.trim_end_matches("_v2"), code, reason }
}

pub(super) fn fault(code: c_int, reason: &str) -> Error {
    Error::Fault { reason: format!("{reason} (CUDA error {code})"), kernels: vec![] }
}
