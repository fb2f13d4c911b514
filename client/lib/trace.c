#include "client/lib/trace.h"

#include "base/clock.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

struct tracer {
    FILE *file;
    int rank;
    uint64_t origin_us; /* traces are in the calendar's time, so that those of ranks line up */
};

static void name_file(char *out, size_t out_bytes, const char *path, int rank, int size)
{
    const char *mark = strstr(path, "%r"), *dot = strrchr(path, '.');
    if (mark) {
        snprintf(out, out_bytes, "%.*s%d%s", (int)(mark - path), path, rank, mark + 2);
    } else if (size > 1) {
        dot = dot && dot != path && !strchr(dot, '/') ? dot : path + strlen(path);
        snprintf(out, out_bytes, "%.*s.%d%s", (int)(dot - path), path, rank, dot);
    } else {
        snprintf(out, out_bytes, "%s", path);
    }
}

gkv_status tracer_new(tracer **out, const char *path, int rank, int size, fault *err)
{
    char name[PATH_MAX + 16];
    name_file(name, sizeof name, path, rank, size);
    tracer *t = calloc(1, sizeof *t);
    if (!t)
        return fault_no_memory(err);
    *t = (tracer){fopen(name, "we"), rank, clock_read_us(CLOCK_REALTIME) - clock_now_us()};
    if (!t->file) {
        gkv_status status = fault_errno(err, "cannot write the trace %s", name);
        free(t);
        return status;
    }
    fprintf(t->file,
            "[{\"name\":\"process_name\",\"ph\":\"M\",\"pid\":%d,\"args\":{\"name\":\"rank %d\"}}",
            rank, rank);
    fflush(t->file);
    *out = t;
    return GKV_OK;
}

void tracer_free(tracer *t)
{
    if (!t)
        return;
    fputs("]\n", t->file);
    fclose(t->file);
    free(t);
}

static void put_json_text(FILE *file, const char *text)
{
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < 0x20 || *c == '"' || *c == '\\')
            fprintf(file, "\\u%04x", *c);
        else
            fputc(*c, file);
    }
}

static void begin_metadata(const tracer *t, const char *name)
{
    fprintf(t->file, ",\n{\"name\":\"%s\",\"ph\":\"M\",\"pid\":%d,\"args\":{", name, t->rank);
}

void tracer_add_group(tracer *t, const int *ranks, int count)
{
    if (count == 0)
        return;
    begin_metadata(t, "process_labels");
    fputs("\"labels\":\"host of ranks", t->file);
    for (int i = 0; i < count; i++)
        fprintf(t->file, " %d", ranks[i]);
    fputs("\"}}", t->file);
    fflush(t->file);
}

void tracer_add_link(tracer *t, const char *to, const char *transport, const char *why)
{
    begin_metadata(t, "link");
    fputs("\"to\":\"", t->file);
    put_json_text(t->file, to);
    fprintf(t->file, "\",\"transport\":\"%s\",\"why\":\"", transport);
    put_json_text(t->file, why);
    fputs("\"}}", t->file);
    fflush(t->file);
}

/* Requests overlap, so they are "async" events, which nest by their id. */
static void begin_event(const tracer *t, const request *r, char phase, uint64_t at_us)
{
    fprintf(t->file,
            ",\n{\"cat\":\"gradkv\",\"ph\":\"%c\",\"id\":\"%d.%" PRIu64 "\",\"pid\":%d,\"tid\":0,"
            "\"ts\":%" PRIu64 ",\"name\":\"",
            phase, t->rank, r->serial, t->rank, t->origin_us + at_us);
}

static void put_request(const tracer *t, const request *r, char phase, uint64_t at_us)
{
    uint64_t bytes = 0;
    for (const op *o = r->ops; o < r->ops + r->count; o++) {
        const gkv_tensor *tensor = o->args.in.dtype ? &o->args.in : &o->args.out;
        bytes += tensor->len * dtype_size(tensor->dtype);
    }
    begin_event(t, r, phase, at_us);
    fprintf(t->file, "%s%s", op_verb(r->ops), *r->ops->args.key ? " " : "");
    put_json_text(t->file, r->ops->args.key);
    fprintf(t->file, "\",\"args\":{\"operations\":%zu,\"bytes\":%" PRIu64 ",\"status\":\"%s\"}}",
            r->count, bytes, gkv_status_name(r->error.status));
}

static void put_phase(const tracer *t, const request *r, const char *name, uint64_t from_us,
                      uint64_t to_us)
{
    begin_event(t, r, 'b', from_us);
    fprintf(t->file, "%s\"}", name);
    begin_event(t, r, 'e', to_us);
    fprintf(t->file, "%s\"}", name);
}

void tracer_add(tracer *t, const request *r, uint64_t now_us)
{
    if (r->count == 0 || r->ops->kind >= OP_SETTLE)
        return;
    put_request(t, r, 'b', r->submitted_us);
    if (r->first_sent_us) {
        put_phase(t, r, "queued", r->submitted_us, r->first_sent_us);
        put_phase(t, r, "sending", r->first_sent_us, r->last_sent_us);
    }
    put_phase(t, r, "waiting", max_u64(r->submitted_us, r->last_sent_us), now_us);
    put_request(t, r, 'e', now_us);
    /* So that a crash loses nothing, and the child of a fork has nothing to write again. */
    fflush(t->file);
}
