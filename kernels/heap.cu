// For `devsession run`: finds the heap behind kernels' `malloc`, and copies its memory.

typedef unsigned long long Word;

// Writes an address in the heap, or 0 if that is full.
extern "C" __global__ void devsession_try_heap(volatile Word* found) {
    if (threadIdx.x || blockIdx.x) return;
    void* const piece = malloc(1);
    *found = (Word)piece;
    free(piece);
}

extern "C" __global__ void devsession_copy_bytes(char* to, const char* from, Word bytes) {
    const Word threads = gridDim.x * (Word)blockDim.x;
    for (Word at = blockIdx.x * (Word)blockDim.x + threadIdx.x; at < bytes; at += threads) to[at] = from[at];
}
