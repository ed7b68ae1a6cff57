// Assertions for the C tests.
#include "../../examples/c/check.h"
#include <string.h>

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: not so: %s\n%s\n", __FILE__, __LINE__, #condition, ds_last_error()); \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

#define REFUSED(status, phrase, call) EXPECT((call) == DS_ERROR_##status && strstr(ds_last_error(), phrase))

static inline int value_of(ds_stream stream, ds_buffer buffer) {
    int value;
    CHECK(ds_download(stream, buffer, &value, sizeof value));
    return value;
}
