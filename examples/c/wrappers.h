// What wrappers.cu gives a C main program: two wrappers on a session, and the same two without.
#include <devsession.h>

#ifdef __cplusplus
extern "C" {
#endif

ds_buffer wrapper_1(ds_stream stream, const int* input, size_t len);
void wrapper_2(ds_stream stream, ds_buffer data, int* output, size_t len);

int* plain_wrapper_1(const int* input, size_t len);
void plain_wrapper_2(int* data, int* output, size_t len);

#ifdef __cplusplus
}
#endif
