#include "client/cli/observer.h"

#include "base/text.h"
#include "client/cli/invocation.h"
#include "client/cli/must.h"
#include "client/cli/terminal.h"

#include <string.h>

#define DEFAULT_SERVERS "127.0.0.1:7411"
#define JOBS_IN_A_MESSAGE 8

static const char *setting(const invocation *call, const char *name, const char *variable)
{
    const char *value = invocation_option(call, name);
    if (!value)
        value = getenv(variable);
    return value && *value ? value : NULL;
}

const char *observer_named_job(const invocation *call)
{
    return setting(call, "job", "GRADKV_JOB");
}

const char *observer_named_checkpoint(const invocation *call)
{
    return setting(call, "checkpoint", "GRADKV_CHECKPOINT");
}

const char *observer_servers(const invocation *call)
{
    const char *servers = setting(call, "servers", "GRADKV_SERVERS");
    return servers ? servers : DEFAULT_SERVERS;
}

static gkv_status connect_to(const invocation *call, const char *job, const char *servers,
                             const char *checkpoint, gkv **kv, fault *err)
{
    char *given = must(invocation_options_text(call, "mode=ps"));
    writer options = {0};
    put_bytes(&options, given, strlen(given));
    put_assignment(&options, "role", "observer");
    put_assignment(&options, "reconnect", "false"); /* a command's calls must all see one job */
    put_assignment(&options, "servers", servers ? servers : observer_servers(call));
    if (job)
        put_assignment(&options, "job", job);
    if (checkpoint)
        put_assignment(&options, "checkpoint", checkpoint);
    put_u8(&options, '\0');
    gkv_status status = gkv_open(kv, must(options.failed ? NULL : options.data));
    writer_fini(&options);
    free(given);
    return library(status, err);
}

gkv_status observer_connect(const invocation *call, const char *job, const char *servers, gkv **kv,
                            fault *err)
{
    return connect_to(call, job, servers, NULL, kv, err);
}

static void close_connection(void *kv)
{
    gkv_close(kv);
}

static void free_list(void *list)
{
    gkv_list_free(list);
}

gkv_status observe_servers(invocation *call, gkv **kv, fault *err)
{
    TRY(observer_connect(call, NULL, NULL, kv, err));
    invocation_own(call, *kv, close_connection);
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
    *jobs = invocation_own(call, list, free_list);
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

static gkv_status observe(invocation *call, const char *job, const char *servers,
                          const char *checkpoint, gkv **kv, fault *err)
{
    TRY(connect_to(call, job, servers, checkpoint, kv, err));
    invocation_own(call, *kv, close_connection);
    if (*gkv_job(*kv))
        return GKV_OK;
    const gkv_list *jobs;
    TRY(observer_list_jobs(call, *kv, &jobs, err));
    if (gkv_list_count(jobs) == 0)
        return fault_set(err, GKV_E_NOT_FOUND, "there is no job on %s, and no --job was given",
                         servers ? servers : observer_servers(call));
    return fault_set(err, GKV_E_INVALID, "say which job, with --job: the servers have %s",
                     name_jobs(jobs).text);
}

gkv_status observe_named_job(invocation *call, const char *job, const char *servers, gkv **kv,
                             fault *err)
{
    return observe(call, job, servers, NULL, kv, err);
}

gkv_status observe_checkpoint(invocation *call, const char *job, const char *id, gkv **kv,
                              fault *err)
{
    return observe(call, job, NULL, id, kv, err);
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

gkv_status observer_list_keys(invocation *call, gkv *kv, const char *glob, key_list *keys,
                              fault *err)
{
    /* A key's own name, such as "w[0]", beats the pattern that it looks like. */
    gkv_list *list;
    if (!glob || gkv_stat(kv, glob, false, &list) != GKV_OK) {
        const gkv_job_info *job;
        gkv_status status = library(gkv_keys(kv, glob, &list), err);
        if (status == GKV_E_NOT_FOUND)
            TRY(observer_describe_job(call, kv, &job, err));
        TRY(status);
    }
    invocation_own(call, list, free_list);
    *keys = (key_list){.count = gkv_list_count(list)};
    keys->at = invocation_own(call, NEW(const gkv_key_info *, keys->count), free);
    for (size_t i = 0; i < keys->count; i++) {
        keys->at[i] = gkv_list_key(list, i);
        keys->bytes += keys->at[i]->bytes;
    }
    return GKV_OK;
}

static int compare_name(const void *name, const void *key)
{
    return strcmp(name, (*(const gkv_key_info *const *)key)->name);
}

const gkv_key_info *key_list_find(const key_list *keys, const char *name)
{
    const gkv_key_info **found = bsearch(name, keys->at, keys->count, sizeof(void *), compare_name);
    return found ? *found : NULL;
}

gkv_status observer_describe_key(invocation *call, gkv *kv, const char *name, bool summarize,
                                 const gkv_key_info **key, fault *err)
{
    gkv_list *list;
    gkv_status status = library(gkv_stat(kv, name, summarize, &list), err);
    if (status == GKV_OK)
        *key = gkv_list_key(invocation_own(call, list, free_list), 0);
    if (status != GKV_E_NOT_FOUND)
        return status;

    key_list keys;
    TRY(observer_list_keys(call, kv, NULL, &keys, err));
    const char *nearest = NULL;
    size_t least = min_u64(strlen(name) / 3 + 1, 4);
    for (size_t i = 0; i < keys.count; i++) {
        size_t distance = text_distance(name, keys.at[i]->name);
        if (distance > 0 && distance < least) {
            least = distance;
            nearest = keys.at[i]->name;
        }
    }
    if (nearest)
        return fault_set(err, status, "job '%s' has no key '%s': did you mean '%s'?", gkv_job(kv),
                         name, nearest);
    return fault_set(err, status, "job '%s' has no key '%s'", gkv_job(kv), name);
}

static bool job_is_live(const gkv_job_info *job)
{
    return strcmp(job->state, "running") == 0 || strcmp(job->state, "gathering") == 0;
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
