// Buffers from and to a file and a pipe, and what a failure leaves in `done`.

#define _POSIX_C_SOURCE 200809L
#include "expect.h"
#include <fcntl.h>
#include <unistd.h>

int main(void) {
    ds_session session;
    ds_buffer whole, part;
    char text[9] = "abcdefgh";
    size_t done = 99;
    CHECK(ds_session_open(NULL, &session));
    const ds_stream stream = session.stream;
    CHECK(ds_upload(stream, text, 8, &whole));
    CHECK(ds_slice(whole, 0, 3, &part));

    FILE* const scratch = tmpfile();
    const int file = fileno(scratch);
    CHECK(ds_write_file(stream, whole, file, 2, &done));
    EXPECT(done == 8 && lseek(file, 0, SEEK_CUR) == 0);
    CHECK(ds_read_file(stream, part, file, 7, NULL));
    CHECK(ds_download(stream, whole, text, 8));
    EXPECT(!strcmp(text, "fghdefgh"));
    REFUSED(IO, "5 of 8 bytes", ds_read_file(stream, whole, file, 5, &done));
    CHECK(ds_download(stream, whole, text, 8));
    EXPECT(done == 5 && !strcmp(text, "defghfgh"));

    int ends[2];
    EXPECT(pipe(ends) == 0);
    REFUSED(IO, "DS_AT_POSITION", ds_write_file(stream, part, ends[1], 0, &done));
    EXPECT(done == 0);
    CHECK(ds_write_file(stream, part, ends[1], DS_AT_POSITION, NULL));
    CHECK(ds_write_file(stream, part, ends[1], DS_AT_POSITION, NULL));
    EXPECT(close(ends[1]) == 0);
    REFUSED(IO, "6 of 8 bytes", ds_read_file(stream, whole, ends[0], DS_AT_POSITION, &done));
    CHECK(ds_download(stream, whole, text, 8));
    EXPECT(done == 6 && !strcmp(text, "defdefgh"));

    REFUSED(IO, "No space left", ds_write_file(stream, whole, open("/dev/full", O_WRONLY), 0, NULL));
    REFUSED(IO, "not open", ds_read_file(stream, whole, ends[1] + 100, 0, NULL));
    REFUSED(INVALID, "`open` failed", ds_read_file(stream, whole, -1, 0, &done));
    REFUSED(INVALID, "-2 is negative", ds_write_file(stream, whole, file, -2, &done));
    EXPECT(done == 6 && fclose(scratch) == 0);
    CHECK(ds_free(stream, whole));
    CHECK(ds_session_close(session));
    printf("read and written\n");
}
