#include "store/snapshot_file.h"

#include "store/blocks.h"
#include "store/rowblocks.h"
#include "store/valueblocks.h"

#include <stdlib.h>

/* A reader skips blocks of a type that it does not know, if that is BLOCK_OPTIONAL or above. */
enum {
    BLOCK_END,
    BLOCK_JOB,
    BLOCK_KEY,
    BLOCK_COLLECTIVE,
    BLOCK_VALUES,
    BLOCK_ROWS,
    BLOCK_OPTIONAL = 1 << 16,
};

/* ---- Writing ---- */

static gkv_status write_part(session *s, const seat *at, const stored *p, fault *err)
{
    writer w = {0};
    part_info info;
    stored_describe(p, &info);
    if (stored_is_key(p)) {
        put_part_info(&w, &info);
    } else {
        put_u64(&w, p->id);
        put_collective(&w, &p->collective, &p->spec);
    }
    TRY(block_write(&s->file, stored_is_key(p) ? BLOCK_KEY : BLOCK_COLLECTIVE, &w, NULL, 0, err));
    for (int id = 0; id < ARRAY_COUNT; id++)
        TRY(value_blocks_write(s, BLOCK_VALUES, p, id, err));
    return p->table ? row_blocks_write(&s->file, BLOCK_ROWS, at, p->table, err) : GKV_OK;
}

static gkv_status write_snapshot(session *s, const disk_request *e, fault *err)
{
    const history *h = &e->snapshot->history;
    writer w = {0};
    put_text(&w, e->job);
    put_generation(&w, e->generation);
    put_u32(&w, e->seat.server);
    put_u32(&w, e->seat.servers);
    put_u64(&w, h->birth);
    put_u64(&w, e->snapshot->last_run);
    put_u8(&w, !h->failed);
    put_u8(&w, h->touched);
    put_u8(&w, h->incomplete);
    put_u64(&w, h->joined);
    put_u64(&w, h->witnessed);
    TRY(block_write(&s->file, BLOCK_JOB, &w, NULL, 0, err));
    LIST_EACH (stored, p, &e->snapshot->parts, link) {
        TRY(write_part(s, &e->seat, p, err));
        e->snapshot->written++;
    }
    return GKV_OK;
}

gkv_status snapshot_file_write(const char *path, disk_request *e, fault *err)
{
    session s;
    gkv_status status = block_file_create(&s.file, path, err);
    s.file.progress_us = &e->progress_us;
    fault no_memory;
    if (session_init(&s, &no_memory) != GKV_OK && status == GKV_OK)
        status = fault_no_memory(err);
    if (status == GKV_OK)
        status = write_snapshot(&s, e, err);
    status = block_file_commit(&s.file, status, err);
    session_fini(&s);
    return status;
}

/* ---- Reading ---- */

static gkv_status read_job(session *s, const disk_request *e, snapshot *into, fault *err)
{
    reader *r = &s->file.description;
    const char *job_name = get_text(r, GKV_MAX_JOB_BYTES);
    generation g = get_generation(r);
    uint32_t server = get_u32(r), servers = get_u32(r);
    uint64_t birth = get_u64(r), last_run = get_u64(r);
    bool clean = get_u8(r), touched = get_u8(r);
    if (s->file.type != BLOCK_JOB || r->failed || strcmp(job_name, e->job) != 0 ||
        generation_compare(g, e->generation) != 0 || server != e->seat.server ||
        servers != e->seat.servers)
        return block_damaged(&s->file, "it belongs to another job, checkpoint or server", err);
    if (!into)
        return GKV_OK;
    if (g.sequence == 0 && birth && into->history.birth && birth != into->history.birth)
        return block_damaged(&s->file, "a drop or a restore had reached only some lanes", err);
    /* Each lane knew only of the writes to its own parts. */
    into->history.birth = birth;
    into->history.failed |= !clean;
    into->history.touched |= touched;
    into->last_run = max_u64(into->last_run, last_run);
    if (r->len == 0) /* the rest is optional */
        return GKV_OK;
    into->history.incomplete |= get_u8(r);
    into->history.joined = max_u64(into->history.joined, get_u64(r));
    into->history.witnessed = max_u64(into->history.witnessed, get_u64(r));
    return GKV_OK;
}

static gkv_status read_part(session *s, assembly *a, draft **out, fault *err)
{
    reader *r = &s->file.description;
    definition d = {0};
    bool is_key = s->file.type == BLOCK_KEY;
    d.id = is_key ? 0 : get_u64(r);
    if ((is_key ? get_part_info(r, &d.info, err)
                : get_collective(r, &d.collective, &d.info.spec, err)) != GKV_OK)
        return block_damaged(&s->file, err->message, err);
    if (is_key)
        d.id = key_id(d.info.name);
    else
        d.info.name = d.collective.name;
    *out = NULL;
    return a ? assembly_describe(a, &d, out, err) : GKV_OK;
}

static gkv_status read_snapshot(session *s, const disk_request *e, assembly *a, fault *err)
{
    TRY(block_next(&s->file, err));
    TRY(read_job(s, e, a ? a->result : NULL, err));
    for (draft *d = NULL;;) {
        TRY(block_next(&s->file, err));
        uint32_t type = s->file.type;
        if (type == BLOCK_END)
            return GKV_OK;
        if (type == BLOCK_KEY || type == BLOCK_COLLECTIVE)
            TRY(read_part(s, a, &d, err));
        else if (type == BLOCK_VALUES)
            TRY(value_block_read(s, a, d, err));
        else if (type == BLOCK_ROWS)
            TRY(row_block_read(&s->file, a, d, err));
        else if (type < BLOCK_OPTIONAL)
            return fault_set(err, GKV_E_DATA,
                             "%s has a block of type %u, which needs a newer gradkv", s->file.path,
                             type);
    }
}

gkv_status snapshot_file_read(const char *path, disk_request *e, assembly *a, fault *err)
{
    session s = {0};
    gkv_status status = session_init(&s, err);
    if (status == GKV_OK)
        status = block_file_open(&s.file, path, err);
    s.file.progress_us = &e->progress_us;
    if (status == GKV_OK)
        status = read_snapshot(&s, e, a, err);
    if (a && a->refers) {
        a->streams[a->file] = s.file.stream;
        s.file.stream = NULL;
        a->refers = false;
    }
    session_fini(&s);
    return status;
}

gkv_status snapshot_file_identify(const char *path, char name[GKV_MAX_JOB_BYTES + 1], seat *at,
                                  fault *err)
{
    block_file file;
    gkv_status status = block_file_open(&file, path, err);
    if (status == GKV_OK && (status = block_next(&file, err)) == GKV_OK) {
        reader *r = &file.description;
        text_copy(name, GKV_MAX_JOB_BYTES + 1, get_text(r, GKV_MAX_JOB_BYTES));
        get_generation(r);
        at->server = get_u32(r);
        at->servers = get_u32(r);
        if (file.type != BLOCK_JOB || r->failed || !*name || at->server >= at->servers)
            status = block_damaged(&file, "it names no job", err);
    }
    block_file_close(&file);
    return status;
}
