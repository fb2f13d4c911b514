#include "store/startup.h"

#include "store/blocks.h"
#include "store/directory.h"
#include "store/snapshot_file.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef struct search {
    stored_job job;
    char name[GKV_MAX_JOB_BYTES + 1];
    fault unreadable; /* the last file that could not be read, as opposed to being damaged */
} search;

/* Only the files know the job's name, and any that is sound will do. */
static void ask_file(search *s, path file)
{
    fault why;
    gkv_status status =
        s->job.name ? GKV_OK : snapshot_file_identify(file.text, s->name, &s->job.seat, &why);
    if (status == GKV_OK)
        s->job.name = s->name;
    else if (status != GKV_E_DATA)
        s->unreadable = why;
}

static gkv_status ask_generation(search *s, path directory, fault *err)
{
    survey found;
    TRY(survey_directory(directory.text, &found, err));
    bool exists;
    for (seat at = {found.writers.server, found.writers.servers, 0, found.writers.lanes};
         !s->job.name && at.lane < at.lanes; at.lane++) {
        TRY(path_exists(file_path(directory.text, at), &exists, err));
        if (exists)
            ask_file(s, file_path(directory.text, at));
    }
    return GKV_OK;
}

/* This is only for reports, so it may fail. */
static uint64_t confirmed_s(path directory)
{
    survey found;
    fault ignored;
    bool whole = survey_directory(directory.text, &found, &ignored) == GKV_OK &&
                 found.holding.complete && found.holding.confirmed;
    return whole ? found.holding.written_s : 0;
}

static gkv_status ask_checkpoint(void *arg, const char *directory, const char *name, fault *err)
{
    search *s = arg;
    generation g;
    if (!generation_parse(name, &g))
        return GKV_OK;
    path checkpoint = path_join(directory, "%s", name);
    s->job.has_checkpoints = true;
    s->job.checkpoint_s = max_u64(s->job.checkpoint_s, confirmed_s(checkpoint));
    return s->job.name ? GKV_OK : ask_generation(s, checkpoint, err);
}

static gkv_status look_at_job(const char *directory, search *s, fault *err)
{
    TRY(path_exists(path_join(directory, SAVE_NAME), &s->job.has_save, err));
    TRY(path_exists(path_join(directory, MARK_NAME), &s->job.has_mark, err));
    if (s->job.has_save)
        TRY(ask_generation(s, path_join(directory, SAVE_NAME), err));
    TRY(each_entry(directory, ask_checkpoint, s, err));
    if (s->job.has_mark)
        ask_file(s, path_join(directory, MARK_NAME));
    return s->job.name || s->unreadable.status == GKV_OK ? GKV_OK : (*err = s->unreadable).status;
}

static gkv_status set_save_aside(const char *directory, bool damaged, fault *err)
{
    path aside = path_join(directory, damaged ? SAVE_NAME ".damaged" : SAVE_NAME ".used");
    TRY(move_directory(path_join(directory, SAVE_NAME), aside, err));
    if (!damaged)
        TRY(remove_directory(aside.text, err));
    rmdir(directory); /* if that was all */
    return GKV_OK;
}

typedef struct tour {
    const store *store;
    const logger *log;
    job_visitor visit;
    void *arg;
} tour;

static gkv_status visit_job(void *arg, const char *root, const char *name, fault *err)
{
    const tour *t = arg;
    path directory = path_join(root, "%s", name);
    search s = {0};
    if (!ends_in_hash(name, '-')) /* such as lost+found, which may not even be readable */
        return GKV_OK;
    TRY(look_at_job(directory.text, &s, err));
    if (s.job.name && strcmp(job_path(t->store, s.name).text, directory.text) == 0)
        return t->visit(t->arg, &s.job, err);
    if (!s.job.has_save)
        return GKV_OK;
    log_error(t->log, "the save in %s is set aside: no sound file there names that job",
              directory.text);
    return set_save_aside(directory.text, true, err);
}

gkv_status store_each_job(const store *s, const logger *log, job_visitor visit, void *arg,
                          fault *err)
{
    return each_entry(s->root, visit_job, &(tour){s, log, visit, arg}, err);
}

gkv_status store_discard_save(const store *s, const char *job, bool damaged, fault *err)
{
    return set_save_aside(job_path(s, job).text, damaged, err);
}
