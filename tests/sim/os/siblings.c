/* The Unix sockets by which ranks of one machine meet. A socket's id is its listener's descriptor.
 */
#include "base/list.h"
#include "net/sharing.h"
#include "tests/sim/census.h"
#include "tests/sim/os/network.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

typedef struct call {
    list link;
    stream stream;
    uint32_t sender;
} call;

typedef struct listener {
    list link;
    int fd;
    process *owner;
    list calls;
} listener;

static list listeners = {&listeners, &listeners};

static listener *find_listener(uint64_t id)
{
    LIST_EACH (listener, l, &listeners, link)
        if ((uint64_t)l->fd == id)
            return l;
    return NULL;
}

static bool meets(obstacle o)
{
    static const char *const names[] = {"", "cannot listen", "cannot share memory", "cannot call",
                                        "cannot accept"};
    if (process_self()->obstacle == o)
        census_note("a sibling", names[o]);
    return process_self()->obstacle == o;
}

STAND_IN(uint64_t, sharing_machine, void)
{
    return process_self()->machine;
}

STAND_IN(int, sharing_listen, memory_offer *out, fault *why)
{
    if (meets(CANNOT_LISTEN)) {
        fault_format(why, GKV_E_SYSTEM, "cannot listen on a Unix socket");
        return -1;
    }
    listener *l = malloc(sizeof *l);
    REQUIRE(l, "out of memory");
    *l = (listener){.fd = eventfd(0, 0), process_self()};
    list_init(&l->calls);
    list_append(&listeners, &l->link);
    *out = (memory_offer){.socket_id = (uint64_t)l->fd};
    return l->fd;
}

STAND_IN(void, sharing_stop_listening, int fd)
{
    listener *l = find_listener((uint64_t)fd);
    if (!l)
        return;
    for (call *c; (c = LIST_POP(&l->calls, call, link)); free(c))
        stream_close(&c->stream);
    close(fd);
    list_remove(&l->link);
    free(l);
}

STAND_IN(gkv_status, sharing_call, const memory_offer *offer, uint32_t ring_bytes, uint32_t sender,
         stream *out, fault *err)
{
    process *self = process_self();
    listener *l = find_listener(offer->socket_id);
    *out = (stream){.fd = -1, .within_host = true};
    if (ring_bytes && meets(CANNOT_SHARE))
        return fault_set(err, GKV_E_SYSTEM, "it cannot make shared memory");
    if (!l || l->owner->killed || self->killed || meets(CANNOT_CALL))
        return fault_set(err, GKV_E_SYSTEM, "it cannot reach this process by a Unix socket");
    REQUIRE(self->machine && self->machine == l->owner->machine, "it calls another machine");
    int fds[2];
    network_connect(self, l->owner, fds);
    network_expect_frames(fds[0]);
    network_expect_frames(fds[1]);
    if (one_in(&sim_dice, 3)) /* so that barriers and goodbyes overtake a relay's sums */
        network_slow_down(fds[below(&sim_dice, 2)]);
    call *c = malloc(sizeof *c);
    REQUIRE(c, "out of memory");
    *c = (call){.stream = {fds[1], .within_host = true}, sender};
    list_append(&l->calls, &c->link);
    out->fd = fds[0];
    return GKV_OK;
}

STAND_IN(gkv_status, sharing_accept, int fd, const memory_offer *offer, stream *out,
         uint32_t *sender, fault *err)
{
    (void)offer;
    listener *l = find_listener((uint64_t)fd);
    call *c = meets(CANNOT_ACCEPT) ? NULL : LIST_POP(&l->calls, call, link);
    if (!c)
        return fault_set(err, GKV_E_SYSTEM, "this process could not receive or map its memory");
    *out = c->stream;
    *sender = c->sender;
    free(c);
    return GKV_OK;
}
