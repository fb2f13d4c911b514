#include "client/lib/cluster/census.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/control/locate.h"

#include <stdlib.h>

static gkv_status note_job(census *c, const char *name, fault *err)
{
    for (size_t i = 0; i < c->job_count; i++)
        if (strcmp(c->jobs[i], name) == 0)
            return GKV_OK;
    void *jobs = realloc(c->jobs, (c->job_count + 1) * sizeof *c->jobs);
    if (!jobs)
        return fault_no_memory(err);
    c->jobs = jobs;
    text_copy(c->jobs[c->job_count++], sizeof *c->jobs, name);
    return GKV_OK;
}

static gkv_status ask_server(census *c, gkv *kv, const address *to, uint64_t patience_us,
                             fault *err)
{
    for (errand next = {ERRAND_LIST};;) {
        welcome answer;
        dial_config how = {.once = true, .deadline_us = clock_now_us() + patience_us};
        TRY(run_errand(kv, to, &next, how, &answer, err));
        if (!answer.map_bytes)
            return GKV_OK;
        for (reader page = {answer.map, answer.map_bytes}; page.len > 0;) {
            const char *name = get_text(&page, GKV_MAX_JOB_BYTES);
            if (page.failed || strcmp(name, next.job) <= 0)
                return fault_set(err, GKV_E_PROTOCOL, "%s gives a malformed list of jobs",
                                 address_format(to).text);
            TRY(note_job(c, name, err));
            text_copy(next.job, sizeof next.job, name);
        }
    }
}

/* One daemon would know them all, but only those of a job's own servers know it at once. */
gkv_status census_take(census *c, gkv *kv, uint64_t patience_us, fault *err)
{
    for (uint32_t i = 0; i < kv->settings.address_count; i++) {
        const address *to = &kv->settings.addresses[i];
        gkv_status status = ask_server(c, kv, to, patience_us, err);
        if (is_passing(status)) {
            c->absence = *err;
            continue;
        }
        TRY(status);
        address_text name = address_format(to);
        put_bytes(&c->present, name.text, strlen(name.text));
        put_u8(&c->present, ',');
    }
    if (c->present.failed)
        return fault_no_memory(err);
    if (c->present.len > 0)
        c->present.data[c->present.len - 1] = '\0';
    return GKV_OK;
}

void census_fini(census *c)
{
    free(c->jobs);
    writer_fini(&c->present);
}
