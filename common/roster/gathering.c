#include "roster/gathering.h"

#include "base/text.h"

#include <stdio.h>
#include <stdlib.h>

/* Ranks that were launched together arrive within this of each other, so all hear of a conflict. */
#define CONFLICT_GRACE_US 1000000
#define BUSY_WARNING_US 3000000

#define EACH_APPLICANT(a, g) LIST_EACH (applicant, a, &(g)->applicants, link)

void gathering_init(gathering *g)
{
    *g = (gathering){0};
    list_init(&g->applicants);
}

static void discard(applicant *a)
{
    list_remove(&a->link);
    free(a);
}

void gathering_fini(gathering *g)
{
    EACH_APPLICANT (a, g)
        discard(a);
    free(g->model);
}

gkv_status applicant_new(applicant **out, peer *p, uint32_t call, slice payload, uint64_t now_us,
                         fault *err)
{
    applicant *a = calloc(1, sizeof *a + payload.len);
    if (!a)
        return fault_no_memory(err);
    a->peer = p;
    a->call = call;
    a->since_us = a->warned_us = now_us;
    if (payload.len > 0)
        memcpy(a->payload, payload.data, payload.len);
    reader r = reader_of(a->payload, payload.len);
    gkv_status status = get_application(&r, &a->form, err);
    if (status == GKV_OK)
        *out = a;
    else
        free(a);
    return status;
}

void gathering_add(gathering *g, applicant *a)
{
    gathering_remove(g, a->peer);
    list_append(&g->applicants, &a->link);
}

void gathering_remove(gathering *g, const peer *p)
{
    EACH_APPLICANT (a, g)
        if (a->peer == p)
            discard(a);
}

static bool is_candidate(const applicant *a)
{
    return a->form.entry.seat.server == 0;
}

static bool is_member(const applicant *a)
{
    return a->peer->run != NULL;
}

static const applicant *first_candidate(const gathering *g)
{
    EACH_APPLICANT (a, g)
        if (is_candidate(a))
            return a;
    return NULL;
}

static uint32_t count_candidates(const gathering *g)
{
    uint32_t count = 0;
    EACH_APPLICANT (a, g)
        count += is_candidate(a);
    return count;
}

bool gathering_waits(const gathering *g)
{
    return first_candidate(g) != NULL;
}

static void dismiss(applicant *a, const fault *why)
{
    peer_dismiss(a->peer, why);
    discard(a);
}

void gathering_dismiss(gathering *g, const fault *why)
{
    EACH_APPLICANT (a, g)
        dismiss(a, why);
    g->conflict_since_us = 0;
}

static rank_text name_applicant(const applicant *a)
{
    return name_rank(a->form.entry.rank, &a->peer->who);
}

static gkv_status compare_terms(const applicant *a, const application *other, const char *whose,
                                fault *err)
{
    for (uint32_t i = 0; i < min_u64(a->form.term_count, other->term_count); i++)
        if (a->form.terms[i].value != other->terms[i].value)
            return fault_set(err, GKV_E_MISMATCH, "job '%s': %s has %s, but %s has %s",
                             a->form.entry.job, name_applicant(a).text, a->form.terms[i].text,
                             whose, other->terms[i].text);
    return GKV_OK;
}

static gkv_status find_conflict(const gathering *g, fault *err)
{
    const applicant *first = LIST_HEAD_OF(&g->applicants, applicant, link);
    const applicant *holders[GKV_MAX_RANKS] = {0};
    rank_text first_name = name_applicant(first);
    EACH_APPLICANT (a, g) {
        const entry *e = &a->form.entry;
        if (e->size != first->form.entry.size)
            return fault_set(err, GKV_E_MISMATCH, "job '%s': %s has size=%u, but %s has size=%u",
                             e->job, name_applicant(a).text, e->size, first_name.text,
                             first->form.entry.size);
        TRY(compare_terms(a, &first->form, first_name.text, err));
        if (e->rank == RANK_ANY)
            continue;
        if (holders[e->rank])
            return fault_set(err, GKV_E_MISMATCH,
                             "job '%s': two workers claim rank %u: (%s) and (%s)", e->job, e->rank,
                             holders[e->rank]->peer->who.name, a->peer->who.name);
        holders[e->rank] = a;
    }
    return GKV_OK;
}

static uint32_t quorum(const application *form)
{
    bool elastic = form->entry.on_loss == ON_LOSS_CONTINUE;
    return (uint32_t)max_u64(form->entry.size, elastic ? form->min_workers : 0);
}

static void explain_start(const gathering *g, const application *form, stall *out)
{
    bool taken[GKV_MAX_RANKS] = {0};
    uint32_t unnumbered = 0;
    EACH_APPLICANT (a, g) {
        if (a->form.entry.rank == RANK_ANY)
            unnumbered += is_candidate(a);
        else
            taken[a->form.entry.rank] = true;
    }
    for (uint32_t rank = 0; rank < quorum(form); rank++) {
        if (!taken[rank] && unnumbered > 0)
            unnumbered--;
        else if (!taken[rank])
            out->missing[out->missing_count++] = rank;
    }
    char subject[GKV_MAX_JOB_BYTES + 64];
    snprintf(subject, sizeof subject, "the %u ranks of job '%s'", quorum(form), form->entry.job);
    stall_word(out, NULL, subject, "joined");
}

/* Lists the members that have not asked to regroup. */
static void find_stragglers(const gathering *g, const run *current, stall *out)
{
    bool asked[GKV_MAX_RANKS] = {0};
    EACH_APPLICANT (a, g)
        if (is_member(a))
            asked[a->peer->rank] = true;
    for (uint32_t rank = 0; rank < current->size; rank++)
        if (!asked[rank] && !member_gone(&current->members[rank]))
            out->missing[out->missing_count++] = rank;
}

bool gathering_explain(const gathering *g, const run *current, stall *out)
{
    const applicant *first = first_candidate(g);
    if (!first)
        return false;
    stall_init(out, current && current->survives_loss ? "regroup" : "open", 0, first->since_us);
    if (!current) {
        explain_start(g, &first->form, out);
        return true;
    }
    char subject[GKV_MAX_JOB_BYTES + 64];
    snprintf(subject, sizeof subject, "job '%s', which has a live run", first->form.entry.job);
    find_stragglers(g, current, out);
    if (out->missing_count > 0)
        stall_word(out, current, subject, current->survives_loss ? "called regroup" : "closed it");
    else
        snprintf(out->text, sizeof out->text, "regroup: min_workers=%u, and there %s only %u",
                 first->form.min_workers, count_candidates(g) == 1 ? "is" : "are",
                 count_candidates(g));
    return true;
}

static void mind_the_time(gathering *g, const run *current, uint64_t now_us)
{
    EACH_APPLICANT (a, g) {
        uint64_t waited_us = now_us - a->since_us, warning_us = a->form.warning_us;
        if (current && !current->survives_loss && a->warned_us == a->since_us)
            warning_us = min_u64(warning_us, BUSY_WARNING_US);
        bool expired = waited_us >= a->form.patience_us;
        stall what;
        if (!is_candidate(a) || (!expired && now_us - a->warned_us < warning_us) ||
            !gathering_explain(g, current, &what))
            continue;
        if (!expired) {
            a->warned_us = now_us;
            peer_notice(a->peer, "waiting %s on %s", text_duration(waited_us).text, what.text);
            continue;
        }
        fault why;
        fault_format(&why, GKV_E_TIMEOUT, "gave up after %s on %s",
                     text_duration(a->form.patience_us).text, what.text);
        if (!current) {
            gathering_dismiss(g, &why);
            return;
        }
        /* A member is still part of its run: it leaves by itself once it is refused. */
        if (is_member(a)) {
            peer_refuse(a->peer, &(frame){.call = a->call}, &why);
            discard(a);
        } else {
            dismiss(a, &why);
        }
    }
}

static bool review_start(gathering *g, uint64_t now_us, entry *next)
{
    fault why;
    if (list_empty(&g->applicants) || find_conflict(g, &why) == GKV_OK) {
        g->conflict_since_us = 0;
    } else {
        if (g->conflict_since_us == 0)
            g->conflict_since_us = now_us;
        if (now_us - g->conflict_since_us >= CONFLICT_GRACE_US)
            gathering_dismiss(g, &why);
        return false;
    }
    const applicant *first = first_candidate(g);
    if (!first || count_candidates(g) < quorum(&first->form))
        return false;
    *next = first->form.entry;
    next->regrouped = false;
    if (next->on_loss == ON_LOSS_CONTINUE)
        next->size = (uint32_t)min_u64(count_candidates(g), GKV_MAX_RANKS);
    return true;
}

static void answer(applicant *a, const run *r, bool regrouped, const writer *addresses)
{
    writer body = {0};
    put_admission(&body, &(admission){r->id, a->peer->rank, r->size, regrouped});
    put_bytes(&body, addresses->data, addresses->len);
    peer_reply(a->peer, &(frame){.call = a->call}, &body);
}

static bool review_regroup(gathering *g, const run *current, entry *next)
{
    uint32_t members = 0, present = 0;
    fault why;
    EACH_APPLICANT (a, g) {
        if (is_member(a))
            members++;
        else if (g->model && compare_terms(a, &g->model->form, "its live run", &why) != GKV_OK)
            dismiss(a, &why);
    }
    for (uint32_t rank = 0; rank < current->size; rank++)
        present += !member_gone(&current->members[rank]);
    uint32_t count = (uint32_t)min_u64(count_candidates(g), GKV_MAX_RANKS);
    if (!g->model || members < present || count < g->model->form.min_workers)
        return false;
    if (members == current->size && count == members) {
        EACH_APPLICANT (a, g) {
            if (is_member(a)) {
                answer(a, current, true, &(writer){0});
                discard(a);
            }
        }
        return false;
    }
    *next = g->model->form.entry;
    next->size = count;
    next->regrouped = true;
    return true;
}

bool gathering_review(gathering *g, const run *current, uint64_t now_us, entry *next)
{
    if (list_empty(&g->applicants))
        return false;
    bool ready = !current ? review_start(g, now_us, next)
                          : current->survives_loss && review_regroup(g, current, next);
    if (!ready)
        mind_the_time(g, current, now_us);
    return ready;
}

/* At the start, ranks get the numbers that they ask for. In a regroup, the members close up in
 * their old order. Everyone else takes the next free number. */
static void choose_ranks(gathering *g, bool regrouped, applicant **ranks, uint32_t size)
{
    EACH_APPLICANT (a, g) {
        uint32_t rank = a->form.entry.rank;
        if (is_candidate(a) && rank != RANK_ANY && a->form.entry.regrouped == regrouped &&
            !ranks[rank]) {
            ranks[rank] = a;
            list_remove(&a->link);
        }
    }
    for (uint32_t from = 0, to = 0; regrouped && from < GKV_MAX_RANKS; from++) {
        applicant *a = ranks[from];
        ranks[from] = NULL;
        if (a)
            ranks[to++] = a;
    }
    uint32_t rank = 0;
    EACH_APPLICANT (a, g) {
        while (rank < size && ranks[rank])
            rank++;
        if (rank < size && is_candidate(a)) {
            ranks[rank] = a;
            list_remove(&a->link);
        }
    }
}

gkv_status gathering_admit(gathering *g, run *formed, bool regrouped, uint64_t now_us, fault *err)
{
    applicant *ranks[GKV_MAX_RANKS] = {0};
    choose_ranks(g, regrouped, ranks, formed->size);
    writer addresses = {0};
    for (uint32_t rank = 0; rank < formed->size && ranks[rank]; rank++) {
        run_seat(formed, rank, ranks[rank]->peer, now_us);
        put_text(&addresses, ranks[rank]->form.address);
    }
    for (uint32_t rank = 0; rank < formed->size && ranks[rank] && !addresses.failed; rank++)
        answer(ranks[rank], formed, regrouped, &addresses);
    free(g->model);
    g->model = ranks[0];
    for (uint32_t rank = 1; rank < GKV_MAX_RANKS; rank++)
        free(ranks[rank]);
    bool failed = addresses.failed;
    writer_fini(&addresses);
    return failed ? fault_no_memory(err) : GKV_OK;
}
