#include "store/published.h"

#include "shard/job.h"
#include "store/editions.h"

#include <stdlib.h>
#include <unistd.h>

#define DAMAGED_SUFFIX ".damaged"

typedef struct loader {
    shard *const *shards;
    uint32_t count;
    const logger *log;
    _Atomic uint64_t *progress_us;
    delta_coder *coder;

    /* Of the publication in hand. */
    const char *directory;
    edition_files files;
    publication *into[MAX_LANES]; /* by the lanes that the daemon has now */
    map pages;                    /* of the chain of files in hand */
} loader;

typedef struct loaded_page {
    page_shape shape;
    uint8_t values[];
} loaded_page;

/* ---- One lane's chain of files ---- */

static bool has_file(const loader *l, edition_file wanted)
{
    for (const edition_file *f = l->files.all; f < l->files.all + l->files.count; f++)
        if (f->serial == wanted.serial && f->lanes == wanted.lanes &&
            (f->lane == wanted.lane || f->lanes == 0))
            return true;
    return false;
}

static void forget_page(loader *l, uint64_t id)
{
    free(map_get(&l->pages, id));
    map_remove(&l->pages, id);
}

static gkv_status replay_page(loader *l, const block_file *f, page_record *record, fault *err)
{
    loaded_page *page = map_get(&l->pages, record->id);
    if (record->form == PAGE_WHOLE) {
        if (page)
            forget_page(l, record->id);
        page = malloc(sizeof *page + record->len_bytes);
        if (!page || !map_put(&l->pages, record->id, page)) {
            free(page);
            return fault_no_memory(err);
        }
        page->shape = record->shape;
        memcpy(page->values, record->data, record->len_bytes);
    }
    if (!page || page->shape.bytes != record->shape.bytes ||
        (record->form == PAGE_DELTA &&
         !delta_apply(l->coder, page->shape, page->values, record->data, record->len_bytes)))
        return block_damaged(f, "a page does not follow from the file before", err);
    record->form = PAGE_WHOLE;
    record->data = page->values;
    record->len_bytes = page->shape.bytes;
    return GKV_OK;
}

/* The last file of a chain names the edition's pages, which go to their drafts. */
static gkv_status replay_blocks(loader *l, block_file *f, bool is_last, fault *err)
{
    for (;;) {
        page_record record;
        TRY(block_next(f, err));
        if (f->type == 0)
            return GKV_OK;
        if (f->type != BLOCK_EDITION_PAGE || get_page_record(&f->description, &record, err) ||
            record.len_bytes != f->data_bytes)
            return block_damaged(f, "a block is not a page", err);
        TRY(block_data(f, &record.data, err));
        TRY(replay_page(l, f, &record, err));
        if (!is_last)
            continue;
        publication *p = l->into[row_lane(record.id, l->count)];
        gkv_status status = edition_add(p->draft, p->current, &record, &(bool){0}, err);
        forget_page(l, record.id);
        TRY(status == GKV_OK || status == GKV_E_MEMORY ? status
                                                       : block_damaged(f, err->message, err));
    }
}

static gkv_status open_file(const loader *l, block_file *f, edition_file file,
                            edition_heading *heading, fault *err)
{
    *f = (block_file){0};
    if (!has_file(l, file))
        return fault_set(err, GKV_E_DATA, "%s is missing",
                         edition_file_path(l->directory, file).text);
    TRY(edition_file_open(f, l->directory, file, heading, err));
    f->progress_us = l->progress_us;
    return GKV_OK;
}

static gkv_status read_heading(const loader *l, edition_file file, edition_heading *heading,
                               fault *err)
{
    block_file f;
    gkv_status status = open_file(l, &f, file, heading, err);
    block_file_close(&f);
    return status;
}

/* Gives the serials of a file and of those that it rests on, the newest first. */
static gkv_status trace_chain(const loader *l, edition_file file, writer *serials, fault *err)
{
    for (edition_heading heading = {0}; !heading.whole; file.serial = heading.info.base) {
        TRY(read_heading(l, file, &heading, err));
        put_u64(serials, file.serial);
    }
    return serials->failed ? fault_no_memory(err) : GKV_OK;
}

static gkv_status replay_chain(loader *l, edition_file file, fault *err)
{
    writer serials = {0};
    gkv_status status = trace_chain(l, file, &serials, err);
    for (size_t i = serials.len / sizeof(uint64_t); status == GKV_OK && i-- > 0;) {
        block_file f;
        edition_heading heading;
        file.serial = ((const uint64_t *)serials.data)[i];
        status = open_file(l, &f, file, &heading, err);
        if (status == GKV_OK)
            status = replay_blocks(l, &f, i == 0, err);
        block_file_close(&f);
    }
    writer_fini(&serials);
    MAP_EACH (loaded_page, page, &l->pages)
        free(page);
    map_fini(&l->pages);
    return status;
}

/* ---- One publication ---- */

/* Leaves it as a sealed draft in every lane, or as the current edition if it is `committed`. */
static gkv_status load_edition(loader *l, edition_file first_lane, bool committed, fault *err)
{
    edition_heading h;
    TRY(read_heading(l, first_lane, &h, err));
    for (uint32_t lane = 0; lane < l->count; lane++)
        TRY(publication_draft(l->into[lane], &h.info, (seat){h.server, h.servers, lane, l->count},
                              err));
    for (edition_file file = first_lane; file.lane < file.lanes; file.lane++)
        TRY(replay_chain(l, file, err));
    for (uint32_t lane = 0; lane < l->count; lane++) {
        publication_seal(l->into[lane]);
        if (committed)
            publication_promote(l->into[lane], h.info.serial);
    }
    return GKV_OK;
}

static bool has_all_lanes(const loader *l, edition_file file)
{
    while (file.lane < file.lanes && has_file(l, file))
        file.lane++;
    return file.lane == file.lanes;
}

/* The first lane's file of the newest edition up to a serial, or one with no lanes. */
static edition_file find_newest(const loader *l, uint64_t last_serial)
{
    for (size_t i = l->files.count; i-- > 0;)
        if (l->files.all[i].lanes && l->files.all[i].lane == 0 &&
            l->files.all[i].serial <= last_serial)
            return l->files.all[i];
    return (edition_file){0};
}

/* Away from the home, the version that counts is the newest that is whole here, or its base. Files
 * of the base go only once the newer one is known to count. */
static gkv_status load_candidates(loader *l, edition_file newest, fault *err)
{
    while (newest.lanes && !has_file(l, (edition_file){newest.serial}) && !has_all_lanes(l, newest))
        newest = find_newest(l, newest.serial - 1);
    if (!newest.lanes)
        return GKV_OK;
    if (has_file(l, (edition_file){newest.serial}))
        return load_edition(l, newest, true, err);
    edition_heading h;
    TRY(read_heading(l, newest, &h, err));
    edition_file base = find_newest(l, h.info.base);
    gkv_status status = base.lanes ? load_edition(l, base, true, err) : GKV_OK;
    TRY(status == GKV_E_DATA ? GKV_OK : status);
    return load_edition(l, newest, false, err);
}

static gkv_status take_places(loader *l, const edition_heading *h, fault *err)
{
    for (uint32_t lane = 0; lane < l->count; lane++) {
        job *j;
        TRY(job_obtain(l->shards[lane], h->job, false, &j, err));
        TRY(publication_obtain(j, h->name, &l->into[lane], err));
        j->users++;
        j->shelf.press.memory.forced = true;
    }
    return GKV_OK;
}

static void leave_places(loader *l, bool keeps)
{
    for (uint32_t lane = 0; lane < l->count && l->into[lane]; lane++) {
        publication *p = l->into[lane];
        job *j = p->job;
        if (!keeps)
            publication_clear(p);
        j->shelf.press.memory.forced = false;
        publication_tidy(p);
        job_unuse(j);
        l->into[lane] = NULL;
    }
}

static gkv_status load_files(loader *l, fault *err)
{
    edition_file newest = find_newest(l, UINT64_MAX);
    for (const edition_file *f = l->files.all; f < l->files.all + l->files.count; f++)
        if (f->lanes == 0 && f->serial > newest.serial)
            return fault_set(err, GKV_E_DATA, "a file of its newest version is missing");
    if (!newest.lanes)
        return remove_directory(l->directory, err);
    edition_heading h;
    TRY(read_heading(l, newest, &h, err));
    bool is_home = publication_server(publication_id(h.name), h.servers) == h.server;
    gkv_status status = take_places(l, &h, err);
    if (status == GKV_OK)
        status = is_home ? load_edition(l, newest, true, err) : load_candidates(l, newest, err);
    leave_places(l, status == GKV_OK);
    if (status != GKV_OK)
        return fault_prefix(err, "publication '%s' of job '%s'", h.name, h.job);
    log_info(l->log, "publication '%s' of job '%s' is loaded", h.name, h.job);
    return GKV_OK;
}

static gkv_status load_publication(void *arg, const char *root, const char *name, fault *err)
{
    loader *l = arg;
    if (!ends_in_hash(name, '.'))
        return GKV_OK;
    path directory = path_join(root, "%s", name);
    l->directory = directory.text;
    gkv_status status = edition_files_list(directory.text, true, &l->files, err);
    if (status == GKV_OK)
        status = load_files(l, err);
    free(l->files.all);
    l->directory = NULL;
    if (status != GKV_E_DATA)
        return status;
    log_error(l->log, "%s is not loaded, and is set aside: %s", directory.text, err->message);
    return move_directory(directory, path_join(root, "%s" DAMAGED_SUFFIX, name), err);
}

gkv_status store_load_publications(const store *s, shard *const *shards, uint32_t count,
                                   const logger *log, _Atomic uint64_t *progress_us, fault *err)
{
    loader l = {shards, count, log, progress_us, delta_coder_new(kernels_best())};
    gkv_status status =
        l.coder ? each_entry(path_join(s->root, PUBLISHED_NAME).text, load_publication, &l, err)
                : fault_no_memory(err);
    delta_coder_free(l.coder);
    return status;
}
