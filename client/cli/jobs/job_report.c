#include "client/cli/jobs/job_report.h"

#include "base/text.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <inttypes.h>
#include <string.h>

#define INDENT 2
#define LONG_WAIT_S 1.0 /* a healthy run is nearly always in a shorter one */

tone job_tone(const gkv_job_info *job)
{
    if (job_is(job, "failed") || job_is(job, "unreachable"))
        return TONE_BAD;
    if (job_is(job, "gathering") || *job->checkpoint_failure ||
        (job->wait_count > 0 && job->waits[0]->waiting_s >= LONG_WAIT_S))
        return TONE_WARNING;
    return job_is(job, "running") ? TONE_GOOD : TONE_PLAIN;
}

/* A negative one is of something that has not happened. */
static json_t *age_to_json(double age_s)
{
    return age_s < 0 ? json_null() : json_of_real(age_s);
}

static json_t *rank_to_json(const gkv_rank_info *rank)
{
    return must(json_pack("{s:i, s:o, s:o, s:o, s:I, s:s, s:o, s:o, s:o, s:o}", "rank", rank->rank,
                          "name", json_of_text(rank->name), "host", json_of_text(rank->host),
                          "address", json_of_text(rank->address), "pid", (json_int_t)rank->pid,
                          "state", rank->state, "last_push_s", age_to_json(rank->last_push_s),
                          "kept_waiting_s", json_of_real(rank->kept_waiting_s), "group",
                          rank->group < 0 ? json_null() : json_integer(rank->group), "links",
                          json_of_text(rank->links)));
}

static json_t *wait_to_json(const gkv_wait_info *wait)
{
    json_t *missing = must(json_array());
    for (size_t i = 0; i < wait->missing_count; i++)
        json_array_append_new(missing, json_of_count((uint64_t)wait->missing[i]));
    return must(json_pack("{s:o, s:o, s:o, s:o, s:o}", "key", json_of_text(wait->key), "round",
                          json_of_count(wait->round), "waiting_s", json_of_real(wait->waiting_s),
                          "missing", missing, "text", json_of_text(wait->text)));
}

json_t *job_to_json(const gkv_job_info *job, bool detailed)
{
    json_t *out = must(json_pack("{s:o, s:s, s:o, s:b, s:i}", "name", json_of_text(job->name),
                                 "state", job->state, "failure", json_of_text_or_null(job->failure),
                                 "temporary", job->temporary, "size", job->size));
    json_object_set_new(out, "keys", json_of_count(job->keys));
    json_object_set_new(out, "bytes", json_of_count(job->bytes));
    json_object_set_new(out, "memory_bytes", json_of_count(job->memory_bytes));
    json_object_set_new(out, "rounds", json_of_count(job->rounds));
    json_object_set_new(out, "bytes_in", json_of_count(job->bytes_in));
    json_object_set_new(out, "bytes_out", json_of_count(job->bytes_out));
    json_object_set_new(out, "checkpoint_age_s", age_to_json(job->checkpoint_age_s));
    json_object_set_new(out, "failed_checkpoints", json_of_count(job->failed_checkpoints));
    json_object_set_new(out, "checkpoint_failure", json_of_text_or_null(job->checkpoint_failure));
    json_object_set_new(out, "has_map", json_boolean(job->has_map));
    if (!detailed)
        return out;

    json_t *ranks = must(json_array()), *waits = must(json_array());
    for (size_t i = 0; i < job->rank_count; i++)
        json_array_append_new(ranks, rank_to_json(job->ranks[i]));
    for (size_t i = 0; i < job->wait_count; i++)
        json_array_append_new(waits, wait_to_json(job->waits[i]));
    json_object_set_new(out, "ranks", ranks);
    json_object_set_new(out, "waits", waits);
    return out;
}

/* The longest wait that lacks the rank, or NULL. */
static const gkv_wait_info *wait_for(const gkv_job_info *job, int rank)
{
    for (size_t i = 0; i < job->wait_count; i++)
        for (size_t m = 0; m < job->waits[i]->missing_count; m++)
            if (job->waits[i]->missing[m] == rank)
                return job->waits[i];
    return NULL;
}

static bool is_notable(const gkv_job_info *job, const gkv_rank_info *rank)
{
    return strcmp(rank->state, "lost") == 0 || wait_for(job, rank->rank);
}

static void add_rank(table *t, const gkv_job_info *job, const gkv_rank_info *rank)
{
    const gkv_wait_info *wait = wait_for(job, rank->rank);
    char unnamed[512];
    snprintf(unnamed, sizeof unnamed, "%s, pid %lld", rank->host, (long long)rank->pid);

    table_add(t, "%d", rank->rank);
    table_add(t, "%s", wait && wait->waiting_s >= LONG_WAIT_S ? "awaited" : rank->state);
    if (wait && wait->waiting_s >= LONG_WAIT_S)
        table_tone(t, TONE_WARNING);
    else if (strcmp(rank->state, "lost") == 0)
        table_tone(t, TONE_BAD);
    table_add(t, "%s", rank->host);
    table_add(t, "%lld", (long long)rank->pid);
    table_add(t, "%s", rank->address);
    if (rank->last_push_s < 0)
        table_add(t, "never");
    else
        table_add(t, "%s ago", spell_seconds(rank->last_push_s).text);
    table_add(t, "%s", spell_seconds(rank->kept_waiting_s).text);
    table_add(t, "%s", strcmp(rank->name, unnamed) == 0 ? "" : rank->name);
}

static void print_ranks(const gkv_job_info *job, FILE *out, size_t most)
{
    static const char *const headings[] = {">RANK",      "STATE",    "HOST", ">PID", "ADDRESS",
                                           ">LAST PUSH", ">HELD UP", "",     NULL};
    size_t notable = 0;
    for (size_t i = 0; i < job->rank_count; i++)
        notable += is_notable(job, job->ranks[i]);
    row_limit limit = row_limit_start(most, notable);

    table t = table_start(headings);
    for (size_t i = 0; i < job->rank_count; i++)
        if (row_limit_admits(&limit, is_notable(job, job->ranks[i])))
            add_rank(&t, job, job->ranks[i]);
    table_finish(&t, out, INDENT);
    say_left_out(out, INDENT, job->rank_count, most, "more rank");
}

static bool same_links(const gkv_rank_info *a, const gkv_rank_info *b)
{
    return a->group == b->group && strcmp(a->links, b->links) == 0;
}

/* "ranks 0-3, 8" */
static void spell_ranks(const gkv_job_info *job, size_t first, char *out, size_t out_bytes)
{
    char list[96] = "";
    size_t count = 0;
    for (size_t i = first, end; i < job->rank_count; i = end + 1) {
        for (end = i; end < job->rank_count && same_links(job->ranks[end], job->ranks[first]);)
            end++;
        if (end > i && strlen(list) < sizeof list - 20) {
            text_append(list, sizeof list, "%s%d", count ? ", " : "", job->ranks[i]->rank);
            if (end > i + 1)
                text_append(list, sizeof list, "-%d", job->ranks[end - 1]->rank);
        } else if (end > i && !strstr(list, "...")) {
            text_append(list, sizeof list, ", ...");
        }
        count += end - i;
    }
    snprintf(out, out_bytes, "rank%s %s", count > 1 ? "s" : "", list);
}

/* One line for all the ranks that are alike. */
static void print_links(const gkv_job_info *job, FILE *out, size_t most)
{
    for (size_t i = 0, shown = 0; i < job->rank_count && shown < most; i++) {
        const gkv_rank_info *rank = job->ranks[i];
        size_t first = 0;
        while (!same_links(job->ranks[first], rank))
            first++;
        if (first < i || !*rank->links)
            continue;
        char ranks[128];
        spell_ranks(job, i, ranks, sizeof ranks);
        say(out, TONE_PLAIN, "  %s: %slinks: %s", ranks,
            rank->group >= 0 ? "sum on their host; " : "", rank->links);
        shown++;
    }
}

static void print_checkpoints(const gkv_job_info *job, FILE *out)
{
    char failed[48] = "";
    if (job->failed_checkpoints > 0)
        text_append(failed, sizeof failed, "; %" PRIu64 " failed", job->failed_checkpoints);
    if (job->checkpoint_age_s >= 0)
        say(out, TONE_PLAIN, "  the newest checkpoint is %s old%s",
            spell_seconds(job->checkpoint_age_s).text, failed);
    else if (*failed)
        say(out, TONE_PLAIN, "  no checkpoint%s", failed);
    if (*job->checkpoint_failure)
        say(out, TONE_BAD, "  the last checkpoint failed: %s", job->checkpoint_failure);
}

void job_print_run(const gkv_job_info *job, FILE *out, size_t most_waits, size_t most_ranks)
{
    bool is_of_run = !job_is(job, "unreachable") && !strstr(job->failure, " was interrupted");
    if (*job->failure)
        say(out, TONE_BAD, "  %s%s", is_of_run ? "the last run failed: " : "", job->failure);
    print_checkpoints(job, out);
    for (size_t i = 0; i < min_u64(job->wait_count, most_waits); i++)
        say(out, job->waits[i]->waiting_s >= LONG_WAIT_S ? TONE_WARNING : TONE_PLAIN,
            "  waiting %s on %s", spell_seconds(job->waits[i]->waiting_s).text,
            job->waits[i]->text);
    say_left_out(out, INDENT, job->wait_count, most_waits, "shorter wait");
    print_ranks(job, out, most_ranks);
    if (job_is(job, "running"))
        print_links(job, out, most_ranks);
}
