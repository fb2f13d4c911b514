#include "server/publication_metrics.h"

#include <inttypes.h>

enum { VERSION, COMMIT_TIME, BYTES, LAG };

static const struct {
    const char *name, *help;
} families[PUBLICATION_FAMILIES] = {
    [VERSION] = {"gradkv_publication_version", "The newest version."},
    [COMMIT_TIME] = {"gradkv_publication_time_seconds", "When it was committed, in Unix time."},
    [BYTES] = {"gradkv_publication_bytes", "The size of its tensors, on all servers."},
    [LAG] = {"gradkv_follower_versions_behind", "How many versions a follower lacks."},
};

typedef struct visit {
    publication_metrics *metrics;
    const char *job, *name;
    uint64_t version;
} visit;

static void put_plain(writer *w, const char *text)
{
    put_bytes(w, text, strlen(text));
}

static void put_label(writer *w, const char *lead, const char *value)
{
    put_plain(w, lead);
    put_u8(w, '"');
    for (const char *c = value; *c; c++) {
        if (strchr("\\\"\n", *c))
            put_u8(w, '\\');
        put_u8(w, *c == '\n' ? 'n' : (uint8_t)*c);
    }
    put_u8(w, '"');
}

static void put_line(const visit *v, int family, const follower_view *follower, uint64_t value)
{
    writer *w = &v->metrics->lines[family];
    put_plain(w, families[family].name);
    put_label(w, "{job_name=", v->job);
    put_label(w, ",publication=", v->name);
    if (follower) {
        put_label(w, ",follower=", follower->name);
        put_label(w, ",address=", follower->address);
    }
    char end[32];
    snprintf(end, sizeof end, "} %" PRIu64 "\n", value);
    put_plain(w, end);
}

static void add_publication(void *arg, const char *job, const char *name,
                            const edition_info *newest)
{
    visit *v = arg;
    *v = (visit){v->metrics, job, name, newest->version};
    put_line(v, VERSION, NULL, newest->version);
    put_line(v, COMMIT_TIME, NULL, newest->time_s);
    put_line(v, BYTES, NULL, newest->tensor_bytes);
}

static void add_follower(void *arg, const follower_view *follower)
{
    const visit *v = arg;
    put_line(v, LAG, follower, v->version - min_u64(follower->version, v->version));
}

bool publication_metrics_add(publication_metrics *m, const shard *s)
{
    shard_each_publication(s, &(publication_visitor){add_publication, add_follower, &(visit){m}});
    bool failed = false;
    for (size_t i = 0; i < PUBLICATION_FAMILIES; i++)
        failed |= m->lines[i].failed;
    return !failed;
}

void publication_metrics_write(const publication_metrics *m, FILE *out)
{
    for (size_t i = 0; i < PUBLICATION_FAMILIES; i++) {
        fprintf(out, "# HELP %s %s\n# TYPE %s gauge\n", families[i].name, families[i].help,
                families[i].name);
        if (m->lines[i].len > 0)
            fwrite(m->lines[i].data, 1, m->lines[i].len, out);
    }
}

void publication_metrics_fini(publication_metrics *m)
{
    for (size_t i = 0; i < PUBLICATION_FAMILIES; i++)
        writer_fini(&m->lines[i]);
}
