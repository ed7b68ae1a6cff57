// Overruns two buffers, frees one of them, and exits with its session open. A test knows these lines' numbers.
#include "expect.h"

static void overrun(ds_session session, ds_buffer buffer, size_t index) {
    ds_device_ptr address;
    CHECK(ds_expose(session.stream, buffer, &address));
    CHECK(ds_session_synchronize(session));
    DS_KERNEL_PTR(int, address)[index] = 1; // On the CPU backend, this stands for a kernel.
}

int main(void) {
    ds_options options = {.struct_size = sizeof options, .backend = DS_BACKEND_CPU, .check = DS_CHECK_GUARDS};
    ds_session session;
    ds_buffer freed, left;
    CHECK(ds_session_open(&options, &session));
    CHECK(ds_alloc(session.stream, 40, &freed));
    overrun(session, freed, 10);
    if (ds_free(session.stream, freed) != DS_ERROR_OVERRUN) return 1;
    puts(ds_last_error());
    CHECK(ds_zeros(session.stream, 24, &left));
    overrun(session, left, 6);
    return 0;
}
