// In a checking mode, the compiler makes a kernel call this file before each access to memory. It stops the
// launch at one that is outside its regions, writes what counts as read, reads what nothing wrote, or races.
// The other side is src/backend/cpu/watch.rs. This side is C++ so that it is optimised in a user's debug build.
//
// Each word has stamps for its last write, for two reads since, and for the last plain write before an atomic one.
// A stamp says which thread made the access
// and when, by the clock of the worker that ran its block. An earlier access is in order with a later one if
// it is the same thread's, if a barrier that both threads passed lies between them, or if its block has made a
// fence since and the later block has polled. Workers share the stamps without locks. That can lose a stamp,
// and so miss a race, but never invent one.

#include "devsession/cpu/block.h"

extern "C" {
void* calloc(size_t, size_t);
void* realloc(void*, size_t);
void free(void*);
void* mmap(void*, size_t, int, int, int, long);
int munmap(void*, size_t);
int madvise(void*, size_t, int);
int snprintf(char*, size_t, const char*, ...);
}

namespace {
using namespace devsession_cpu;
typedef unsigned long long Stamp;
typedef unsigned char Byte;

enum : unsigned { is_writable = 1, is_shared = 2, is_unwatched = 4 };
enum : unsigned { writes = devsession_writes, is_atomic = devsession_is_atomic };

struct Region {
    Byte* start;
    size_t bytes;
    unsigned flags;
    const char* name;
    Byte* written; // Not 0 for each byte that has been written. Null if all have.
    // If it holds rows that are reached through their table: where each starts, in units, and the table's offset.
    const size_t* offsets;
    size_t rows, unit, table;
    Stamp* stamps[2]; // For words and for bytes, each in four planes, in that order.
    size_t launch;    // In the heap, the launch that the stamps belong to.
};

struct Finding {
    bool is_outside;
    const void* code[2];
    char text[2][1024];
};

struct Worker;
struct Mapping { Mapping* next; size_t bytes; };
constexpr size_t max_workers = 512, sites = 1 << 18, small = 128 << 10;

struct State {
    unsigned worker_count;
    Worker* workers[max_workers];
    Mapping* mappings;
    // Plain reads that an atomic on the same word has followed, as in a loop around `atomicCAS`.
    Byte precedes_atomic[sites];
};

struct Launch {
    Region* regions; // In order, and apart.
    size_t count, number;
    bool has_rows;
    Region* (*in_heap)(const void*);
    bool (*is_pinned)(const Launch*, const void*, bool is_atomic);
    void (*report)(const Launch*, const Finding*);
    State* state;
};

struct Access {
    Byte* place;
    size_t bytes;
    unsigned kind;
    const void* code;
};

// A conflict that may yet turn out harmless.
struct Conflict {
    Access access;
    const char* name;
    size_t offset;
    Stamp own, earlier;
    bool earlier_writes;
    Byte before[32];
};

struct BlockRecord { unsigned start, fence, index[3]; };
struct RowSet { unsigned block, count; size_t rows[8]; };

struct Worker {
    Launch* launch;
    ThreadBlock* block;
    Region* own; // Shared memory, and the runtime's own data.
    size_t own_count;
    Region* cache[256];
    Region nowhere;
    unsigned id, clock, round, round_start;
    unsigned start, barrier; // The clock at the block's start, and at its last barrier.
    unsigned grid_barriers, grid_arrivals[2];
    bool has_polled, is_locked;
    BlockRecord* blocks;
    size_t block_count;
    Access last_read;
    unsigned last_reader;
    Conflict overwrite, beside_atomics[16];
    unsigned beside_count;
    unsigned synced[1024][32]; // For each thread, the clock when it last met each lane of its warp.
    RowSet row_sets[1024];
};

thread_local Worker* self;

constexpr unsigned last_clock = (1 << 26) - 1;
constexpr Stamp split = ~0ull; // In place of a word's write: its bytes have stamps of their own.
unsigned clock_of(Stamp stamp) { return stamp & last_clock; }
unsigned worker_of(Stamp stamp) { return stamp >> 26 & 511; }
unsigned thread_of(Stamp stamp) { return stamp >> 35 & 1023; }
bool was_atomic(Stamp stamp) { return stamp >> 45 & 1; }
unsigned site_of(Stamp stamp) { return stamp >> 46; }
unsigned site_of(const void* code) { return ((size_t)code - 1) / 4 % sites; }

Stamp stamp_of(const Worker& worker, const Access& access) {
    return worker.clock | Stamp(worker.id) << 26 | Stamp(worker.block->rank) << 35 |
           Stamp(access.kind / is_atomic % 2) << 45 | Stamp(site_of(access.code)) << 46;
}

template <class T> T load(const T& from) { return __atomic_load_n(&from, __ATOMIC_RELAXED); }
template <class T, class U> void store(T& to, U value) { __atomic_store_n(&to, value, __ATOMIC_RELAXED); }
unsigned tick(Worker& worker) { return store(worker.clock, worker.clock + (worker.clock < last_clock)), worker.clock; }

struct Locked {
    Worker& worker;
    Locked(Worker& of) : worker(of) { while (__atomic_test_and_set(&worker.is_locked, __ATOMIC_ACQUIRE)) {} }
    ~Locked() { __atomic_clear(&worker.is_locked, __ATOMIC_RELEASE); }
};

void stop(Worker& worker, const char* fault = nullptr) { worker.block->fail(worker.block, fault, nullptr, 0, nullptr); }

// Zeroed memory that lasts as long as the launch. Only the pages that are touched cost anything.
void* zeroed(Worker& worker, size_t bytes) {
    constexpr int read_and_write = 3, private_anonymous_unreserved = 0x4022, huge_pages = 14;
    bytes += sizeof(Mapping);
    void* start = bytes < small ? calloc(bytes, 1) : mmap(nullptr, bytes, read_and_write, private_anonymous_unreserved, -1, 0);
    if (!start || start == (void*)-1) stop(worker, "no memory to check the kernel with");
    if (bytes >= 16 << 20) madvise(start, bytes, huge_pages);
    Mapping* mapping = (Mapping*)start;
    mapping->bytes = bytes;
    mapping->next = __atomic_exchange_n(&worker.launch->state->mappings, mapping, __ATOMIC_RELAXED);
    return mapping + 1;
}

Worker& worker_at(const Worker& worker, Stamp stamp) { return *load(worker.launch->state->workers[worker_of(stamp)]); }

BlockRecord block_of(const Worker& worker, Stamp stamp) {
    const Locked owner(worker_at(worker, stamp));
    size_t low = 0, high = owner.worker.block_count;
    while (high - low > 1) (owner.worker.blocks[(low + high) / 2].start <= clock_of(stamp) ? low : high) = (low + high) / 2;
    return owner.worker.blocks[low];
}

// ---- Reports

struct Text { char text[160]; };

Text thread_name(const Worker& worker, Stamp stamp) {
    const unsigned rank = thread_of(stamp), *size = worker.block->threads;
    const BlockRecord block = block_of(worker, stamp);
    Text name;
    snprintf(name.text, sizeof name, "thread (%u, %u, %u) of block (%u, %u, %u)", rank % size[0], rank / size[0] % size[1],
             rank / size[0] / size[1], block.index[0], block.index[1], block.index[2]);
    return name;
}

Text amount(size_t bytes) {
    Text amount;
    snprintf(amount.text, sizeof amount, bytes == 1 ? "%zu byte" : "%zu bytes", bytes);
    return amount;
}

const char* verb(unsigned kind) { return kind & writes ? "wrote" : "read"; }

template <class... T> __attribute__((cold)) void refuse(Worker& worker, const Access& access, bool is_outside, const char* format, T... values) {
    Finding finding = {is_outside, {access.code}, {}};
    char what[800];
    snprintf(what, sizeof what, format, values...);
    snprintf(finding.text[0], sizeof finding.text[0], "%s %s, in %s", verb(access.kind), what,
             thread_name(worker, stamp_of(worker, access)).text);
    worker.launch->report(worker.launch, &finding);
    stop(worker);
}

__attribute__((cold)) void report_race(Worker& worker, const Conflict& race) {
    // A stamp has only the low bits of its code's address. The rest are those of the nearest such address.
    const size_t own = ((size_t)race.access.code - 1) / 4;
    const size_t other = own + (site_of(race.earlier) - own + sites / 2) % sites - sites / 2;
    Finding finding = {false, {race.access.code, (const void*)(4 * other + 1)}, {}};
    snprintf(finding.text[0], sizeof finding.text[0], "has a race on byte %zu of %s: %s %s it", race.offset, race.name,
             thread_name(worker, race.own).text, verb(race.access.kind));
    snprintf(finding.text[1], sizeof finding.text[1], ", and with no barrier between them %s %s it",
             thread_name(worker, race.earlier).text, verb(race.earlier_writes));
    worker.launch->report(worker.launch, &finding);
}

__attribute__((cold)) void refuse_outside(Worker& worker, const Access& access) {
    const Region* nearest = nullptr;
    size_t distance = ~0ull;
    const auto consider = [&](const Region* region) {
        if (!region || region->flags & is_unwatched) return;
        const size_t gap = access.place < region->start ? region->start - access.place : access.place + access.bytes - (region->start + region->bytes);
        if (gap < distance) nearest = region, distance = gap;
    };
    for (size_t i = 0; i < worker.launch->count; ++i) consider(worker.launch->regions + i);
    for (size_t i = 0; i < worker.own_count; ++i) consider(worker.own + i);
    for (long by = -64; by <= 64; by += 4) consider(worker.launch->in_heap(access.place + by));
    const char* side = nearest && access.place < nearest->start ? "before the start" : "past the end";
    if (distance > 2048 && distance < 1 << 26 && !(nearest->flags & is_shared))
        refuse(worker, access, true, "memory that it was not given, or that has been freed, %s %s of %s", amount(distance).text, side, nearest->name);
    if (distance > 2048)
        refuse(worker, access, true, "%s at %#zx, which is in no memory that it was given, or has been freed", amount(access.bytes).text, (size_t)access.place);
    refuse(worker, access, true, "%s %s of %s", amount(distance).text, side, nearest->name);
}

// ---- Races

bool is_ordered_in_block(const Worker& worker, Stamp stamp) {
    const unsigned thread = thread_of(stamp), rank = worker.block->rank, clock = clock_of(stamp);
    return worker_of(stamp) == worker.id && clock >= worker.start &&
           (thread == rank || clock < worker.barrier || (thread / 32 == rank / 32 && clock < worker.synced[rank][thread % 32]));
}

bool is_ordered_otherwise(const Worker& worker, Stamp stamp) {
    const Worker& other = worker_at(worker, stamp);
    if (worker.clock == last_clock || clock_of(stamp) == last_clock) return true;
    if (worker.grid_barriers && clock_of(stamp) < load(other.grid_arrivals[(worker.grid_barriers - 1) % 2])) return true;
    if (!worker.has_polled) return false;
    // An atomic that publishes what its block wrote comes after the fence.
    const unsigned fence = block_of(worker, stamp).fence;
    return was_atomic(stamp) ? fence > 0 : fence >= clock_of(stamp);
}

// Reports the last write that met another, unless it left the bytes as they were.
void settle(Worker& worker, bool in_kernel) {
    const Access access = worker.overwrite.access;
    worker.overwrite.access.bytes = 0;
    if (__builtin_memcmp(access.place, worker.overwrite.before, access.bytes) == 0) return;
    report_race(worker, worker.overwrite);
    if (in_kernel) stop(worker);
}

__attribute__((noinline)) void meet(Worker& worker, const Region& region, const Access& access, Stamp earlier, bool earlier_writes) {
    if (is_ordered_otherwise(worker, earlier)) return;
    Conflict conflict = {access, region.name, size_t(access.place - region.start), stamp_of(worker, access), earlier, earlier_writes, {}};
    if (earlier_writes && access.kind & writes && access.bytes <= sizeof conflict.before) {
        // Another worker's write may not have landed until its clock has moved on.
        if (worker_of(earlier) != worker.id && load(worker_at(worker, earlier).clock) <= clock_of(earlier)) return;
        __builtin_memcpy(conflict.before, access.place, access.bytes);
        worker.overwrite = conflict;
    } else if (earlier_writes ? was_atomic(earlier) && access.kind == 0 : access.kind & is_atomic) {
        const auto read_site = [](const Conflict& of) { return site_of(of.earlier_writes ? of.own : of.earlier); };
        if (load(worker.launch->state->precedes_atomic[read_site(conflict)])) return;
        for (unsigned i = 0; i < worker.beside_count; ++i)
            if (read_site(worker.beside_atomics[i]) == read_site(conflict)) return;
        if (worker.beside_count < 16) worker.beside_atomics[worker.beside_count++] = conflict;
    } else {
        report_race(worker, conflict);
        stop(worker);
    }
}

// `cell` is the write's stamp, and the others are each `plane` further on.
__attribute__((always_inline)) inline void visit(Worker& worker, const Region& region, const Access& access, Stamp* cell, size_t plane, Stamp own) {
    const unsigned first_clock = region.flags & is_shared ? worker.start : 1;
    const auto compare = [&](Stamp earlier, bool earlier_writes) __attribute__((always_inline)) {
        if (clock_of(earlier) >= first_clock && !(access.kind & is_atomic && was_atomic(earlier)) && !is_ordered_in_block(worker, earlier))
            meet(worker, region, access, earlier, earlier_writes);
    };
    const Stamp write = load(cell[0]);
    compare(write, true);
    if (access.kind & is_atomic && was_atomic(write)) compare(load(cell[3 * plane]), true);
    else if (access.kind & is_atomic && access.kind & writes && write) store(cell[3 * plane], write);
    const Stamp first = load(cell[plane]);
    if (access.kind & writes) {
        if (first) compare(first, false), compare(load(cell[2 * plane]), false);
        store(cell[0], own);
    } else {
        store(cell[clock_of(first) < first_clock || is_ordered_in_block(worker, first) ? plane : 2 * plane], own);
    }
}

size_t words_of(const Region& region) { return ((size_t)region.start % 4 + region.bytes + 3) / 4; }

__attribute__((noinline)) Stamp* make_stamps(Worker& worker, Region& region, bool for_bytes) {
    Stamp *made = (Stamp*)zeroed(worker, 4 * sizeof(Stamp) * words_of(region) * (for_bytes ? 4 : 1)), *theirs = nullptr;
    return __atomic_compare_exchange_n(&region.stamps[for_bytes], &theirs, made, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE) ? made : theirs;
}

Stamp* stamps_of(Worker& worker, Region& region, bool for_bytes) {
    Stamp* stamps = load(region.stamps[for_bytes]);
    return stamps ? stamps : make_stamps(worker, region, for_bytes);
}

// Visits the bytes of an access from `at` to the end of their word, and returns whether any has been written.
__attribute__((noinline)) bool visit_bytes(Worker& worker, Region& region, const Access& access, size_t at, size_t end, Stamp own) {
    const size_t plane = words_of(region), word = at / 4;
    Stamp *bytes = stamps_of(worker, region, true), *words = region.stamps[0];
    if (words && load(words[word]) != split) {
        for (size_t kind = 0; kind < 4; ++kind)
            if (const Stamp stamp = load(words[kind * plane + word]); stamp && stamp != split)
                for (size_t i = 0; i < 4; ++i) store(bytes[4 * (kind * plane + word) + i], stamp);
        store(words[word], split);
    }
    bool is_written = false;
    for (; at < end && at / 4 == word; ++at) {
        is_written |= clock_of(load(bytes[at])) >= worker.start;
        visit(worker, region, access, bytes + at, 4 * plane, own);
    }
    return is_written;
}

// Returns whether this block has written any of the bytes, if they are shared memory.
__attribute__((always_inline)) inline bool look_for_races(Worker& worker, Region& region, const Access& access) {
    const size_t first = access.place - region.start + (size_t)region.start % 4, end = first + access.bytes;
    const Stamp own = stamp_of(worker, access);
    Stamp* words = region.launch ? nullptr : stamps_of(worker, region, false);
    bool is_written = false;
    for (size_t at = first; at < end; at = at / 4 * 4 + 4) {
        const Stamp write = words && at % 4 == 0 && end - at >= 4 ? load(words[at / 4]) : split;
        if (write == split) {
            is_written |= visit_bytes(worker, region, access, at, end, own);
        } else {
            is_written |= clock_of(write) >= worker.start;
            visit(worker, region, access, words + at / 4, words_of(region), own);
        }
    }
    return is_written;
}

// ---- Rows, which lie end to end. A thread that has read rows' addresses must stay in those rows.

Region* region_at(Worker& worker, const Byte* place) {
    Region* regions = worker.launch->regions;
    size_t low = 0, high = worker.launch->count;
    while (high - low > 1) (regions[(low + high) / 2].start <= place ? low : high) = (low + high) / 2;
    return high && size_t(place - regions[low].start) < regions[low].bytes ? regions + low : nullptr;
}

RowSet& row_set(Worker& worker) {
    RowSet& set = worker.row_sets[worker.block->rank];
    if (set.block != worker.start) set.block = worker.start, set.count = 0;
    return set;
}

void note_pointer(Worker& worker, size_t word) {
    const Region* region = region_at(worker, (Byte*)word);
    if (!region || !region->offsets || word - (size_t)region->start >= region->table) return;
    RowSet& set = row_set(worker);
    for (unsigned i = 0; i < set.count && i < 8; ++i)
        if (set.rows[i] == word) return;
    if (set.count < 8) set.rows[set.count] = word;
    set.count += set.count <= 8;
}

__attribute__((noinline)) void check_rows(Worker& worker, const Region& region, const Access& access) {
    if (!(access.kind & writes) && (size_t)access.place % 8 == 0)
        for (size_t at = 0; at + 8 <= access.bytes; at += 8) note_pointer(worker, *(size_t*)(access.place + at));
    const size_t at = access.place - region.start;
    if (!region.offsets || at >= region.table) return;
    const RowSet& set = row_set(worker);
    size_t distance = ~0ull, nearest = 0;
    bool is_before = false;
    for (unsigned i = 0; i < set.count && set.count <= 8; ++i) {
        const size_t pointed = set.rows[i] - (size_t)region.start, *slot = (const size_t*)set.rows[i];
        if (pointed >= region.table) continue;
        // An empty row points at its own offset.
        size_t row = slot - region.offsets, start = pointed, end = pointed;
        if (slot < region.offsets) {
            size_t high = region.rows;
            for (row = 0; high - row > 1;) (region.offsets[(row + high) / 2] * region.unit <= pointed ? row : high) = (row + high) / 2;
            start = region.offsets[row] * region.unit, end = region.offsets[row + 1] * region.unit;
        }
        if (at >= start && at + access.bytes <= end) return;
        const size_t gap = at < start ? start - at : at + access.bytes - end;
        if (gap < distance) distance = gap, nearest = row, is_before = at < start;
    }
    if (~distance)
        refuse(worker, access, true, "%s %s of row %zu in %s", amount(distance).text, is_before ? "before the start" : "past the end", nearest, region.name);
}

// ---- Each access

// The host writes lent memory unseen, so a byte is unwritten only while it also holds what new memory does.
__attribute__((always_inline)) inline bool is_unwritten(const Region& region, const Access& access) {
    const Byte* written = region.written + (access.place - region.start);
    for (size_t i = 0; i < access.bytes; ++i)
        if ((access.place[i] != 0xff && !region.launch) || written[i]) return false;
    return true;
}

__attribute__((always_inline)) inline void check_inside(Worker& worker, Region& region, const Access& access) {
    if (access.kind & writes) {
        if (!(region.flags & is_writable)) refuse(worker, access, false, "%s at byte %zu of %s, which counts as read", amount(access.bytes).text, size_t(access.place - region.start), region.name);
        if (worker.overwrite.access.bytes) settle(worker, true);
    }
    if (region.flags & is_unwatched) return;
    if (worker.launch->has_rows) check_rows(worker, region, access);
    const bool is_read = (access.kind & ~is_atomic) != writes;
    bool is_fresh = is_read && region.written && is_unwritten(region, access);
    if (region.flags & is_writable) {
        is_fresh |= !look_for_races(worker, region, access) && is_read && region.flags & is_shared;
        if (access.kind == 0) worker.last_read = access, worker.last_reader = worker.block->rank;
        if (access.kind & writes && region.written) __builtin_memset(region.written + (access.place - region.start), 1, access.bytes);
    }
    if (is_fresh)
        refuse(worker, {access.place, access.bytes, 0, access.code}, false, "%s that nothing has written, at byte %zu of %s", amount(access.bytes).text, size_t(access.place - region.start), region.name);
}

// A region in the heap has its stamps behind its map of written bytes, and they last from launch to launch.
Region* heap_region(Worker& worker, const Byte* place) {
    Region* region = worker.launch->in_heap(place);
    if (region && load(region->launch) != worker.launch->number) {
        region->stamps[1] = (Stamp*)(region + 1);
        __builtin_memset(region->stamps[1], 0, 16 * sizeof(Stamp) * words_of(*region));
        store(region->launch, worker.launch->number);
    }
    return region;
}

__attribute__((noinline)) void check_anywhere(Worker& worker, const Access& access) {
    for (Access rest = access; rest.bytes;) {
        Region* region = region_at(worker, rest.place);
        for (size_t i = 0; i < worker.own_count && !region; ++i)
            if (size_t(rest.place - worker.own[i].start) < worker.own[i].bytes) region = worker.own + i;
        if (region) worker.cache[(size_t)access.code % 256] = region;
        else region = heap_region(worker, rest.place);
        if (!region && worker.launch->is_pinned(worker.launch, rest.place, access.kind & is_atomic)) return;
        if (!region) refuse_outside(worker, access);
        const size_t room = region->start + region->bytes - rest.place, bytes = room < rest.bytes ? room : rest.bytes;
        check_inside(worker, *region, {rest.place, bytes, rest.kind, rest.code});
        rest.place += bytes, rest.bytes -= bytes;
    }
}

template <size_t Bytes, unsigned Kind> __attribute__((noinline)) void check_cached(Worker& worker, Region& region, Byte* place, const void* code) {
    check_inside(worker, region, {place, Bytes, Kind, code});
}

bool is_local(const Worker& worker, const Byte* place) {
    const Byte* frame = (Byte*)__builtin_frame_address(0);
    return size_t(place - frame) < size_t((Byte*)worker.block->stack_top - frame);
}

template <size_t Bytes, unsigned Kind> __attribute__((always_inline)) inline void check(Byte* place, const void* code) {
    Worker& worker = *self;
    Region& region = *worker.cache[(size_t)code % 256];
    if (size_t(place - region.start) < region.bytes && size_t(place - region.start) + Bytes <= region.bytes) {
        if (Kind == 0 && !(region.flags & is_writable) && !worker.launch->has_rows && (!region.written || *place != 0xff)) return;
        check_cached<Bytes, Kind>(worker, region, place, code);
    } else if (!is_local(worker, place)) {
        check_anywhere(worker, {place, Bytes, Kind, code});
    }
}

} // namespace

#define HOOK(name, bytes, kind) \
    extern "C" void __tsan_##name(void* place) { check<bytes, kind>((Byte*)place, __builtin_return_address(0)); }
#define HOOKS(bytes) HOOK(read##bytes, bytes, 0) HOOK(write##bytes, bytes, writes)
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
#define RANGE(name, bytes, kind, ...) \
    extern "C" void __tsan_##name(void* place, ##__VA_ARGS__) { devsession_watch_access(place, bytes, kind, __builtin_return_address(0)); }
#define UNALIGNED(bytes) RANGE(unaligned_read##bytes, bytes, 0) RANGE(unaligned_write##bytes, bytes, writes)
UNALIGNED(2) UNALIGNED(4) UNALIGNED(8) UNALIGNED(16)
RANGE(read_range, bytes, 0, size_t bytes) RANGE(write_range, bytes, writes, size_t bytes)
RANGE(vptr_read, 8, 0) RANGE(vptr_update, 8, writes, void*)

#define VISIBLE extern "C" __attribute__((visibility("default")))

extern "C" void devsession_watch_access(const volatile void* place, size_t bytes, unsigned kind, const void* code) {
    Worker& worker = *self;
    if (is_local(worker, (Byte*)place)) return;
    if (kind & is_atomic) {
        worker.has_polled = true;
        if (worker.last_read.place == place && worker.last_reader == worker.block->rank) store(worker.launch->state->precedes_atomic[site_of(worker.last_read.code)], 1);
    }
    worker.last_read.place = nullptr;
    Region& region = *worker.cache[(size_t)code % 256];
    const Access access = {(Byte*)place, bytes, kind, code};
    const size_t at = access.place - region.start;
    at < region.bytes && at + bytes <= region.bytes ? check_inside(worker, region, access) : check_anywhere(worker, access);
}

extern "C" void devsession_watch_block() {
    Worker& worker = *self;
    if (worker.overwrite.access.bytes) settle(worker, true);
    worker.start = worker.barrier = tick(worker), worker.round = 0, worker.has_polled = false, worker.last_read.place = nullptr;
    bool has_room = true;
    {
        const Locked locked(worker);
        if (!(worker.block_count & (worker.block_count - 1))) {
            void* grown = realloc(worker.blocks, (2 * worker.block_count + 1) * sizeof(BlockRecord));
            if ((has_room = grown)) worker.blocks = (BlockRecord*)grown;
        }
        const unsigned* index = worker.block->index;
        if (has_room) worker.blocks[worker.block_count++] = {worker.start, 0, {index[0], index[1], index[2]}};
    }
    if (!has_room) stop(worker, "no memory to check the kernel with");
}

extern "C" void devsession_watch_wait(const Wait* wait, bool is_over) {
    Worker& worker = *self;
    if (!is_over) {
        if (wait->reason == grid_barrier) store(worker.grid_arrivals[worker.grid_barriers % 2], tick(worker));
        return;
    }
    if (worker.round != worker.block->round) {
        worker.round = worker.block->round, worker.round_start = tick(worker);
        worker.grid_barriers += wait->reason == grid_barrier;
    }
    if (wait->reason == block_barrier || wait->reason == grid_barrier) worker.barrier = worker.round_start;
    if (wait->reason != warp_barrier && wait->reason != step) return;
    unsigned(*warp)[32] = worker.synced + wait->thread / 32 * 32, *own = worker.synced[wait->thread];
    for (unsigned lane = 0; lane < 32; ++lane) {
        if (!(wait->mask >> lane & 1)) continue;
        own[lane] = worker.round_start;
        // What another lane has met, this one has met through it.
        if (~wait->mask)
            for (unsigned i = 0; i < 32; ++i) own[i] = own[i] < warp[lane][i] ? warp[lane][i] : own[i];
        if (worker.launch->has_rows && wait->reason == warp_barrier) note_pointer(worker, wait->values[lane]);
    }
}

extern "C" void devsession_watch_fence() {
    Worker& worker = *self;
    const Locked locked(worker);
    worker.blocks[worker.block_count - 1].fence = worker.clock;
    tick(worker);
}

extern "C" void devsession_watch_allocation(void* memory) {
    if (self->overwrite.access.bytes) settle(*self, true);
    if (Region* region = heap_region(*self, (Byte*)memory)) region->written = (Byte*)(region->stamps[1] + 16 * words_of(*region));
}

VISIBLE bool devsession_watch_begin(Launch* launch) { return launch->state = (State*)calloc(sizeof(State), 1); }

// Makes the calling thread a worker of the launch, until it leaves.
VISIBLE bool devsession_watch_join(Launch* launch, ThreadBlock* block, Region* own, size_t own_count) {
    Worker* worker = self = (Worker*)calloc(sizeof(Worker), 1);
    if (!worker) return false;
    worker->launch = launch, worker->block = block, worker->own = own, worker->own_count = own_count;
    for (Region*& cached : worker->cache) cached = &worker->nowhere;
    worker->id = __atomic_fetch_add(&launch->state->worker_count, 1, __ATOMIC_RELAXED);
    __atomic_store_n(&launch->state->workers[worker->id], worker, __ATOMIC_RELEASE);
    return true;
}

VISIBLE void devsession_watch_leave() {
    Worker& worker = *self;
    if (worker.overwrite.access.bytes) settle(worker, false);
    tick(worker);
    for (unsigned i = 0; i < worker.beside_count; ++i) {
        const Conflict& race = worker.beside_atomics[i];
        if (!load(worker.launch->state->precedes_atomic[site_of(race.earlier_writes ? race.own : race.earlier)])) report_race(worker, race);
    }
}

VISIBLE void devsession_watch_end(Launch* launch) {
    State& state = *launch->state;
    for (unsigned i = 0; i < state.worker_count; ++i) free(state.workers[i]->blocks), free(state.workers[i]);
    for (Mapping *mapping = state.mappings, *next; mapping; mapping = next) {
        next = mapping->next;
        mapping->bytes < small ? free(mapping) : (void)munmap(mapping, mapping->bytes);
    }
    free(&state);
}
