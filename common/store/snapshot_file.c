#include "store/snapshot_file.h"

#include "codec/lossless.h"
#include "store/blocks.h"
#include "store/rowblocks.h"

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

#define SAMPLE_BYTES (4 * KIB)

typedef struct session {
    block_file file;
    lossless *lossless;
    uint8_t *room; /* for a page, compressed or expanded */
} session;

static gkv_status session_init(session *s, fault *err)
{
    s->lossless = lossless_new();
    s->room = malloc(PAGE_ELEMS * dtype_size(GKV_DTYPE_F64));
    return s->lossless && s->room ? GKV_OK : fault_no_memory(err);
}

static void session_fini(session *s)
{
    block_file_close(&s->file);
    lossless_free(s->lossless);
    free(s->room);
}

/* ---- Writing ---- */

/* Trained floats shrink by a fifth, at about the speed of a disk, so that would only cost time. It
 * pays on zeros and the like, which a sample finds. Returns 0 if it does not. */
static size_t compress(session *s, const uint8_t *data, size_t bytes, size_t width)
{
    if (bytes < SAMPLE_BYTES)
        return 0;
    const uint8_t *middle = data + (bytes - SAMPLE_BYTES) / 16 * 8;
    size_t sample = lossless_compress(s->lossless, middle, SAMPLE_BYTES, width, s->room);
    if (sample == 0 || sample > SAMPLE_BYTES / 4)
        return 0;
    return lossless_compress(s->lossless, data, bytes, width, s->room);
}

static gkv_status write_array(session *s, const stored *part, gkv_array id, fault *err)
{
    const array *p = &part->arrays[id];
    for (uint64_t at = 0; at < p->len; at = page_end(at, p->len)) {
        if (!array_page(p, at))
            continue;
        size_t len = page_end(at, p->len) - at, bytes = len * dtype_size(p->dtype);
        size_t packed = compress(s, array_at(p, at), bytes, dtype_size(p->dtype));
        uint8_t room[16];
        writer w = WRITER_ON(room);
        put_u64(&w, part->first + at);
        put_u32(&w, (uint32_t)len);
        put_u8(&w, (uint8_t)id);
        put_u8(&w, packed != 0);
        TRY(block_write(&s->file, BLOCK_VALUES, &w, packed ? s->room : array_at(p, at),
                        packed ? packed : bytes, err));
    }
    return GKV_OK;
}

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
        TRY(write_array(s, p, id, err));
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

gkv_status snapshot_file_write(const char *path, const disk_request *e, fault *err)
{
    session s;
    gkv_status status = block_file_create(&s.file, path, err);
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

static gkv_status read_values(session *s, assembly *a, draft *d, fault *err)
{
    reader *r = &s->file.description;
    uint64_t first = get_u64(r);
    size_t len = get_u32(r);
    uint8_t id = get_u8(r);
    bool packed = get_u8(r);
    if (r->failed || id >= ARRAY_COUNT || len > PAGE_ELEMS || first > MAX_KEY_ELEMS)
        return block_damaged(&s->file, "values are described wrongly", err);
    const uint8_t *data;
    if (!a)
        return block_data(&s->file, &data, err);
    if (!d || !draft_overlaps(d, first, len))
        return GKV_OK;
    TRY(block_data(&s->file, &data, err));
    size_t bytes = len * dtype_size(d->part->arrays[id].dtype), got = s->file.data_bytes;
    if (packed) {
        if (!lossless_reserve(s->lossless, bytes))
            return fault_no_memory(err);
        got = lossless_expand(s->lossless, data, got, s->room, bytes);
        data = s->room;
    }
    if (got != bytes)
        return block_damaged(&s->file, "values have the wrong size", err);
    return draft_fill(a, d, id, first, len, data) ? GKV_OK : fault_no_memory(err);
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
            TRY(read_values(s, a, d, err));
        else if (type == BLOCK_ROWS)
            TRY(row_block_read(&s->file, a, d, err));
        else if (type < BLOCK_OPTIONAL)
            return fault_set(err, GKV_E_DATA,
                             "%s has a block of type %u, which needs a newer gradkv", s->file.path,
                             type);
    }
}

gkv_status snapshot_file_read(const char *path, const disk_request *e, assembly *a, fault *err)
{
    session s = {0};
    gkv_status status = session_init(&s, err);
    if (status == GKV_OK)
        status = block_file_open(&s.file, path, err);
    if (status == GKV_OK)
        status = read_snapshot(&s, e, a, err);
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
