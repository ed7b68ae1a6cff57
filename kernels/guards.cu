// For `devsession run --check`: runs behind each launch, and looks at the guard zones around every buffer.

typedef unsigned long long Word;

// In pinned memory. `src/run/guards.rs` has the same layout, size and pattern.
struct Zone {
    Word start;  // 0 while it is not in use.
    Word launch; // The first that was found to have written it, or 0.
    unsigned first, last;
};

const unsigned ZONE_BYTES = 1024;
const unsigned char PAINT = 0xa5;

__device__ bool is_whole(const unsigned char* bytes) {
    const unsigned head = -(Word)bytes % 8, words = (ZONE_BYTES - head) / 8;
    Word changed = 0;
    for (unsigned at = 0; at < head; ++at) changed |= bytes[at] ^ PAINT;
#pragma unroll 16
    for (unsigned at = 0; at < words; ++at) changed |= ((const Word*)(bytes + head))[at] ^ PAINT * 0x0101010101010101ull;
    for (unsigned at = head + 8 * words; at < ZONE_BYTES; ++at) changed |= bytes[at] ^ PAINT;
    return !changed;
}

// One thread for each zone. It notes which bytes were written, and paints them again.
extern "C" __global__ void devsession_check_guards(
    volatile Zone* zones, Word count, Word launch, volatile Word* has_found, volatile Word* ended) {
    const Word index = blockIdx.x * (Word)blockDim.x + threadIdx.x;
    if (index == 0) *ended = launch;
    if (index >= count) return;
    volatile Zone& zone = zones[index];
    unsigned char* const bytes = (unsigned char*)zone.start;
    if (!bytes || is_whole(bytes)) return;

    unsigned first = ZONE_BYTES, last = 0;
    for (unsigned at = 0; at < ZONE_BYTES; ++at) {
        if (bytes[at] == PAINT) continue;
        if (at < first) first = at;
        last = at, bytes[at] = PAINT;
    }
    if (first > last || zone.launch) return;
    zone.first = first, zone.last = last;
    __threadfence_system();
    zone.launch = launch;
    __threadfence_system();
    *has_found = 1;
}
