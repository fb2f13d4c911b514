/* NumPy's .npz: a zip archive of .npy files. A member can only be read and written in order, so
 * both directions go through a scratch file. */
#include "base/text.h"
#include "client/cli/formats/format.h"
#include "client/cli/formats/zip_window.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <string.h>

#define UNPACK_BYTES MIB
#define DEFLATE_LEVEL 1 /* higher ones take several times as long, and gain little on weights */

static gkv_status zip_fault(zip_error_t *error, const char *what, fault *err)
{
    return fault_set(err, GKV_E_DATA, "%s: %s", what, zip_error_strerror(error));
}

static gkv_status open_archive(zip_t **archive, int fd, uint64_t size_bytes, int flags, fault *err)
{
    zip_error_t error;
    zip_error_init(&error);
    zip_source_t *source = zip_window_new((place){fd}, size_bytes, NULL);
    *archive = zip_open_from_source(source, flags, &error);
    if (*archive)
        return GKV_OK;
    zip_source_free(source);
    zip_fault(&error, "truncated or damaged", err);
    zip_error_fini(&error);
    return GKV_E_DATA;
}

static bool recognize(const uint8_t magic[MAGIC_BYTES])
{
    return memcmp(magic, "PK\3\4", 4) == 0 || memcmp(magic, "PK\5\6", 4) == 0;
}

static gkv_status read_next(void *member, void *data, size_t len, fault *err)
{
    for (size_t done = 0; done < len;) {
        zip_int64_t got = zip_fread(member, (char *)data + done, len - done);
        if (got < 0)
            return zip_fault(zip_file_get_error(member), "damaged", err);
        if (got == 0)
            return fault_set(err, GKV_E_DATA, "truncated: the member ends early");
        done += (size_t)got;
    }
    return GKV_OK;
}

static gkv_status open_member(zip_t *archive, uint64_t index, zip_file_t **member, fault *err)
{
    *member = zip_fopen_index(archive, index, 0);
    return *member ? GKV_OK : zip_fault(zip_get_error(archive), "cannot be unpacked", err);
}

static gkv_status read_member_header(tensor_file *file, const zip_stat_t *entry, fault *err)
{
    if (path_ends_with(entry->name, ".pkl"))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "this is a pickle, as torch.save writes, " PICKLE_ADVICE);
    bool is_array = path_ends_with(entry->name, ".npy");
    tensor *t = &file->tensors[file->count++];
    t->name = must(strndup(entry->name, strlen(entry->name) - (is_array ? strlen(".npy") : 0)));
    t->member = entry->index;
    if (!is_array) {
        text_copy(t->type_name, sizeof t->type_name, "raw bytes");
        t->stored_shape = (shape){1, {entry->size}};
        return format_derive(t, 1, err);
    }
    zip_file_t *member;
    TRY(open_member(file->archive, t->member, &member, err));
    gkv_status status = npy_read_header(read_next, member, entry->size, t, err);
    zip_fclose(member);
    return status;
}

static gkv_status read_headers(tensor_file *file, fault *err)
{
    TRY(open_archive(&file->archive, file->fd, file->size_bytes, ZIP_RDONLY, err));
    uint64_t count = (uint64_t)zip_get_num_entries(file->archive, 0);
    TRY(format_allocate(file, count, err));
    for (uint64_t i = 0; i < count; i++) {
        zip_stat_t entry;
        if (zip_stat_index(file->archive, i, 0, &entry) != 0)
            return zip_fault(zip_get_error(file->archive), "damaged", err);
        if (!path_ends_with(entry.name, "/") && read_member_header(file, &entry, err) != GKV_OK)
            return fault_prefix(err, "'%s'", entry.name);
    }
    return GKV_OK;
}

static gkv_status copy_member(zip_file_t *member, const tensor *t, place to, char *buffer,
                              progress *bar, fault *err)
{
    for (uint64_t done = 0; done < t->data.offset; done += UNPACK_BYTES)
        TRY(read_next(member, buffer, min_u64(UNPACK_BYTES, t->data.offset - done), err));
    for (uint64_t done = 0; done < t->stored_bytes; done += UNPACK_BYTES) {
        size_t len = min_u64(UNPACK_BYTES, t->stored_bytes - done);
        TRY(read_next(member, buffer, len, err));
        TRY(disk_write(place_after(to, done), buffer, len, err));
        progress_add(bar, len);
    }
    /* libzip compares the checksum only when asked to read past the end. */
    zip_int64_t more = zip_fread(member, buffer, 1);
    if (more < 0)
        return zip_fault(zip_file_get_error(member), "damaged", err);
    return more ? fault_damaged(err, "the member is longer than the archive says") : GKV_OK;
}

static gkv_status unpack(tensor_file *file, const tensor *t, place to, progress *bar, fault *err)
{
    zip_file_t *member;
    TRY(open_member(file->archive, t->member, &member, err));
    char *buffer = must(malloc(UNPACK_BYTES));
    gkv_status status = copy_member(member, t, to, buffer, bar, err);
    free(buffer);
    zip_fclose(member);
    return status;
}

static place end_of(const tensor *t)
{
    return place_after(t->data, t->stored_bytes);
}

static place start_of(const tensor_writer *w, size_t index)
{
    return index ? end_of(&w->tensors[index - 1]) : (place){w->staging_fd};
}

static gkv_status lay_out(tensor_writer *w, fault *err)
{
    TRY(scratch_open_beside(&w->staging_fd, w->draft.path, err));
    for (size_t i = 0; i < w->count; i++)
        TRY(npy_write_header(&w->tensors[i], start_of(w, i), err));
    return GKV_OK;
}

static bool add_member(zip_t *archive, const tensor_writer *w, size_t index, progress *bar)
{
    char name[TENSOR_MAX_NAME_BYTES + sizeof ".npy"];
    snprintf(name, sizeof name, "%s.npy", w->tensors[index].name);
    place start = start_of(w, index);
    zip_source_t *source =
        zip_window_new(start, end_of(&w->tensors[index]).offset - start.offset, bar);
    if (zip_file_add(archive, name, source, ZIP_FL_ENC_UTF_8) < 0) {
        zip_source_free(source);
        return false;
    }
    return zip_set_file_compression(archive, index, w->compress ? ZIP_CM_DEFLATE : ZIP_CM_STORE,
                                    w->compress ? DEFLATE_LEVEL : 0) == 0;
}

static gkv_status pack(tensor_writer *w, fault *err)
{
    zip_t *archive;
    TRY(open_archive(&archive, w->draft.fd, 0, ZIP_CREATE | ZIP_TRUNCATE, err));
    progress bar = progress_start("packing", start_of(w, w->count).offset);
    bool fine = true;
    for (size_t i = 0; fine && i < w->count; i++)
        fine = add_member(archive, w, i, &bar);
    fine = fine && zip_close(archive) == 0;
    progress_end(&bar);
    if (fine)
        return GKV_OK;
    fault_format(err, GKV_E_SYSTEM, "cannot write the archive: %s", zip_strerror(archive));
    zip_discard(archive);
    return GKV_E_SYSTEM;
}

const tensor_format format_npz = {
    .extension = ".npz",
    .compresses = true,
    .recognize = recognize,
    .read_headers = read_headers,
    .unpack = unpack,
    .lay_out = lay_out,
    .pack = pack,
};
