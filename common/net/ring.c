#include "net/ring.h"

#include "base/util.h"

#include <string.h>

ssize_t ring_readable(const ring *r)
{
    uint64_t held = atomic_load(&r->counters->written_bytes) - r->position;
    return held <= r->size_bytes ? (ssize_t)held : -1;
}

ssize_t ring_writable(const ring *r)
{
    uint64_t held = r->position - atomic_load(&r->counters->read_bytes);
    return held <= r->size_bytes ? (ssize_t)(r->size_bytes - held) : -1;
}

uint8_t *ring_peek(const ring *r)
{
    return r->data + (r->position & (r->size_bytes - 1));
}

void ring_skip(ring *r, size_t len)
{
    r->position += len;
    atomic_store(&r->counters->read_bytes, r->position);
}

static size_t copy(ring *r, iov_cursor *c, size_t most, bool writes)
{
    size_t done = 0;
    while (done < most && c->iov < c->end) {
        size_t at = r->position & (r->size_bytes - 1);
        size_t len = min_u64(min_u64(most - done, r->size_bytes - at), c->iov->iov_len - c->offset);
        uint8_t *own = (uint8_t *)c->iov->iov_base + c->offset;
        memcpy(writes ? r->data + at : own, writes ? own : r->data + at, len);
        r->position += len;
        done += len;
        c->offset += len;
        if (c->offset == c->iov->iov_len)
            *c = (iov_cursor){c->iov + 1, c->end};
    }
    return done;
}

size_t ring_read(ring *r, iov_cursor *to, size_t most)
{
    size_t done = copy(r, to, most, false);
    atomic_store(&r->counters->read_bytes, r->position);
    return done;
}

size_t ring_write(ring *r, iov_cursor *from, size_t most)
{
    size_t done = copy(r, from, most, true);
    atomic_store(&r->counters->written_bytes, r->position);
    return done;
}
