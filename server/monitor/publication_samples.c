#include "server/monitor/publication_samples.h"

#include <stdlib.h>
#include <string.h>

typedef struct sampling {
    list *all;
    publication_sample *last;
    bool failed;
} sampling;

static void add_publication(void *arg, const char *job, const char *name,
                            const edition_info *newest)
{
    sampling *s = arg;
    publication_sample *p = s->last = malloc(sizeof *p);
    if (p) {
        *p = (publication_sample){.job = strdup(job), .name = strdup(name), .newest = *newest};
        list_init(&p->followers);
        list_append(s->all, &p->link);
    }
    s->failed |= !p || !p->job || !p->name;
}

static void add_follower(void *arg, const follower_view *follower)
{
    sampling *s = arg;
    follower_sample *f = s->last ? malloc(sizeof *f) : NULL;
    if (f) {
        uint64_t newest = s->last->newest.version;
        *f = (follower_sample){.name = strdup(follower->name),
                               .address = strdup(follower->address),
                               .versions_behind = newest - min_u64(follower->version, newest)};
        list_append(&s->last->followers, &f->link);
    }
    s->failed |= !f || !f->name || !f->address;
}

bool publication_samples_add(list *all, const shard *s)
{
    sampling own = {all};
    shard_each_publication(s, &(publication_visitor){add_publication, add_follower, &own});
    return !own.failed;
}

void publication_samples_fini(list *all)
{
    LIST_EACH (publication_sample, p, all, link) {
        LIST_EACH (follower_sample, f, &p->followers, link) {
            free(f->name);
            free(f->address);
            free(f);
        }
        free(p->job);
        free(p->name);
        free(p);
    }
}
