// Makes a random sequence of calls, mistakes among them, and prints each status and a hash of what came back.
// The arguments are a seed and the number of calls. Nothing printed depends on an address or on the time.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

constexpr size_t MOST = 20 << 20;

struct Buffer {
    char* start;
    size_t bytes;
    int gpu;
};

__global__ void scramble(char* bytes, size_t count, int by) {
    for (size_t at = threadIdx.x * 101; at < count; at += blockDim.x * 101) bytes[at] = bytes[at] * 3 + by;
}

static std::mt19937_64 numbers;
static size_t below(size_t limit) { return numbers() % limit; }

static uint64_t hash(const char* bytes, size_t count) {
    uint64_t sum = 0, word;
    for (size_t at = 0; at < count; at += 8) memcpy(&word, bytes + at, 8), sum = sum * 1000003 + word;
    return sum;
}

int main(int, char** arguments) {
    numbers.seed(atoi(arguments[1]));
    std::vector<char> source(2 * MOST), pageable(2 * MOST);
    for (char& byte : source) byte = numbers();
    char* const pinned = (char*)aligned_alloc(4096, 2 * MOST);
    memset(pinned, 0, 2 * MOST);
    std::vector<Buffer> buffers;
    int gpus, gpu = 0;
    cudaGetDeviceCount(&gpus);
    // A second GPU changes how the layer allocates, so only some runs use one.
    gpus = gpus > 1 && below(3) == 0 ? 2 : 1;
    cudaStream_t streams[2][3] = {};
    const auto open = [&] {
        cudaStreamCreateWithFlags(&streams[gpu][1], 0);
        cudaStreamCreateWithFlags(&streams[gpu][2], cudaStreamNonBlocking);
    };
    for (gpu = gpus; gpu;) cudaSetDevice(--gpu), open();
    cudaHostRegister(pinned, 2 * MOST, 1);

    for (int step = 0, steps = atoi(arguments[2]); step < steps; ++step) {
        const int kind = buffers.size() < 3 ? 0 : buffers.size() > 40 ? 3 : below(16);
        const size_t index = buffers.empty() ? 0 : below(buffers.size());
        const Buffer buffer = buffers.empty() ? Buffer{nullptr, 1, 0} : buffers[index];
        cudaSetDevice(gpu = kind < 3 ? below(gpus) : buffer.gpu);
        const cudaStream_t stream = streams[gpu][below(3)];
        const size_t offset = below(2) ? 0 : below(buffer.bytes), room = buffer.bytes - offset;
        const size_t bytes = below(8) == 0 ? room + 1 + below(600) : below(2) ? room : 1 + below(room);
        char *const at = buffer.start + offset, *const host = (below(4) ? pageable.data() : pinned) + below(64);
        const char* const sent = source.data() + below(MOST / 2);
        const bool is_default = below(3) == 0;
        const auto up = is_default ? cudaMemcpyDefault : cudaMemcpyHostToDevice, down = is_default ? cudaMemcpyDefault : cudaMemcpyDeviceToHost;
        const size_t pitch = 1 + below(below(2) ? 5000 : bytes), width = 1 + below(pitch), rows = bytes / pitch + 1;
        const size_t host_pitch = width + below(pitch - width + 1);
        std::vector<int> statuses;
        size_t received = 0;

        switch (kind) {
        case 0 ... 2: {
            const size_t sizes[] = {1 + below(2000), 1 + below(1 << 20), 1 << 20, (size_t(1 + below(4)) << 21) - below(3), MOST};
            Buffer made = {nullptr, sizes[below(below(2) ? 2 : 5)], gpu};
            size_t made_pitch;
            const int way = below(8);
            if (way == 0) statuses.push_back(cudaMallocPitch(&made.start, &made_pitch, 1000, made.bytes / 2000 + 1));
            if (way == 0) made.bytes = made_pitch * (made.bytes / 2000 + 1);
            else statuses.push_back(cudaMalloc(&made.start, made.bytes));
            statuses.push_back(size_t(made.start) % 512);
            statuses.push_back(cudaMemcpy(made.start, sent, made.bytes, cudaMemcpyHostToDevice));
            buffers.push_back(made);
            break;
        }
        case 3 ... 4:
            if (offset) statuses.push_back(cudaFree(at));
            scramble<<<1, 64, 0, stream>>>(at, room, step);
            buffers.erase(buffers.begin() + index);
            if (below(6) == 0) {
                statuses.push_back(cudaFreeAsync(buffer.start, stream));
                break;
            }
            statuses.push_back(cudaFree(buffer.start));
            // Before another allocation can take its address.
            if (below(4) == 0) statuses.push_back(cudaFree(buffer.start));
            if (below(4) == 0) statuses.push_back(cudaMemcpy(host, at, room, cudaMemcpyDeviceToHost));
            if (below(4) == 0) statuses.push_back(cudaMemset(at, 1, room));
            break;
        case 5: statuses.push_back(cudaMemcpy(at, sent, bytes, up)); break;
        case 6: statuses.push_back(cudaMemcpy(host, at, received = bytes, down)); break;
        case 7:
            // The source is free again on return, and the stream keeps its order.
            scramble<<<1, 64, 0, stream>>>(at, room, step);
            memcpy(pageable.data(), sent, bytes);
            statuses.push_back(cudaMemcpyAsync(at, pageable.data(), bytes / 2 + 1, up, stream));
            memset(pageable.data(), 0, bytes);
            scramble<<<1, 64, 0, stream>>>(at, room, 1);
            [[fallthrough]];
        case 8: statuses.push_back(cudaMemcpyAsync(host, at, received = bytes, down, stream)); break;
        case 9: statuses.push_back(cudaMemcpy2D(at, pitch, sent, host_pitch, width, rows, cudaMemcpyHostToDevice)); break;
        case 10:
            statuses.push_back(cudaMemcpy2D(host, host_pitch, at, pitch, width, rows, cudaMemcpyDeviceToHost));
            received = std::min(host_pitch * rows, 2 * MOST - 128);
            break;
        case 11: statuses.push_back(below(2) ? cudaMemset(at, step, bytes) : cudaMemset2D(at, pitch, step, width, rows)); break;
        case 12: {
            const Buffer other = buffers[(index + 1) % buffers.size()];
            statuses.push_back(cudaMemcpy(at, other.start, below(2) ? bytes : std::min(bytes, other.bytes), cudaMemcpyDeviceToDevice));
            break;
        }
        case 13:
            statuses.push_back(cudaMemcpy(pageable.data(), at, bytes, cudaMemcpyHostToDevice));
            statuses.push_back(cudaMemcpy(at, sent, bytes, cudaMemcpyDeviceToHost));
            break;
        case 14:
            for (const char* address : {(const char*)at, sent, (const char*)(buffer.bytes % 512 ? buffer.start + buffer.bytes : at)}) {
                cudaPointerAttributes found = {};
                statuses.push_back(cudaPointerGetAttributes(&found, address));
                statuses.push_back(found.type ? found.type * 10 + found.device : 0);
            }
            break;
        case 15:
            if (gpus > 1 || below(40)) break;
            statuses.push_back(cudaHostUnregister(pinned));
            statuses.push_back(cudaDeviceReset());
            buffers.clear(), open();
            statuses.push_back(cudaHostRegister(pinned, 2 * MOST, 1));
        }
        statuses.push_back(cudaDeviceSynchronize());
        printf("%d: call %d of %zu bytes, hash %lx, statuses", step, kind, bytes, hash(host, received));
        for (int status : statuses) printf(" %d", status);
        puts("");
    }
    for (const Buffer& buffer : buffers) {
        const int status = cudaMemcpy(pageable.data(), buffer.start, buffer.bytes, cudaMemcpyDeviceToHost);
        printf("left: %d %lx\n", status, hash(pageable.data(), buffer.bytes));
    }
}
