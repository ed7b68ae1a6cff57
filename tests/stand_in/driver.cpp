// A stand-in for libcuda.so.1 with two GPUs. It has memory, copies, streams and events, but no graphs,
// and no kernels except those of `kernel.h`. It refuses what the driver's manual forbids, and says why on standard error.
//
// Device addresses are inaccessible on the host, except while a kernel runs. Work runs only when
// something waits for it or asks about it, which is the latest that a GPU could run it.
//
// STAND_IN_PEERS=1 makes the GPUs peers. STAND_IN_WSL=1 offers GPUDirect RDMA and then fails to open
// memory that has the flag, as WSL2 does. The `standIn` functions are for tests.

#include "kernel.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace {

using Address = uint64_t;
using Clock = std::chrono::steady_clock;

constexpr int GPUS = 2;
constexpr size_t PAGE = 4096, GRANULE = 2 << 20, CAPACITY = size_t(8) << 30, HEAP = 8 << 20;
constexpr unsigned NON_BLOCKING = 1;
enum MemoryType { PAGEABLE, HOST, DEVICE };
enum Code {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_HANDLE = 400,
    NOT_FOUND = 500,
    NOT_READY = 600,
    CONTEXT_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    UNKNOWN = 999,
};

bool is_set(const char* name) { return getenv(name) && !strcmp(getenv(name), "1"); }

struct Stream;
using StreamRef = std::shared_ptr<Stream>;

struct Context {
    int gpu;
    uint64_t id = 1 + gpu;
    bool is_active = true;
    int lasting_error = OK;
    StreamRef legacy = nullptr;
    // The heap behind kernels' `malloc`, once one has used it, and the size of each piece.
    Address heap = 0;
    std::map<Address, size_t> pieces = {};
} *const contexts = new Context[GPUS]{{0}, {1}};

size_t used[GPUS];

int gpu_of(const Context* context) { return context->gpu; }

struct Stream {
    Context* context;
    unsigned flags;
    std::deque<std::function<void()>> work = {};
    size_t done = 0;

    size_t end() const { return done + work.size(); }

    void run_to(size_t count) {
        while (done < count) {
            if (!context->lasting_error) work.front()();
            work.pop_front(), ++done;
        }
    }
};

struct Event {
    Context* context;
    StreamRef stream = nullptr;
    size_t count = 0;
    std::shared_ptr<Clock::time_point> time = nullptr;
};

char* map_pages(size_t bytes, int access) {
    void* const start = mmap(nullptr, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return start == MAP_FAILED ? nullptr : static_cast<char*>(start);
}

// Physical memory, which lasts while it has a handle or an address.
struct Chunk {
    Context* context;
    size_t bytes;
    bool rdma;
    char* data;
    // That of `cuMemAlloc` has addresses of its own, and lies in a file so that other processes can open it.
    Address address = 0;
    int file = -1;
    off_t position = 0;

    ~Chunk() {
        munmap(data, bytes), used[gpu_of(context)] -= bytes;
        if (address) munmap(reinterpret_cast<void*>(address), bytes);
        if (file >= 0) fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, position, bytes);
    }
};
using ChunkRef = std::shared_ptr<Chunk>;

// Addresses that the driver knows.
struct Range {
    enum Kind { ALLOCATED, MAPPED, MANAGED, REGISTERED } kind;
    size_t bytes;
    ChunkRef chunk = nullptr;
    // Of a mapping, a bit for each GPU that it is open to.
    unsigned access = 0;
    // An allocation or a registration ends with the context that made it.
    Context* maker = nullptr;
};

// Never destroyed, since a program may call the driver while it exits.
struct State {
    std::recursive_mutex mutex;
    std::map<Address, Range> ranges;
    std::map<Address, size_t> reserved;
    std::map<uint64_t, ChunkRef> chunks;
    std::map<void*, StreamRef> streams;
    std::set<Event*> events;
    uint64_t last_chunk = 0;
    std::map<std::string, void*> calls;
}& state = *new State;

thread_local struct {
    Context* stack[16];
    int depth, capture_mode;
    void* own_streams[GPUS];
    Context* running;
} thread;

Context* current() { return thread.running ? thread.running : thread.depth ? thread.stack[thread.depth - 1] : nullptr; }

struct Refusal {
    int code;
    const char* rule;
};

void require(bool holds, int code, const char* rule = nullptr) {
    if (!holds) throw Refusal{code, rule};
}

Context* live_context() {
    require(current(), INVALID_CONTEXT, "no context is current");
    require(current()->is_active, CONTEXT_DESTROYED);
    require(!current()->lasting_error, current()->lasting_error);
    return current();
}

int answer(const char* call, const std::function<void()>& body) {
    const std::lock_guard lock(state.mutex);
    try {
        return body(), OK;
    } catch (const Refusal& refusal) {
        if (refusal.rule) fprintf(stderr, "stand-in: %s: %s\n", call, refusal.rule);
        return refusal.code;
    }
}

void check_gpu(int gpu) { require(gpu >= 0 && gpu < GPUS, INVALID_DEVICE, "there is no such GPU"); }

// Streams.

StreamRef new_stream(Context* context, unsigned flags) {
    const auto stream = std::make_shared<Stream>(Stream{context, flags});
    return state.streams[stream.get()] = stream;
}

// 0 and 1 are the current context's legacy stream, and 2 is the thread's own stream there.
StreamRef stream_of(void* handle) {
    if (uintptr_t(handle) <= 2) {
        Context* const context = live_context();
        if (uintptr_t(handle) < 2) return context->legacy ? context->legacy : context->legacy = new_stream(context, 0);
        void*& own = thread.own_streams[gpu_of(context)];
        handle = own ? own : own = new_stream(context, 0).get();
    }
    require(state.streams.count(handle), INVALID_HANDLE, "the stream is not live");
    const StreamRef stream = state.streams[handle];
    require(!stream->context->lasting_error, stream->context->lasting_error);
    return stream;
}

// A stream for a copy or a fill.
StreamRef own_stream(void* handle) {
    const StreamRef stream = stream_of(handle);
    require(stream->context == live_context(), INVALID_HANDLE, "the stream is another context's");
    return stream;
}

void wait_for(Stream& later, const StreamRef& earlier, size_t count) {
    if (earlier->done < count) later.work.push_back([=] { earlier->run_to(count); });
}

// The legacy stream and the blocking streams of its context wait for each other.
void follow_legacy_rule(const StreamRef& stream) {
    const StreamRef& legacy = stream->context->legacy;
    if (!legacy || stream->flags & NON_BLOCKING) return;
    if (stream != legacy) return wait_for(*stream, legacy, legacy->end());
    for (const auto& [handle, other] : state.streams)
        if (other != legacy && other->context == stream->context && !(other->flags & NON_BLOCKING))
            wait_for(*legacy, other, other->end());
}

void enqueue(const StreamRef& stream, std::function<void()> work) {
    follow_legacy_rule(stream);
    stream->work.push_back(std::move(work));
}

void synchronize(const Context* context) {
    for (const auto& [handle, stream] : state.streams)
        if (stream->context == context) stream->run_to(stream->end());
    require(!context->lasting_error, context->lasting_error);
}

// Each question lets the stream take one step, so that polling ends.
void poll(Stream& stream, size_t count) {
    stream.run_to(std::min(count, stream.done + 1));
    require(!stream.context->lasting_error, stream.context->lasting_error);
    require(stream.done >= count, NOT_READY);
}

Event& event_of(Event* event) {
    require(state.events.count(event), INVALID_HANDLE, "the event is not live");
    require(!event->context->lasting_error, event->context->lasting_error);
    return *event;
}

// Memory.

// The first range that has any of the bytes.
std::pair<const Address, Range>* find(Address start, size_t bytes = 1) {
    auto next = state.ranges.upper_bound(start);
    if (next != state.ranges.begin() && start - std::prev(next)->first < std::prev(next)->second.bytes) return &*--next;
    return next != state.ranges.end() && next->first < start + bytes ? &*next : nullptr;
}

bool is_on_device(Address address) {
    const auto found = find(address);
    return found && found->second.chunk;
}

ChunkRef new_chunk(Context* context, size_t bytes, bool rdma) {
    char* const data = bytes <= CAPACITY - used[gpu_of(context)] ? map_pages(bytes, PROT_READ | PROT_WRITE) : nullptr;
    require(data, OUT_OF_MEMORY);
    used[gpu_of(context)] += bytes;
    return ChunkRef(new Chunk{context, bytes, rdma, data});
}

Address reserve(size_t bytes) {
    char* const first = map_pages(bytes + GRANULE, PROT_NONE);
    require(first, OUT_OF_MEMORY);
    const size_t skipped = -Address(first) % GRANULE;
    munmap(first, skipped), munmap(first + skipped + bytes, GRANULE - skipped);
    return Address(first + skipped);
}

size_t whole_granules(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

// Maps part of a file as a chunk's bytes and, closed to the host, at addresses of its own.
ChunkRef map_file(size_t bytes, int file, off_t position) {
    const ChunkRef chunk = new_chunk(live_context(), bytes, false);
    chunk->address = reserve(bytes), chunk->position = position;
    mmap(chunk->data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, position);
    mmap(reinterpret_cast<void*>(chunk->address), bytes, PROT_NONE, MAP_SHARED | MAP_FIXED, file, position);
    return chunk;
}

// Small allocations share a granule, and find there what earlier ones left. A new granule is zero.
Address allocate(size_t bytes) {
    static const int file = memfd_create("stand-in", MFD_CLOEXEC);
    static off_t file_bytes;
    static std::weak_ptr<Chunk> shared;
    require(bytes, INVALID_VALUE, "the size is 0");
    require(bytes <= CAPACITY, OUT_OF_MEMORY);
    const bool is_small = bytes <= GRANULE / 2;
    ChunkRef chunk = is_small ? shared.lock() : nullptr;
    Address start = chunk ? chunk->address : 0;
    while (const auto taken = chunk && start + bytes <= chunk->address + GRANULE ? find(start, bytes) : nullptr)
        start = (taken->first + taken->second.bytes + 511) / 512 * 512;
    if (!chunk || chunk->context != live_context() || start + bytes > chunk->address + GRANULE) {
        require(!ftruncate(file, file_bytes + whole_granules(bytes)), OUT_OF_MEMORY);
        chunk = map_file(whole_granules(bytes), file, file_bytes);
        chunk->file = file, file_bytes += chunk->bytes, start = chunk->address;
        if (is_small) shared = chunk;
    }
    state.ranges.insert({start, {Range::ALLOCATED, bytes, chunk, 0, current()}});
    return start;
}

void release(Address address) {
    const auto found = find(address);
    require(found && found->first == address && (found->second.kind == Range::ALLOCATED || found->second.kind == Range::MANAGED),
            INVALID_VALUE, "no allocation starts there");
    if (!found->second.chunk) munmap(reinterpret_cast<void*>(address), whole_granules(found->second.bytes));
    state.ranges.erase(address);
}

void end_context(Context* context) {
    for (const auto& [handle, stream] : state.streams)
        if (stream->context == context) stream->run_to(stream->end());
    for (auto next = state.ranges.begin(); next != state.ranges.end();)
        next = next->second.maker == context ? state.ranges.erase(next) : std::next(next);
    *context = {context->gpu, context->id + GPUS, false};
}

// Kernels.

void set_host_access(const Context& context, int access) {
    const Chunk* last = nullptr;
    for (const auto& [start, range] : state.ranges)
        if (range.kind == Range::ALLOCATED && std::exchange(last, range.chunk.get()) != range.chunk.get())
            mprotect(reinterpret_cast<void*>(last->address), last->bytes, access);
    if (context.heap) mprotect(reinterpret_cast<void*>(context.heap), HEAP, access);
}

// Like the driver's, the heap fills from the top.
void* heap_allocate(size_t bytes) {
    Context& context = *thread.running;
    if (!context.heap) context.heap = reserve(HEAP), set_host_access(context, PROT_READ | PROT_WRITE);
    bytes = (bytes + 15) / 16 * 16;
    Address top = context.heap + HEAP;
    for (auto piece = context.pieces.rbegin(); piece != context.pieces.rend() && top - piece->first - piece->second < bytes; ++piece)
        top = piece->first;
    if (top - context.heap < bytes) return nullptr;
    context.pieces[top - bytes] = bytes;
    return reinterpret_cast<void*>(top - bytes);
}

void heap_free(void* start) { thread.running->pieces.erase(Address(start)); }

// One side of a copy or a fill.
struct Rows {
    Address start;
    size_t pitch = 0, plane_pitch = 0;
};

struct Size {
    size_t width, height = 1, depth = 1;

    size_t extent(const Rows& rows) const { return (depth - 1) * rows.plane_pitch + (height - 1) * rows.pitch + width; }

    void each_row(const Rows& one, const Rows& other, const std::function<void(Address, Address)>& visit) const {
        for (size_t z = 0; z < depth; ++z)
            for (size_t y = 0; y < height; ++y)
                visit(one.start + z * one.plane_pitch + y * one.pitch, other.start + z * other.plane_pitch + y * other.pitch);
    }
};

// Checks that a context may use the rows. Only a mapping can be closed to it, or continue in the next range.
MemoryType check(const Rows& rows, const Size& size, const Context* user) {
    require(size.height == 1 || (rows.pitch >= size.width && rows.pitch <= INT32_MAX), INVALID_VALUE, "the pitch is out of range");
    const Address end = rows.start + size.extent(rows);
    auto found = find(rows.start, end - rows.start);
    if (!found) return PAGEABLE;
    for (Address at = rows.start;; found = find(at)) {
        require(found && found->first <= at, INVALID_VALUE, "only part of the memory is known to the driver");
        const Range& range = found->second;
        require(range.kind != Range::MAPPED || range.access >> gpu_of(user) & 1, INVALID_VALUE, "the mapping is not open to this GPU");
        if ((at = found->first + range.bytes) >= end) return range.kind == Range::REGISTERED ? HOST : DEVICE;
        require(range.kind == Range::MAPPED, INVALID_VALUE, "the memory runs past its allocation or registration");
    }
}

// Where the bytes at an address really are. Lowers `bytes` to those that follow each other there.
char* bytes_at(Address address, MemoryType type, size_t& bytes) {
    if (type == PAGEABLE) return reinterpret_cast<char*>(address);
    const auto found = find(address);
    if (!found) fprintf(stderr, "stand-in: queued work uses memory that has been released\n"), abort();
    const size_t offset = address - found->first;
    bytes = std::min(bytes, found->second.bytes - offset);
    const ChunkRef& chunk = found->second.chunk;
    return chunk ? chunk->data + (chunk->address ? address - chunk->address : offset) : reinterpret_cast<char*>(address);
}

void move(const Rows& to, MemoryType to_type, const Rows& from, MemoryType from_type, const Size& size) {
    size.each_row(to, from, [&](Address target, Address source) {
        for (size_t done = 0, step; (step = size.width - done); done += step) {
            char* const written = bytes_at(target + done, to_type, step);
            const char* const read = bytes_at(source + done, from_type, step);
            memmove(written, read, step);
        }
    });
}

// Pageable memory is read at once, and written before the call returns. `users` must have access to the two sides.
void copy(void* handle, Rows to, Rows from, Size size, std::pair<Context*, Context*> users = {current(), current()}) {
    const StreamRef stream = own_stream(handle);
    const MemoryType to_type = check(to, size, users.first), from_type = check(from, size, users.second);
    std::shared_ptr<char[]> staged;
    if (from_type == PAGEABLE) {
        staged.reset(new char[size.width * size.height * size.depth]);
        const Rows packed = {Address(staged.get()), size.width, size.width * size.height};
        move(packed, PAGEABLE, from, PAGEABLE, size);
        from = packed;
    }
    enqueue(stream, [=, kept = staged] { move(to, to_type, from, from_type, size); });
    if (to_type == PAGEABLE) stream->run_to(stream->end());
}

void check_type(Address address, unsigned type) {
    if (type == HOST) require(!is_on_device(address), INVALID_VALUE, "a host address is on the device");
    else require(find(address), INVALID_VALUE, "a device address is not mapped");
}

template <class T> void fill(void* handle, Rows to, T value, size_t count, size_t height = 1) {
    const StreamRef stream = own_stream(handle);
    const Size size = {count * sizeof value, height};
    require((to.start | to.pitch) % sizeof value == 0, INVALID_VALUE, "the memory is not aligned for the value");
    require(check(to, size, current()) != PAGEABLE, INVALID_VALUE, "a device address is not mapped");
    enqueue(stream, [=] {
        size.each_row(to, to, [&](Address row, Address) {
            for (size_t done = 0, step; (step = size.width - done); done += step) {
                char* const start = bytes_at(row + done, DEVICE, step);
                memcpy(start, &value, sizeof value);
                for (size_t had = sizeof value; had < step; had *= 2) memcpy(start + had, start, std::min(had, step - had));
            }
        });
    });
}

// The layouts of the driver's structs, as far as they are read here.

struct Properties {
    int kind, handle_kinds, location_kind, gpu;
    void* windows_only;
    unsigned char compression, rdma;
};

struct AccessRule {
    int location_kind, gpu, flags;
};

struct Side {
    unsigned type;
    Address host, device, array;

    Address start() const {
        const Address address = type == HOST ? host : device;
        return check_type(address, type), address;
    }
};

struct Copy2d {
    struct {
        size_t x, y;
        Side side;
        size_t pitch;

        Rows rows() const { return {side.start() + y * pitch + x, pitch}; }
    } from, to;
    size_t width, height;
};

struct Copy3d {
    struct {
        size_t x, y, z, level;
        Side side;
        size_t reserved, pitch, height;

        Rows rows() const { return {side.start() + (z * height + y) * pitch + x, pitch, pitch * height}; }
    } from, to;
    Size size;
};

struct IpcHandle {
    uint64_t process, file, bytes;
    uint32_t pages, offset;
    uint64_t position, unused[3];
};

// The legacy stream's part of a call that returns when its work is done.
template <class Work> void at_once(Work work) {
    work(nullptr);
    const StreamRef stream = stream_of(nullptr);
    stream->run_to(stream->end());
    live_context();
}

void* find_call(const std::string& name) {
    for (const std::string& form : {name + "_v2", name})
        if (state.calls.count(form)) return state.calls[form];
    return nullptr;
}

} // namespace

// The kernels of `devsession run`.
namespace layer {
#define malloc heap_allocate
#define free heap_free
#include "../../kernels/guards.cu"
#include "../../kernels/heap.cu"
#undef malloc
#undef free
} // namespace layer

// Defines a call whose body runs under the lock, and fails by `require`.
#define CALL(name, parameters, ...)                                                   \
    extern "C" int name parameters { return answer(#name, [&] { __VA_ARGS__; }); } \
    static void* const listed_##name = state.calls[#name] = reinterpret_cast<void*>(name);

// Makes every later call in the current context fail with this code.
CALL(standInFail, (int code), live_context()->lasting_error = code)
// A kernel's `malloc`. It fails outside one.
CALL(standInMalloc, (void** start, size_t bytes), require(thread.running, NOT_SUPPORTED); *start = heap_allocate(bytes))
// The operations that are queued and have not run.
CALL(standInUnfinished, (size_t* count), *count = 0; for (const auto& [handle, stream] : state.streams) *count += stream->work.size())

// Devices and contexts.

CALL(cuInit, (unsigned), const char* const visible = getenv("CUDA_VISIBLE_DEVICES"); require(!visible || *visible, NO_DEVICE))
CALL(cuDriverGetVersion, (int* version), *version = 13000)
CALL(cuGetErrorString, (int code, const char** text), *text = code == NOT_SUPPORTED ? "the stand-in has no kernels or graphs" : "the stand-in refused")
CALL(cuGetProcAddress, (const char* name, void** function, int, uint64_t), require((*function = find_call(name)), NOT_FOUND))
CALL(cuGetProcAddress_v2, (const char* name, void** function, int, uint64_t, int*), require((*function = find_call(name)), NOT_FOUND))
CALL(cuDeviceGetCount, (int* count), *count = GPUS)
CALL(cuDeviceGetName, (char* name, int room, int gpu), check_gpu(gpu); snprintf(name, room, "Stand-in %d", gpu))
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int gpu), check_gpu(gpu); *bytes = CAPACITY)
CALL(cuDeviceCanAccessPeer, (int* can, int gpu, int peer), check_gpu(gpu); check_gpu(peer); *can = gpu != peer && is_set("STAND_IN_PEERS"))
CALL(cuDeviceGetAttribute, (int* value, int attribute, int gpu), {
    enum { PROCESSORS = 16, MAJOR = 75, MINOR = 76, MAX_SHARED = 97, VIRTUAL_MEMORY = 102, RDMA = 110 };
    const std::map<int, int> values = {{PROCESSORS, 4}, {MAJOR, 9}, {MINOR, 0}, {MAX_SHARED, 48 << 10}, {VIRTUAL_MEMORY, 1}, {RDMA, 1}};
    check_gpu(gpu);
    require(values.count(attribute), INVALID_VALUE, "the stand-in lacks this attribute");
    *value = values.at(attribute);
})
CALL(cuDevicePrimaryCtxRetain, (Context** context, int gpu), check_gpu(gpu); (*context = &contexts[gpu])->is_active = true)
CALL(cuDevicePrimaryCtxReset_v2, (int gpu), check_gpu(gpu); end_context(&contexts[gpu]))
CALL(cuDevicePrimaryCtxGetState, (int gpu, unsigned*, int* is_active), check_gpu(gpu); *is_active = contexts[gpu].is_active)
CALL(cuCtxCreate_v2, (Context** context, unsigned, int gpu), check_gpu(gpu); thread.stack[thread.depth++] = *context = new Context{gpu, 100})
CALL(cuCtxDestroy_v2, (Context* context), end_context(context); thread.depth -= current() == context)
CALL(cuCtxEnablePeerAccess, (Context*, unsigned), live_context(); require(is_set("STAND_IN_PEERS"), NOT_SUPPORTED))
CALL(cuCtxGetId, (Context* context, uint64_t* id), *id = (context ? context : live_context())->id)
CALL(cuCtxGetLimit, (size_t* bytes, int), live_context(); *bytes = HEAP)
CALL(cuCtxSetLimit, (int, size_t bytes), require(bytes == HEAP, NOT_SUPPORTED); require(!live_context()->heap, INVALID_VALUE))
CALL(cuCtxGetCurrent, (Context** context), *context = current())
CALL(cuCtxGetDevice, (int* gpu), require(current(), INVALID_CONTEXT); *gpu = gpu_of(current()))
CALL(cuCtxPushCurrent_v2, (Context* context), require(context && thread.depth < 16, INVALID_VALUE); thread.stack[thread.depth++] = context)
CALL(cuCtxPopCurrent_v2, (Context** context), {
    require(current(), INVALID_CONTEXT, "no context is current");
    if (context) *context = current();
    --thread.depth;
})
CALL(cuCtxSetCurrent, (Context* context), thread.depth -= thread.depth > 0; if (context) thread.stack[thread.depth++] = context)
CALL(cuCtxSynchronize, (), synchronize(live_context()))
CALL(cuThreadExchangeStreamCaptureMode, (int* mode), std::swap(*mode, thread.capture_mode))

// Memory.

CALL(cuMemGetInfo_v2, (size_t* free, size_t* total), *free = CAPACITY - used[gpu_of(live_context())]; *total = CAPACITY)
CALL(cuMemAlloc_v2, (Address* address, size_t bytes), *address = allocate(bytes))
CALL(cuMemAllocAsync, (Address* address, size_t bytes, void* stream), stream_of(stream); *address = allocate(bytes))
CALL(cuMemAllocPitch_v2, (Address* address, size_t* pitch, size_t width, size_t rows, unsigned),
     *pitch = (width + 511) / 512 * 512; *address = allocate(*pitch * rows))
CALL(cuMemAllocManaged, (Address* address, size_t bytes, unsigned), {
    live_context();
    require((*address = Address(map_pages(whole_granules(bytes), PROT_READ | PROT_WRITE))), OUT_OF_MEMORY);
    state.ranges.insert({*address, {Range::MANAGED, bytes}});
})
CALL(cuMemFree_v2, (Address address), live_context(); if (address) synchronize(current()), release(address))
CALL(cuMemFreeAsync, (Address address, void* handle), const StreamRef stream = stream_of(handle); stream->run_to(stream->end()); release(address))
CALL(cuMemGetAddressRange_v2, (Address* start, size_t* bytes, Address address), {
    require(is_on_device(address), NOT_FOUND);
    *start = find(address)->first, *bytes = find(address)->second.bytes;
})
CALL(cuIpcGetMemHandle, (IpcHandle* handle, Address address), {
    require(is_on_device(address) && find(address)->second.kind == Range::ALLOCATED, INVALID_VALUE);
    const auto& [start, range] = *find(address);
    const Chunk& chunk = *range.chunk;
    *handle = {Address(getpid()), Address(chunk.file), range.bytes, uint32_t(chunk.bytes / PAGE), uint32_t(start - chunk.address), Address(chunk.position), {}};
})
CALL(cuIpcOpenMemHandle_v2, (Address* address, IpcHandle handle, unsigned), {
    const int file = open(("/proc/" + std::to_string(handle.process) + "/fd/" + std::to_string(handle.file)).c_str(), O_RDWR);
    require(file >= 0, INVALID_VALUE, "the handle's process has ended");
    const ChunkRef chunk = map_file(handle.pages * PAGE, file, handle.position);
    close(file);
    state.ranges.insert({*address = chunk->address + handle.offset, {Range::ALLOCATED, handle.bytes, chunk}});
})
CALL(cuMemGetAllocationGranularity, (size_t* granule, const Properties* properties, int), check_gpu(properties->gpu); *granule = GRANULE)
CALL(cuMemAddressReserve, (Address* address, size_t bytes, size_t, Address, uint64_t), {
    require(bytes && bytes % GRANULE == 0, INVALID_VALUE, "the size is not whole granules");
    state.reserved[*address = reserve(bytes)] = bytes;
})
CALL(cuMemAddressFree, (Address address, size_t bytes), {
    require(state.reserved.count(address) && state.reserved[address] == bytes, INVALID_VALUE, "that is not one reservation");
    require(!find(address, bytes), INVALID_VALUE, "some of it is still mapped");
    state.reserved.erase(address), munmap(reinterpret_cast<void*>(address), bytes);
})
CALL(cuMemCreate, (uint64_t* handle, size_t bytes, const Properties* properties, uint64_t), {
    check_gpu(properties->gpu);
    require(bytes && bytes % GRANULE == 0, INVALID_VALUE, "the size is not whole granules");
    const ChunkRef chunk = new_chunk(&contexts[properties->gpu], bytes, properties->rdma);
    state.chunks[*handle = ++state.last_chunk] = chunk;
})
CALL(cuMemRelease, (uint64_t handle), require(state.chunks.erase(handle), INVALID_VALUE, "the handle is not live"))
CALL(cuMemMap, (Address address, size_t bytes, size_t offset, uint64_t handle, uint64_t), {
    const auto next = state.reserved.upper_bound(address);
    require(next != state.reserved.begin() && address + bytes <= std::prev(next)->first + std::prev(next)->second,
            INVALID_VALUE, "the addresses are not reserved");
    require(address % GRANULE == 0 && !find(address, bytes), INVALID_VALUE, "the addresses are misaligned or mapped already");
    require(state.chunks.count(handle) && !offset && bytes == state.chunks[handle]->bytes, INVALID_VALUE, "that is not a whole chunk");
    state.ranges.insert({address, {Range::MAPPED, bytes, state.chunks[handle]}});
})

static Range& whole_mapping(Address address, size_t bytes) {
    const auto found = find(address);
    require(found && found->first == address && found->second.kind == Range::MAPPED && found->second.bytes == bytes,
            INVALID_VALUE, "that is not one whole mapping");
    return found->second;
}

CALL(cuMemUnmap, (Address address, size_t bytes), whole_mapping(address, bytes); state.ranges.erase(address))
CALL(cuMemSetAccess, (Address address, size_t bytes, const AccessRule* rules, size_t count), {
    Range& mapping = whole_mapping(address, bytes);
    require(!mapping.chunk->rdma || !is_set("STAND_IN_WSL"), UNKNOWN);
    for (const AccessRule* rule = rules; rule < rules + count; ++rule) {
        check_gpu(rule->gpu);
        require(rule->gpu == gpu_of(mapping.chunk->context) || is_set("STAND_IN_PEERS"), INVALID_DEVICE, "the GPUs are not peers");
        mapping.access = (mapping.access & ~(1 << rule->gpu)) | (rule->flags != 0) << rule->gpu;
    }
})
// Whole pages are locked, so two ranges that share one can't both be registered.
CALL(cuMemHostRegister_v2, (Address start, size_t bytes, unsigned), {
    live_context();
    require(bytes && !is_on_device(start), INVALID_VALUE, "that is not host memory");
    require(!find(start - start % PAGE, (start % PAGE + bytes + PAGE - 1) / PAGE * PAGE), ALREADY_REGISTERED);
    state.ranges.insert({start, {Range::REGISTERED, bytes, nullptr, 0, current()}});
})
CALL(cuMemHostUnregister, (Address start), {
    synchronize(live_context());
    const auto found = find(start);
    require(found && found->first == start && found->second.kind == Range::REGISTERED, NOT_REGISTERED, "no registration starts there");
    state.ranges.erase(start);
})
CALL(cuPointerGetAttributes, (unsigned count, const int* attributes, void** values, Address address), {
    enum { MEMORY_TYPE = 2, IS_MANAGED = 8, GPU = 9, START = 11, BYTES = 12 };
    const auto found = find(address);
    const Range* const range = found ? &found->second : nullptr;
    for (unsigned index = 0; index < count; ++index) {
        const auto give = [&](auto value) { memcpy(values[index], &value, sizeof value); };
        switch (attributes[index]) {
        case MEMORY_TYPE: give(!range ? PAGEABLE : range->kind == Range::REGISTERED ? HOST : DEVICE); break;
        case IS_MANAGED: give(range && range->kind == Range::MANAGED); break;
        case GPU: give(range && range->chunk ? gpu_of(range->chunk->context) : 0); break;
        case START: give(found ? found->first : 0); break;
        case BYTES: give(range ? range->bytes : 0); break;
        default: require(false, INVALID_VALUE, "the stand-in lacks this attribute");
        }
    }
})

// Copies and fills.

#define COPIES(name, version, checks)                                                                                      \
    CALL(name##Async##version, (Address to, Address from, size_t bytes, void* stream), checks; copy(stream, {to}, {from}, {bytes})) \
    CALL(name##version, (Address to, Address from, size_t bytes), checks; at_once([&](void* on) { copy(on, {to}, {from}, {bytes}); }))
COPIES(cuMemcpy, , )
// Like the driver, these forgive a device address where the host's should be.
COPIES(cuMemcpyHtoD, _v2, live_context(); check_type(to, DEVICE))
COPIES(cuMemcpyDtoH, _v2, live_context(); check_type(from, DEVICE))
COPIES(cuMemcpyDtoD, _v2, live_context(); check_type(to, DEVICE); check_type(from, DEVICE))
CALL(cuMemcpyPeerAsync, (Address to, Context* to_context, Address from, Context* from_context, size_t bytes, void* stream), {
    const auto owns = [](Context* context, Address address) { return is_on_device(address) && find(address)->second.chunk->context == context; };
    require(owns(to_context, to) && owns(from_context, from), INVALID_VALUE, "the memory is not that context's");
    copy(stream, {to}, {from}, {bytes}, {to_context, from_context});
})
CALL(cuMemcpy2DAsync_v2, (const Copy2d* rows, void* stream), copy(stream, rows->to.rows(), rows->from.rows(), {rows->width, rows->height}))
CALL(cuMemcpy2DUnaligned_v2, (const Copy2d* rows),
     at_once([&](void* on) { copy(on, rows->to.rows(), rows->from.rows(), {rows->width, rows->height}); }))
CALL(cuMemcpy3DAsync_v2, (const Copy3d* box, void* stream), copy(stream, box->to.rows(), box->from.rows(), box->size))

#define FILLS(bits)                                                                                                   \
    CALL(cuMemsetD##bits##Async, (Address to, uint##bits##_t value, size_t count, void* stream),                      \
         fill(stream, {to}, value, count))                                                                            \
    CALL(cuMemsetD2D##bits##Async, (Address to, size_t pitch, uint##bits##_t value, size_t count, size_t height, void* stream), \
         fill(stream, {to, pitch}, value, count, height))
FILLS(8)
FILLS(16)
FILLS(32)
CALL(cuMemsetD8_v2, (Address to, uint8_t value, size_t count), fill(nullptr, {to}, value, count))
CALL(cuMemsetD2D8_v2, (Address to, size_t pitch, uint8_t value, size_t count, size_t height), fill(nullptr, {to, pitch}, value, count, height))

// Kernels. Any image is taken for one of the layer's.

CALL(cuModuleLoadData, (void** module, const void*), live_context(); *module = &state)
CALL(cuModuleGetFunction, (const StandInKernel** function, void*, const char* name), {
#define KERNEL(name) {#name, {#name, layer::name}}
    static const auto& all = *new std::map<std::string, StandInKernel>{
        KERNEL(devsession_check_guards), KERNEL(devsession_try_heap), KERNEL(devsession_copy_bytes)};
    require(all.count(name), NOT_FOUND);
    *function = &all.at(name);
})
CALL(cuFuncGetName, (const char** name, const StandInKernel* function), *name = function->name.c_str())
CALL(cuFuncGetParamInfo, (const StandInKernel* function, size_t index, size_t* offset, size_t* bytes),
     require(index < function->parameters.size(), INVALID_VALUE); std::tie(*offset, *bytes) = function->parameters[index])
CALL(cuLaunchKernel, (const StandInKernel* function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                      void* handle, void** arguments, void**), {
    const StreamRef stream = own_stream(handle);
    enqueue(stream, [context = stream->context, run = function->bind(blocks, threads, arguments)] {
        set_host_access(*(thread.running = context), PROT_READ | PROT_WRITE);
        run();
        set_host_access(*std::exchange(thread.running, nullptr), PROT_NONE);
    });
})

// Streams and events.

CALL(cuStreamCreate, (void** stream, unsigned flags), *stream = new_stream(live_context(), flags).get())
CALL(cuStreamCreateWithPriority, (void** stream, unsigned flags, int), *stream = new_stream(live_context(), flags).get())
CALL(cuStreamDestroy_v2, (void* handle), const StreamRef stream = stream_of(handle); stream->run_to(stream->end()); state.streams.erase(handle))
CALL(cuStreamGetCtx, (void* stream, Context** context), *context = stream_of(stream)->context)
CALL(cuStreamGetFlags, (void* stream, unsigned* flags), *flags = stream_of(stream)->flags)
CALL(cuStreamGetCaptureInfo_v2, (void* stream, int* status, void*, void*, void*, void*), stream_of(stream); *status = 0)
CALL(cuStreamIsCapturing, (void* stream, int* status), stream_of(stream); *status = 0)
CALL(cuStreamGetId, (void* stream, void** id), *id = stream_of(stream).get())
CALL(cuStreamSynchronize, (void* handle), const StreamRef stream = stream_of(handle); follow_legacy_rule(stream); stream->run_to(stream->end()); stream_of(handle))
CALL(cuStreamQuery, (void* handle), const StreamRef stream = stream_of(handle); if (stream->work.empty()) follow_legacy_rule(stream); poll(*stream, stream->end()))
CALL(cuStreamWaitEvent, (void* handle, Event* event, unsigned), {
    const StreamRef stream = stream_of(handle);
    follow_legacy_rule(stream);
    if (event_of(event).stream) wait_for(*stream, event->stream, event->count);
})
CALL(cuEventCreate, (Event** event, unsigned), state.events.insert(*event = new Event{live_context()}))
CALL(cuEventDestroy_v2, (Event* event), state.events.erase(&event_of(event)); delete event)
CALL(cuEventRecord, (Event* event, void* handle), {
    const StreamRef stream = stream_of(handle);
    require(event_of(event).context == stream->context, INVALID_HANDLE, "the event and the stream are of different contexts");
    const auto time = std::make_shared<Clock::time_point>();
    enqueue(stream, [=] { *time = Clock::now(); });
    *event = {event->context, stream, stream->end(), time};
})
CALL(cuCtxRecordEvent, (Context* context, Event* event), {
    const auto all = std::make_shared<Stream>(Stream{context, NON_BLOCKING});
    for (const auto& [handle, stream] : state.streams)
        if (stream->context == context) wait_for(*all, stream, stream->end());
    event_of(event) = {context, all, all->end()};
})
CALL(cuEventSynchronize, (Event* event), if (event_of(event).stream) event->stream->run_to(event->count))
CALL(cuEventQuery, (Event* event), if (event_of(event).stream) poll(*event->stream, event->count))
CALL(cuEventElapsedTime, (float* milliseconds, Event* start, Event* end), {
    for (Event* event : {start, end}) {
        require(event_of(event).stream != nullptr, INVALID_HANDLE, "the event was never recorded");
        require(event->stream->done >= event->count, NOT_READY, "the event has not been reached");
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
})

// The library loads every call in its table, so these must exist.
#define MISSING(name) CALL(name, (), require(false, NOT_SUPPORTED))
MISSING(cuUserObjectCreate) MISSING(cuGraphRetainUserObject)
MISSING(cuStreamBeginCapture_v2) MISSING(cuStreamEndCapture) MISSING(cuGraphCreate) MISSING(cuGraphDestroy)
MISSING(cuGraphGetNodes) MISSING(cuGraphAddEmptyNode) MISSING(cuGraphAddKernelNode) MISSING(cuGraphAddMemcpyNode)
MISSING(cuGraphAddMemsetNode) MISSING(cuGraphAddChildGraphNode) MISSING(cuGraphKernelNodeSetAttribute)
MISSING(cuGraphKernelNodeGetAttribute) MISSING(cuGraphInstantiateWithFlags) MISSING(cuGraphExecKernelNodeSetParams)
MISSING(cuGraphExecMemcpyNodeSetParams) MISSING(cuGraphExecMemsetNodeSetParams) MISSING(cuGraphUpload)
MISSING(cuGraphLaunch) MISSING(cuGraphExecDestroy) MISSING(cuModuleLoadDataEx) MISSING(cuModuleUnload)
MISSING(cuModuleGetGlobal_v2) MISSING(cuLinkCreate_v2) MISSING(cuLinkAddData_v2)
MISSING(cuLinkComplete) MISSING(cuLinkDestroy) MISSING(cuFuncGetAttribute) MISSING(cuFuncSetAttribute)
MISSING(cuOccupancyMaxActiveBlocksPerMultiprocessor) MISSING(cuOccupancyMaxActiveClusters) MISSING(cuLaunchKernelEx)
