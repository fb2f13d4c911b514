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

void run_seat(run *r, uint32_t rank, peer *p, uint64_t now_us)
{
    member *m = &r->members[rank];
    *m = (member){.state = MEMBER_ACTIVE, .peer = p, .who = p->who, .changed_us = now_us};
    memcpy(m->address, p->address, sizeof m->address);
    p->run = r;
    p->rank = rank;
}

uint32_t run_count(const run *r, member_state state)
{
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < r->size; rank++)
        count += r->members[rank].state == state;
    return count;
}

bool run_finish_drain(run *r, uint64_t now_us)
{
    if (run_count(r, MEMBER_EXPECTED) || run_count(r, MEMBER_ACTIVE) ||
        !run_count(r, MEMBER_DRAINING))
        return false;
    for (member *m = r->members; m < r->members + r->size; m++) {
        if (m->state != MEMBER_DRAINING)
            continue;
        m->state = MEMBER_ACTIVE;
        m->changed_us = now_us;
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

void stall_init(stall *s, const char *key, uint64_t round, uint64_t since_us)
{
    s->key = key;
    s->round = round;
    s->since_us = since_us;
    s->missing_count = 0;
    *s->text = '\0';
}

void stall_word(stall *s, const run *r, const char *subject, const char *deed)
{
    enum { MOST_NAMED = 8 };
    char raw[sizeof s->text];
    uint32_t named = (uint32_t)min_u64(s->missing_count, MOST_NAMED);
    snprintf(raw, sizeof raw, "%s: ", subject);
    for (uint32_t i = 0; i < named; i++) {
        const char *joint = i == 0 ? "" : i + 1 == s->missing_count ? " and " : ", ";
        text_append(raw, sizeof raw, "%s%s", joint, run_name(r, s->missing[i]).text);
    }
    if (named < s->missing_count)
        text_append(raw, sizeof raw, " and %u more", s->missing_count - named);
    text_append(raw, sizeof raw, " %s not %s", s->missing_count == 1 ? "has" : "have", deed);
    text_escape(s->text, sizeof s->text, raw);
}

bool run_explain_drain(const run *r, stall *out)
{
    stall_init(out, "drain", 0, UINT64_MAX);
    for (uint32_t rank = 0; rank < r->size; rank++) {
        if (r->members[rank].state == MEMBER_DRAINING)
            out->since_us = min_u64(out->since_us, r->members[rank].changed_us);
        if (member_counts(&r->members[rank]))
            out->missing[out->missing_count++] = rank;
    }
    stall_word(out, r, "the others to finish", "got there");
    return out->since_us != UINT64_MAX;
}
