// devsession: keeps data on a GPU between kernels. For C99 and C++.
// Generated from src/capi; change it there.
//
// Errors. Every call but `ds_last_error` returns a status, DS_OK (0) for success. On a failure it
//   writes no output, and `ds_last_error` has the message.
// Handles. They pass by value and may be copied. A zeroed, damaged, released or other session's
//   handle is an error. Don't make up or change their fields.
// Pointers. A pointer is a host pointer, and must be null or valid for what its comment says. Null
//   is an error unless the comment allows it or the size is 0.
// Sizes. They are in bytes unless they count rows or elements.
// Structs. One that starts with `struct_size` may grow: zero it, and set that field to its `sizeof`.
//   The others never change.
// Threads. Any thread may make any call.
#ifndef DEVSESSION_H
#define DEVSESSION_H

#include <stddef.h>
#include <stdint.h>

// As dlpack.h defines them.
struct DLManagedTensor;
struct DLManagedTensorVersioned;

#if defined(__cplusplus) && __cplusplus >= 201703L
#define DS_NODISCARD [[nodiscard]]
#else
#define DS_NODISCARD
#endif

// `DEVSESSION_BACKEND`, or else GPU 0. Without NVIDIA's driver it is the CPU, with a note on standard
// error, unless the library was built with the feature `cuda`.
#define DS_BACKEND_DEFAULT 0

// The CPU, running the same kernel source.
#define DS_BACKEND_CPU 1

// The GPU that `device` names.
#define DS_BACKEND_CUDA 2

// GPU 0 if the driver and the machine have one, and the CPU if not.
#define DS_BACKEND_GPU_OR_CPU 3

// What `DEVSESSION_CHECK` says.
#define DS_CHECK_DEFAULT 0

// No checks.
#define DS_CHECK_OFF 1

// Guard zones around buffers, poisoned memory, and a wait after each launch.
#define DS_CHECK_GUARDS 2

// A driver allocation for each buffer, for compute-sanitizer.
#define DS_CHECK_SEPARATE 3

// What `DEVSESSION_VIRTUAL_MEMORY` says, and otherwise on.
#define DS_VIRTUAL_MEMORY_DEFAULT 0

// The pool uses the driver's virtual memory, where there is any.
#define DS_VIRTUAL_MEMORY_ON 1

// The pool uses plain allocations, which some MPI libraries are quicker with, and can give back only
// whole ones.
#define DS_VIRTUAL_MEMORY_OFF 2

// The option's own default.
#define DS_SWITCH_DEFAULT 0

// The option is on.
#define DS_SWITCH_ON 1

// The option is off.
#define DS_SWITCH_OFF 2

// `int`.
#define DS_INT32 0

// `unsigned`.
#define DS_UINT32 1

// `long long`.
#define DS_INT64 2

// `size_t`.
#define DS_UINT64 3

// `short`.
#define DS_INT16 4

// `unsigned short`.
#define DS_UINT16 5

// `signed char`.
#define DS_INT8 6

// `unsigned char`.
#define DS_UINT8 7

// `float`.
#define DS_FLOAT32 16

// `double`.
#define DS_FLOAT64 17

// `__half`.
#define DS_FLOAT16 18

// `__nv_bfloat16`.
#define DS_BFLOAT16 19

// The entries have no length.
#define DS_LENGTH_NONE 0

// Each entry has its length at `length_offset`.
#define DS_LENGTH_FIELD 1

// For `ds_collect`: every row has `constant_length` elements.
#define DS_LENGTH_CONSTANT 2

// For `ds_collect`: `lengths` holds one for each row.
#define DS_LENGTH_BUFFER 3

// A buffer, for a pointer to any type.
#define DS_ARG_BUFFER 1

// A buffer that the kernel only reads, although its signature does not say so.
#define DS_ARG_READ_ONLY 2

// No parameter: a buffer that the kernel reads by an address that it computes.
#define DS_ARG_ALSO_READS 3

// No parameter: a buffer that the kernel may write by an address that it computes.
#define DS_ARG_ALSO_WRITES 4

// The table of rows.
#define DS_ARG_ROWS 5

// An arena, for a `devsession::Arena<T>`.
#define DS_ARG_ARENA 6

// A null pointer.
#define DS_ARG_NULL 7

// A 32-bit integer of either sign. For an integer of another size it counts as signed, and must fit.
#define DS_ARG_INT32 8

// A 64-bit integer of either sign, such as a `size_t`. For a smaller integer it counts as signed, and must fit.
#define DS_ARG_INT64 9

// A `float`.
#define DS_ARG_FLOAT 10

// A `double`.
#define DS_ARG_DOUBLE 11

// Any value of the parameter's size, such as a struct.
#define DS_ARG_BYTES 12

// An offset that means the descriptor's own position, which then moves. Pipes and sockets need it.
#define DS_AT_POSITION -1

// What a call returns. Later versions add values, so treat any other than `DS_OK` as a failure.
enum ds_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : int32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
    DS_OK = 0,
    DS_ERROR_NULL_POINTER = 1,
    DS_ERROR_ZEROED_HANDLE = 2,
    DS_ERROR_BAD_ENUM = 3,
    DS_ERROR_NEGATIVE_SIZE = 4,
    DS_ERROR_STRUCT_SIZE = 5,
    DS_ERROR_PANIC = 6,
    DS_ERROR_FREED = 10,
    DS_ERROR_WRONG_SESSION = 11,
    DS_ERROR_FORGED_HANDLE = 12,
    DS_ERROR_NOT_OWNER = 13,
    DS_ERROR_OUT_OF_BOUNDS = 14,
    DS_ERROR_LENGTH_MISMATCH = 15,
    DS_ERROR_BAD_CAST = 16,
    DS_ERROR_SIZE_OVERFLOW = 17,
    DS_ERROR_OUT_OF_MEMORY = 18,
    DS_ERROR_OUT_OF_HOST_MEMORY = 19,
    DS_ERROR_UNKNOWN_ADDRESS = 20,
    DS_ERROR_READ_ONLY = 21,
    DS_ERROR_INVALID = 22,
    DS_ERROR_LIMIT = 23,
    DS_ERROR_OVERLAP = 24,
    DS_ERROR_IO = 25,
    DS_ERROR_FILE = 30,
    DS_ERROR_COMPILE = 31,
    DS_ERROR_HOST_CODE = 32,
    DS_ERROR_BAD_IMAGE = 33,
    DS_ERROR_UNSUPPORTED = 34,
    DS_ERROR_UNKNOWN_KERNEL = 35,
    DS_ERROR_AMBIGUOUS_KERNEL = 36,
    DS_ERROR_UNKNOWN_SYMBOL = 37,
    DS_ERROR_SYMBOL_TYPE = 38,
    DS_ERROR_ARGUMENT_COUNT = 39,
    DS_ERROR_ARGUMENT_TYPE = 40,
    DS_ERROR_BAD_GRID = 41,
    DS_ERROR_BAD_ROW = 50,
    DS_ERROR_HEAP_EXHAUSTED = 51,
    DS_ERROR_HEAP_IN_USE = 52,
    DS_ERROR_ALREADY_COLLECTED = 53,
    DS_ERROR_ARENA_FULL = 54,
    DS_ERROR_OVERRUN = 60,
    DS_ERROR_WRONG_DEVICE = 61,
    DS_ERROR_FAULT = 62,
    DS_ERROR_FORKED = 63,
    DS_ERROR_CLOSED = 64,
    DS_ERROR_DEADLOCK = 65,
    DS_ERROR_KERNEL_BUG = 66,
    DS_ERROR_NO_CUDA_FEATURE = 70,
    DS_ERROR_NO_GPU = 71,
    DS_ERROR_NO_NVRTC = 72,
    DS_ERROR_NO_COMPILER = 73,
    DS_ERROR_DRIVER = 74,
    DS_ERROR_TENSOR_DEVICE = 80,
    DS_ERROR_TENSOR_TYPE = 81,
    DS_ERROR_TENSOR_VERSION = 82,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum ds_status ds_status;
#else
typedef int32_t ds_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// What a `cudaStream_t` and a `CUstream` point to.
typedef struct CUstream_st CUstream_st;

// A session's settings. Zero is each field's default.
typedef struct ds_options {
    // `sizeof(ds_options)`.
    size_t struct_size;
    // A `DS_BACKEND_` constant.
    uint32_t backend;
    // A `DS_CHECK_` constant.
    uint32_t check;
    // The GPU's number. Any other than 0 needs `DS_BACKEND_CUDA`.
    size_t device;
    // The most device memory to reserve.
    size_t budget;
    // The least size of the heap behind kernels' `malloc`. It is fixed once a kernel has used it.
    size_t heap_size;
    // The most threads on one large pageable copy.
    size_t staging_threads;
    // The most that such a copy sends at a time: a power of two from 4 KiB to 32 MiB.
    size_t staging_chunk;
    // The folder that keeps compiled code for later processes, or "" for none. Null leaves that to
    // `DEVSESSION_CACHE`.
    const char *compile_cache;
    // The file that gets a timeline for Perfetto, or "" for none. Null leaves that to `DEVSESSION_TRACE`.
    const char *trace;
} ds_options;

// A queue of work. Results are those of running the calls in the order in which they were made,
// whatever their streams. A call that "does not block" waits for no work on the device. It still waits
// while another thread is in a call on the same bytes, while a spilled buffer finds room, and while
// the driver's own queue is full. On a stream that is being captured, it also waits for earlier work
// on its buffers on other streams.
typedef struct ds_stream {
    // Private.
    uint64_t id;
} ds_stream;

// Owns buffers on one device. Threads can share it.
typedef struct ds_session {
    // Its default stream, which is in order with plain `<<<>>>` launches.
    struct ds_stream stream;
} ds_session;

// How a session manages its memory. Zero is each field's default.
typedef struct ds_memory_options {
    // `sizeof(ds_memory_options)`.
    size_t struct_size;
    // The most host memory for the least recently used buffers, which then leave a full budget or
    // device until they are used again. By default none leaves.
    size_t spill;
    // Idle memory beyond this much goes back to the driver. By default there is no cap; 1 keeps none.
    size_t max_idle;
    // A `DS_VIRTUAL_MEMORY_` constant.
    uint32_t virtual_memory;
    // Zero.
    uint32_t reserved;
} ds_memory_options;

// A session's use of memory.
typedef struct ds_stats {
    // `sizeof(ds_stats)`, set by the caller.
    size_t struct_size;
    // The allocations that have not been freed.
    size_t live_buffers;
    // Their size.
    size_t live_bytes;
    // The most that `live_bytes` has been.
    size_t peak_bytes;
    // The device memory taken from the driver.
    size_t reserved_bytes;
    // The host memory pinned for `ds_pinned`.
    size_t pinned_bytes;
    // The host memory pinned for pageable copies.
    size_t staging_bytes;
} ds_stats;

// A handle to bytes in device memory. Copy it freely: a copy that outlives the buffer, or goes to
// another session, is refused.
typedef struct ds_buffer {
    // Private.
    uint64_t bits[6];
} ds_buffer;

// A device address, which the host can't follow. `DS_KERNEL_PTR` makes a kernel's argument of it.
typedef struct ds_device_ptr {
    // The address, as a `CUdeviceptr`.
    uint64_t address;
} ds_device_ptr;

// Page-locked host memory. It may outlive its session, and stays readable after a fault.
typedef struct ds_pinned {
    // Private.
    uint64_t id;
} ds_pinned;

// What to tell the compiler. Zero is each field's default. Each list ends with a null pointer.
typedef struct ds_compile_options {
    // `sizeof(ds_compile_options)`.
    size_t struct_size;
    // Each is `NAME=VALUE`, or `NAME` for the value 1.
    const char *const *defines;
    // Folders to search for headers.
    const char *const *include_dirs;
    // The instances of template kernels, such as `scale<float>`.
    const char *const *instances;
    // Other options of NVRTC's, each as one argument.
    const char *const *flags;
    // Such as `sm_90a`. The default is the GPU's own.
    const char *architecture;
    // The most registers that a thread may use.
    size_t max_registers;
    // The C++ standard: 11, 14, 17 or 20. The default is 17.
    uint32_t standard;
    // A `DS_SWITCH_` constant, for `--use_fast_math`. The default is off.
    uint32_t fast_math;
    // A `DS_SWITCH_` constant: whether `a * b + c` may be fused. The default is on.
    uint32_t fmad;
    // A `DS_SWITCH_` constant, for `-lineinfo`. The default is on in the checking modes.
    uint32_t line_info;
    // Other files, whose functions and variables the kernels can use.
    const char *const *linked_files;
    // Headers as text, which an `#include` finds before any file: a name, its text, the next name, and so on.
    const char *const *headers;
} ds_compile_options;

// Code that is loaded in a session.
typedef struct ds_module {
    // Private.
    uint64_t id;
} ds_module;

// A `__global__` function. It lives as long as its module.
typedef struct ds_kernel {
    // Private.
    uint64_t id;
} ds_kernel;

// Describes a table of rows. With only the first two fields set, it is a `T**`.
typedef struct ds_row_layout {
    // `sizeof(ds_row_layout)`.
    size_t struct_size;
    // The size of one element of a row.
    size_t element_size;
    // The size of the caller's struct, or 0 for a bare pointer.
    size_t entry_size;
    // Where the row's pointer is in the struct.
    size_t pointer_offset;
    // A `DS_LENGTH_` constant.
    uint32_t length_source;
    // The type of the length field, or of `lengths`: `DS_INT32` or another integer.
    uint32_t length_type;
    // Where the row's length is in the struct.
    size_t length_offset;
    // For `DS_LENGTH_CONSTANT`.
    size_t constant_length;
    // For `DS_LENGTH_BUFFER`.
    struct ds_buffer lengths;
} ds_row_layout;

// Rows of different lengths and a table with an entry for each, in one allocation.
typedef struct ds_rows {
    // Private.
    uint64_t id;
} ds_rows;

// Rows on the host, in memory of the library's until `ds_host_rows_free`.
typedef struct ds_host_rows {
    // Private.
    uint64_t id;
    // The number of rows.
    size_t count;
    // All elements, in row order.
    const void *values;
    // Row `i` is the elements from `offsets[i]` up to `offsets[i + 1]`.
    const size_t *offsets;
} ds_host_rows;

// Memory that hands rows to a kernel's threads. `devsession.cuh` is the kernel's side.
typedef struct ds_arena {
    // Private.
    uint64_t id;
} ds_arena;

// Launches kernels on an arena, whose handle is good until it returns. `counting` is 1 in the first pass
// of a size query and 0 in the second. It returns 0, or else the status of its last call that
// failed, which the query then returns. Any other value becomes `DS_ERROR_INVALID`.
typedef int (*ds_pass)(void *context, struct ds_arena arena, int counting);

// `<<<blocks, threads, shared_bytes>>>`. Unused axes are 1. A grid of no blocks launches nothing, which suits
// empty data, and a block of no threads is a `DS_ERROR_BAD_GRID`.
typedef struct ds_grid {
    // Along x, y and z.
    size_t blocks[3];
    // In each block, along x, y and z.
    size_t threads[3];
    // Each block's `extern __shared__` memory.
    size_t shared_bytes;
} ds_grid;

// A value in host memory, which is read during `ds_launch`.
typedef struct ds_bytes {
    // Its address.
    const void *data;
    // Its size.
    size_t size;
} ds_bytes;

// The member that an argument's kind names.
typedef union ds_arg_value {
    struct ds_buffer buffer;
    struct ds_rows rows;
    struct ds_arena arena;
    int32_t int32;
    int64_t int64;
    float real32;
    double real64;
    struct ds_bytes bytes;
} ds_arg_value;

// One argument of a launch. The `ds_arg_` helpers at the end of this header make them.
typedef struct ds_arg {
    // A `DS_ARG_` constant, or what `ds_arg_of` makes of one.
    uint32_t kind;
    // What is passed.
    union ds_arg_value value;
} ds_arg;

// What spilling has done in a session.
typedef struct ds_spill_stats {
    // `sizeof(ds_spill_stats)`, set by the caller.
    size_t struct_size;
    // The live allocations that are on the host now.
    size_t spilled_buffers;
    // Their size, which is part of `live_bytes`.
    size_t spilled_bytes;
    // The host memory that is taken for spilling, in use or not.
    size_t spill_host_bytes;
    // All that has been copied to the host so far.
    uint64_t copied_out_bytes;
    // All that has been copied back.
    uint64_t copied_back_bytes;
} ds_spill_stats;

// Where the rows of one side of a strided copy lie in its memory, which may end with the last row's
// last byte. `ds_view_2d` and `ds_view_3d` make one.
typedef struct ds_view {
    // The bytes before the first row.
    size_t offset;
    // The bytes from the start of one row to the start of the next.
    size_t pitch;
    // The same for planes. It is not read unless there are several.
    size_t plane_pitch;
} ds_view;

// The size of a strided copy, like `cudaExtent`. `ds_extent_2d` and `ds_extent_3d` make one.
typedef struct ds_extent {
    // The bytes in a row.
    size_t width;
    // The rows in a plane.
    size_t height;
    // The number of planes.
    size_t depth;
} ds_extent;

// A point in a stream, to wait for or to time the device's work. Ordering needs no events.
typedef struct ds_event {
    // Private.
    uint64_t id;
} ds_event;

// Gets an address for each buffer, in order, and the `cudaStream_t` to queue its work on. It must
// return: neither an exception nor a `longjmp` may leave it.
typedef void (*ds_borrower)(void *context, const struct ds_device_ptr *addresses, struct CUstream_st *stream);

// Calls that were recorded, to be replayed as one. It owns the buffers that were freed while it was
// recorded, and keeps its modules and pinned memory alive. Threads take turns with it.
typedef struct ds_recording {
    // Private.
    uint64_t id;
} ds_recording;

// One array of a deep copy, in host memory.
typedef struct ds_array {
    // Its first element.
    void *data;
    // The number of its elements.
    size_t count;
    // The `sizeof` of one.
    size_t element_size;
    // The `offsetof` of each pointer in an element.
    const size_t *pointers;
    // The number of those.
    size_t pointer_count;
} ds_array;

// A buffer with a type, a shape and strides, as DLPack describes one.
typedef struct ds_tensor {
    // Private. It is 0 in one that the caller fills in.
    uint64_t id;
    // Its memory. After an import, it reaches from the lowest element to the highest.
    struct ds_buffer buffer;
    // Where in the buffer the element with all indices 0 is, in elements.
    size_t first;
    // The number of axes.
    size_t rank;
    // The length along each.
    const size_t *shape;
    // How many elements one step along each moves. For an export, null makes the last axis contiguous.
    const ptrdiff_t *strides;
    // DLPack's code for the kind of element: 0 signed, 1 unsigned, 2 float, 4 bfloat, 5 complex, 6 bool.
    uint8_t code;
    // The bits in each of an element's lanes.
    uint8_t bits;
    // The number of those, which is nearly always 1.
    uint16_t lanes;
    // Not 0 if it must not be written.
    uint32_t read_only;
} ds_tensor;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of the calling thread's last failure, or "". It is valid until that thread's next
// failure.
DS_NODISCARD const char *ds_last_error(void);

// The number of GPUs. The first call blocks while the driver starts.
DS_NODISCARD ds_status ds_device_count(size_t *out);

// Opens a session. `options` may be null. The first on a GPU blocks while the driver starts.
DS_NODISCARD ds_status ds_session_open(const struct ds_options *options, struct ds_session *out);

// Like `ds_session_open`, with settings for its memory. Both may be null. It blocks likewise.
DS_NODISCARD
ds_status ds_session_open_with(const struct ds_options *options,
                               const struct ds_memory_options *memory,
                               struct ds_session *out);

// Waits for the session's work, and releases everything of its own but pinned memory and host
// rows. The session is closed even if this reports an earlier failure.
DS_NODISCARD ds_status ds_session_close(struct ds_session session);

// The session's GPU, as `cudaSetDevice` takes it, or -1 on the CPU backend.
DS_NODISCARD ds_status ds_session_device(struct ds_session session, int *out);

// Like `cudaDeviceSynchronize`: blocks until the session's work has run, and all other work on its GPU.
DS_NODISCARD ds_status ds_session_synchronize(struct ds_session session);

// Returns to the system the memory that nothing uses. If there is any, it blocks until all streams are idle.
DS_NODISCARD ds_status ds_session_trim(struct ds_session session);

// Fills in the fields that both `out->struct_size` and this version of the library have. Does not block.
DS_NODISCARD ds_status ds_session_stats(struct ds_session session, struct ds_stats *out);

// Makes another stream, whose work can overlap with that of the others. Does not block.
DS_NODISCARD ds_status ds_stream_create(struct ds_session session, struct ds_stream *out);

// Like `ds_stream_create`. A GPU starts its kernels' blocks before those that wait on streams with a lower
// number. Other streams have 0, and a number past the device's highest counts as that.
DS_NODISCARD
ds_status ds_stream_create_with_priority(struct ds_session session,
                                         uint32_t priority,
                                         struct ds_stream *out);

// Works on a stream of the caller's, which must live until `ds_stream_destroy` or the session's close.
// Null is CUDA's legacy stream. Does not block.
DS_NODISCARD
ds_status ds_stream_adopt(struct ds_session session,
                          struct CUstream_st *raw,
                          struct ds_stream *out);

// The stream as a `cudaStream_t`, for launches of the caller's own. Null on the CPU backend. Does not block.
DS_NODISCARD ds_status ds_stream_raw(struct ds_stream stream, struct CUstream_st **out);

// Blocks until the work on this stream has run.
DS_NODISCARD ds_status ds_stream_synchronize(struct ds_stream stream);

// Blocks until the stream's work has run, and releases it. A default stream goes with its session.
// Scopes that were begun on it must have ended.
DS_NODISCARD ds_status ds_stream_destroy(struct ds_stream stream);

// Like `cudaMalloc`. The contents are unspecified, and the start is a multiple of 512, which suits a
// texture. It does not block while the pool has room, but may wait for queued work if memory must first
// go back to the driver or be spilled.
DS_NODISCARD ds_status ds_alloc(struct ds_stream stream, size_t bytes, struct ds_buffer *out);

// Allocates bytes that are all zero. It blocks as `ds_alloc` does.
DS_NODISCARD ds_status ds_zeros(struct ds_stream stream, size_t bytes, struct ds_buffer *out);

// Like `ds_zeros`, in a driver allocation of its own, for `cudaIpcGetMemHandle`. It takes whole steps
// of 2 MiB and is never spilled. Allocating it blocks until it is clear.
DS_NODISCARD ds_status ds_alloc_shareable(struct ds_stream stream, size_t bytes, struct ds_buffer *out);

// Like `cudaFree`, and work that is queued on the buffer still finishes. For a buffer that was exposed on a
// default stream, it waits for all work on the GPU. Otherwise it waits for the buffer's work only in
// a checking mode, and for memory that is adopted.
DS_NODISCARD ds_status ds_free(struct ds_stream stream, struct ds_buffer buffer);

// Gives a new handle with another size and the same contents, as far as they fit. The old handle dies,
// and added bytes are unspecified. It blocks as `ds_alloc` and `ds_free` do.
DS_NODISCARD
ds_status ds_resize(struct ds_stream stream,
                    struct ds_buffer buffer,
                    size_t bytes,
                    struct ds_buffer *out);

// A handle to part of a buffer. It dies with the buffer, and can't be freed.
DS_NODISCARD ds_status ds_slice(struct ds_buffer buffer, size_t offset, size_t bytes, struct ds_buffer *out);

// The buffer's size in bytes.
DS_NODISCARD ds_status ds_size(struct ds_buffer buffer, size_t *out);

// Names a buffer in errors and reports. Does not block.
DS_NODISCARD ds_status ds_label(struct ds_stream stream, struct ds_buffer buffer, const char *label);

// Like `cudaMemsetAsync`. Does not block.
DS_NODISCARD ds_status ds_fill(struct ds_stream stream, struct ds_buffer buffer, uint8_t byte);

// Copies host memory to a new buffer. It is done with `from` on return. It blocks as `ds_alloc` and
// `ds_write` do.
DS_NODISCARD
ds_status ds_upload(struct ds_stream stream,
                    const void *from,
                    size_t bytes,
                    struct ds_buffer *out);

// Copies host memory into a buffer of exactly that size. It is done with `from` on return. It does not
// block for a few KiB. More may have to wait until the stream's earlier work has run.
DS_NODISCARD ds_status ds_write(struct ds_stream stream, struct ds_buffer to, const void *from, size_t bytes);

// Copies a buffer into host memory of exactly its size. Blocks until the data has arrived.
DS_NODISCARD ds_status ds_download(struct ds_stream stream, struct ds_buffer from, void *to, size_t bytes);

// Copies between buffers of the same size. Does not block, unless they overlap: the copy then goes
// through a temporary buffer, and blocks as `ds_alloc` and `ds_free` do.
DS_NODISCARD ds_status ds_copy(struct ds_stream stream, struct ds_buffer to, struct ds_buffer from);

// Like `ds_write`, into the bytes of `to` from `offset` on. It blocks likewise.
DS_NODISCARD
ds_status ds_write_at(struct ds_stream stream,
                      struct ds_buffer to,
                      size_t offset,
                      const void *from,
                      size_t bytes);

// Like `ds_download`, of the bytes of `from` from `offset` on. Blocks.
DS_NODISCARD
ds_status ds_download_at(struct ds_stream stream,
                         struct ds_buffer from,
                         size_t offset,
                         void *to,
                         size_t bytes);

// Like `ds_copy`, of so many bytes from an offset in each buffer. It blocks likewise.
DS_NODISCARD
ds_status ds_copy_at(struct ds_stream stream,
                     struct ds_buffer to,
                     size_t to_offset,
                     struct ds_buffer from,
                     size_t from_offset,
                     size_t bytes);

// Copies a buffer of the session that `source` belongs to, on any device. Blocks.
DS_NODISCARD
ds_status ds_copy_from_session(struct ds_stream stream,
                               struct ds_buffer to,
                               struct ds_stream source,
                               struct ds_buffer from);

// The buffer's address for launches of the caller's own, at any time until it is freed.
//
// On a default stream, use it as an address from `cudaMalloc`: the session's calls on the buffer then wait for
// what `cudaMemcpy`, `cudaMemset` and `cudaFree` would. The first call blocks until the buffer's work so far is
// done. On another stream, use it in work on that stream (see `ds_stream_raw`), which overlaps better.
//
// Fails if the calling thread's current device is not the session's. `cudaIpcGetMemHandle` on the
// address fails, or shows another process a neighbour, unless it is from `ds_alloc_shareable`.
DS_NODISCARD
ds_status ds_expose(struct ds_stream stream,
                    struct ds_buffer buffer,
                    struct ds_device_ptr *out);

// The buffer's address, to put in a struct or a table for `ds_launch`. It orders nothing, and does not
// block.
DS_NODISCARD
ds_status ds_address(struct ds_stream stream,
                     struct ds_buffer buffer,
                     struct ds_device_ptr *out);

// The handle for an address, so that code which keeps raw pointers can free and copy by them. A
// buffer's first byte gives its own handle, and any other a slice from there to its end.
//
// Null, and any other address in no live buffer of the session, is `DS_ERROR_UNKNOWN_ADDRESS`. An
// address that was freed may since have gone to another buffer. Don't write into an arena this way.
DS_NODISCARD
ds_status ds_buffer_at(struct ds_stream stream,
                       struct ds_device_ptr pointer,
                       struct ds_buffer *out);

// Stores the address of `target` in the 8 bytes of `slot`: a pointer variable from `ds_module_symbol`,
// or an entry of a table. Launches that use the slot then count as writing `target`. Does not block.
DS_NODISCARD
ds_status ds_store_address(struct ds_stream stream,
                           struct ds_buffer slot,
                           struct ds_buffer target);

// Makes a buffer of device memory that the caller owns and keeps allocated until `ds_free`, which waits for
// the session's work on it and leaves it alone. It counts as exposed on this stream. Does not block.
DS_NODISCARD
ds_status ds_adopt(struct ds_stream stream,
                   struct ds_device_ptr start,
                   size_t bytes,
                   struct ds_buffer *out);

// Like `cudaMallocHost`. The contents are unspecified. If no freed pinned memory fits, it blocks while
// it pins more, and for all streams if idle pinned memory must go back first.
DS_NODISCARD ds_status ds_pinned_alloc(struct ds_stream stream, size_t bytes, struct ds_pinned *out);

// Like `cudaHostRegister`: makes a `ds_pinned` of the caller's own memory, which must stay allocated until
// `ds_pinned_free`. Memory from `cudaHostRegister` or `cudaMallocHost` is used as it is, and must stay pinned
// until then. If only some of its pages are pinned already, its copies block as `ds_write` and `ds_download` do.
//
// After a copy, call `ds_pinned_data` or synchronize before touching that range. Two `ds_pinned` of the same
// bytes are not in order with each other, and copies of the caller's own memory can't be recorded.
DS_NODISCARD
ds_status ds_pin(struct ds_stream stream,
                 void *memory,
                 size_t bytes,
                 struct ds_pinned *out);

// Blocks until the copies that use the range are done, and gives its address. The caller may read
// and write the range until its next copy; after that, call this again. Other threads may copy
// other ranges meanwhile.
DS_NODISCARD ds_status ds_pinned_data(struct ds_pinned pinned, size_t offset, size_t bytes, void **out);

// Like `cudaFreeHost`, or `cudaHostUnregister` for memory from `ds_pin`. It blocks until all work on the GPU has
// run, since the caller's own copies and kernels may be using the memory.
DS_NODISCARD
ds_status ds_pinned_free(struct ds_pinned pinned);

// Fills all of `to` from pinned memory, starting at `offset` there. Does not block, unless the pinned
// memory is another session's.
DS_NODISCARD
ds_status ds_write_pinned(struct ds_stream stream,
                          struct ds_buffer to,
                          struct ds_pinned from,
                          size_t offset);

// Copies all of `from` into pinned memory, starting at `offset` there. Does not block, unless the
// pinned memory is another session's.
DS_NODISCARD
ds_status ds_download_pinned(struct ds_stream stream,
                             struct ds_buffer from,
                             struct ds_pinned to,
                             size_t offset);

// Compiles and loads the device code in CUDA C++ source. `options` may be null. It blocks while it
// compiles, and on a GPU until the session's running kernels are done.
DS_NODISCARD
ds_status ds_compile(struct ds_session session,
                     const char *source,
                     const struct ds_compile_options *options,
                     struct ds_module *out);

// Like `ds_compile`, for a file. It blocks likewise.
DS_NODISCARD
ds_status ds_compile_file(struct ds_session session,
                          const char *path,
                          const struct ds_compile_options *options,
                          struct ds_module *out);

// Loads PTX, a cubin or a fatbin, which needs a GPU. It blocks until the session's running kernels are done.
DS_NODISCARD
ds_status ds_load(struct ds_session session,
                  const void *image,
                  size_t bytes,
                  struct ds_module *out);

// The kernel with this name, as the source writes it.
DS_NODISCARD ds_status ds_module_kernel(struct ds_module module, const char *name, struct ds_kernel *out);

// A `__device__` or `__constant__` variable as a buffer, to read and write like any other.
DS_NODISCARD ds_status ds_module_symbol(struct ds_module module, const char *name, struct ds_buffer *out);

// Releases a module with its kernels and variables. Does not block: the code stays loaded for queued
// work, and for a recording or a graph that uses it.
DS_NODISCARD ds_status ds_module_unload(struct ds_module module);

// Copies `count` rows to the device: row `i` is `lengths[i]` elements at `rows[i]`. It blocks as
// `ds_upload` does.
DS_NODISCARD
ds_status ds_rows_upload(struct ds_stream stream,
                         const struct ds_row_layout *layout,
                         const void *const *rows,
                         const size_t *lengths,
                         size_t count,
                         struct ds_rows *out);

// Allocates `count` rows of these lengths, with unspecified elements. It uploads their table, and so
// blocks as `ds_upload` does.
DS_NODISCARD
ds_status ds_rows_alloc(struct ds_stream stream,
                        const struct ds_row_layout *layout,
                        const size_t *lengths,
                        size_t count,
                        struct ds_rows *out);

// The table, to pass to `ds_expose` for a launch of the caller's own.
DS_NODISCARD ds_status ds_rows_table(struct ds_rows rows, struct ds_buffer *out);

// All elements, end to end, in the order in which the rows were made.
DS_NODISCARD ds_status ds_rows_values(struct ds_rows rows, struct ds_buffer *out);

// A `uint64_t` for each row, the index of its first element, and then their total.
DS_NODISCARD ds_status ds_rows_offsets(struct ds_rows rows, struct ds_buffer *out);

// One row, as the table has it now. Blocks to read the table.
DS_NODISCARD
ds_status ds_rows_row(struct ds_stream stream,
                      struct ds_rows rows,
                      size_t row,
                      struct ds_buffer *out);

// Copies rows to the host, as their table has them now: a kernel may have permuted its pointers or
// shortened its lengths. Blocks.
DS_NODISCARD
ds_status ds_rows_download(struct ds_stream stream,
                           struct ds_rows rows,
                           struct ds_host_rows *out);

// Releases what `ds_rows_download` gave.
DS_NODISCARD ds_status ds_host_rows_free(struct ds_host_rows rows);

// Frees the rows and their table. It blocks as `ds_free` does.
DS_NODISCARD ds_status ds_rows_free(struct ds_stream stream, struct ds_rows rows);

// Gathers the rows that kernels allocated with `malloc`, from a table of the caller's structs, and
// frees them. Each pointer must be null or the result of a `malloc` of its own, and is replaced by
// a marker, so that collecting again is an error. The new rows' table is a `T**`. Blocks.
DS_NODISCARD
ds_status ds_collect(struct ds_stream stream,
                     struct ds_buffer table,
                     const struct ds_row_layout *layout,
                     struct ds_rows *out);

// Allocates an arena for `rows` rows and `capacity` elements in all. It blocks as `ds_alloc` does.
DS_NODISCARD
ds_status ds_arena_alloc(struct ds_stream stream,
                         size_t element_size,
                         size_t rows,
                         size_t capacity,
                         struct ds_arena *out);

// Like `ds_expose`, and blocks likewise. `devsession::Arena<T>::at(out->address)` is the kernel's argument.
DS_NODISCARD
ds_status ds_arena_expose(struct ds_stream stream,
                          struct ds_arena arena,
                          struct ds_device_ptr *out);

// Copies what kernels took from the arena into new rows, in row order, whose table is a `T**`.
// Fails with `DS_ERROR_ARENA_FULL` if they asked for more than it holds; what they wrote to other
// buffers stays. Blocks.
DS_NODISCARD ds_status ds_arena_rows(struct ds_stream stream, struct ds_arena arena, struct ds_rows *out);

// The number of elements that kernels asked for: the capacity with which to run them again. Blocks.
DS_NODISCARD ds_status ds_arena_needed(struct ds_stream stream, struct ds_arena arena, size_t *out);

// Calls `pass` twice, with `context`, and gives rows of exactly the size needed, whose table is a `T**`.
// In the first pass the kernels' `take` notes each length and returns null, and in the second it
// returns the row's final place. Blocks.
//
// If both passes start with `ds_launch` of the same kernel, and no kernel calls `counting()`, then what the
// first pass's kernels wrote to other buffers is put back before the second.
DS_NODISCARD
ds_status ds_size_query(struct ds_stream stream,
                        size_t element_size,
                        size_t rows,
                        ds_pass pass,
                        void *context,
                        struct ds_rows *out);

// Frees an arena. The rows that were made from it stay. It blocks as `ds_free` does.
DS_NODISCARD ds_status ds_arena_free(struct ds_stream stream, struct ds_arena arena);

// A 1-D grid with at least `threads` threads, in blocks of the size that keeps the device fullest.
// Does not block.
DS_NODISCARD ds_status ds_kernel_covering_grid(struct ds_kernel kernel, size_t threads, struct ds_grid *out);

// As many blocks of `threads` threads as the device can run at once, which is the most that a kernel with a
// grid-wide barrier can have. If `threads` is 0, the block's size is chosen too. Does not block.
DS_NODISCARD
ds_status ds_kernel_resident_grid(struct ds_kernel kernel,
                                  size_t threads,
                                  size_t shared_bytes,
                                  struct ds_grid *out);

// Queues a kernel, after checking the grid and the arguments against its signature. Does not block,
// except in a checking mode. A kernel with a grid-wide barrier is launched cooperatively.
DS_NODISCARD
ds_status ds_launch(struct ds_stream stream,
                    struct ds_kernel kernel,
                    struct ds_grid grid,
                    const struct ds_arg *args,
                    size_t count);

// Like `ds_launch`, with the blocks in clusters of `cluster[0]` by `cluster[1]` by `cluster[2]`. That needs
// sm_90 or later, and each must divide the grid's count. A kernel with sizes in `__cluster_dims__` needs only
// `ds_launch`.
DS_NODISCARD
ds_status ds_launch_clusters(struct ds_stream stream,
                             struct ds_kernel kernel,
                             struct ds_grid grid,
                             const size_t *cluster,
                             const struct ds_arg *args,
                             size_t count);

// Gives another handle to the same stream. The buffers, rows and arenas that are made through it
// belong to the scope, and `ds_scope_end` frees them. A scope that is begun on a scope is inside it.
DS_NODISCARD ds_status ds_scope_begin(struct ds_stream stream, struct ds_stream *out);

// Lets a buffer outlive the scope: it now belongs to the outer scope, if there is one. A slice
// keeps all of its buffer or rows. One that is not the scope's stays as it is.
DS_NODISCARD ds_status ds_scope_keep(struct ds_stream scope, struct ds_buffer buffer);

// Like `ds_scope_keep`, for rows.
DS_NODISCARD ds_status ds_scope_keep_rows(struct ds_stream scope, struct ds_rows rows);

// Like `ds_scope_keep`, for an arena.
DS_NODISCARD ds_status ds_scope_keep_arena(struct ds_stream scope, struct ds_arena arena);

// Frees what still belongs to the scope, which blocks as `ds_free` does, and releases its handle. It
// is refused while a scope inside it is open; otherwise the scope ends even if this reports a failure.
// Closing the session ends its scopes too.
DS_NODISCARD ds_status ds_scope_end(struct ds_stream scope);

// Fills in the fields that both `out->struct_size` and this version of the library have. Does not block.
DS_NODISCARD ds_status ds_session_spill_stats(struct ds_session session, struct ds_spill_stats *out);

// Starts to bring a spilled buffer back, and counts as a use of it. Does not block. A slice stands for
// its whole buffer, here and in the next two.
DS_NODISCARD ds_status ds_prefetch(struct ds_stream stream, struct ds_buffer buffer);

// Spills a buffer now, behind the work on it. It fails if the session does not spill, or if the buffer
// must stay, as one does from `ds_expose`, `ds_address` or `ds_store_address` on. Does not block, but
// may have to pin host memory.
DS_NODISCARD ds_status ds_evict(struct ds_stream stream, struct ds_buffer buffer);

// Brings a buffer back and keeps it at one address on the device, or with 0 lets it be spilled again.
// Does not block.
DS_NODISCARD ds_status ds_keep_resident(struct ds_stream stream, struct ds_buffer buffer, int keep);

// Like `cudaMallocPitch`: `height` rows of `width` bytes, each at a multiple of 256, with unspecified
// contents. For `cudaMalloc3D`, ask for `height * depth` rows; the plane pitch is `height * pitch`. It
// blocks as `ds_alloc` does.
DS_NODISCARD
ds_status ds_alloc_pitched(struct ds_stream stream,
                           size_t width,
                           size_t height,
                           struct ds_buffer *out,
                           size_t *pitch);

// Like `cudaMemcpy2D` and `cudaMemcpy3D` to the device. Here and below, the bytes between the rows are
// neither read nor written. It is done with `from` on return, for which it may block until the
// stream's earlier work has run.
DS_NODISCARD
ds_status ds_write_view(struct ds_stream stream,
                        struct ds_buffer to,
                        struct ds_view to_view,
                        const void *from,
                        struct ds_view from_view,
                        struct ds_extent extent);

// Like `cudaMemcpy2D` and `cudaMemcpy3D` to the host. Blocks until the data has arrived.
DS_NODISCARD
ds_status ds_download_view(struct ds_stream stream,
                           struct ds_buffer from,
                           struct ds_view from_view,
                           void *to,
                           struct ds_view to_view,
                           struct ds_extent extent);

// Like `cudaMemcpy2DAsync` and `cudaMemcpy3DAsync` on the device. The two sides may interleave in
// one buffer, but to share a byte is `DS_ERROR_OVERLAP`. Does not block.
DS_NODISCARD
ds_status ds_copy_view(struct ds_stream stream,
                       struct ds_buffer to,
                       struct ds_view to_view,
                       struct ds_buffer from,
                       struct ds_view from_view,
                       struct ds_extent extent);

// Like `cudaMemset2DAsync` and `cudaMemset3DAsync`. Does not block.
DS_NODISCARD
ds_status ds_fill_view(struct ds_stream stream,
                       struct ds_buffer buffer,
                       struct ds_view view,
                       uint8_t byte,
                       struct ds_extent extent);

// Like `ds_write_view`, from pinned memory. It blocks only if that is another session's. For
// `ds_pinned_data`, it uses the whole range from its first row to its last.
DS_NODISCARD
ds_status ds_write_view_pinned(struct ds_stream stream,
                               struct ds_buffer to,
                               struct ds_view to_view,
                               struct ds_pinned from,
                               struct ds_view from_view,
                               struct ds_extent extent);

// The reverse of `ds_write_view_pinned`. It blocks only if the pinned memory is another session's.
DS_NODISCARD
ds_status ds_download_view_pinned(struct ds_stream stream,
                                  struct ds_buffer from,
                                  struct ds_view from_view,
                                  struct ds_pinned to,
                                  struct ds_view to_view,
                                  struct ds_extent extent);

// Fills a buffer with the bytes of the open file `descriptor` from `offset` on, like `pread`, with several
// threads and bounded host memory. A short file is a `DS_ERROR_IO`. Blocks until the bytes are read.
//
// `done` may be null. It is written after a `DS_ERROR_IO` too: that many bytes are then in the
// buffer, and the rest is unchanged.
DS_NODISCARD
ds_status ds_read_file(struct ds_stream stream,
                       struct ds_buffer buffer,
                       int descriptor,
                       int64_t offset,
                       size_t *done);

// Writes a buffer's bytes to the open file `descriptor` from `offset` on, like `pwrite`, with bounded
// host memory. Blocks until the system has them.
//
// `done` may be null. It is written after a `DS_ERROR_IO` too: that many bytes are then in the file.
DS_NODISCARD
ds_status ds_write_file(struct ds_stream stream,
                        struct ds_buffer buffer,
                        int descriptor,
                        int64_t offset,
                        size_t *done);

// Gives 1 if the work on this stream has run, and 0 if not. Does not block.
DS_NODISCARD ds_status ds_stream_is_done(struct ds_stream stream, int *out);

// Like `ds_stream_synchronize`, but it sleeps instead of keeping a core busy. It returns late by a
// sixteenth of the time waited or 5 ms, whichever is less, and the system's delay in waking a thread.
DS_NODISCARD ds_status ds_stream_sleep(struct ds_stream stream);

// Gives 1 if the copies that use the range are done, so that `ds_pinned_data` would not block, and 0
// if not. Does not block.
DS_NODISCARD ds_status ds_pinned_is_done(struct ds_pinned pinned, size_t offset, size_t bytes, int *out);

// Like `ds_stream_sleep`, for the copies that use the range.
DS_NODISCARD ds_status ds_pinned_sleep(struct ds_pinned pinned, size_t offset, size_t bytes);

// Puts a new event behind everything that is on the stream now. Does not block.
DS_NODISCARD ds_status ds_event_record(struct ds_stream stream, struct ds_event *out);

// Gives 1 if the stream has reached the event, and 0 if not. Does not block.
DS_NODISCARD ds_status ds_event_is_done(struct ds_event event, int *out);

// Blocks until the stream has reached the event.
DS_NODISCARD ds_status ds_event_synchronize(struct ds_event event);

// Like `ds_stream_sleep`, until the stream has reached the event.
DS_NODISCARD ds_status ds_event_sleep(struct ds_event event);

// The device's time from `start` to `end`, or 0 if `end` came first. Blocks until both are reached.
DS_NODISCARD ds_status ds_event_seconds(struct ds_event start, struct ds_event end, double *out);

// Releases an event, whether or not it has been reached. Does not block.
DS_NODISCARD ds_status ds_event_destroy(struct ds_event event);

// Calls `borrower` once, with `context`. What it queues counts as one operation that may write all of
// the buffers, and can be recorded on a GPU. On a GPU it does not block, except in a checking mode. On
// the CPU backend it blocks first, and the borrower gets host addresses and a null stream.
DS_NODISCARD
ds_status ds_lend(struct ds_stream stream,
                  const struct ds_buffer *buffers,
                  size_t count,
                  ds_borrower borrower,
                  void *context);

// Like `ds_lend`, for a borrower that only reads the first `read_only` of the buffers. Other readers
// of those, on any thread and stream, run beside it. It blocks as `ds_lend` does.
DS_NODISCARD
ds_status ds_lend_reading(struct ds_stream stream,
                          const struct ds_buffer *buffers,
                          size_t count,
                          size_t read_only,
                          ds_borrower borrower,
                          void *context);

// Gives a handle whose launches, fills and copies are recorded instead of queued, until `ds_recording_end`.
// Allocation through it happens at once. Host memory that is uploaded is read at once, and a `ds_pinned` in
// each replay. A call that needs results on the host is refused. Does not block.
DS_NODISCARD ds_status ds_recording_begin(struct ds_stream stream, struct ds_stream *out);

// Releases the handle that `ds_recording_begin` gave, and gives what was recorded. It is refused while
// a scope on that handle is open, or if `out` is null; any other failure cancels the recording. It
// blocks as `ds_alloc` does.
DS_NODISCARD ds_status ds_recording_end(struct ds_stream recorder, struct ds_recording *out);

// Like `ds_recording_end`, but forgets the calls, and frees all that was allocated through the handle.
// It blocks as `ds_recording_destroy` does.
DS_NODISCARD ds_status ds_recording_cancel(struct ds_stream recorder);

// Releases a recording. Replays that are queued still run. It blocks only if it is the last to keep a
// buffer whose `ds_free` would block.
DS_NODISCARD ds_status ds_recording_destroy(struct ds_recording recording);

// Queues a recording, in order with all other work as one call is. If a buffer that it uses is gone,
// nothing runs, and the status is `DS_ERROR_FREED`. Does not block, except in a checking mode, and
// while another thread's `ds_replay_while` has the recording.
DS_NODISCARD ds_status ds_replay(struct ds_stream stream, struct ds_recording recording);

// Replays a recording while `flag`, an integer of 1, 2, 4 or 8 bytes, is not zero, but no more than
// `max_rounds` times. The flag is tested before each round, on the device if its driver can. Blocks
// until the loop has ended, and gives the number of rounds.
DS_NODISCARD
ds_status ds_replay_while(struct ds_stream stream,
                          struct ds_recording recording,
                          struct ds_buffer flag,
                          size_t max_rounds,
                          size_t *out);

// The number of launches in a recording.
DS_NODISCARD ds_status ds_recording_launches(struct ds_recording recording, size_t *out);

// Gives one launch another value for one parameter, in later replays. Both count from 0. Neither the
// value nor the one that it replaces may be a buffer or hold the address of one. Does not block.
DS_NODISCARD
ds_status ds_recording_set_argument(struct ds_recording recording,
                                    size_t launch,
                                    size_t parameter,
                                    struct ds_arg value);

// Makes later replays use each of two buffers or slices of one size wherever they used the other. Only
// one need be in the recording so far, and that one may have been freed. Does not block.
DS_NODISCARD
ds_status ds_recording_swap(struct ds_recording recording,
                            struct ds_buffer one,
                            struct ds_buffer other);

// Gives the length of the graph's text in Graphviz's language. Like `snprintf`, it writes as much of
// that as fits in `capacity` bytes with a NUL, and `text` may be null if `capacity` is 0.
DS_NODISCARD
ds_status ds_recording_graphviz(struct ds_recording recording,
                                char *text,
                                size_t capacity,
                                size_t *out);

// Copies arrays that point into each other to one new buffer, which starts with the first of them, and makes
// their pointers lead to the copies. Each pointer must be null, lead into one of the arrays or just past it,
// or be from `ds_address`. The host's arrays stay as they are. It blocks as `ds_upload` does.
//
// A pointer between two arrays that touch may mean either, so they touch in the copy too. Where they can't,
// which is only next to the first array, such a pointer is refused. A spare element between them cures that.
DS_NODISCARD
ds_status ds_deep_upload(struct ds_stream stream,
                         const struct ds_array *arrays,
                         size_t count,
                         struct ds_buffer *out);

// Copies what `ds_deep_upload` made into arrays of the same sizes, with whatever kernels changed. A
// pointer into the copy then leads into those arrays, and any other stays a device address. Blocks.
// Where two arrays touched and no longer do, a pointer between them is refused, and nothing is changed.
DS_NODISCARD
ds_status ds_deep_download(struct ds_stream stream,
                           struct ds_buffer deep,
                           const struct ds_array *arrays,
                           size_t count);

// Describes a tensor for another library, which calls its deleter once. Until then the memory stays, even
// if its buffer is freed or the session is closed.
//
// `consumer` is the `stream` of Python's `__dlpack__`, whose work from now on follows the session's on
// the buffer so far: 0 or 1 is CUDA's legacy stream, 2 the thread's own, -1 none, and any other a
// `cudaStream_t`. The buffer is also exposed on the default stream. It does not block on a GPU. On the
// CPU backend it blocks until the buffer's work is done.
DS_NODISCARD
ds_status ds_tensor_export(struct ds_stream stream,
                           const struct ds_tensor *tensor,
                           ptrdiff_t consumer,
                           struct DLManagedTensorVersioned **out);

// Like `ds_tensor_export`, in the form from before DLPack 1. A read-only tensor is refused. It blocks
// only on the CPU backend.
DS_NODISCARD
ds_status ds_tensor_export_legacy(struct ds_stream stream,
                                  const struct ds_tensor *tensor,
                                  ptrdiff_t consumer,
                                  struct DLManagedTensor **out);

// Takes over another library's tensor, which must be on the session's device, until
// `ds_tensor_release` or the session's close. After a failure it is still the caller's. It counts as
// adopted on this stream, so give the producer `ds_stream_raw` to order its work with. Does not block.
DS_NODISCARD
ds_status ds_tensor_import(struct ds_stream stream,
                           struct DLManagedTensorVersioned *managed,
                           struct ds_tensor *out);

// Like `ds_tensor_import`, for the form from before DLPack 1. Does not block.
DS_NODISCARD
ds_status ds_tensor_import_legacy(struct ds_stream stream,
                                  struct DLManagedTensor *managed,
                                  struct ds_tensor *out);

// Blocks until the session's work on an imported tensor is done, and gives it back to its producer. Its
// buffer, shape and strides are then gone. During a loan of it, it goes back when the loan ends.
DS_NODISCARD ds_status ds_tensor_release(struct ds_tensor tensor);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

// A `type*` for a `<<<>>>` launch, from a `ds_device_ptr`. Don't follow it on the host.
#define DS_KERNEL_PTR(type, pointer) ((type*)(uintptr_t)(pointer).address)

// `<<<blocks, threads>>>`.
static inline ds_grid ds_grid_1d(size_t blocks, size_t threads) {
    ds_grid grid = {{0, 1, 1}, {0, 1, 1}, 0};
    grid.blocks[0] = blocks, grid.threads[0] = threads;
    return grid;
}

// A grid with at least this many threads.
static inline ds_grid ds_grid_covering(size_t threads) {
    return ds_grid_1d(threads / 256 + (threads % 256 != 0), 256);
}

static inline ds_extent ds_extent_3d(size_t width, size_t height, size_t depth) {
    ds_extent extent = {0, 0, 0};
    extent.width = width, extent.height = height, extent.depth = depth;
    return extent;
}

static inline ds_extent ds_extent_2d(size_t width, size_t height) {
    return ds_extent_3d(width, height, 1);
}

static inline ds_view ds_view_3d(size_t offset, size_t pitch, size_t plane_pitch) {
    ds_view view = {0, 0, 0};
    view.offset = offset, view.pitch = pitch, view.plane_pitch = plane_pitch;
    return view;
}

static inline ds_view ds_view_2d(size_t offset, size_t pitch) {
    return ds_view_3d(offset, pitch, 0);
}

// One function for each `DS_ARG_` constant, such as `ds_arg_buffer(buffer)` and `ds_arg_int64(len)`.
#define DS_DEFINE_ARG(name, constant, type, member) \
    static inline ds_arg name(type value) {         \
        ds_arg arg = {constant, {{{0}}}};           \
        arg.value.member = value;                   \
        return arg;                                 \
    }
DS_DEFINE_ARG(ds_arg_buffer, DS_ARG_BUFFER, ds_buffer, buffer)
DS_DEFINE_ARG(ds_arg_read_only, DS_ARG_READ_ONLY, ds_buffer, buffer)
DS_DEFINE_ARG(ds_arg_also_reads, DS_ARG_ALSO_READS, ds_buffer, buffer)
DS_DEFINE_ARG(ds_arg_also_writes, DS_ARG_ALSO_WRITES, ds_buffer, buffer)
DS_DEFINE_ARG(ds_arg_rows, DS_ARG_ROWS, ds_rows, rows)
DS_DEFINE_ARG(ds_arg_arena, DS_ARG_ARENA, ds_arena, arena)
DS_DEFINE_ARG(ds_arg_int32, DS_ARG_INT32, int32_t, int32)
DS_DEFINE_ARG(ds_arg_int64, DS_ARG_INT64, int64_t, int64)
DS_DEFINE_ARG(ds_arg_float, DS_ARG_FLOAT, float, real32)
DS_DEFINE_ARG(ds_arg_double, DS_ARG_DOUBLE, double, real64)
#undef DS_DEFINE_ARG

// Says that a buffer from `ds_arg_buffer` or `ds_arg_read_only` holds numbers of a type such as
// `DS_FLOAT32`, so that the launch fails if its parameter points to another. Leave a buffer of
// structs or of vectors such as `float4` without one.
static inline ds_arg ds_arg_of(uint32_t type, ds_arg buffer) {
    buffer.kind = buffer.kind % 65536 + ((type < 65534 ? type : 65534) + 1) * 65536;
    return buffer;
}

static inline ds_arg ds_arg_null(void) {
    ds_arg arg = {DS_ARG_NULL, {{{0}}}};
    return arg;
}

static inline ds_arg ds_arg_bytes(const void* data, size_t size) {
    ds_arg arg = {DS_ARG_BYTES, {{{0}}}};
    arg.value.bytes.data = data, arg.value.bytes.size = size;
    return arg;
}

#endif
