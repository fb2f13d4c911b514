#include "client/lib/control/siblings.h"

#include "base/text.h"
#include "client/lib/control/connect.h"
#include "client/lib/gather.h"
#include "net/sharing.h"

#include <stdio.h>
#include <stdlib.h>

/* What a rank tells the others. */
typedef struct card {
    uint64_t socket_id, token[2]; /* all 0 if it does not listen */
    uint64_t shares_memory;
    char name[96];
} card;

typedef struct meeting {
    gkv *kv;
    const topology *hosts;
    siblings *found;
    card *cards;     /* by rank */
    uint8_t *failed; /* by rank */
    int listener;
    memory_offer offer;
    fault failure; /* of this rank */
} meeting;

static sibling *add_sibling(meeting *m, uint32_t rank, stream s)
{
    sibling *next = &m->found->all[m->found->count++];
    *next = (sibling){rank, s};
    const card *theirs = &m->cards[rank];
    char name[sizeof theirs->name];
    snprintf(name, sizeof name, "%.*s", (int)sizeof name - 1, theirs->name);
    text_escape(next->name, sizeof next->name, name);
    fault_format(&next->why, GKV_E_UNSUPPORTED, "%s",
                 theirs->shares_memory && m->cards[m->kv->rank].shares_memory
                     ? "it cannot make shared memory"
                     : "shared_memory=off");
    return next;
}

static gkv_status call(meeting *m, uint32_t rank, uint32_t group_ranks, fault *err)
{
    const card *theirs = &m->cards[rank];
    memory_offer offer = {"", theirs->socket_id, {theirs->token[0], theirs->token[1]}};
    uint32_t own = (uint32_t)m->kv->rank;
    stream s;
    fault refusal = {0};
    if (!theirs->shares_memory || !m->cards[own].shares_memory ||
        sharing_call(&offer, sharing_ring_bytes(group_ranks - 1), own, &s, &refusal) != GKV_OK)
        TRY(sharing_call(&offer, 0, own, &s, err));
    sibling *called = add_sibling(m, rank, s);
    if (refusal.status != GKV_OK)
        called->why = refusal;
    return GKV_OK;
}

static gkv_status call_lower_ranks(meeting *m, fault *err)
{
    const topology *t = m->hosts;
    uint32_t group = t->group_of[m->kv->rank];
    for (uint32_t i = 0; group_rank(t, group, i) != (uint32_t)m->kv->rank; i++)
        TRY(call(m, group_rank(t, group, i), group_size(t, group), err));
    return GKV_OK;
}

static bool may_call(const meeting *m, uint32_t rank)
{
    const topology *t = m->hosts;
    for (uint32_t i = 0; i < m->found->count; i++)
        if (m->found->all[i].rank == rank)
            return false;
    return rank < t->size && rank != (uint32_t)m->kv->rank &&
           t->group_of[rank] == t->group_of[m->kv->rank];
}

static gkv_status answer_higher_ranks(meeting *m, fault *err)
{
    while (m->found->count + 1 < group_size(m->hosts, m->hosts->group_of[m->kv->rank])) {
        stream s;
        uint32_t rank;
        TRY(sharing_accept(m->listener, &m->offer, &s, &rank, err));
        if (!may_call(m, rank)) {
            stream_close(&s);
            return fault_protocol(err, "a call from rank %u, which is not its sibling", rank);
        }
        add_sibling(m, rank, s);
    }
    return GKV_OK;
}

/* Takes a step unless an earlier one has failed, and waits until all ranks have. */
static gkv_status take_step(meeting *m, gkv_status (*step)(meeting *m, fault *err), fault *err)
{
    fault why;
    if (m->failure.status == GKV_OK && step(m, &why) != GKV_OK)
        m->failure = why;
    uint8_t failed = m->failure.status != GKV_OK;
    return gather_entries(m->kv, STATE_PREFIX "met", &failed, 1, m->failed, err);
}

static gkv_status meet(meeting *m, fault *err)
{
    gkv *kv = m->kv;
    if (!m->cards || !m->failed)
        return fault_no_memory(err);
    if (group_size(m->hosts, m->hosts->group_of[kv->rank]) > 1)
        m->listener = sharing_listen(&m->offer, &m->failure);
    card own = {m->offer.socket_id,
                {m->offer.token[0], m->offer.token[1]},
                kv->settings.shared_memory == CHOICE_AUTO};
    text_copy(own.name, sizeof own.name, kv->greeting.who.name);
    TRY(gather_entries(kv, STATE_PREFIX "cards", &own, sizeof own, m->cards, err));
    TRY(take_step(m, call_lower_ranks, err));
    return take_step(m, answer_higher_ranks, err);
}

static gkv_status break_up_failed(meeting *m, topology *t, uint64_t *machines, fault *err)
{
    bool any = false;
    for (uint32_t rank = 0; rank < t->size; rank++) {
        for (uint32_t i = 0; m->failed[rank] && i < group_size(t, t->group_of[rank]); i++)
            machines[group_rank(t, t->group_of[rank], i)] = 0;
        any |= m->failed[rank];
    }
    if (!any)
        return GKV_OK;
    if (machines[m->kv->rank] == 0 && group_size(t, t->group_of[m->kv->rank]) > 1) {
        log_info(
            &m->kv->log,
            "rank %d sends for itself, as the ranks of its host cannot all reach each other%s%s",
            m->kv->rank, m->failure.status ? ": " : "",
            m->failure.status ? m->failure.message : "");
        siblings_fini(m->found, NULL);
    }
    uint32_t size = t->size;
    topology_fini(t);
    return topology_init(t, machines, size) ? GKV_OK : fault_no_memory(err);
}

gkv_status siblings_meet(gkv *kv, topology *hosts, uint64_t *machines, siblings *out, fault *err)
{
    meeting m = {kv, hosts, out, calloc(hosts->size, sizeof *m.cards), calloc(hosts->size, 1), -1};
    gkv_status status = meet(&m, err);
    if (status == GKV_OK)
        status = break_up_failed(&m, hosts, machines, err);
    sharing_stop_listening(m.listener);
    free(m.cards);
    free(m.failed);
    return status;
}

gkv_status siblings_link(gkv *kv, siblings *s, fault *err)
{
    TRY(client_health(kv, err));
    while (s->count > 0) {
        const sibling *next = &s->all[--s->count];
        char label[sizeof next->name + 32];
        snprintf(label, sizeof label, "rank %u (%s)", next->rank, next->name);
        link_config config = {
            label, TO_SIBLING, {.unpaced = true, .plain = true}, .rank = next->rank, kv->machine};
        TRY(link_by_stream(kv, next->stream, config, next->why.message, err));
    }
    return GKV_OK;
}

/* A sibling that has got further would otherwise blame this rank. The stream is empty, so it fits.
 */
static void bid_farewell(stream *s, const fault *why)
{
    uint8_t header[FRAME_HEADER_BYTES], room[sizeof *why + 16];
    writer body = WRITER_ON(room);
    put_fault(&body, why);
    frame_encode(&(frame){FRAME_FAIL, .len_bytes = (uint32_t)body.len}, header);
    fault ignored;
    stream_write(s, (struct iovec[]){{header, sizeof header}, {body.data, body.len}}, 2, &ignored);
}

void siblings_fini(siblings *s, const fault *why)
{
    while (s->count > 0) {
        stream *last = &s->all[--s->count].stream;
        if (why)
            bid_farewell(last, why);
        stream_close(last);
    }
}
