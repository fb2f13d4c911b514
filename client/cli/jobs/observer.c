#include "client/cli/jobs/observer.h"

#include "base/text.h"
#include "client/cli/arguments/invocation.h"
#include "client/cli/arguments/options.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/must.h"

#include <string.h>

#define DEFAULT_SERVERS "127.0.0.1:7411"
#define JOBS_IN_A_MESSAGE 8

const char *observer_named_job(const invocation *call)
{
    return options_find(call, "job");
}

const char *observer_named_checkpoint(const invocation *call)
{
    return options_find(call, "checkpoint");
}

const char *observer_servers(const invocation *call)
{
    const char *servers = options_find(call, "servers");
    return servers ? servers : DEFAULT_SERVERS;
}

/* What differs from the command line. Any member may be NULL. */
typedef struct target {
    const char *job, *servers, *checkpoint, *connect_timeout;
} target;

/* The caller frees the text. */
static char *spell_options(const invocation *call, target to)
{
    char *given = must(invocation_options_text(call, "mode=ps"));
    writer options = {0};
    put_bytes(&options, given, strlen(given));
    put_assignment(&options, "role", "observer");
    put_assignment(&options, "reconnect", "false"); /* a command's calls must all see one job */
    put_assignment(&options, "servers", to.servers ? to.servers : observer_servers(call));
    if (to.job)
        put_assignment(&options, "job", to.job);
    if (to.checkpoint)
        put_assignment(&options, "checkpoint", to.checkpoint);
    if (to.connect_timeout)
        put_assignment(&options, "connect_timeout", to.connect_timeout);
    put_u8(&options, '\0');
    char *text = must(options.failed ? NULL : strdup((const char *)options.data));
    writer_fini(&options);
    free(given);
    return text;
}

const char *observer_options(invocation *call, const char *job)
{
    return invocation_own(call, spell_options(call, (target){job}), free);
}

static gkv_status connect_to(const invocation *call, target to, gkv **kv, fault *err)
{
    char *options = spell_options(call, to);
    gkv_status status = gkv_open(kv, options);
    free(options);
    return library(status, err);
}

gkv_status observer_connect(const invocation *call, const char *job, const char *servers, gkv **kv,
                            fault *err)
{
    return connect_to(call, (target){job, servers}, kv, err);
}

bool observer_is_cut_off(gkv_status status)
{
    return status == GKV_E_TIMEOUT || status == GKV_E_LOST;
}

bool observer_finds_job(const invocation *call, const char *job, const char *servers)
{
    bool is_named = servers || options_find(call, "servers");
    gkv *kv;
    gkv_list *jobs = NULL;
    fault unused;
    if (connect_to(call, (target){job, servers, "", is_named ? NULL : "0.1s"}, &kv, &unused) !=
        GKV_OK)
        return false;
    bool found = false;
    if (gkv_jobs(kv, &jobs) == GKV_OK)
        for (size_t i = 0; i < gkv_list_count(jobs); i++)
            found |= strcmp(gkv_list_job(jobs, i)->name, job) == 0;
    gkv_list_free(jobs);
    gkv_close(kv);
    return found;
}

static void close_connection(void *kv)
{
    gkv_close(kv);
}

gkv *observer_own(invocation *call, gkv *kv)
{
    return invocation_own(call, kv, close_connection);
}

gkv_status observe_servers(invocation *call, gkv **kv, fault *err)
{
    TRY(observer_connect(call, NULL, NULL, kv, err));
    observer_own(call, *kv);
    return GKV_OK;
}

void observer_note_wrong_servers(gkv *kv)
{
    gkv_list *list;
    gkv_status status = gkv_keys(kv, ".gradkv/sets", &list); /* any look at a key would do */
    if (status == GKV_OK)
        gkv_list_free(list);
    else if (status == GKV_E_MISMATCH)
        notice("%s", gkv_error());
}

gkv_status observer_list_jobs(invocation *call, gkv *kv, const gkv_list **jobs, fault *err)
{
    gkv_list *list;
    TRY(library(gkv_jobs(kv, &list), err));
    *jobs = invocation_own_list(call, list);
    return GKV_OK;
}

typedef struct job_names {
    char text[JOBS_IN_A_MESSAGE * (GKV_MAX_JOB_BYTES + 4) + 32];
} job_names;

static job_names name_jobs(const gkv_list *jobs)
{
    job_names out = {""};
    size_t count = gkv_list_count(jobs), named = min_u64(count, JOBS_IN_A_MESSAGE);
    for (size_t i = 0; i < named; i++)
        text_append(out.text, sizeof out.text, "%s'%s'", i ? ", " : "",
                    gkv_list_job(jobs, i)->name);
    if (count > named)
        text_append(out.text, sizeof out.text, " and %zu more", count - named);
    return count ? out : (job_names){"none"};
}

static gkv_status explain_no_choice(const gkv_list *jobs, const char *servers, fault *err)
{
    const gkv_job_info *first = gkv_list_job(jobs, 0);
    if (!first)
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job on %s, and no --job was given",
                         servers);
    if (gkv_list_count(jobs) > 1)
        return fault_set(err, GKV_E_INVALID, "say which job, with --job: the servers have %s",
                         name_jobs(jobs).text);
    if (job_is(first, "unreachable"))
        return fault_set(err, GKV_E_LOST, "%s", first->failure);
    return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has only just appeared: try again",
                     first->name);
}

gkv_status observer_check_job(const invocation *call, gkv *kv, const char *servers, fault *err)
{
    if (*gkv_job(kv))
        return GKV_OK;
    gkv_list *jobs;
    TRY(library(gkv_jobs(kv, &jobs), err));
    gkv_status status = explain_no_choice(jobs, servers ? servers : observer_servers(call), err);
    gkv_list_free(jobs);
    return status;
}

static gkv_status observe(invocation *call, target to, gkv **kv, fault *err)
{
    TRY(connect_to(call, to, kv, err));
    return observer_check_job(call, observer_own(call, *kv), to.servers, err);
}

gkv_status observe_named_job(invocation *call, const char *job, const char *servers, gkv **kv,
                             fault *err)
{
    return observe(call, (target){job, servers}, kv, err);
}

gkv_status observe_checkpoint(invocation *call, const char *job, const char *id, gkv **kv,
                              fault *err)
{
    return observe(call, (target){job, .checkpoint = id}, kv, err);
}

gkv_status observe_job(invocation *call, gkv **kv, fault *err)
{
    return observe_named_job(call, NULL, NULL, kv, err);
}

gkv_status observer_describe_job(invocation *call, gkv *kv, const gkv_job_info **job, fault *err)
{
    const gkv_list *jobs;
    TRY(observer_list_jobs(call, kv, &jobs, err));
    for (size_t i = 0; (*job = gkv_list_job(jobs, i)); i++)
        if (strcmp((*job)->name, gkv_job(kv)) == 0)
            return GKV_OK;
    return fault_set(err, GKV_E_NOT_FOUND, "there is no job '%s': the servers have %s", gkv_job(kv),
                     name_jobs(jobs).text);
}

bool job_is(const gkv_job_info *job, const char *state)
{
    return strcmp(job->state, state) == 0;
}

bool job_is_keyless(const gkv_job_info *job)
{
    return job->keys == 0 && (job_is(job, "idle") || job_is(job, "empty"));
}

static bool job_is_live(const gkv_job_info *job)
{
    return job_is(job, "running") || job_is(job, "gathering");
}

gkv_status job_check_idle(const gkv_job_info *job, fault *err)
{
    if (!job_is_live(job))
        return GKV_OK;
    return fault_set(err, GKV_E_BUSY,
                     "job '%s' has a live run, and can be changed only between runs: wait for it, "
                     "or end it with 'gradkv abort'",
                     job->name);
}

gkv_status job_check_live(const gkv_job_info *job, fault *err)
{
    if (job_is_live(job))
        return GKV_OK;
    return fault_set(err, GKV_E_NOT_FOUND, "job '%s' has no live run", job->name);
}
