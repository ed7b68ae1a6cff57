// The library's own kernels, which src/nested/builtin.rs launches with blocks of THREADS threads.
// After a change, run kernels/build-ptx.

typedef unsigned long long Word;
typedef unsigned char Byte;

constexpr unsigned THREADS = 256;
constexpr unsigned SCAN_RUN = 8;
constexpr Word GATHER_TILE = 64 << 10;
// Left in place of each pointer that was collected. No memory has this address.
constexpr Word COLLECTED = 0xc011ec7edc011ec7;

// Starts as all ones, and is all that the host reads.
struct Status {
    Word total;
    Word problem;   // The least `row << 3 | Problem`.
    Word collected; // The least row that holds the marker.
};
enum Problem { negative = 1, exhausted, absurd, too_long_for_field, changed_size };

__device__ inline Word first_item() { return blockIdx.x * (Word)THREADS + threadIdx.x; }
__device__ inline Word item_step() { return gridDim.x * (Word)THREADS; }

__device__ inline void report(Status* status, Word row, Problem problem) {
    atomicMin(&status->problem, row << 3 | problem);
}

// One integer for each row, `stride` bytes apart. `kind` is its size, negated if it is signed, or
// 0 if every row has the same length, which is then `stride`.
__device__ inline Word length_of(const Byte* lengths, Word stride, int kind, Word row, Status* status) {
    if (kind == 0) return stride;
    const Byte* const at = lengths + row * stride;
    long long value;
    switch (kind) {
    case 1: return *at;
    case 2: return *(const unsigned short*)at;
    case 4: return *(const unsigned*)at;
    case 8: return *(const Word*)at;
    case -1: value = *(const signed char*)at; break;
    case -2: value = *(const short*)at; break;
    case -4: value = *(const int*)at; break;
    default: value = *(const long long*)at;
    }
    if (value >= 0) return value;
    report(status, row, negative);
    return 0;
}

// A sum that overflows stays at all ones.
__device__ inline Word add(Word one, Word other) { return one + other < one ? ~0ull : one + other; }

// The sum of `value` over the block's earlier threads. `total` gets the sum over all of them.
__device__ inline Word scan_block(Word value, Word& total) {
    __shared__ Word sums[THREADS + 1];
    sums[threadIdx.x] = value;
    __syncthreads();
    if (threadIdx.x == 0) {
        Word sum = 0;
        for (unsigned i = 0; i < THREADS; ++i) {
            const Word next = add(sum, sums[i]);
            sums[i] = sum;
            sum = next;
        }
        sums[THREADS] = sum;
    }
    __syncthreads();
    const Word before = sums[threadIdx.x];
    total = sums[THREADS];
    __syncthreads();
    return before;
}

// The two steps of a scan. In both, each block has `share` rows.
extern "C" __global__ void sum_lengths(const Byte* lengths, Word stride, int kind, Word rows, Word share,
                                       Word* sums, Status* status) {
    const Word start = blockIdx.x * share, end = min(rows, start + share);
    Word sum = 0, total;
    for (Word row = start + threadIdx.x; row < end; row += THREADS)
        sum = add(sum, length_of(lengths, stride, kind, row, status));
    scan_block(sum, total);
    if (threadIdx.x == 0) sums[blockIdx.x] = total;
}

extern "C" __global__ void scan_lengths(const Byte* lengths, Word stride, int kind, Word rows, Word share,
                                        const Word* sums, Status* status, Word* offsets) {
    Word earlier = 0, base;
    for (unsigned block = threadIdx.x; block < blockIdx.x; block += THREADS) earlier = add(earlier, sums[block]);
    scan_block(earlier, base);

    const Word start = blockIdx.x * share, end = min(rows, start + share);
    for (Word tile = start; tile < end; tile += THREADS * SCAN_RUN) {
        const Word first = tile + threadIdx.x * SCAN_RUN;
        Word run[SCAN_RUN], sum = 0, total;
        for (unsigned i = 0; i < SCAN_RUN; ++i) {
            run[i] = sum;
            if (first + i < end) sum = add(sum, length_of(lengths, stride, kind, first + i, status));
        }
        const Word before = add(base, scan_block(sum, total));
        for (unsigned i = 0; i < SCAN_RUN; ++i)
            if (first + i < end) offsets[first + i] = add(before, run[i]);
        base = add(base, total);
    }
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x == 0) offsets[rows] = status->total = base;
}

// Points each entry of a table at its row. An empty row gets the address of its offset, which no
// other row has. `kind` describes the entry's length field, and is 0 if it has none.
extern "C" __global__ void link_rows(const Word* offsets, Word rows, const Byte* values, Word unit, Byte* table,
                                     Word stride, Word pointer_at, Word length_at, int kind, Status* status) {
    const int size = kind < 0 ? -kind : kind;
    for (Word row = first_item(); row < rows; row += item_step()) {
        const Word length = offsets[row + 1] - offsets[row];
        Byte* const entry = table + row * stride;
        *(const void**)(entry + pointer_at) = length ? (const void*)(values + offsets[row] * unit) : offsets + row;
        for (int i = 0; i < size; ++i) entry[length_at + i] = length >> 8 * i;
        if (size && length >> (8 * size - 1) > (kind > 0)) report(status, row, too_long_for_field);
    }
}

// The last row from `low` to `high` that starts at or before byte `at`.
__device__ inline Word row_at(const Word* offsets, Word unit, Word low, Word high, Word at) {
    while (low < high) {
        const Word middle = high - (high - low) / 2;
        if (offsets[middle] * unit <= at) low = middle;
        else high = middle - 1;
    }
    return low;
}

// Copies the rows behind a table's pointers to `values`, end to end. Work is shared out by the
// output's bytes, not by rows, so one huge row is as fast as many even ones.
extern "C" __global__ void __launch_bounds__(THREADS)
    gather_rows(const Byte* __restrict__ pointers, Word stride, const Word* __restrict__ offsets, Word rows,
                Word unit, Byte* __restrict__ values, Word bytes) {
    for (Word tile = blockIdx.x * GATHER_TILE; tile < bytes; tile += gridDim.x * GATHER_TILE) {
        const Word tile_end = min(bytes, tile + GATHER_TILE);
        Word row = row_at(offsets, unit, 0, rows - 1, tile);
        Word reach = 16;
        while (row + reach < rows && offsets[row + reach] * unit < tile_end) reach *= 4;
        const Word last = min(rows - 1, row + reach);

        for (Word piece = tile + threadIdx.x * 16; piece < tile_end; piece += THREADS * 16) {
            const Word piece_end = min(tile_end, piece + 16);
            for (Word at = piece; at < piece_end;) {
                if (offsets[row + 1] * unit <= at) row = row_at(offsets, unit, row + 1, last, at);
                const Byte* const from = *(const Byte* const*)(pointers + row * stride) + (at - offsets[row] * unit);
                const unsigned count = min(piece_end, offsets[row + 1] * unit) - at;
                const unsigned skew = (Word)from | at | count;
                if (skew % 16 == 0) *(uint4*)(values + at) = *(const uint4*)from;
                else if (skew % 4 == 0)
                    for (unsigned i = 0; i < count; i += 4) *(unsigned*)(values + at + i) = *(const unsigned*)(from + i);
                else
                    for (unsigned i = 0; i < count; ++i) values[at + i] = from[i];
                at += count;
            }
        }
    }
}

extern "C" __global__ void check_heap_rows(const Byte* pointers, Word pointer_stride, const Byte* lengths,
                                           Word stride, int kind, Word rows, Word longest, Status* status) {
    for (Word row = first_item(); row < rows; row += item_step()) {
        const Word pointer = *(const Word*)(pointers + row * pointer_stride);
        const Word length = length_of(lengths, stride, kind, row, status);
        if (pointer == COLLECTED) atomicMin(&status->collected, row);
        else if (length && !pointer) report(status, row, exhausted);
        else if (length > longest) report(status, row, absurd);
    }
}

extern "C" __global__ void free_heap_rows(Byte* pointers, Word stride, Word rows) {
    for (Word row = first_item(); row < rows; row += item_step()) {
        Word& pointer = *(Word*)(pointers + row * stride);
        if (pointer) free((void*)pointer);
        pointer = COLLECTED;
    }
}

// Compares what a filling pass asked for, the second word of each slot, with what was counted.
extern "C" __global__ void check_filled_rows(const Word* slots, const Word* offsets, Word rows, Status* status) {
    for (Word row = first_item(); row < rows; row += item_step())
        if (slots[2 * row + 1] != offsets[row + 1] - offsets[row]) report(status, row, changed_size);
}
