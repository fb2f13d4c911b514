#include "tests/system/raw_client.h"

#include "tests/support/support.h"
#include "wire/hello.h"

int raw_connect(int port, uint32_t lane)
{
    int fd = socket_connect(port);
    writer w = {0};
    hello_encode(&w, &(hello){WIRE_VERSION, lane, UINT64_C(3600000000)});
    CHECK(socket_send(fd, w.data, w.len));
    writer_fini(&w);

    uint8_t answer[GREETING_MAX_BYTES];
    size_t len = 0, missing = 0;
    fault err;
    do {
        CHECK(socket_receive(fd, answer + len, missing));
        len += missing;
        CHECK(greeting_missing(answer, len, &missing, &err) == GKV_OK);
    } while (missing > 0);
    CHECK_THAT(welcome_decode(&(welcome){0}, answer, len, &err) == GKV_OK, "%s", err.message);
    return fd;
}

bool raw_send_header(int fd, frame f)
{
    uint8_t header[FRAME_HEADER_BYTES];
    frame_encode(&f, header);
    return socket_send(fd, header, sizeof header);
}

size_t raw_receive_frame(int fd, uint8_t *bytes, size_t room_bytes)
{
    frame f;
    fault err;
    do
        CHECK(socket_receive(fd, bytes, FRAME_HEADER_BYTES) &&
              frame_decode(bytes, &f, &err) == GKV_OK);
    while (f.type == FRAME_PING);
    CHECK(f.len_bytes <= room_bytes - FRAME_HEADER_BYTES);
    CHECK(socket_receive(fd, bytes + FRAME_HEADER_BYTES, f.len_bytes));
    return FRAME_HEADER_BYTES + f.len_bytes;
}
