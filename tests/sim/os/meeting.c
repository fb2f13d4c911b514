/* Dialling and accepting. An address's host is the name of a process, and is never looked up. */
#include "base/list.h"
#include "base/text.h"
#include "net/acceptor.h"
#include "net/dial.h"
#include "net/greeting.h"
#include "tests/sim/os/network.h"

#include <event2/event.h>
#include <stdlib.h>

#define RETRY_US 50000

struct acceptor {
    list link;
    process *owner;
    acceptor_config config;
    struct event *knock;
    list callers;
    bool answering, freed; /* a killed server may free it while an arrival waits for a lane */
};

typedef struct caller {
    list link;
    arrival arrival;
} caller;

static list acceptors = {&acceptors, &acceptors};

static address address_of(const process *p)
{
    address at = {.port = 1};
    text_copy(at.host, sizeof at.host, p->name);
    return at;
}

STAND_IN(bool, address_is_loopback, const address *at)
{
    (void)at;
    return true;
}

static void on_knock(evutil_socket_t fd, short what, void *arg)
{
    (void)fd, (void)what;
    acceptor *a = arg;
    a->answering = true;
    for (caller *c; (c = LIST_POP(&a->callers, caller, link)); free(c))
        a->config.arrived(a->config.arg, &c->arrival);
    a->answering = false;
    if (a->freed)
        free(a);
}

gkv_status acceptor_new(acceptor **out, struct event_base *base, const acceptor_config *config,
                        fault *err)
{
    acceptor *a = *out = malloc(sizeof *a);
    if (!a)
        return fault_no_memory(err);
    *a = (acceptor){.owner = process_self(), *config, evtimer_new(base, on_knock, a)};
    list_init(&a->callers);
    list_append(&acceptors, &a->link);
    return GKV_OK;
}

void acceptor_free(acceptor *a)
{
    if (!a)
        return;
    for (caller *c; (c = LIST_POP(&a->callers, caller, link)); free(c))
        stream_close(&c->arrival.stream);
    event_free(a->knock);
    list_remove(&a->link);
    a->freed = true;
    if (!a->answering)
        free(a);
}

void acceptor_close_descriptors(acceptor *a)
{
    (void)a;
    sim_fail("simulated processes do not fork");
}

address acceptor_address(const acceptor *a)
{
    return address_of(a->owner);
}

gkv_status acceptor_welcome(arrival *client, welcome answer, fault *err)
{
    stream *s = &client->stream;
    answer.ring_bytes = 0;
    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    welcome_encode(&w, &answer);
    gkv_status status = greeting_write(s, &w, err);
    if (status == GKV_OK)
        network_expect_frames(s->fd);
    else
        stream_close(s);
    return status;
}

void acceptor_refuse(stream *s, const fault *why)
{
    uint8_t bytes[GREETING_MAX_BYTES];
    writer w = WRITER_ON(bytes);
    refusal_encode(&w, why);
    greeting_write(s, &w, &(fault){0}); /* fails if TLS did, which has sent an alert instead */
    stream_close(s);
}

static bool call(const address *to, const hello *greeting, stream *out)
{
    LIST_EACH (acceptor, a, &acceptors, link) {
        if (a->owner->killed || strcmp(a->owner->name, to->host) != 0)
            continue;
        int fds[2];
        network_connect(process_self(), a->owner, fds);
        network_expect_frames(fds[0]);
        caller *c = malloc(sizeof *c);
        REQUIRE(c, "out of memory");
        c->arrival = (arrival){{fds[1]}, *greeting, GRANT_ALL, address_of(process_self())};
        list_append(&a->callers, &c->link);
        evtimer_add(a->knock, &(struct timeval){0});
        out->fd = fds[0];
        return true;
    }
    return false;
}

static bool is_out_of_reach(const address *to)
{
    LIST_EACH (acceptor, a, &acceptors, link)
        if (strcmp(a->owner->name, to->host) == 0 && network_is_cut(process_self(), a->owner))
            return !a->owner->killed;
    return false;
}

static gkv_status check_patience(const dial_config *config, fault *err)
{
    if (process_self()->killed || (config->give_up && config->give_up(config->arg)))
        return fault_set(err, GKV_E_INTERRUPTED, "interrupted");
    return sim_now_us < config->deadline_us ? GKV_OK : fault_set(err, GKV_E_TIMEOUT, "no answer");
}

static gkv_status try_once(const address *to, const hello *greeting, const dial_config *config,
                           stream *s, welcome *answer, fault *err)
{
    TRY(check_patience(config, err));
    while (is_out_of_reach(to)) {
        fiber_sleep(RETRY_US);
        TRY(check_patience(config, err));
    }
    if (!call(to, greeting, s))
        return fault_set(err, GKV_E_LOST, "Connection refused");
    greeting_buffer reply;
    reply.len = 0;
    int result;
    while ((result = greeting_read(s, &reply, err)) == STREAM_AGAIN) {
        uint64_t ready_us = descriptor_ready_us(s->fd, false, fiber_self());
        fiber_wait(NULL, min_u64(ready_us, sim_now_us + RETRY_US));
        descriptor_ready_us(s->fd, false, NULL);
        TRY(check_patience(config, err));
    }
    return result == 0 ? welcome_decode(answer, reply.data, reply.len, err) : err->status;
}

gkv_status dial(const address *to, const hello *greeting, const dial_config *config, dialled *out,
                fault *err)
{
    *out = (dialled){{.fd = -1}, .own = address_of(process_self())};
    while (try_once(to, greeting, config, &out->stream, &out->answer, err) != GKV_OK) {
        stream_close(&out->stream);
        if (err->status != GKV_E_LOST || config->once)
            return fault_prefix(err, "cannot connect to %s", address_format(to).text);
        fiber_sleep(any_scale(&sim_dice, 100, RETRY_US));
    }
    return GKV_OK;
}
