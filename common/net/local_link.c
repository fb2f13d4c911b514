#include "net/local_link.h"

#include "base/clock.h"
#include "net/conn.h"

/* How many values may pass before the sockets have their turn. Lending is free; encoding is not. */
#define TURN_BYTES (4 * MIB)

void local_link_wake(void *arg)
{
    local_link *s = arg;
    if (s->ends[0].ops)
        loop_defer(s->loop, &s->pump);
}

void local_link_close(local_link *s, const fault *why, uint32_t flags)
{
    endpoint near = s->ends[0], far = s->ends[1];
    if (!near.ops)
        return;
    s->ends[0].ops = s->ends[1].ops = NULL;
    list_remove(&s->pump.link);
    uint64_t now_us = clock_now_us();
    if (flags != CONN_QUIET) {
        uint8_t room[sizeof *why + 16];
        writer body = WRITER_ON(room);
        put_fault(&body, why);
        fault ignored;
        far.ops->receive(far.self, &(frame){FRAME_FAIL, .flags = flags},
                         &(slice){.data = body.data, .len = body.len}, now_us, &ignored);
    }
    near.ops->closed(near.self, why, now_us);
    far.ops->closed(far.self, why, now_us);
}

/* Returns what the frame cost, or 0 if there was none. */
static size_t pass_frame(local_link *s, int from, uint64_t now_us)
{
    const endpoint *source = &s->ends[from], *sink = &s->ends[!from];
    frame f;
    f.type = 0;
    slice payload = {0};
    fault why;
    gkv_status status =
        source->ops ? source->ops->next(source->self, &f, &payload, now_us, &why) : GKV_OK;
    if (status == GKV_OK && f.type != 0 && sink->ops)
        status = sink->ops->receive(sink->self, &f, &payload, now_us, &why);
    slice_drop(&payload);
    if (status != GKV_OK)
        local_link_close(s, &why, 0);
    return f.type != 0 ? KIB + f.len_elems * sizeof(float) : 0;
}

static void pump(task *t)
{
    local_link *s = CONTAINER_OF(t, local_link, pump);
    uint64_t now_us = clock_now_us();
    for (size_t total = 0, cost; total < TURN_BYTES; total += cost) {
        /* Results first, while they are still in the cache. */
        cost = pass_frame(s, 1, now_us);
        cost = cost ? cost : pass_frame(s, 0, now_us);
        if (cost == 0) {
            list_remove(&s->pump.link);
            return;
        }
    }
    local_link_wake(s);
}

void local_link_init(local_link *s, loop *l)
{
    *s = (local_link){.loop = l, .pump.run = pump};
    list_init(&s->pump.link);
}
