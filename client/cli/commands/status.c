#include "client/cli/jobs/contents.h"
#include "client/cli/jobs/job_report.h"
#include "client/cli/jobs/map_report.h"
#include "client/cli/jobs/publication_report.h"
#include "client/cli/jobs/roll_call.h"
#include "client/cli/support/must.h"

#include <string.h>

#define MOST_WAITS 8
#define MOST_RANKS 32
#define MOST_FOLLOWERS 8
#define MOST_SLOTS 16

typedef struct settings {
    bool all;
} settings;

static const flag flags[] = {
    {'a',
     NULL,
     {"all", OPTION_BOOL, offsetof(settings, all), NULL,
      "show every rank, wait, slot and follower"}},
};

/* Each job takes a connection of its own. One that has other servers than these shows none. */
static publication_list find_publications(invocation *call, const roll_call *present,
                                          const gkv_job_info *job)
{
    publication_list found = {0};
    gkv *own = NULL;
    fault err;
    if ((present->absent > 0 && !job->has_map) || job->temporary || job_is(job, "unreachable"))
        return found;
    gkv_status status = GKV_OK;
    if (strcmp(gkv_job(present->kv), job->name) != 0)
        status = observer_connect(call, job->name, NULL, &own, &err);
    if (status == GKV_OK)
        status = observer_list_publications(call, own ? own : present->kv, NULL, &found, &err);
    if (status != GKV_OK && status != GKV_E_MISMATCH)
        notice("cannot list the publications of job '%s': %s", job->name, err.message);
    gkv_close(own);
    return found;
}

/* The caller frees it. NULL if the job has none, or it cannot be read. */
static gkv_map *find_map(invocation *call, const gkv_job_info *job)
{
    gkv_map *map = NULL;
    if (job->has_map && gkv_read_map(observer_options(call, job->name), &map) != GKV_OK)
        notice("cannot read the map of job '%s': %s", job->name, gkv_error());
    return map;
}

static json_t *to_json(const gkv_job_info *job, const publication_list *publications,
                       const gkv_map *map)
{
    json_t *out = job_to_json(job, true), *list = must(json_array());
    for (size_t i = 0; i < publications->count; i++)
        json_array_append_new(list, publication_to_json(publications->at[i]));
    json_object_set_new(out, "publications", list);
    json_object_set_new(out, "map", map ? map_to_json(map) : json_null());
    return out;
}

static void print_job(const gkv_job_info *job, const publication_list *publications,
                      const gkv_map *map, bool all)
{
    fputs(job->temporary ? "temporary job '" : "job '", stdout);
    put_toned(stdout, TONE_HEADING, job->name);
    fputs("': ", stdout);
    put_toned(stdout, job_tone(job), job->state);
    if (job->size > 0)
        printf(", %s", spell_count((uint64_t)job->size, "rank").text);
    if (job_is(job, "unreachable"))
        putchar('\n');
    else
        printf(", %s (%s), %s\n", spell_count(job->keys, "key").text, text_size(job->bytes).text,
               spell_count(job->rounds, "round").text);
    job_print_run(job, stdout, all ? SIZE_MAX : MOST_WAITS, all ? SIZE_MAX : MOST_RANKS);
    publications_print_followers(publications, all ? SIZE_MAX : MOST_FOLLOWERS);
    if (map) {
        map_print_summary(map, stdout, 2);
        map_print_slots(map, stdout, 2, all ? SIZE_MAX : MOST_SLOTS);
    }
}

static void print_jobs(invocation *call, const roll_call *present, const gkv_job_info *const *jobs,
                       size_t count)
{
    json_t *list = call->json ? must(json_array()) : NULL;
    for (size_t i = 0; i < count; i++) {
        publication_list publications = find_publications(call, present, jobs[i]);
        gkv_map *map = find_map(call, jobs[i]);
        if (job_is(jobs[i], "unreachable"))
            call->exit_status = EXIT_FAILURE;
        if (list) {
            json_array_append_new(list, to_json(jobs[i], &publications, map));
        } else {
            fputs(i ? "\n" : "", stdout);
            print_job(jobs[i], &publications, map, ((const settings *)call->settings)->all);
        }
        gkv_map_free(map);
    }
    if (list)
        json_print(list);
    else if (count == 0)
        notice("there is no job on %s", observer_servers(call));
}

/* No observer can connect to a job that lacks a slot, but its map tells why. */
static bool print_unreachable(invocation *call, const fault *why)
{
    gkv_job_info job = {
        observer_named_job(call), "unreachable",  why->message, .checkpoint_age_s = -1,
        .checkpoint_failure = "", .has_map = true};
    gkv_map *map;
    if (!job.name || !observer_is_cut_off(why->status) ||
        gkv_read_map(observer_options(call, job.name), &map) != GKV_OK)
        return false;
    gkv_map_free(map);
    print_jobs(call, &(roll_call){0}, &(const gkv_job_info *){&job}, 1);
    return true;
}

static gkv_status run(invocation *call, fault *err)
{
    roll_call present;
    if (roll_call_observe(call, &present, err) != GKV_OK)
        return print_unreachable(call, err) ? GKV_OK : err->status;
    gkv *kv = present.kv;
    if (present.absent > 0)
        call->exit_status = EXIT_FAILURE;
    else
        observer_note_wrong_servers(kv);
    if (observer_named_job(call)) {
        const gkv_job_info *job;
        TRY(observer_describe_job(call, kv, &job, err));
        print_jobs(call, &present, &job, 1);
        return GKV_OK;
    }
    const gkv_list *list;
    TRY(observer_list_jobs(call, kv, &list, err));
    size_t count = gkv_list_count(list);
    const gkv_job_info **jobs = invocation_own(call, NEW(const gkv_job_info *, count), free);
    for (size_t i = 0; i < count; i++)
        jobs[i] = gkv_list_job(list, i);
    print_jobs(call, &present, jobs, count);
    return GKV_OK;
}

const command command_status = {
    .name = "status",
    .summary = "show who is connected, and what waits for whom",
    .help = "Shows every job, or the one that --job names: why its last run failed, which\n"
            "keys wait for which ranks, and each rank's host, pid and last push. HELD UP is\n"
            "for how long, in all, the rank was the only one that a round lacked. A job\n"
            "with replicas or spare slots also shows the servers of each slot.",
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};
