#include "base/clock.h"
#include "client/cli/jobs/job_report.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/jobs/roll_call.h"
#include "client/cli/output/screen.h"
#include "client/cli/output/table.h"
#include "client/cli/support/must.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define MOST_WAITS 3
#define FEWEST_RANKS 4
#define RECALL_US 10000000 /* how often servers that are away are asked again */

typedef struct settings {
    uint64_t interval_us;
    int64_t count;
} settings;

static const flag flags[] = {
    {'d',
     "TIME",
     {"interval", OPTION_TIME, offsetof(settings, interval_us), "1s", "between samples", 0.05,
      3600}},
    {'n',
     "N",
     {"count", OPTION_INT, offsetof(settings, count), NULL, "stop after N samples", 1, INFINITY}},
};

typedef struct sample {
    gkv_list *jobs;
    uint64_t at_us;
} sample;

typedef struct watch {
    const invocation *call;
    roll_call present; /* has no connection while all servers are away */
    uint64_t connected_us;
    sample now, before;
} watch;

/* Per second since the previous sample; NaN when the job was not in it. */
typedef struct rates {
    double rounds, bytes_in, bytes_out;
} rates;

static gkv_status reconnect(watch *w, fault *err)
{
    size_t were_absent = w->present.absent;
    gkv_close(w->present.kv);
    TRY(roll_call_connect(w->call, &w->present, err));
    w->connected_us = clock_now_us();
    if (w->present.absent != were_absent) { /* the sums of other servers give no rates */
        gkv_list_free(w->before.jobs);
        w->before.jobs = NULL;
    }
    return GKV_OK;
}

static gkv_status take_sample(watch *w, fault *err)
{
    gkv_list_free(w->before.jobs);
    w->before = w->now;
    w->now = (sample){0};
    bool recalls = w->present.absent > 0 && clock_now_us() - w->connected_us >= RECALL_US;
    if (!w->present.kv || recalls || gkv_jobs(w->present.kv, &w->now.jobs) != GKV_OK) {
        TRY(reconnect(w, err));
        TRY(library(gkv_jobs(w->present.kv, &w->now.jobs), err));
    }
    w->now.at_us = clock_now_us();
    return GKV_OK;
}

/* Steps through the jobs that the user asked for. */
static const gkv_job_info *next_job(const watch *w, size_t *index)
{
    const char *wanted = observer_named_job(w->call);
    const gkv_job_info *job = gkv_list_job(w->now.jobs, (*index)++);
    while (job && wanted && strcmp(job->name, wanted) != 0)
        job = gkv_list_job(w->now.jobs, (*index)++);
    return job;
}

static rates measure(const watch *w, const gkv_job_info *job)
{
    double seconds = (double)(w->now.at_us - w->before.at_us) / 1e6;
    const gkv_job_info *old;
    for (size_t i = 0; w->before.jobs && (old = gkv_list_job(w->before.jobs, i)); i++) {
        bool counted_on = old->rounds <= job->rounds && old->bytes_in <= job->bytes_in &&
                          old->bytes_out <= job->bytes_out;
        if (counted_on && strcmp(old->name, job->name) == 0)
            return (rates){(double)(job->rounds - old->rounds) / seconds,
                           (double)(job->bytes_in - old->bytes_in) / seconds,
                           (double)(job->bytes_out - old->bytes_out) / seconds};
    }
    return (rates){NAN, NAN, NAN};
}

static void print_json(const watch *w)
{
    json_t *list = must(json_array());
    const gkv_job_info *job;
    for (size_t i = 0; (job = next_job(w, &i));) {
        rates per_s = measure(w, job);
        json_t *entry = job_to_json(job, true);
        json_object_set_new(entry, "rounds_per_s", json_of_real(per_s.rounds));
        json_object_set_new(entry, "bytes_in_per_s", json_of_real(per_s.bytes_in));
        json_object_set_new(entry, "bytes_out_per_s", json_of_real(per_s.bytes_out));
        json_array_append_new(list, entry);
    }
    json_print_line(list);
}

static void add_job(table *t, const gkv_job_info *job, rates per_s)
{
    table_add(t, "%s", job->name);
    table_add(t, "%s", job->state);
    table_tone(t, job_tone(job));
    table_add(t, "%d", job->size);
    table_add(t, "%" PRIu64, job->keys);
    table_add(t, "%s", text_size(job->memory_bytes).text);
    if (isnan(per_s.rounds)) {
        for (int column = 0; column < 3; column++)
            table_add(t, "-");
        return;
    }
    table_add(t, "%.*f", per_s.rounds < 100, per_s.rounds);
    table_add(t, "%s/s", text_size((uint64_t)per_s.bytes_in).text);
    table_add(t, "%s/s", text_size((uint64_t)per_s.bytes_out).text);
}

static void print_jobs(const watch *w, FILE *out, size_t rows)
{
    static const char *const headings[] = {"JOB",       "STATE", ">RANKS", ">KEYS", ">MEMORY",
                                           ">ROUNDS/S", ">IN",   ">OUT",   NULL};
    roll_call_print(&w->present, out, "");
    table t = table_start(headings);
    size_t listed = 0, detailed = 0;
    const gkv_job_info *job;
    for (size_t i = 0; (job = next_job(w, &i)); listed++) {
        add_job(&t, job, measure(w, job));
        detailed += job_tone(job) != TONE_PLAIN;
    }
    table_finish(&t, out, 0);
    if (listed == 0)
        say(out, TONE_PLAIN, "no job yet");

    /* The jobs that are not idle share the rows that are left. */
    size_t around_jobs = 3, around_ranks = MOST_WAITS + 6;
    size_t share = (rows - min_u64(rows, listed + around_jobs)) / max_u64(detailed, 1);
    for (size_t i = 0; (job = next_job(w, &i));) {
        if (job_tone(job) == TONE_PLAIN)
            continue;
        fputc('\n', out);
        say(out, TONE_HEADING, "%s", job->name);
        job_print_run(job, out, MOST_WAITS,
                      max_u64(share, around_ranks + FEWEST_RANKS) - around_ranks);
    }
}

static void print_title(const watch *w, FILE *out, const char *hint)
{
    char clock[16];
    struct tm local;
    strftime(clock, sizeof clock, "%T", localtime_r(&(time_t){time(NULL)}, &local));
    say(out, TONE_PLAIN, "%s  %s%s", clock, observer_servers(w->call), hint);
    fputc('\n', out);
}

/* On a screen, a server that goes away is news to show, and the watch goes on. */
static void show_on_screen(watch *w, const settings *s)
{
    screen display;
    screen_init(&display);
    fault trouble;
    gkv_status status = GKV_OK;
    for (;;) {
        FILE *frame = screen_begin(&display);
        print_title(w, frame, "  (q quits)");
        if (status == GKV_OK)
            print_jobs(w, frame, terminal_size(stdout).rows);
        else
            say(frame, TONE_BAD, "%s", trouble.message);
        screen_show(&display);
        if (!screen_wait(&display, s->interval_us))
            break;
        status = take_sample(w, &trouble);
    }
    screen_fini(&display);
}

static gkv_status show_in_turn(watch *w, const settings *s, fault *err)
{
    for (int64_t shown = 1;; shown++) {
        if (w->call->json) {
            roll_call_print(&w->present, stderr, "gradkv: ");
            print_json(w);
        } else {
            fputs(shown > 1 ? "\n" : "", stdout);
            print_title(w, stdout, "");
            print_jobs(w, stdout, SIZE_MAX);
        }
        if (fflush(stdout) != 0 || shown == s->count)
            return GKV_OK;
        struct timeval pause = timeval_from_us(s->interval_us);
        nanosleep(&(struct timespec){pause.tv_sec, pause.tv_usec * 1000}, NULL);
        TRY(take_sample(w, err));
    }
}

static gkv_status run(invocation *call, fault *err)
{
    const settings *s = call->settings;
    watch w = {.call = call};
    gkv_status status = take_sample(&w, err);
    if (status == GKV_OK && !call->json && !s->count && terminal_is_capable(stdout))
        show_on_screen(&w, s);
    else if (status == GKV_OK)
        status = show_in_turn(&w, s, err);
    gkv_list_free(w.now.jobs);
    gkv_list_free(w.before.jobs);
    gkv_close(w.present.kv);
    return status;
}

const command command_top = {
    .name = "top",
    .summary = "watch jobs live: rounds, traffic and waits",
    .help = "Fills the terminal until you press q. With --count, or into a pipe, it prints one\n"
            "sample after another; with --json, a line for each. Rates start with the second\n"
            "sample. ROUNDS/S is summed over a job's keys.",
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};
