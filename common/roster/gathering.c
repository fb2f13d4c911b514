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

static bool is_candidate(const applicant *a)
{
    return a->form.entry.seat.server == 0;
}

static void withdraw(gathering *g, applicant *a)
{
    list_remove(&a->link);
    g->candidates -= is_candidate(a);
    a->peer->applicant = NULL;
}

static void discard(gathering *g, applicant *a)
{
    withdraw(g, a);
    free(a);
}

void gathering_fini(gathering *g)
{
    EACH_APPLICANT (a, g)
        discard(g, a);
    free(g->model);
}

gkv_status applicant_new(applicant **out, peer *p, uint32_t call, slice payload, uint64_t now_us,
                         fault *err)
{
    applicant *a = calloc(1, sizeof *a + payload.len);
    if (!a)
        return fault_no_memory(err);
    a->peer = p;
    a->version = p->version;
    a->call = call;
    a->payload_bytes = payload.len;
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
    g->candidates += is_candidate(a);
    a->peer->applicant = a;
}

void gathering_remove(gathering *g, const peer *p)
{
    if (p->applicant)
        discard(g, p->applicant);
}

void gathering_forgive(gathering *g, uint64_t pause_us, uint64_t now_us)
{
    EACH_APPLICANT (a, g) {
        postpone(&a->since_us, pause_us, now_us);
        postpone(&a->warned_us, pause_us, now_us);
    }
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

bool gathering_waits(const gathering *g)
{
    return g->candidates > 0;
}

static void dismiss(gathering *g, applicant *a, const fault *why)
{
    peer_dismiss(a->peer, why);
    discard(g, a);
}

void gathering_dismiss(gathering *g, const fault *why)
{
    EACH_APPLICANT (a, g)
        dismiss(g, a, why);
    g->conflict_since_us = 0;
}

static rank_text name_applicant(const applicant *a)
{
    return name_rank(a->form.entry.rank, &a->peer->who);
}

static gkv_status compare_terms(const applicant *a, const applicant *other, const char *whose,
                                fault *err)
{
    const char *job = a->form.entry.job;
    if (a->version != other->version)
        return fault_set(err, GKV_E_MISMATCH,
                         "job '%s': %s speaks protocol version %u, but %s speaks %u: give all "
                         "ranks the same gradkv",
                         job, name_applicant(a).text, a->version, whose, other->version);
    for (uint32_t i = 0; i < min_u64(a->form.term_count, other->form.term_count); i++) {
        const term *ours = &a->form.terms[i], *theirs = &other->form.terms[i];
        if (ours->value == theirs->value)
            continue;
        if (strcmp(ours->text, theirs->text) != 0)
            return fault_set(err, GKV_E_MISMATCH, "job '%s': %s has %s, but %s has %s", job,
                             name_applicant(a).text, ours->text, whose, theirs->text);
        return fault_set(err, GKV_E_MISMATCH,
                         "job '%s': %s and %s both have %s, but have reached different processes: "
                         "a server was restarted in between, or the names differ from host to host",
                         job, name_applicant(a).text, whose, ours->text);
    }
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
        TRY(compare_terms(a, first, first_name.text, err));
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
    if (out->missing_count > 0 && form->entry.temporary)
        text_append(out->text, sizeof out->text,
                    " (ranks with no job must have the same run id, which GRADKV_RUN_ID sets)");
    if (out->missing_count > 0 || !g->writer)
        return;
    snprintf(subject, sizeof subject, "job '%s'", form->entry.job);
    stall_say(out, "%s, which an observer (%s) is writing to", subject, g->writer->who.name);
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
                 first->form.min_workers, g->candidates == 1 ? "is" : "are", g->candidates);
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
            discard(g, a);
        } else {
            dismiss(g, a, &why);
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
    if (!first || g->candidates < quorum(&first->form) || g->writer)
        return false;
    *next = first->form.entry;
    next->run = 0;
    next->regrouped = false;
    EACH_APPLICANT (a, g)
        next->run = max_u64(next->run, a->form.last_id);
    if (next->on_loss == ON_LOSS_CONTINUE)
        next->size = (uint32_t)min_u64(g->candidates, GKV_MAX_RANKS);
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
    uint32_t members = 0, present = current->size - run_count_gone(current);
    if (present == 0) /* it ends as soon as its last rounds have closed */
        return false;
    fault why;
    EACH_APPLICANT (a, g) {
        if (is_member(a))
            members++;
        else if (g->model && compare_terms(a, g->model, "its live run", &why) != GKV_OK)
            dismiss(g, a, &why);
    }

    uint32_t count = (uint32_t)min_u64(g->candidates, GKV_MAX_RANKS);
    if (!g->model || members < present || count < g->model->form.min_workers)
        return false;
    if (members == current->size && count == members) {
        EACH_APPLICANT (a, g) {
            if (is_member(a)) {
                answer(a, current, true, &(writer){0});
                discard(g, a);
            }
        }
        return false;
    }
    *next = g->model->form.entry;
    next->run = 0;
    next->size = count;
    next->regrouped = true;
    return true;
}

bool gathering_is_full(const gathering *g, const run *current)
{
    const applicant *first = g->candidates ? first_candidate(g) : NULL;
    if (!first || !current)
        return first && g->candidates >= quorum(&first->form);
    return current->survives_loss && g->candidates >= current->size - run_count_gone(current);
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
            withdraw(g, a);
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
            withdraw(g, a);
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
    for (uint32_t rank = 0; rank < formed->size && ranks[rank] && ranks[0]->version >= 2; rank++)
        put_u64(&addresses, ranks[rank]->form.machine);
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
