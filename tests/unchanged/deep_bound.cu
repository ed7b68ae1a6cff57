// A program and a library that it opens with RTLD_DEEPBIND, each with its own runtime. The library frees the
// program's buffers, which are in the layer's blocks.
#ifdef LIBRARY
extern "C" int release(void* data) { return cudaFree(data); }
#else
#include "cases.h"
#include <dlfcn.h>

CASE(frees) {
    make_a_habit(sizeof(int));
    int* small[4];
    for (int index = 0; index < 4; ++index) {
        OK(cudaMalloc(&small[index], sizeof(int)));
        OK(cudaMemcpy(small[index], &index, sizeof(int), UP));
    }
    void* const library = dlopen(arguments[2], RTLD_LAZY | RTLD_DEEPBIND);
    EXPECT(library);
    const auto release = reinterpret_cast<int (*)(void*)>(dlsym(library, "release"));
    EXPECT(!dlerror());
    for (int index = 0, value; index < 4; ++index) {
        OK(cudaMemcpy(&value, small[index], sizeof(int), DOWN));
        EXPECT(value == index);
        OK(release(small[index]));
    }
}
#endif
