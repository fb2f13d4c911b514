#include "store/blocks.h"

#include "base/clock.h"
#include "base/hash.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <unistd.h>

#define MAGIC "gradkvck"
#define PREAMBLE_BYTES 12
#define BLOCK_HEADER_BYTES 28
#define CHECKED_HEADER_BYTES 20 /* all but the checksum that covers them */

#define WRITEBACK_BYTES (8 * MIB)
#define MOST_CACHED_BYTES (4 * WRITEBACK_BYTES)

typedef struct temporary_path {
    char text[PATH_MAX + 8];
} temporary_path;

static temporary_path temporary_of(const block_file *f)
{
    temporary_path out;
    snprintf(out.text, sizeof out.text, "%s.tmp", f->path);
    return out;
}

gkv_status sync_directory(const char *path, fault *err)
{
    int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    /* Some file systems have nothing to sync there, and say so. */
    gkv_status status = fd >= 0 && (fsync(fd) == 0 || errno == EINVAL)
                            ? GKV_OK
                            : fault_errno(err, "cannot sync %s", path);
    if (fd >= 0)
        close(fd);
    return status;
}

/* The block's number seeds the checksum, so blocks cannot be lost or swapped unnoticed. */
static uint64_t header_checksum(const block_file *f, const uint8_t *header,
                                const uint8_t *description, size_t description_bytes)
{
    return hash_bytes(description, description_bytes,
                      hash_bytes(header, CHECKED_HEADER_BYTES, f->blocks));
}

static void note_progress(const block_file *f)
{
    if (f->progress_us)
        *f->progress_us = clock_now_us();
}

static gkv_status append(block_file *f, const void *data, size_t bytes, fault *err)
{
    if (bytes > 0 && fwrite(data, bytes, 1, f->stream) != 1)
        return fault_errno(err, "cannot write %s", f->path);
    f->bytes += bytes;
    return GKV_OK;
}

gkv_status block_file_create(block_file *f, const char *path, fault *err)
{
    *f = (block_file){0};
    text_copy(f->path, sizeof f->path, path);
    f->stream = fopen(temporary_of(f).text, "we");
    if (!f->stream)
        return fault_errno(err, "cannot create %s", path);
    uint8_t preamble[PREAMBLE_BYTES];
    writer w = WRITER_ON(preamble);
    put_bytes(&w, MAGIC, sizeof MAGIC - 1);
    put_u32(&w, FILE_VERSION);
    return append(f, preamble, sizeof preamble, err);
}

/* Keeps the disk busy, so that the final sync has little to do, and gives back the pages that it
 * has finished with, so that a file of any size passes through a small cache. */
static gkv_status write_back(block_file *f, fault *err)
{
    if (f->bytes - f->flushed_bytes < WRITEBACK_BYTES + BUFSIZ)
        return GKV_OK;
    int fd = fileno(f->stream);
    sync_file_range(fd, (off_t)f->flushed_bytes, WRITEBACK_BYTES, SYNC_FILE_RANGE_WRITE);
    f->flushed_bytes += WRITEBACK_BYTES;
    if (f->flushed_bytes < MOST_CACHED_BYTES)
        return GKV_OK;
    /* Waiting takes the disk's errors, which fsync() would then not report again. */
    off_t oldest = (off_t)(f->flushed_bytes - MOST_CACHED_BYTES);
    if (sync_file_range(fd, oldest, WRITEBACK_BYTES, SYNC_FILE_RANGE_WAIT_BEFORE) != 0 &&
        errno != ENOSYS && errno != EPERM)
        return fault_errno(err, "cannot write %s", f->path);
    posix_fadvise(fd, oldest, WRITEBACK_BYTES, POSIX_FADV_DONTNEED);
    return GKV_OK;
}

gkv_status block_write(block_file *f, uint32_t type, writer *description, const void *data,
                       size_t data_bytes, fault *err)
{
    uint8_t header[BLOCK_HEADER_BYTES];
    writer w = WRITER_ON(header);
    put_u32(&w, type);
    put_u32(&w, (uint32_t)description->len);
    put_u32(&w, (uint32_t)data_bytes);
    put_u64(&w, hash_bytes(data, data_bytes, 0));
    put_u64(&w, header_checksum(f, header, description->data, description->len));
    f->blocks++;
    gkv_status status =
        description->failed ? fault_no_memory(err) : append(f, header, sizeof header, err);
    if (status == GKV_OK)
        status = append(f, description->data, description->len, err);
    writer_fini(description);
    TRY(status);
    TRY(append(f, data, data_bytes, err));
    note_progress(f);
    return write_back(f, err);
}

static gkv_status make_durable(block_file *f, fault *err)
{
    TRY(block_write(f, 0, &(writer){0}, NULL, 0, err));
    if (fflush(f->stream) != 0)
        return fault_errno(err, "cannot write %s", f->path);
    if (fsync(fileno(f->stream)) != 0)
        return fault_errno(err, "cannot sync %s", f->path);
    if (rename(temporary_of(f).text, f->path) != 0)
        return fault_errno(err, "cannot rename %s", temporary_of(f).text);
    if (sync_directory(dirname(temporary_of(f).text), err) == GKV_OK)
        return GKV_OK;
    unlink(f->path);
    return err->status;
}

gkv_status block_file_commit(block_file *f, gkv_status status, fault *err)
{
    if (status == GKV_OK)
        status = make_durable(f, err);
    if (status != GKV_OK)
        unlink(temporary_of(f).text);
    block_file_close(f);
    return status;
}

gkv_status block_damaged(const block_file *f, const char *how, fault *err)
{
    return fault_set(err, GKV_E_DATA, "%s is damaged: %s, at block %" PRIu64, f->path, how,
                     f->blocks);
}

static gkv_status take(block_file *f, void *out, size_t bytes, fault *err)
{
    if (bytes == 0 || fread(out, bytes, 1, f->stream) == 1)
        return GKV_OK;
    return ferror(f->stream) ? fault_errno(err, "cannot read %s", f->path)
                             : block_damaged(f, "it ends too early", err);
}

gkv_status block_file_open(block_file *f, const char *path, fault *err)
{
    *f = (block_file){.room = malloc(2 * BLOCK_MAX_BYTES)};
    text_copy(f->path, sizeof f->path, path);
    f->stream = fopen(path, "re");
    if (!f->stream)
        return fault_errno(err, "cannot open %s", path);
    if (!f->room)
        return fault_no_memory(err);
    uint8_t preamble[PREAMBLE_BYTES];
    TRY(take(f, preamble, sizeof preamble, err));
    f->bytes = sizeof preamble;
    reader r = {.data = preamble, .len = sizeof preamble};
    if (memcmp(get_bytes(&r, sizeof MAGIC - 1), MAGIC, sizeof MAGIC - 1) != 0)
        return block_damaged(f, "it does not begin as gradkv's files do", err);
    uint32_t version = get_u32(&r);
    if (version != FILE_VERSION)
        return fault_set(err, GKV_E_DATA,
                         "%s has format version %u, and gradkv %s reads version %d", path, version,
                         GKV_VERSION, FILE_VERSION);
    return GKV_OK;
}

void block_file_close(block_file *f)
{
    if (f->stream)
        fclose(f->stream);
    free(f->room);
    f->stream = NULL;
    f->room = NULL;
}

gkv_status block_next(block_file *f, fault *err)
{
    if (f->data_unread && fseeko(f->stream, f->data_bytes, SEEK_CUR) != 0)
        return fault_errno(err, "cannot read %s", f->path);
    uint8_t header[BLOCK_HEADER_BYTES];
    TRY(take(f, header, sizeof header, err));
    reader r = {.data = header, .len = sizeof header};
    f->type = get_u32(&r);
    size_t description_bytes = get_u32(&r);
    f->data_bytes = get_u32(&r);
    f->data_checksum = get_u64(&r);
    if (description_bytes > BLOCK_MAX_BYTES || f->data_bytes > BLOCK_MAX_BYTES)
        return block_damaged(f, "a length is impossible", err);
    TRY(take(f, f->room, description_bytes, err));
    if (get_u64(&r) != header_checksum(f, header, f->room, description_bytes))
        return block_damaged(f, "a checksum does not match", err);
    f->description = (reader){.data = f->room, .len = description_bytes};
    f->data_unread = f->data_bytes > 0;
    f->place = (block_place){f->bytes, f->blocks};
    f->bytes += sizeof header + description_bytes + f->data_bytes;
    note_progress(f);
    f->blocks++;
    return GKV_OK;
}

gkv_status block_seek(block_file *f, block_place place, fault *err)
{
    if (fseeko(f->stream, (off_t)place.offset, SEEK_SET) != 0)
        return fault_errno(err, "cannot read %s", f->path);
    f->bytes = place.offset;
    f->blocks = place.number;
    f->data_unread = false;
    return block_next(f, err);
}

gkv_status block_data(block_file *f, const uint8_t **data, fault *err)
{
    uint8_t *room = f->room + BLOCK_MAX_BYTES;
    f->data_unread = false;
    TRY(take(f, room, f->data_bytes, err));
    if (hash_bytes(room, f->data_bytes, 0) != f->data_checksum)
        return block_damaged(f, "a checksum does not match", err);
    *data = room;
    return GKV_OK;
}
