#include "wire/rows.h"

_Static_assert(GKV_MAX_TABLE_DIM <= PAGE_ELEMS, "a row fits a frame");

bool id_groups_init(id_groups *g, pool *from, size_t count)
{
    *g = (id_groups){.capacity = count, .cells = 4};
    while (g->cells < 2 * count)
        g->cells *= 2;
    g->memory = pool_take(from, (2 * count + g->cells) * sizeof(uint32_t));
    if (!g->memory)
        return false;
    g->first = (uint32_t *)g->memory->data;
    g->next = g->first + count;
    g->latest = g->next + count;
    return true;
}

bool id_groups_add(id_groups *g, const uint64_t *ids, size_t most)
{
    enum { CELLS_CLEARED_PER_ID = 8 };
    size_t clearing = min_u64(g->cells - g->cleared, CELLS_CLEARED_PER_ID * most);
    memset(g->latest + g->cleared, 0, clearing * sizeof *g->latest);
    g->cleared += clearing;
    if (g->cleared < g->cells)
        return false;
    uint32_t *latest = g->latest;
    size_t end = min_u64(g->added + most, g->capacity), mask = g->cells - 1;
    for (uint32_t at = (uint32_t)g->added; at < end; at++) {
        if (at + PREFETCH_GROUP < end)
            __builtin_prefetch(&latest[random_mix(~ids[at + PREFETCH_GROUP]) & mask]);
        size_t cell = random_mix(~ids[at]) & mask;
        while (latest[cell] && ids[latest[cell] - 1] != ids[at])
            cell = (cell + 1) & mask;
        g->next[at] = 0;
        if (latest[cell])
            g->next[latest[cell] - 1] = at;
        else
            g->first[g->count++] = at;
        latest[cell] = at + 1;
    }
    g->added = end;
    return end == g->capacity;
}

void id_groups_fini(id_groups *g)
{
    buffer_unref(g->memory);
    *g = (id_groups){0};
}

static const codec_params int8 = {.id = CODEC_INT8};

static void encode_int8(scratch *tools, frame *f, slice *values, size_t dim)
{
    size_t count = f->len_elems / dim, row_bytes = codec_encoded_bytes(&int8, dim);
    const float *rows = (const float *)values->data;
    slice encoded;
    bool ok = slice_new(tools->pool, count * row_bytes, &encoded);
    for (size_t i = 0; ok && i < count; i++)
        ok = codec_encode(tools->kernels, &int8, rows + i * dim, NULL, dim,
                          encoded.data + i * row_bytes);
    slice_drop(ok ? values : &encoded);
    if (ok) {
        *values = encoded;
        f->codec = CODEC_INT8;
    }
}

void rows_encode(scratch *tools, frame *f, slice *values, size_t dim, codec_id codec, bool zstd)
{
    if (codec == CODEC_INT8 && f->len_elems > 0)
        encode_int8(tools, f, values, dim);
    else
        payload_encode(tools, f, values, &(codec_params){.id = codec}, NULL);
    if (zstd)
        payload_compress(tools, f, values);
}

static gkv_status decode_int8(scratch *tools, const frame *f, slice payload, size_t dim,
                              slice *values, fault *err)
{
    size_t count = f->len_elems / dim, row_bytes = codec_encoded_bytes(&int8, dim);
    slice expanded = {0};
    bool has_room =
        !(f->flags & FLAG_ZSTD) || (lossless_reserve(tools->lossless, count * row_bytes) &&
                                    slice_new(tools->pool, count * row_bytes, &expanded));
    if (!has_room || !slice_new(tools->pool, f->len_elems * sizeof(float), values)) {
        slice_drop(&expanded);
        return fault_no_memory(err);
    }
    if (expanded.owner) {
        payload.len = lossless_expand(tools->lossless, payload.data, payload.len, expanded.data,
                                      expanded.len);
        payload.data = expanded.data;
    }
    bool ok = payload.len == count * row_bytes;
    for (size_t i = 0; ok && i < count; i++)
        ok = codec_decode(tools->kernels, CODEC_INT8, payload.data + i * row_bytes, row_bytes,
                          (float *)values->data + i * dim, dim);
    slice_drop(&expanded);
    if (ok)
        return GKV_OK;
    slice_drop(values);
    return fault_protocol(err, "corrupt int8 data in a frame");
}

gkv_status rows_decode(scratch *tools, const frame *f, slice payload, size_t dim, slice *values,
                       fault *err)
{
    bool plain = f->codec == CODEC_NONE && !(f->flags & FLAG_ZSTD);
    if (f->dtype != GKV_DTYPE_F32 || f->len_elems > PAGE_ELEMS || f->len_elems % dim != 0 ||
        !codec_carries_rows(f->codec) || (plain && payload.len != f->len_elems * sizeof(float)))
        return fault_protocol(err, "a frame whose values are not whole rows");
    return f->codec == CODEC_INT8 ? decode_int8(tools, f, payload, dim, values, err)
                                  : payload_decode(tools, f, payload, NULL, values, err);
}

void put_scan_page(writer *w, const scan_page *page)
{
    size_t record = put_record(w);
    put_u64(w, page->rows);
    put_u64(w, page->cells);
    put_u64(w, page->next);
    put_u32(w, page->count);
    put_record_end(w, record);
}

void get_scan_page(reader *outer, scan_page *page)
{
    reader r = get_record(outer);
    page->rows = get_u64(&r);
    page->cells = get_u64(&r);
    page->next = get_u64(&r);
    page->count = get_u32(&r);
    outer->failed |= r.failed;
}

void put_journal_mark(writer *w, const journal_mark *mark)
{
    size_t record = put_record(w);
    put_u64(w, mark->table);
    put_u64(w, mark->version);
    put_u64(w, mark->journal);
    put_u64(w, mark->forgotten);
    put_u64(w, mark->events);
    put_record_end(w, record);
}

void get_journal_mark(reader *outer, journal_mark *mark)
{
    reader r = get_record(outer);
    mark->table = get_u64(&r);
    mark->version = get_u64(&r);
    mark->journal = get_u64(&r);
    mark->forgotten = get_u64(&r);
    mark->events = get_u64(&r);
    outer->failed |= r.failed;
}
