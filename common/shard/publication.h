/* A publication on one shard: the edition of its newest version, and a draft of the next.
 *
 * A publisher fills a draft on every shard and seals it, on the home last, which commits it. The
 * others cannot know of that, so they keep both editions until a publisher tells them. */
#pragma once

#include "shard/edition.h"

struct job;
struct peer;

/* A job's publications. */
typedef struct shelf {
    press press;
    list all;       /* sorted by name */
    size_t stocked; /* those that have an edition */
} shelf;

typedef enum draft_state { DRAFT_OPEN, DRAFT_FILING, DRAFT_SEALED } draft_state;

/* The files that lead to an edition: one with all its pages, and one for each change since. */
typedef struct file_chain {
    uint64_t first_serial; /* 0 if this process has not written them */
    uint64_t length, changed_bytes;
} file_chain;

/* It is in memory while it has an edition or a subscriber. */
typedef struct publication {
    struct job *job;
    list link;
    uint64_t id;
    seat seat; /* where its editions belong */
    uint64_t last_serial;
    edition *current, *draft;
    file_chain current_files, draft_files;
    draft_state state;
    const struct peer *drafter; /* whose loss ends an open draft */
    list subscribers;           /* the peers that have looked at it */
    char name[];
} publication;

void shelf_init(struct job *j);
void shelf_clear(struct job *j); /* in memory only */

/* Finds it or makes it. The caller gives it an edition or a subscriber, or else tidies it. */
gkv_status publication_obtain(struct job *j, const char *name, publication **out, fault *err);
publication *publication_find(const struct job *j, uint64_t id);
void publication_tidy(publication *p); /* frees it if nothing needs it */

static inline bool publication_is_stocked(const publication *p)
{
    return p->current || p->draft;
}

static inline bool publication_at_home(const publication *p)
{
    return is_publication_home(p->id, &p->seat);
}

/* Begins an edition, in place of any draft. The version before it is `info->base`. */
gkv_status publication_draft(publication *p, const edition_info *info, seat at, fault *err);
void publication_drop_draft(publication *p);

/* The draft is whole, and at the home it is committed thereby. */
void publication_seal(publication *p);

/* Makes the draft the current edition, if it is sealed and has that serial. */
void publication_promote(publication *p, uint64_t serial);

void publication_clear(publication *p);
