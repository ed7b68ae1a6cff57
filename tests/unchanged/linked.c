// Uses the driver API, linked to the driver, in contexts of its own. Frees a buffer twice.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

int cuInit(unsigned), cuCtxCreate_v2(void**, unsigned, int), cuCtxDestroy_v2(void*);
int cuMemAlloc_v2(uint64_t*, size_t), cuMemFree_v2(uint64_t), cuMemGetAddressRange_v2(uint64_t*, size_t*, uint64_t);
int cuMemcpyHtoD_v2(uint64_t, const void*, size_t), cuMemcpyDtoH_v2(void*, uint64_t, size_t);

#define EXPECT(condition) if (!(condition)) return __LINE__

int main(void) {
    const size_t most = 40 << 20;
    char *const sent = malloc(most), *const back = malloc(most);
    EXPECT(!cuInit(0));
    for (int contexts = 0; contexts < 2; ++contexts) {
        void* context;
        uint64_t data, start;
        EXPECT(!cuCtxCreate_v2(&context, 0, 0));
        for (int round = 0; round < 6; ++round) {
            size_t bytes = round % 2 ? 100 : most - 1, found;
            memset(sent, round + 1, bytes);
            EXPECT(!cuMemAlloc_v2(&data, bytes) && !cuMemGetAddressRange_v2(&start, &found, data + 9));
            EXPECT(start == data && found == bytes && cuMemGetAddressRange_v2(&start, &found, data + bytes));
            EXPECT(!cuMemcpyHtoD_v2(data, sent, bytes) && !cuMemcpyDtoH_v2(back, data, bytes));
            EXPECT(!memcmp(sent, back, bytes) && !cuMemFree_v2(data));
        }
        EXPECT(cuMemFree_v2(data) && !cuCtxDestroy_v2(context));
    }
    return 0;
}
