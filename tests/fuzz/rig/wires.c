/* What common/net/conn.c does with a socket, done with a function call. */
#include "tests/fuzz/rig/rig.h"

#include <stdlib.h>

static void wake(void *arg)
{
    (void)arg; /* every end is asked in every turn */
}

bool wire_connect(client *c, uint32_t index)
{
    rig *r = c->rig;
    hello greeting = {WIRE_VERSION, index % r->lanes, 5000000, {"client", "host", 1}};
    grant rights = {c->join_flags & JOIN_READ_ONLY ? GRANT_READ : GRANT_ADMIN, JOB_NAME "*"};
    if (c == &r->clients[CLIENTS])
        rights = GRANT_ALL;
    wire *w = &c->wires[index];
    *w = (wire){0};
    w->open = worker_add_link(
                  c->worker,
                  &(link_config){"a server", greeting.lane ? TO_NEXT_LANE : TO_SLOT, .wake = wake},
                  &w->ends[TO_WORKER]) &&
              shard_connect(r->shards[index], &(visitor){&greeting, &rights, "here", .wake = wake},
                            &w->ends[TO_SHARD]);
    return w->open;
}

bool wire_to_rank(client *c, client *other, link_role role)
{
    bool is_near = c->place.rank <= other->place.rank;
    client *far = is_near ? other : c;
    wire *w = &(is_near ? c : other)->wires[SHARDS + far->place.rank];
    c->links[worker_link_count(c->worker)] = w;
    link_config config = {"a rank", role, {.unpaced = true}, wake, .rank = other->place.rank};
    if (!worker_add_link(c->worker, &config, &w->ends[is_near ? TO_WORKER : TO_SHARD]))
        return false;
    if (other == c)
        w->ends[TO_SHARD] = w->ends[TO_WORKER];
    w->far = far;
    w->open = w->ends[TO_SHARD].ops && w->ends[TO_WORKER].ops;
    return true;
}

void wire_close(rig *r, wire *w, direction near, const fault *why, const uint32_t *farewell_flags)
{
    if (!w->open)
        return;
    w->open = false;
    const endpoint *far = &w->ends[!near];
    w->ends[near].ops->closed(w->ends[near].self, why, r->now_us);
    if (farewell_flags) {
        uint8_t room[sizeof *why + 16];
        writer body = WRITER_ON(room);
        put_fault(&body, why);
        fault ignored;
        far->ops->receive(far->self, &(frame){FRAME_FAIL, .flags = *farewell_flags},
                          &(slice){.data = body.data, .len = body.len}, r->now_us, &ignored);
    }
    far->ops->closed(far->self, &(fault){GKV_E_LOST, "it hung up"}, r->now_us);
}

void wires_close(client *c, const fault *why, const uint32_t *farewell_flags)
{
    rig *r = c->rig;
    for (wire *w = c->wires; w < c->wires + WIRES; w++)
        wire_close(r, w, TO_WORKER, why, farewell_flags);
    for (client *other = r->clients; other < r->clients + CLIENTS; other++)
        for (wire *w = other->wires + SHARDS; w < other->wires + WIRES; w++)
            if (w->far == c)
                wire_close(r, w, TO_SHARD, why, farewell_flags);
}

/* A payload is read where it lies, into a place that the receiver names, or into a pooled buffer.
 * The first lets the sanitizer see its exact end. */
static gkv_status receive(rig *r, const endpoint *end, pool *buffers, const packet *p, fault *err)
{
    frame f;
    uint64_t key, frame_bytes = frame_peek(p->header, &key);
    if (end->ops->foresee)
        end->ops->foresee(end->self, &key, 1);
    TRY(frame_decode(p->header, &f, err));
    REQUIRE(key == f.key && frame_bytes == FRAME_HEADER_BYTES + f.len_bytes);
    if (f.type == FRAME_PING)
        return GKV_OK;
    slice payload = {.data = p->payload, .len = p->len};
    if (p->len > 0 && (p->len > KIB || r->frames_passed % 3 == 0)) {
        payload = end->ops->destination ? end->ops->destination(end->self, &f) : (slice){0};
        if (!payload.owner && !slice_new(buffers, p->len, &payload))
            return fault_no_memory(err);
        REQUIRE(payload.len == p->len);
        memcpy(payload.data, p->payload, p->len);
    }
    gkv_status status = end->ops->receive(end->self, &f, &payload, r->now_us, err);
    slice_drop(&payload);
    return status;
}

static void deliver(rig *r, client *c, uint32_t index, direction to, packet p)
{
    wire *w = &c->wires[index];
    fault err;
    if (w->open && !w->parting) {
        pool *buffers = to == TO_WORKER ? worker_pool(c->worker)
                        : w->far        ? worker_pool(w->far->worker)
                                        : shard_pool(r->shards[index]);
        if (!accepted(receive(r, &w->ends[to], buffers, &p, &err), &err))
            wire_close(r, w, to, &err, &(uint32_t){0});
    }
    free(p.payload);
}

static void keep(rig *r, const packet *p)
{
    free(r->kept.payload);
    r->kept = packet_copy(p);
}

/* Applies the tamperings that are due, and returns how many times to deliver the frame. */
static int intercept(rig *r, client *c, uint32_t index, direction to, packet *p)
{
    int copies = 1;
    size_t left = 0;
    for (size_t i = 0; i < r->tampering_count; i++) {
        step s = r->tamperings[i];
        tampering kind = s.what % TAMPERING_COUNT;
        if (s.who-- % 16 > 0) {
            r->tamperings[left++] = s;
            continue;
        }
        if (kind == TAMPER_REPLAY && r->kept.payload)
            deliver(r, c, index, to, packet_copy(&r->kept));
        if (kind == TAMPER_REPEAT || kind == TAMPER_DELAY)
            keep(r, p);
        copies += (kind == TAMPER_REPEAT) - (kind == TAMPER_DROP || kind == TAMPER_DELAY);
        tamper(p, &s);
    }
    r->tampering_count = left;
    return copies;
}

bool wire_pass(rig *r, client *c, uint32_t index, direction to)
{
    wire *w = &c->wires[index];
    if (!w->open || w->stalled[to] || c->failing || (w->far && w->far->failing))
        return false;
    if (w->parting) {
        wire_close(r, w, to, &(fault){GKV_E_LOST, "it has closed"}, NULL);
        return true;
    }
    const endpoint *source = &w->ends[!to];
    frame f = {0};
    slice payload = {0};
    fault err;
    if (!accepted(source->ops->next(source->self, &f, &payload, r->now_us, &err), &err)) {
        wire_close(r, w, !to, &err, &(uint32_t){0});
        return true;
    }
    if (f.type == 0)
        return c->failing || (w->far && w->far->failing);
    r->frames_passed++;
    r->now_us++;
    if (f.birth)
        r->births[f.key % COUNT_OF(r->births)] = f.birth;
    REQUIRE(f.len_bytes == payload.len);
    packet p = packet_of(&f, payload.data, payload.len);
    slice_drop(&payload);
    REQUIRE_THAT(frame_decode(p.header, &f, &err) == GKV_OK, "sent %s", err.message);

    bool exposed = (w->far ? TO_WORKER : to) == r->tampered && c != &r->clients[CLIENTS];
    int copies = exposed ? intercept(r, c, index, to, &p) : 1;
    for (; copies > 1; copies--)
        deliver(r, c, index, to, packet_copy(&p));
    if (copies == 1)
        deliver(r, c, index, to, p);
    else
        free(p.payload);
    return true;
}
