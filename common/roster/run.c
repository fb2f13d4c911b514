#include "roster/run.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

run *run_new(const entry *e, uint64_t timeout_us, uint64_t now_us)
{
    run *r = calloc(1, sizeof *r + e->size * sizeof(member));
    uint64_t *kept_waiting_us = calloc(e->size, sizeof *kept_waiting_us);
    if (!r || !kept_waiting_us) {
        free(kept_waiting_us);
        free(r);
        return NULL;
    }
    r->id = e->run;
    r->size = e->size;
    r->counts[MEMBER_EXPECTED] = e->size;
    r->live = true;
    r->deterministic = e->deterministic;
    r->survives_loss = e->on_loss == ON_LOSS_CONTINUE;
    r->timeout_us = timeout_us;
    r->kept_waiting_us = kept_waiting_us;
    for (uint32_t rank = 0; rank < r->size; rank++)
        r->members[rank].changed_us = now_us;
    return r;
}

void run_free(run *r)
{
    if (r)
        free(r->kept_waiting_us);
    free(r);
}

void run_set_state(run *r, uint32_t rank, member_state state, uint64_t now_us)
{
    member *m = &r->members[rank];
    r->counts[m->state]--;
    r->counts[state]++;
    m->state = state;
    m->changed_us = now_us;
}

void run_seat(run *r, uint32_t rank, peer *p, uint64_t now_us)
{
    member *m = &r->members[rank];
    run_set_state(r, rank, MEMBER_ACTIVE, now_us);
    m->peer = p;
    m->who = p->who;
    memcpy(m->address, p->address, sizeof m->address);
    p->run = r;
    p->seated = true;
    p->rank = rank;
}

bool run_finish_drain(run *r, uint64_t now_us)
{
    if (run_count(r, MEMBER_EXPECTED) || run_count(r, MEMBER_ACTIVE) ||
        !run_count(r, MEMBER_DRAINING))
        return false;
    for (member *m = r->members; m < r->members + r->size; m++) {
        if (m->state != MEMBER_DRAINING)
            continue;
        run_set_state(r, (uint32_t)(m - r->members), MEMBER_ACTIVE, now_us);
        peer_reply(m->peer, &(frame){.key = FENCE_ID}, NULL);
    }
    r->epoch++;
    return true;
}

void run_blame(run *r, uint32_t rank, uint64_t since_us, uint64_t now_us)
{
    member *m = &r->members[rank];
    since_us = max_u64(since_us, m->blamed_until_us);
    if (now_us > since_us) {
        r->kept_waiting_us[rank] += now_us - since_us;
        m->blamed_until_us = now_us;
    }
}

rank_text name_rank(uint32_t rank, const identity *who)
{
    rank_text out = {"a rank"};
    if (rank != RANK_ANY)
        snprintf(out.text, sizeof out.text, "rank %u", rank);
    if (who && *who->name)
        text_append(out.text, sizeof out.text, " (%s)", who->name);
    return out;
}

rank_text run_name(const run *r, uint32_t rank)
{
    return name_rank(rank, r ? &r->members[rank].who : NULL);
}
