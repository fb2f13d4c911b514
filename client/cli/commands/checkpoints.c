#include "client/cli/jobs/observer.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <time.h>

typedef struct settings {
    bool verify;
} settings;

static const flag flags[] = {
    {0,
     NULL,
     {"verify", OPTION_BOOL, offsetof(settings, verify), NULL, "have the servers read every byte"}},
};

static short_text spell_time(int64_t time_s)
{
    short_text out = {"unknown"};
    struct tm local;
    if (time_s > 0 && localtime_r(&(time_t){time_s}, &local))
        strftime(out.text, sizeof out.text, "%F %T", &local);
    return out;
}

static void print_table(const gkv_list *list, bool verified)
{
    static const char *const headings[] = {"CHECKPOINT", "WRITTEN", ">SIZE", "STATE", NULL};
    table t = table_start(headings);
    const gkv_checkpoint_info *c;
    for (size_t i = 0; (c = gkv_list_checkpoint(list, i)); i++) {
        table_add(&t, "%s", c->id);
        table_add(&t, "%s", spell_time(c->time_s).text);
        table_add(&t, "%s", text_size(c->bytes).text);
        table_add(&t, "%s", *c->problem ? c->problem : verified ? "verified" : "whole");
        table_tone(&t, c->damaged ? TONE_BAD : *c->problem ? TONE_WARNING : TONE_GOOD);
    }
    table_finish(&t, stdout, 0);
}

static void print_json(const gkv_list *list)
{
    json_t *all = must(json_array());
    const gkv_checkpoint_info *c;
    for (size_t i = 0; (c = gkv_list_checkpoint(list, i)); i++)
        json_array_append_new(
            all, must(json_pack("{s:s, s:I, s:o, s:o, s:b}", "id", c->id, "time_s",
                                (json_int_t)c->time_s, "bytes", json_of_count(c->bytes), "problem",
                                json_of_text_or_null(c->problem), "damaged", c->damaged)));
    json_print(all);
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    gkv *kv;
    const gkv_job_info *job;
    gkv_list *list;
    TRY(observe_checkpoint(call, NULL, "", &kv, err));
    TRY(observer_describe_job(call, kv, &job, err));
    TRY(library(gkv_checkpoints(kv, s->verify, &list), err));
    if (call->json)
        print_json(list);
    else if (gkv_list_count(list) == 0)
        notice("job '%s' has no checkpoint", job->name);
    else
        print_table(list, s->verify);
    for (size_t i = 0; i < gkv_list_count(list); i++)
        if (gkv_list_checkpoint(list, i)->damaged)
            call->exit_status = EXIT_FAILURE;
    gkv_list_free(list);
    return GKV_OK;
}

const command command_checkpoints = {
    .name = "checkpoints",
    .summary = "list or verify a job's checkpoints",
    .help = "The newest comes first. The exit status is 1 if any is damaged. One that is still\n"
            "being written, or that a crash cut short, is listed and does not count as damaged.\n"
            "Commands that read keys read those of a checkpoint with -o checkpoint=ID.\n"
            "\n"
            "  gradkv checkpoints --job demo --verify\n"
            "  gradkv export --job demo -o checkpoint=latest model.safetensors",
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};
