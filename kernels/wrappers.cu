// The kernels of the two wrappers. They are right at any alignment and on any 1-D grid, and
// fastest with one thread for every four values: `Grid::covering(len.div_ceil(4))`.

template <class Change> __device__ void change_each(int* values, size_t len, Change change) {
    const size_t thread = blockIdx.x * (size_t)blockDim.x + threadIdx.x;
    const size_t threads = gridDim.x * (size_t)blockDim.x;

    // Only 16-byte accesses fill the memory bus. The few values around them go one at a time.
    const size_t head = min(len, (0 - (size_t)values) % 16 / sizeof(int));
    const size_t quads = (len - head) / 4;
    int4* const body = reinterpret_cast<int4*>(values + head);
    for (size_t i = thread; i < quads; i += threads) {
        const int4 old = body[i];
        body[i] = make_int4(change(old.x), change(old.y), change(old.z), change(old.w));
    }
    for (size_t i = thread; i < len - 4 * quads; i += threads) {
        int& value = values[i < head ? i : i + 4 * quads];
        value = change(value);
    }
}

// Both compute unsigned, so that overflow wraps.
__global__ void add5(int* values, size_t len) {
    change_each(values, len, [](unsigned value) { return int(value + 5); });
}

__global__ void mul5(int* values, size_t len) {
    change_each(values, len, [](unsigned value) { return int(value * 5); });
}
