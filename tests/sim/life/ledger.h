/* What has been tried on a job and what was acknowledged, and so what it may hold.
 *
 * Every write has a stamp of its own, which is in each of its values. A call that changes the job
 * is entered twice. Before it, ledger_expect_*() adds what it may bring about. If it is
 * acknowledged, ledger_confirm_*() judges that, and strikes out what it has replaced. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef uint64_t stamps; /* a bit for each */

#define ABSENT ((stamps)1) /* the stamp of a key that is not there */

/* What is written as one. */
typedef enum item {
    ITEM_GROUP, /* several keys, in one batch */
    ITEM_SPARE, /* one key, which is also deleted */
    ITEM_COUNT,
} item;

/* What was seen in a job, or all that may be. */
typedef struct contents {
    stamps of[ITEM_COUNT];
    bool mixed; /* the group has, or may have, more than one stamp at once */
} contents;

/* What the library has warned of. */
typedef struct warnings {
    bool rolled_back, emptied;
} warnings;

typedef struct ledger {
    uint32_t last_stamp;
    contents live;
    contents saved;      /* in the newest checkpoint */
    contents ever_saved; /* in any */
    contents recent;     /* live, at any time since ledger_begin_watch() */
    stamps accepted;     /* those that a mix may have, which a run or a recovery has taken over */
    bool pieced; /* a run has added keys to the group, and no write of all has been acknowledged */

    bool has_checkpoint; /* one was acknowledged, and nothing has touched its files */
    bool files_harmed;   /* so that an older one may be the newest that is whole */

    /* What may have happened since the job was last put in order. */
    bool failed, damaged;
    uint32_t interrupted; /* a bit for each item */
    bool incomplete;      /* a replacement was not finished, */
    bool surely_incomplete;
    bool owed; /* after the last of these, a tool's write was acknowledged */
} ledger;

void ledger_init(ledger *l);
stamps ledger_new_stamp(ledger *l);

/* Mishaps. */
void ledger_note_failed_run(ledger *l);
void ledger_note_interruption(ledger *l, item what);
void ledger_note_crash(ledger *l);
void ledger_note_harmed_files(ledger *l);
void ledger_note_amnesia(ledger *l); /* no server may remember the job, even on its disk */

void ledger_expect_write(ledger *l, item what, stamps stamp, bool by_run);
void ledger_confirm_write(ledger *l, item what, stamps stamp);

/* An observer's write has been acknowledged. This goes ahead of the above. */
void ledger_confirm_admission(ledger *l, warnings told);

void ledger_expect_checkpoint(ledger *l);
void ledger_confirm_checkpoint(ledger *l);

/* Putting the job in order, by a run's opening or by gkv_recover(). `before` is a copy of the
 * ledger from before the first of these. */
void ledger_expect_order(ledger *l, bool recovers);
void ledger_confirm_order(ledger *l, const ledger *before, bool recovers, warnings told,
                          contents seen);

void ledger_expect_restore(ledger *l);
void ledger_confirm_restore(ledger *l, const ledger *before, bool found, contents seen);

/* Dropping the job, or replacing it. */
void ledger_expect_removal(ledger *l);
void ledger_confirm_removal(ledger *l);

/* A call was refused, and so has changed nothing. */
void ledger_take_back(ledger *l, const ledger *before);

/* Whether GKV_E_DATA is a fair answer to those who put the job in order, and to anyone else. */
bool ledger_may_be_beyond_repair(const ledger *l, bool recovers);
bool ledger_may_be_upset(const ledger *l);

contents ledger_restorable(const ledger *l);
void ledger_begin_watch(ledger *l);

/* Fails unless all that was seen is `allowed`. */
void contents_judge(contents seen, contents allowed, const char *where);
