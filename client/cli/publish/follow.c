#include "base/clock.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/output/progress.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/publish/hook.h"
#include "client/cli/publish/install.h"
#include "client/cli/support/must.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define RETRY_NS 500000000
#define QUIET_S 1.0 /* a longer wait for the first version gets a notice */
#define MOST_SHOWN_NOTE_BYTES 200

typedef struct settings {
    bool once;
    char *exec;
    uint64_t wait_us;
} settings;

static const flag flags[] = {
    {0, NULL, {"once", OPTION_BOOL, offsetof(settings, once), NULL, "exit after one version"}},
    {'e',
     "COMMAND",
     {"exec", OPTION_TEXT, offsetof(settings, exec), NULL, "run it in a shell after each version"}},
    {'w',
     "TIME",
     {"wait", OPTION_TIME, offsetof(settings, wait_us), NULL,
      "fail if the next version takes longer to come", 0.001, 1e7}},
};

typedef struct following {
    invocation *call;
    const settings *settings;
    const char *name;
    gkv *kv;
    gkv_follower *follower;
    mirror mirror;
    progress bar;
    uint64_t since_us; /* when the wait for the next version began */
} following;

static double patience_s(const following *f)
{
    uint64_t wait_us = f->settings->wait_us, waited_us = clock_now_us() - f->since_us;
    return wait_us ? (double)(wait_us - min_u64(waited_us, wait_us)) / 1e6 : GKV_FOREVER;
}

/* With no --job it takes the servers' only one, and fails with GKV_E_NOT_FOUND if they have none.
 */
static gkv_status try_to_connect(following *f, fault *err)
{
    gkv *kv;
    TRY(observer_connect(f->call, NULL, NULL, &kv, err));
    gkv_status status = observer_check_job(f->call, kv, NULL, err);
    if (status == GKV_OK)
        f->kv = observer_own(f->call, kv);
    else
        gkv_close(kv);
    return status;
}

static gkv_status connect_patiently(following *f, fault *err)
{
    for (gkv_status told = GKV_OK;;) {
        gkv_status status = try_to_connect(f, err);
        bool may_pass = status == GKV_E_NOT_FOUND || (observer_is_cut_off(status) &&
                                                      (!f->settings->once || f->settings->wait_us));
        if (!may_pass || patience_s(f) == 0)
            return status;
        if (status != told)
            notice("waiting: %s", err->message);
        told = status;
        nanosleep(&(struct timespec){.tv_nsec = RETRY_NS}, NULL);
    }
}

static void show_progress(void *arg, uint64_t done_bytes, uint64_t all_bytes)
{
    progress *bar = arg;
    if (all_bytes != bar->total_bytes || done_bytes < bar->done_bytes) {
        progress_end(bar);
        *bar = progress_start("fetching", all_bytes);
    }
    progress_add(bar, done_bytes - bar->done_bytes);
}

static gkv_status fetch(following *f, bool is_first, const gkv_fetched **version, fault *err)
{
    gkv_status status = GKV_E_PENDING;
    f->bar = (progress){0};
    if (is_first) {
        double quiet_s = f->settings->wait_us ? fmin(QUIET_S, patience_s(f)) : QUIET_S;
        status = gkv_follower_fetch(f->follower, quiet_s, version);
        if (status == GKV_E_PENDING && patience_s(f) != 0)
            notice("waiting for '%s' to be published in job '%s'", f->name, gkv_job(f->kv));
    }
    if (status == GKV_E_PENDING)
        status = gkv_follower_fetch(f->follower, patience_s(f), version);
    progress_end(&f->bar);
    if (status == GKV_E_PENDING)
        return fault_set(err, GKV_E_TIMEOUT, "no %sversion of '%s' came within %s (--wait)",
                         is_first ? "" : "newer ", f->name,
                         text_duration(f->settings->wait_us).text);
    return library(status, err);
}

/* Its text, which ends at a zero byte. The caller frees it. */
static char *note_text(const gkv_fetched *version, size_t most_bytes)
{
    size_t len = min_u64(version->note_bytes, most_bytes);
    return must(strndup(len ? version->note : "", len));
}

static gkv_status report(const following *f, const gkv_fetched *version, installed done, fault *err)
{
    char *note = note_text(version, f->call->json ? MOST_NOTE_BYTES : MOST_SHOWN_NOTE_BYTES);
    if (f->call->json)
        json_print_line(
            must(json_pack("{s:o, s:o, s:o, s:o, s:o, s:o, s:o, s:o}", "job",
                           json_of_text(gkv_job(f->kv)), "name", json_of_text(f->name), "version",
                           json_of_count(version->version), "tensors", json_of_count(done.tensors),
                           "files", json_of_count(done.files), "bytes", json_of_count(done.bytes),
                           "note", json_of_text(note), "folder", json_of_text(f->mirror.path))));
    else
        say(stdout, TONE_PLAIN, "version %" PRIu64 " of '%s' is in %s: %s and %s (%s)%s%s",
            version->version, f->name, f->call->operands[1],
            spell_count(done.tensors, "tensor").text, spell_count(done.files, "file").text,
            text_size(done.bytes).text, *note ? ", note: " : "", note);
    free(note);
    return fflush(stdout) == 0 ? GKV_OK : fault_errno(err, "cannot write to standard output");
}

/* A server that could not reload one version may well take the next. */
static gkv_status run_hook(const following *f, const gkv_fetched *version, fault *err)
{
    const settings *s = f->settings;
    if (!s->exec || hook_run(s->exec, f->name, version, &f->mirror, err) == GKV_OK)
        return GKV_OK;
    gkv_status status = fault_prefix(err, "version %" PRIu64, version->version);
    if (s->once)
        return status;
    notice("%s", err->message);
    return GKV_OK;
}

static gkv_status follow(following *f, fault *err)
{
    TRY(mirror_init(&f->mirror, f->call->operands[1], err));
    TRY(install_check(&f->mirror, err));
    TRY(connect_patiently(f, err));
    TRY(library(gkv_follow(f->kv, f->name, NULL, 0, 0, &f->follower), err));
    gkv_follower_on_progress(f->follower, show_progress, &f->bar);
    for (bool is_first = true; is_first || !f->settings->once; is_first = false) {
        const gkv_fetched *version;
        installed done;
        TRY(fetch(f, is_first, &version, err));
        TRY(install_version(&f->mirror, f->follower, version, &done, err));
        TRY(report(f, version, done, err));
        TRY(run_hook(f, version, err));
        f->since_us = clock_now_us();
    }
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    following f = {call, call->settings, call->operands[0], .since_us = clock_now_us()};
    gkv_status status = follow(&f, err);
    gkv_follower_free(f.follower);
    mirror_fini(&f.mirror);
    return status;
}

const command command_follow = {
    .name = "follow",
    .operands = "NAME DIR",
    .summary = "keep a model's folder at the newest version of a publication",
    .help = "DIR gets model.safetensors and the published files, all in one step, and keeps\n"
            "your own. It waits for the first version, and outlasts restarts of the servers.\n"
            "COMMAND finds GRADKV_PUBLICATION, GRADKV_VERSION, GRADKV_FOLDER, GRADKV_NOTE and\n"
            "GRADKV_NOTE_FILE in its environment, and the folder stays as it is meanwhile.\n"
            "\n"
            "  gradkv follow --job rl policy /srv/policy --exec ./reload.sh",
    .min_operands = 2,
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};
