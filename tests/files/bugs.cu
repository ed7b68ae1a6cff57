// Ordinary kernels with one planted bug each. `BUG(wrong, right)` has both forms.
//
// A title has the kernel's name and what its report must say, and the lines that the report must name end in a
// comment. Each kernel gets 4 blocks of 256 threads with 1 KiB of dynamic shared memory, 1,000 floats that were
// uploaded, 1,000 that nothing wrote, 256 zeroed bins, and the number 1,000. Some get a slice of the output, read-only
// bins, or rows of 3 values, as their names say.
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define KERNEL(name) __global__ void name(const float* in, float* out, int* bins, int n)

//// no_bounds_test: past the end of buffer "out"
KERNEL(no_bounds_test) {
    if (BUG(true, THREAD < n)) out[THREAD] = 1; // here
}

//// one_too_many: 4 bytes past the end of buffer "in"
KERNEL(one_too_many) {
    float sum = 0;
    for (int i = THREAD; BUG(i <= n, i < n); i += 1024) sum += in[i]; // here
    if (sum > 0) atomicAdd(bins, 1);
}

//// left_neighbour: 4 bytes before the start of buffer "in"
KERNEL(left_neighbour) {
    const int i = THREAD;
    if (i >= BUG(0, 1) && i < n) out[i] = in[i] - in[i - 1]; // here
}

//// vector_tail: past the end of buffer "in"
KERNEL(vector_tail) {
    if (THREAD >= BUG((n + 7) / 4, n / 4)) return;
    const float4 four = reinterpret_cast<const float4*>(in)[THREAD]; // here
    out[THREAD] = four.x + four.y + four.z + four.w;
}

//// swapped_sizes: past the end of buffer "out"
KERNEL(swapped_sizes) {
    const int row = THREAD / 25, column = THREAD % 25;
    if (row < 40) out[row * BUG(40, 25) + column] = in[THREAD]; // here
}

//// bin_out_of_range: past the end of buffer "bins"
KERNEL(bin_out_of_range) {
    if (THREAD < n) atomicAdd(bins + (int)in[THREAD] % BUG(257, 256), 1); // here
}

//// copy_counts_twice: past the end of buffer "out"
KERNEL(copy_counts_twice) {
    if (THREAD == 0) memset(out + 900, 0, BUG(4, 1) * (n - 900) * sizeof(float)); // here
}

//// slice_overrun: past the end of the slice at bytes 0..2000 of buffer "out"
KERNEL(slice_overrun) {
    if (THREAD < BUG(n, n / 2)) out[THREAD] = in[THREAD]; // here
}

//// rows_overrun: 4 bytes past the end of row 0
__global__ void rows_overrun(int** rows, int count) {
    if (THREAD >= count - 1) return;
    int* row = rows[THREAD];
    for (int i = 0; BUG(i <= 3, i < 3); ++i) row[i] = i; // here
}

//// static_shared_overrun: past the end of the shared variable `tile`
KERNEL(static_shared_overrun) {
    __shared__ float tile[BUG(128, 256)];
    tile[threadIdx.x] = in[threadIdx.x]; // here
    __syncthreads();
    if (THREAD < n) out[THREAD] = tile[threadIdx.x / 2];
}

//// dynamic_shared_overrun: past the end of the dynamic shared memory
KERNEL(dynamic_shared_overrun) {
    extern __shared__ double wide[];
    if (threadIdx.x < BUG(256, 128)) wide[threadIdx.x] = in[threadIdx.x]; // here
    __syncthreads();
    if (THREAD < n) out[THREAD] = wide[threadIdx.x / 2];
}

//// constant_overrun: past the end of the variable `weights`
__constant__ float weights[5] = {1, 4, 6, 4, 1};
KERNEL(constant_overrun) {
    if (THREAD < n) out[THREAD] = in[THREAD] * weights[THREAD % BUG(6, 5)]; // here
}

//// heap_overrun: past the end of memory from `malloc`
KERNEL(heap_overrun) {
    if (THREAD > 0) return;
    int* own = (int*)malloc(BUG(n, n * sizeof(int)));
    for (int i = 0; i < n; ++i) own[i] = in[i]; // here
    bins[0] = own[(int)in[7]];
    free(own);
}

//// use_after_free: has been freed
KERNEL(use_after_free) {
    if (THREAD > 0) return;
    int* own = (int*)malloc(n * sizeof(int));
    for (int i = 0; i < n; ++i) own[i] = in[i];
    BUG(free(own), );
    bins[0] = own[(int)in[7]]; // here
    BUG(, free(own));
}

//// const_cast_away: buffer "in" (1,000 × f32)|counts as read
KERNEL(const_cast_away) {
    if (THREAD < n) BUG(const_cast<float*>(in), out)[THREAD] = 2 * in[THREAD]; // here
}

//// read_only_bins: buffer "bins"|counts as read
KERNEL(read_only_bins) {
    if (THREAD < n) out[THREAD] = BUG(atomicAdd(bins + threadIdx.x, 1), bins[threadIdx.x]); // here
}

//// accumulate_into_new: nothing has written, at byte 0 of buffer "out"
KERNEL(accumulate_into_new) {
    if (THREAD < n) out[THREAD] BUG(+=, =) in[THREAD]; // here
}

//// atomic_into_new: nothing has written, at byte 0 of buffer "out"
KERNEL(atomic_into_new) {
    if (THREAD < n) atomicAdd(BUG(out, (float*)bins), in[THREAD]); // here
}

//// half_written: nothing has written, at byte 4 of buffer "out"
KERNEL(half_written) {
    if (THREAD >= n / 2) return;
    out[2 * THREAD] = in[THREAD];
    BUG(, out[2 * THREAD + 1] = 0);
    atomicAdd(bins, out[2 * THREAD + (n > 0)]); // here
}

//// shared_never_cleared: nothing has written|the shared variable `counts`
KERNEL(shared_never_cleared) {
    __shared__ int counts[256];
    BUG(, counts[threadIdx.x] = 0; __syncthreads());
    if (THREAD < n) atomicAdd(counts + (int)in[THREAD] % 256, 1); // here
    __syncthreads();
    atomicAdd(bins + threadIdx.x, counts[threadIdx.x]);
}

//// shared_tail_unwritten: nothing has written|the shared variable `part`
KERNEL(shared_tail_unwritten) {
    __shared__ float part[256];
    if (THREAD < n) part[threadIdx.x] = in[THREAD];
    BUG(, else part[threadIdx.x] = 0);
    __syncthreads();
    float sum = 0;
    for (int i = 0; i < 256 && threadIdx.x == 0; ++i) sum += part[i]; // here
    if (threadIdx.x == 0) out[blockIdx.x] = sum;
}

//// no_barrier_after_load: race|the shared variable `tile`
KERNEL(no_barrier_after_load) {
    __shared__ float tile[256];
    tile[threadIdx.x] = in[THREAD % n]; // here
    BUG(, __syncthreads());
    if (THREAD < n) out[THREAD] = tile[threadIdx.x / 2]; // here
}

//// no_barrier_before_reuse: race|the shared variable `tile`
KERNEL(no_barrier_before_reuse) {
    __shared__ float tile[256];
    float sum = 0;
    for (int start = 0; start + 256 <= n; start += 256) {
        tile[threadIdx.x] = in[start + threadIdx.x]; // here
        __syncthreads();
        for (int i = 0; i < 256; ++i) sum += tile[i]; // here
        BUG(, __syncthreads());
    }
    if (THREAD < n) out[THREAD] = sum;
}

//// reduction_without_barrier: race|the dynamic shared memory
KERNEL(reduction_without_barrier) {
    extern __shared__ float sums[];
    sums[threadIdx.x] = in[THREAD % n];
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half]; // here
        BUG(, __syncthreads());
    }
    if (threadIdx.x == 0) out[blockIdx.x] = sums[0];
}

//// scan_in_place: race|the shared variable `sums`
KERNEL(scan_in_place) {
    __shared__ float sums[256];
    sums[threadIdx.x] = in[THREAD % n];
    for (int by = 1; by < 256; by *= 2) {
        __syncthreads();
        const float before = threadIdx.x >= by ? sums[threadIdx.x - by] : 0; // here
        BUG(, __syncthreads());
        sums[threadIdx.x] += before; // here
    }
    if (THREAD < n) out[THREAD] = sums[threadIdx.x];
}

//// no_warp_barrier: race|the shared variable `lanes`
KERNEL(no_warp_barrier) {
    __shared__ float lanes[256];
    lanes[threadIdx.x] = in[THREAD % n]; // here
    BUG(, __syncwarp());
    if (THREAD < n) out[THREAD] = lanes[threadIdx.x & ~1]; // here
}

//// read_before_atomics_end: race|the shared variable `counts`
KERNEL(read_before_atomics_end) {
    __shared__ int counts[256];
    counts[threadIdx.x] = 0;
    __syncthreads();
    if (THREAD < n) atomicAdd(counts + (int)in[THREAD] * 7 % 256, 1); // here
    BUG(, __syncthreads());
    const int count = counts[threadIdx.x]; // here
    atomicAdd(bins + threadIdx.x, count);
}

//// histogram_without_atomics: race|buffer "bins"
KERNEL(histogram_without_atomics) {
    if (THREAD < n) BUG(bins[(int)in[THREAD] % 256] += 1, atomicAdd(bins + (int)in[THREAD] % 256, 1)); // here
}

//// blocks_share_output: race|buffer "out"|block (1, 0, 0)|block (0, 0, 0)
KERNEL(blocks_share_output) {
    if (THREAD < n) out[BUG(threadIdx.x, THREAD)] = in[THREAD]; // here
}

//// barrier_between_blocks: race|buffer "out"
KERNEL(barrier_between_blocks) {
    if (threadIdx.x == 0) out[blockIdx.x] = in[THREAD]; // here
    __syncthreads();
    if (threadIdx.x == 1) bins[blockIdx.x] = out[BUG(0, blockIdx.x)]; // here
}
