// A C main program with two nvcc-built wrappers, timed beside the same on cudaMalloc and cudaMemcpy.
//
//     nvcc -O2 pipeline.c wrappers.cu $(pkg-config --cflags --libs devsession) -o pipeline
//     ./pipeline [INTS [ROUNDS]]

#include "check.h"
#include "wrappers.h"
#include <string.h>
#include <time.h>

static double milliseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e3 + now.tv_nsec / 1e6;
}

int main(int argc, char** argv) {
    const size_t len = argc > 1 ? strtoull(argv[1], NULL, 10) : 64 << 20;
    const int rounds = argc > 2 ? atoi(argv[2]) : 5;
    int *input = malloc(len * sizeof(int)), *output = malloc(len * sizeof(int));
    if (!input || !output) return perror("malloc"), 1;
    for (size_t i = 0; i < len; ++i) input[i] = i % 1000003;

    ds_session session;
    CHECK(ds_session_open(NULL, &session));
    // The first two turns warm up.
    for (int turn = -2; turn < 2 * rounds; ++turn) {
        const int plain = turn & 1;
        memset(output, 0xff, len * sizeof(int));
        const double start = milliseconds(CLOCK_MONOTONIC), cpu = milliseconds(CLOCK_PROCESS_CPUTIME_ID);
        if (plain) plain_wrapper_2(plain_wrapper_1(input, len), output, len);
        else wrapper_2(session.stream, wrapper_1(session.stream, input, len), output, len);
        if (turn >= 0)
            printf("%-10s %8.2f ms, CPU time %8.2f ms\n", plain ? "plain" : "devsession",
                   milliseconds(CLOCK_MONOTONIC) - start, milliseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu);
        for (size_t i = 0; i < len; ++i)
            if (output[i] != (input[i] + 5) * 5) return fprintf(stderr, "element %zu is wrong\n", i), 1;
    }
    CHECK(ds_session_close(session));
    free(input), free(output);
    return 0;
}
