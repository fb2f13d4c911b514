#include "store/editions.h"

#include "base/text.h"
#include "wire/frame.h"
#include "wire/hello.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

static path publication_path(const store *s, const disk_request *e)
{
    path job_directory = job_path(s, e->job);
    return path_join(s->root, PUBLISHED_NAME "%s.%016" PRIx64, strrchr(job_directory.text, '/'),
                     publication_id(e->filing.name));
}

path edition_file_path(const char *directory, edition_file file)
{
    if (file.lanes == 0)
        return path_join(directory, "%016" PRIx64 ".committed", file.serial);
    return path_join(directory, "%016" PRIx64 ".lane-%u-of-%u.gkv", file.serial, file.lane + 1,
                     file.lanes);
}

/* ---- Listing ---- */

typedef struct file_search {
    edition_files *found;
    bool tidies;
} file_search;

static uint32_t next_number(char **text)
{
    return (uint32_t)strtoul(*text + strcspn(*text, "0123456789"), text, 10);
}

static gkv_status note_file(void *arg, const char *directory, const char *name, fault *err)
{
    const file_search *s = arg;
    char *rest;
    edition_file file = {strtoull(name, &rest, 16)};
    file.lane = next_number(&rest) - 1;
    file.lanes = next_number(&rest);
    if (s->tidies && strcmp(rest, ".gkv.tmp") == 0)
        unlink(path_join(directory, "%s", name).text);
    if (file.lanes > MAX_LANES || (file.lanes && file.lane >= file.lanes) ||
        strcmp(edition_file_path("", file).text + 1, name) != 0)
        return GKV_OK;
    edition_file *all = reallocarray(s->found->all, s->found->count + 1, sizeof *all);
    if (!all)
        return fault_no_memory(err);
    all[s->found->count++] = file;
    s->found->all = all;
    return GKV_OK;
}

static int by_serial(const void *left, const void *right)
{
    const edition_file *a = left, *b = right;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

gkv_status edition_files_list(const char *directory, bool tidies, edition_files *out, fault *err)
{
    *out = (edition_files){0};
    TRY(each_entry(directory, note_file, &(file_search){out, tidies}, err));
    if (out->count > 1)
        qsort(out->all, out->count, sizeof *out->all, by_serial);
    return GKV_OK;
}

/* ---- Removing ---- */

/* The first lane also sees to the marks, and to what a daemon with other lanes wrote. */
static bool is_own(edition_file file, const seat *at)
{
    return file.lanes == at->lanes ? file.lane == at->lane : at->lane == 0;
}

/* Removes the lane's files from serial `first` to before `end`. The oldest go first, so that a
 * crash never leaves an old version looking like the newest. */
static gkv_status remove_files(const char *directory, uint64_t first, uint64_t end, disk_request *e)
{
    edition_files files;
    gkv_status status = edition_files_list(directory, false, &files, &e->error);
    for (size_t i = 0; status == GKV_OK && i < files.count; i++) {
        edition_file file = files.all[i];
        path name = edition_file_path(directory, file);
        if (is_own(file, &e->seat) && file.serial >= first && file.serial < end &&
            unlink(name.text) != 0 && errno != ENOENT)
            status = fault_errno(&e->error, "cannot remove %s", name.text);
    }
    free(files.all);
    return status;
}

gkv_status editions_prune(const store *s, disk_request *e)
{
    path directory = publication_path(s, e);
    if (e->seat.lane == 0)
        leave_hint(edition_file_path(directory.text, (edition_file){e->filing.serial}));
    return remove_files(directory.text, 0, e->filing.first_serial, e);
}

/* Another lane may be about to write into the directory, so that stays until the next start. */
gkv_status editions_erase(const store *s, disk_request *e)
{
    path directory = publication_path(s, e);
    bool exists;
    TRY(path_exists(directory, &exists, &e->error));
    TRY(remove_files(directory.text, 0, UINT64_MAX, e));
    return exists ? sync_directory(directory.text, &e->error) : GKV_OK;
}

/* ---- Writing and opening ---- */

static gkv_status write_blocks(block_file *f, disk_request *e)
{
    const edition *filed = e->filing.edition;
    bool whole = e->filing.first_serial == e->filing.serial;
    writer description = {0};
    put_text(&description, e->job);
    put_text(&description, e->filing.name);
    put_u32(&description, e->seat.server);
    put_u32(&description, e->seat.servers);
    put_u8(&description, whole);
    put_edition_info(&description, &filed->info);
    TRY(block_write(f, BLOCK_EDITION, &description, NULL, 0, &e->error));
    MAP_EACH (const revision, page, &filed->pages) {
        uint8_t room[PAGE_RECORD_BYTES];
        page_record record = edition_record(filed, page, whole);
        description = WRITER_ON(room);
        put_page_record(&description, &record);
        TRY(block_write(f, BLOCK_EDITION_PAGE, &description, record.data, record.len_bytes,
                        &e->error));
    }
    return GKV_OK;
}

gkv_status edition_write(const store *s, disk_request *e)
{
    path directory = publication_path(s, e);
    if (e->filing.first_serial == e->filing.serial) {
        TRY(make_directory(path_join(s->root, PUBLISHED_NAME), &e->error));
        TRY(make_directory(directory, &e->error));
    }
    TRY(remove_files(directory.text, e->filing.edition->info.base + 1, UINT64_MAX, e));
    edition_file file = {e->filing.serial, e->seat.lane, e->seat.lanes};
    block_file f;
    gkv_status status =
        block_file_create(&f, edition_file_path(directory.text, file).text, &e->error);
    f.progress_us = &e->progress_us;
    if (status == GKV_OK)
        status = write_blocks(&f, e);
    return block_file_commit(&f, status, &e->error);
}

gkv_status edition_file_open(block_file *f, const char *directory, edition_file file,
                             edition_heading *heading, fault *err)
{
    TRY(block_file_open(f, edition_file_path(directory, file).text, err));
    TRY(block_next(f, err));
    reader *r = &f->description;
    text_copy(heading->job, sizeof heading->job, get_text(r, GKV_MAX_JOB_BYTES));
    text_copy(heading->name, sizeof heading->name, get_text(r, GKV_MAX_KEY_BYTES));
    heading->server = get_u32(r);
    heading->servers = get_u32(r);
    heading->whole = get_u8(r);
    heading->info = get_edition_info(r);
    const edition_info *info = &heading->info;
    bool sound = f->type == BLOCK_EDITION && !r->failed && heading->server < heading->servers &&
                 info->serial == file.serial && info->base < info->serial;
    return sound ? GKV_OK : block_damaged(f, "it is not the edition that its name says", err);
}
