/* A slot: what a job stores at one position of its list of servers, as far as one lane holds it.
 *
 * It knows no peers, frames or rounds. Anyone may read it, and only slot_apply() writes. */
#pragma once

#include "base/map.h"
#include "slot/account.h"
#include "slot/change.h"
#include "slot/watch.h"

typedef struct slot {
    scratch *tools;
    account *memory;
    slot_tap tap;

    seat seat;
    history history;
    map by_id;
    list parts; /* oldest first */
    slot_totals totals;
    journal_memory journals;
} slot;

void slot_init(slot *s, scratch *tools, account *memory, slot_tap tap);
void slot_fini(slot *s);

static inline const stored *slot_find(const slot *s, uint64_t id)
{
    return map_get(&s->by_id, id);
}

/* Fails, with nothing changed, for options that do not suit the part or for the memory limit. Past
 * those checks only malloc() can fail, and a part that it leaves half written is torn. */
gkv_status slot_apply(slot *s, const change *c, fault *err);

/* Rows are reserved for a whole operation, ahead of the changes that write them. */
gkv_status slot_reserve_rows(slot *s, const stored *p, row_counts more, fault *err);

/* Gives a table a journal of that id, if it has none and there is room; and takes all journals away
 * if their memory is needed. Neither alters anything that is stored. */
void slot_keep_journal(slot *s, const stored *p, uint64_t id);
void slot_give_way(slot *s);
