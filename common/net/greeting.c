#include "net/greeting.h"

int greeting_read(stream *s, greeting_buffer *buffer, fault *err)
{
    size_t missing;
    while (greeting_missing(buffer->data, buffer->len, &missing, err) == GKV_OK) {
        if (missing == 0)
            return 0;
        ssize_t got = stream_read(s, &(struct iovec){buffer->data + buffer->len, missing}, 1, err);
        if (got < 0)
            return (int)got;
        buffer->len += (size_t)got;
    }
    return STREAM_CLOSED;
}

gkv_status greeting_write(stream *s, const writer *w, fault *err)
{
    ssize_t sent = stream_write(s, &(struct iovec){w->data, w->len}, 1, err);
    ssize_t held = sent == (ssize_t)w->len ? stream_flush(s, err) : sent;
    if (held == STREAM_CLOSED)
        return err->status;
    return held == 0 ? GKV_OK : fault_set(err, GKV_E_LOST, "the socket did not take the greeting");
}
