// Ends the program, with the library's message, if a call fails.
#include <devsession.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(call)                                                           \
    do {                                                                      \
        if ((call) != DS_OK) {                                                \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, ds_last_error()); \
            exit(1);                                                          \
        }                                                                     \
    } while (0)
