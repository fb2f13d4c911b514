/* Taking a snapshot of a job, building one from pieces, and putting one back. */
#include "shard/table.h"

#include <stdlib.h>

snapshot *snapshot_new(void)
{
    snapshot *c = calloc(1, sizeof *c);
    if (c)
        list_init(&c->images);
    return c;
}

static void image_free(image *im)
{
    for (int i = 0; i < ARRAY_COUNT; i++)
        array_clear(&im->arrays[i]);
    for (int i = 0; i < ROW_SET_COUNT; i++)
        rowmap_fini(&im->rows[i]);
    list_remove(&im->link);
    free(im);
}

void snapshot_free(snapshot *c)
{
    if (!c)
        return;
    LIST_EACH (image, im, &c->images, link)
        image_free(im);
    map_fini(&c->by_id);
    pool_free(c->pool);
    free(c);
}

static image *image_new(snapshot *c, uint64_t id, const part_info *info, const collective *call)
{
    size_t name_bytes = strlen(info->name) + 1;
    image *im = calloc(1, sizeof *im + name_bytes);
    if (!im)
        return NULL;
    im->id = id;
    im->info = *info;
    im->collective = *call;
    im->info.name = im->collective.name = memcpy(im->name, info->name, name_bytes);
    list_append(&c->images, &im->link);
    return im;
}

/* ---- Taking ---- */

static bool take_parts(snapshot *c, const list *parts)
{
    LIST_EACH (part, p, parts, link) {
        if (p->state != PART_READY || (p->collective.kind && !p->arrays[GKV_ARRAY_RESIDUAL].pages))
            continue;
        part_info info;
        part_describe(p, &info);
        image *im = image_new(c, p->id, &info, &p->collective);
        for (int i = 0; i < ARRAY_COUNT; i++)
            if (!im || !array_share(&im->arrays[i], p->job->shard->tools.pool, &p->arrays[i]))
                return false;
        if (p->table && !(rowmap_lend(&p->table->stored, &im->rows[ROWS_STORED].rows) &&
                          rowmap_lend(&p->table->candidates, &im->rows[ROWS_CANDIDATE].rows)))
            return false;
    }
    return true;
}

snapshot *job_snapshot(const job *j)
{
    snapshot *c = snapshot_new();
    if (c && take_parts(c, &j->keys) && take_parts(c, &j->collectives)) {
        c->header = (snapshot_header){j->seat, j->birth, j->last_run_id, j->clean, j->touched};
        return c;
    }
    snapshot_free(c);
    return NULL;
}

/* ---- Building ---- */

/* Each lane evicted by an order of its own, so rows of several lanes are taken to be as old as
 * their places in those orders. */
static void finish_file(image *im)
{
    for (int i = 0; i < ROW_SET_COUNT; i++) {
        rowmap_interleave(&im->rows[i], im->earlier_rows[i]);
        im->earlier_rows[i] = im->rows[i].rows.count;
    }
}

static bool is_same_key(const part_info *a, const part_info *b)
{
    return a->birth == b->birth && a->spec.len == b->spec.len && a->spec.dtype == b->spec.dtype &&
           a->spec.dim == b->spec.dim;
}

gkv_status snapshot_image_for(snapshot *c, const seat *at, uint64_t id, const part_info *info,
                              const collective *call, image **out, fault *err)
{
    span here = {0};
    uint64_t described = info->spec.dim ? 1 : info->len;
    image *last = NULL;
    for (*out = map_get(&c->by_id, id); *out && !is_same_key(&(*out)->info, info);
         *out = last->namesake)
        last = *out;
    if (*out) {
        part_info *merged = &(*out)->info;
        merged->torn |= info->torn || info->version != merged->version;
        merged->version = max_u64(merged->version, info->version);
        merged->steps = max_u64(merged->steps, info->steps);
        (*out)->described += described;
        finish_file(*out);
        return GKV_OK;
    }
    bool placed = place_at(at, id, info->spec.len, &here);
    if (!placed && !info->spec.dim)
        return GKV_OK;
    if (!c->pool)
        c->pool = pool_new();
    image *im = c->pool ? image_new(c, id, info, call) : NULL;
    if (!im || (!last && !map_put(&c->by_id, id, im)))
        return fault_no_memory(err);
    if (last)
        last->namesake = im;
    im->info.first = im->collective.first = here.first;
    im->info.len = im->collective.len = here.len;
    for (int i = 0; i < ARRAY_COUNT; i++)
        im->arrays[i] = (array){.len = here.len, .dtype = array_dtype(i, info->spec.dtype)};
    im->described = described;
    im->home = placed && here.first == 0;
    if (info->spec.dim)
        table_init_rows(&info->spec, &im->rows[ROWS_STORED], &im->rows[ROWS_CANDIDATE]);
    *out = im;
    return GKV_OK;
}

bool image_overlaps(const image *im, uint64_t first, uint64_t len)
{
    return first < im->info.first + im->info.len && im->info.first < first + len;
}

bool image_fill(snapshot *c, image *im, gkv_array id, uint64_t first, size_t len,
                const uint8_t *values)
{
    array *target = &im->arrays[id];
    size_t size = dtype_size(target->dtype);
    uint64_t start = im->info.first, end = min_u64(first + len - start, target->len);
    for (uint64_t at = max_u64(first, start) - start; at < end; at = page_end(at, end)) {
        if (!array_provide(target, c->pool, at))
            return false;
        memcpy(array_at(target, at), values + (start + at - first) * size,
               (page_end(at, end) - at) * size);
        im->filled[id] += page_end(at, end) - at;
    }
    return true;
}

gkv_status image_add_row(image *im, row_set set, uint64_t id, const void *values, fault *err)
{
    rowmap *m = &im->rows[set];
    if (rowmap_find(m, id) != NO_CELL)
        return fault_set(err, GKV_E_DATA, "a row of '%s' is there twice", im->name);
    if (rowmap_room(m) == 0 && !rowmap_make_room(m, 1))
        return fault_no_memory(err);
    memcpy(row_values(rowmap_add(m, id)), values, m->rows.width * sizeof(float));
    return GKV_OK;
}

static bool is_whole(const image *im, gkv_array id)
{
    return im->filled[id] == im->info.len && array_is_whole(&im->arrays[id]);
}

/* A key is committed after all its parts are made, and deleted at its home first. So if some lanes
 * had no part, it did not exist. */
static bool is_remnant(const image *im, const seat *writers)
{
    span whole = {.len = writers->lanes};
    if (!im->info.spec.dim)
        place_at(&(seat){writers->server, writers->servers, 0, 1}, im->id, im->info.spec.len,
                 &whole);
    return !im->collective.kind && im->described < whole.len;
}

gkv_status snapshot_check(snapshot *c, const seat *writers, fault *err)
{
    map_fini(&c->by_id);
    LIST_EACH (image, im, &c->images, link) {
        if (is_remnant(im, writers)) {
            image_free(im);
            continue;
        }
        if (map_get(&c->by_id, im->id))
            return fault_set(err, GKV_E_DATA, "its files disagree about '%s'", im->name);
        if (!map_put(&c->by_id, im->id, im))
            return fault_no_memory(err);
        finish_file(im);
        if (im->info.len == 0 && !array_provide(&im->arrays[GKV_ARRAY_VALUE], c->pool, 0))
            return fault_no_memory(err);
        if (!im->collective.kind && !is_whole(im, GKV_ARRAY_VALUE))
            return fault_set(err, GKV_E_DATA, "some of '%s' is missing", im->name);
        /* A first round that was cut short leaves state for some pages only. It starts again. */
        for (int i = 0; i < ARRAY_COUNT; i++)
            if (!is_whole(im, i))
                array_clear(&im->arrays[i]);
    }
    return GKV_OK;
}

/* ---- Putting back ---- */

static gkv_status install_image(job *j, image *im, fault *err)
{
    const part_info *info = &im->info;
    part *p = part_new(j, im->id, im->name, !im->collective.kind);
    if (!p)
        return fault_no_memory(err);
    p->collective = im->collective;
    p->collective.name = p->name;
    p->home = im->home;
    key_spec declared = info->spec;
    hyper_change_write(&info->declared, declared.hyper);
    gkv_status status = part_define(p, &declared, info->first, info->len, err);
    memcpy(p->hyper, info->spec.hyper, sizeof p->hyper);
    if (status == GKV_OK && p->table)
        status = table_install(p->table, &im->rows[ROWS_STORED], &im->rows[ROWS_CANDIDATE], err);
    if (status != GKV_OK || part_reserve(p, err) != GKV_OK) {
        part_remove(p, NULL);
        return fault_prefix(err, "key '%s'", im->name);
    }
    p->birth = info->birth;
    p->version = info->version;
    p->steps = info->steps;
    p->batch = info->batch;
    p->torn = info->torn;
    p->loose = info->loose;
    p->adopted = info->adopted;
    p->exact = info->exact;
    for (int i = 0; i < ARRAY_COUNT; i++)
        array_move(&p->arrays[i], j->shard->tools.pool, &im->arrays[i]);
    part_set_state(p, PART_READY);
    return GKV_OK;
}

gkv_status job_install(job *j, snapshot *c, bool keep_unused, uint64_t *rounds_lost, fault *err)
{
    fault why;
    fault_format(&why, GKV_E_NOT_FOUND, "the job has been restored from a checkpoint");
    *rounds_lost = 0;
    /* The other ranks are waiting in a collective, which must stay. */
    LIST_EACH (part, p, &j->collectives, link)
        if (!p->round || map_get(&c->by_id, p->id))
            part_remove(p, &why);
    LIST_EACH (part, p, &j->keys, link) {
        const image *im = map_get(&c->by_id, p->id);
        if (!im && keep_unused && p->version == 0 && !is_state_key(p->name))
            continue;
        uint64_t version = im && im->info.birth == p->birth ? im->info.version : 0;
        *rounds_lost = max_u64(*rounds_lost, p->version - min_u64(p->version, version));
        part_remove(p, &why);
    }
    LIST_EACH (image, im, &c->images, link)
        TRY(install_image(j, im, err));
    return GKV_OK;
}
