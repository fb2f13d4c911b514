/* gkv_table_changes(): what has happened to a table since a cursor.
 *
 * Every shard first marks where its journal stands, and those marks make the next cursor. So
 * whatever changes while the pages are read comes again next time. */
#include "base/hash.h"
#include "client/lib/row_list.h"
#include "client/lib/tables.h"
#include "wire/rows.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define PAGES_OVER UINT64_MAX

/* ---- Cursors ---- */

typedef struct cursor {
    uint64_t seal;    /* a hash of the rest and of every journal's id */
    uint64_t version; /* the lowest of the shards' */
    uint64_t events;  /* of all the journals */
} cursor;

typedef struct cursor_text {
    char text[64];
} cursor_text;

static cursor_text cursor_format(const cursor *c)
{
    cursor_text out;
    snprintf(out.text, sizeof out.text, "%" PRIu64 "-%" PRIu64 "-%016" PRIx64, c->version,
             c->events, c->seal);
    return out;
}

static gkv_status cursor_parse(const char *text, cursor *out, fault *err)
{
    *out = (cursor){0};
    if (!text || !*text || strcmp(text, "0") == 0)
        return GKV_OK;
    char *end;
    out->version = strtoull(text, &end, 10);
    out->events = strtoull(end + (*end == '-'), &end, 10);
    out->seal = strtoull(end + (*end == '-'), &end, 16);
    if (strcmp(cursor_format(out).text, text) == 0)
        return GKV_OK;
    return fault_set(err, GKV_E_INVALID,
                     "'%.80s' is not a cursor: give the one that came with the last changes, or 0 "
                     "for every row",
                     text);
}

/* ---- Reading ---- */

typedef struct reading {
    gkv *kv;
    frame asked; /* names the table */
    uint32_t shards;
    journal_mark *marks; /* by shard, as the reading began */
    uint64_t *positions; /* by shard: the next cell, or PAGES_OVER */
    row_list written, removed;
    bool outrun; /* the pages that have been read no longer add up */
} reading;

static uint64_t seal_of(const reading *r, const cursor *c)
{
    uint64_t seal = hash_u64(c->events, c->version);
    for (uint32_t i = 0; i < r->shards; i++)
        seal = hash_u64(r->marks[i].journal, seal);
    return seal;
}

static cursor next_cursor(const reading *r)
{
    cursor c = {.version = UINT64_MAX};
    for (uint32_t i = 0; i < r->shards; i++) {
        c.version = min_u64(c.version, r->marks[i].version);
        c.events += r->marks[i].events;
    }
    c.seal = seal_of(r, &c);
    return c;
}

static bool is_of_these_journals(const reading *r, const cursor *since)
{
    for (uint32_t i = 0; i < r->shards; i++)
        if (!r->marks[i].journal)
            return false;
    return since->seal == seal_of(r, since);
}

/* It is outrun if a shard's table is not the one that it marked before. */
static gkv_status take_marks(reading *r, fault *err)
{
    gkv_request *calls;
    frame f = {FRAME_CHANGES, .key = r->asked.key, .birth = r->asked.birth};
    TRY(call_all(r->kv, every_shard(r->kv), f, NULL, &calls, err));
    gkv_status status = GKV_OK;
    for (uint32_t i = 0; status == GKV_OK && i < r->shards; i++) {
        reader reply = reply_of(calls, i);
        uint64_t before = r->marks[i].table;
        get_journal_mark(&reply, &r->marks[i]);
        r->outrun |= r->marks[i].table != before;
        status = check_read(&reply, "mark of a journal", err);
    }
    gkv_request_free(calls);
    return status;
}

static gkv_status take_page(reading *r, uint32_t index, reader *reply, row_list *to, fault *err)
{
    if (r->asked.type == FRAME_CHANGES) {
        journal_mark now;
        get_journal_mark(reply, &now);
        r->outrun |= now.journal != r->marks[index].journal || now.forgotten > r->asked.version;
        if (r->outrun)
            return check_read(reply, "mark of a journal", err);
    }
    scan_page page;
    get_scan_page(reply, &page);
    const void *ids = get_bytes(reply, page.count * sizeof(uint64_t));
    const void *rows = get_bytes(reply, page.count * to->row_bytes);
    bool ended = page.next >= page.cells;
    reply->failed |= page.cells > UINT32_MAX || (!ended && page.next <= r->positions[index]);
    TRY(check_read(reply, "page of rows", err));
    r->positions[index] = ended ? PAGES_OVER : page.next;
    return row_list_add(to, ids, rows, page.count) ? GKV_OK : fault_no_memory(err);
}

/* One from each of the `count` shards that have more. */
static gkv_status take_next_pages(reading *r, uint32_t count, row_list *to, fault *err)
{
    gkv_request *calls;
    TRY(calls_new(r->kv, (audience){0, count}, r->asked, NULL, &calls, err));
    op *o = calls->core.ops;
    for (uint32_t index = 0; index < r->shards; index++) {
        if (r->positions[index] == PAGES_OVER)
            continue;
        o->call.shard = index;
        o++->call.frame.offset = r->positions[index];
    }
    gkv_status status = request_execute(calls, err);
    for (uint32_t i = 0; status == GKV_OK && i < count; i++) {
        reader reply = reply_of(calls, i);
        status = take_page(r, calls->core.ops[i].call.shard, &reply, to, err);
    }
    gkv_request_free(calls);
    return status;
}

static gkv_status take_pages(reading *r, frame_type type, uint32_t kind, row_list *to, fault *err)
{
    r->asked.type = (uint8_t)type;
    r->asked.array = kind;
    r->asked.flags = to->row_bytes ? FLAG_WANT : 0;
    memset(r->positions, 0, r->shards * sizeof *r->positions);
    for (uint32_t left = r->shards; left > 0 && !r->outrun;) {
        TRY(take_next_pages(r, left, to, err));
        left = 0;
        for (uint32_t i = 0; i < r->shards; i++)
            left += r->positions[i] != PAGES_OVER;
    }
    return GKV_OK;
}

static gkv_status read_once(reading *r, const cursor *since, cursor *next, bool *complete,
                            fault *err)
{
    row_list_clear(&r->written);
    row_list_clear(&r->removed);
    TRY(take_marks(r, err));
    r->outrun = false;
    *next = next_cursor(r);
    *complete = !is_of_these_journals(r, since);
    if (*complete) {
        TRY(take_pages(r, FRAME_SCAN, 0, &r->written, err));
        return take_marks(r, err);
    }
    if (next->events == since->events)
        return GKV_OK;
    r->asked.version = since->version;
    TRY(take_pages(r, FRAME_CHANGES, CHANGES_REMOVED, &r->removed, err));
    return take_pages(r, FRAME_CHANGES, CHANGES_WRITTEN, &r->written, err);
}

static gkv_status read_changes(reading *r, cursor since, cursor *next, bool *complete, fault *err)
{
    enum { MOST_TRIES = 4 };
    for (int tries = 0; tries < MOST_TRIES; tries++) {
        TRY(read_once(r, &since, next, complete, err));
        if (!r->outrun)
            return GKV_OK;
        since = (cursor){0};
    }
    return fault_set(err, GKV_E_BUSY, "it was restored again and again while it was read");
}

/* ---- The public calls ---- */

typedef struct owned_changes {
    gkv_changes shown;
    row_list written, removed;
    cursor_text cursor;
} owned_changes;

static gkv_status collect(gkv *kv, const char *table, cursor since, uint32_t flags,
                          owned_changes *c, fault *err)
{
    part_info info;
    TRY(look_up_table(kv, table, &info, err));
    size_t dim = (size_t)info.spec.dim;
    reading r = {
        kv,
        {.len_elems = UINT32_MAX, .key = key_id(table), .birth = info.birth},
        shard_count(kv),
        .written.row_bytes = flags & GKV_IDS_ONLY ? 0 : dim * sizeof(float),
    };
    r.marks = calloc(r.shards, sizeof *r.marks);
    r.positions = calloc(r.shards, sizeof *r.positions);
    cursor next = {0};
    bool complete = false;
    gkv_status status = r.marks && r.positions ? read_changes(&r, since, &next, &complete, err)
                                               : fault_no_memory(err);
    free(r.marks);
    free(r.positions);
    c->written = r.written;
    c->removed = r.removed;
    TRY(status);
    if (!row_list_sort(&c->written) || !row_list_sort(&c->removed))
        return fault_no_memory(err);
    row_list_subtract(&c->removed, &c->written);
    c->cursor = cursor_format(&next);
    c->shown = (gkv_changes){
        .ids = row_list_ids(&c->written),
        .rows = (const float *)c->written.rows.data,
        .count = row_list_count(&c->written),
        .dim = dim,
        .deleted = row_list_ids(&c->removed),
        .deleted_count = row_list_count(&c->removed),
        .cursor = c->cursor.text,
        .complete = complete,
    };
    return GKV_OK;
}

gkv_status gkv_table_changes(gkv *kv, const char *table, const char *since, uint32_t flags,
                             gkv_changes **changes)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    if (!changes)
        return fault_set(err, GKV_E_INVALID, "there is nowhere to put the changes");
    *changes = NULL;
    if (flags & ~(uint32_t)GKV_IDS_ONLY)
        return fault_set(err, GKV_E_INVALID, "changes take no flag but GKV_IDS_ONLY");
    cursor from;
    TRY(cursor_parse(since, &from, err));
    TRY(await_table(kv, table));
    owned_changes *c = calloc(1, sizeof *c);
    if (!c)
        return fault_no_memory(err);
    if (collect(kv, table, from, flags, c, err) != GKV_OK) {
        gkv_changes_free(&c->shown);
        return fault_prefix(err, "key '%s'", table);
    }
    *changes = &c->shown;
    return GKV_OK;
}

void gkv_changes_free(gkv_changes *changes)
{
    if (!changes)
        return;
    owned_changes *c = CONTAINER_OF(changes, owned_changes, shown);
    row_list_clear(&c->written);
    row_list_clear(&c->removed);
    free(c);
}
