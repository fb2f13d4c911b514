/* safetensors: a u64 length, that much JSON that describes each tensor, and their bytes, with no
 * gap or overlap. */
#include "base/text.h"
#include "client/cli/formats/format.h"
#include "client/cli/support/must.h"

#include <inttypes.h>
#include <jansson.h>
#include <string.h>

#define MAX_HEADER_BYTES 100000000 /* the format's own limit */
#define METADATA "__metadata__"

static bool recognize(const uint8_t magic[MAGIC_BYTES])
{
    return magic[sizeof(uint64_t)] == '{';
}

static gkv_status parse_shape(const json_t *dims, shape *out, fault *err)
{
    if (!json_is_array(dims))
        return fault_damaged(err, "the shape is not a list");
    if (json_array_size(dims) > GKV_MAX_DIMS)
        return fault_set(err, GKV_E_UNSUPPORTED, "%zu dimensions are over the limit of %d",
                         json_array_size(dims), GKV_MAX_DIMS);
    for (; out->ndim < json_array_size(dims); out->ndim++) {
        const json_t *dim = json_array_get(dims, out->ndim);
        if (!json_is_integer(dim) || json_integer_value(dim) < 0)
            return fault_damaged(err, "a dimension is not a whole number of 0 or more");
        out->dims[out->ndim] = (uint64_t)json_integer_value(dim);
    }
    return GKV_OK;
}

static gkv_status parse_tensor(json_t *entry, place data, tensor *t, fault *err)
{
    const char *dtype;
    json_t *dims;
    json_int_t begin, end;
    if (json_unpack(entry, "{s:s, s:o, s:[II!]}", "dtype", &dtype, "shape", &dims, "data_offsets",
                    &begin, &end) != 0)
        return fault_damaged(err, "expected a dtype, a shape and two data_offsets");
    if (begin < 0 || end < begin)
        return fault_damaged(err, "its data_offsets are %lld and %lld", begin, end);

    t->type = element_from_safetensors(dtype);
    text_copy(t->type_name, sizeof t->type_name, dtype);
    t->data = place_after(data, (uint64_t)begin);
    TRY(parse_shape(dims, &t->stored_shape, err));
    TRY(format_derive(t, 0, err));
    if (!t->type)
        t->stored_bytes = (uint64_t)(end - begin);
    if (t->stored_bytes != (uint64_t)(end - begin))
        return fault_damaged(
            err, "its dtype and shape take %" PRIu64 " bytes, and its data_offsets %lld",
            t->stored_bytes, end - begin);
    return GKV_OK;
}

static int by_place(const void *left, const void *right)
{
    const tensor *a = left, *b = right;
    if (a->data.offset != b->data.offset)
        return a->data.offset < b->data.offset ? -1 : 1;
    return (a->stored_bytes > b->stored_bytes) - (a->stored_bytes < b->stored_bytes);
}

static gkv_status check_coverage(tensor_file *file, uint64_t at, fault *err)
{
    qsort(file->tensors, file->count, sizeof *file->tensors, by_place);
    for (const tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        if (t->data.offset != at)
            return fault_damaged(err, "'%s' %s", t->name,
                                 t->data.offset < at ? "overlaps another tensor" : "follows a gap");
        if (t->stored_bytes > file->size_bytes - at)
            return fault_set(err, GKV_E_DATA,
                             "truncated: '%s' ends at byte %" PRIu64 ", and the file at %" PRIu64,
                             t->name, at + t->stored_bytes, file->size_bytes);
        at += t->stored_bytes;
    }
    if (at != file->size_bytes)
        return fault_damaged(err, "%" PRIu64 " bytes follow the last tensor",
                             file->size_bytes - at);
    return GKV_OK;
}

static gkv_status parse_header(tensor_file *file, json_t *header, place data, fault *err)
{
    json_object_del(header, METADATA);
    TRY(format_allocate(file, json_object_size(header), err));
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry)
    {
        tensor *t = &file->tensors[file->count++];
        t->name = must(strdup(name));
        if (parse_tensor(entry, data, t, err) != GKV_OK)
            return fault_prefix(err, "'%s'", name);
    }
    return check_coverage(file, data.offset, err);
}

static gkv_status load_json(place from, size_t len, json_t **header, fault *err)
{
    char *text = NEW(char, len);
    json_error_t error;
    gkv_status status = disk_read(from, text, len, err);
    *header = status == GKV_OK ? json_loadb(text, len, JSON_REJECT_DUPLICATES, &error) : NULL;
    free(text);
    TRY(status);
    return *header ? GKV_OK : fault_damaged(err, "the header is not valid JSON: %s", error.text);
}

static gkv_status read_headers(tensor_file *file, fault *err)
{
    uint64_t len;
    TRY(disk_read((place){file->fd}, &len, sizeof len, err));
    if (len > MAX_HEADER_BYTES)
        return fault_damaged(err, "a header of %" PRIu64 " bytes is over the limit of 100 MB", len);
    if (len > file->size_bytes - sizeof len)
        return fault_set(err, GKV_E_DATA,
                         "truncated: it ends within its header of %" PRIu64 " bytes", len);
    json_t *header;
    TRY(load_json((place){file->fd, sizeof len}, len, &header, err));
    gkv_status status = parse_header(file, header, (place){file->fd, sizeof len + len}, err);
    json_decref(header);
    return status;
}

static json_t *describe(const tensor *t)
{
    json_t *dims = json_array();
    for (uint32_t d = 0; d < t->stored_shape.ndim; d++)
        json_array_append_new(dims, must(json_integer((json_int_t)t->stored_shape.dims[d])));
    uint64_t end = t->data.offset + t->stored_bytes;
    return must(json_pack("{s:s, s:o, s:[II]}", "dtype", tensor_safetensors_type(t), "shape", dims,
                          "data_offsets", (json_int_t)t->data.offset, (json_int_t)end));
}

/* As safetensors' own save_model() does, it names the tied tensors that the file leaves out. */
static json_t *compose_metadata(const tensor_writer *w)
{
    json_t *metadata = must(json_object());
    for (const tensor *t = w->tensors; t < w->tensors + w->count; t++)
        if (t->tied_to)
            json_object_set_new(metadata, t->name, json_string(t->tied_to));
    /* Hugging Face's loaders ask which framework's layout the tensors have. */
    json_object_set_new(metadata, "format", must(json_string("pt")));
    return metadata;
}

/* Wider elements go first, so that each tensor is aligned for readers that map the file. */
static char *compose_header(tensor_writer *w)
{
    json_t *header = must(json_pack("{s:o}", METADATA, compose_metadata(w)));
    uint64_t at = 0;
    for (size_t width = sizeof(uint64_t); width > 0; width /= 2) {
        for (tensor *t = w->tensors; t < w->tensors + w->count; t++) {
            if (t->tied_to || (t->type ? element_bytes(t->type) : 1) != width)
                continue;
            t->data = (place){w->draft.fd, at};
            at += t->stored_bytes;
            json_object_set_new(header, t->name, describe(t));
        }
    }
    char *text = must(json_dumps(header, JSON_COMPACT));
    json_decref(header);
    return text;
}

static gkv_status write_header(tensor_writer *w, const char *text, fault *err)
{
    uint64_t used = strlen(text), len = ceil_div(used, sizeof len) * sizeof len;
    if (len > MAX_HEADER_BYTES)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "the header for %zu keys is over the format's limit of 100 MB: write .npz",
                         w->count);
    for (size_t i = 0; i < w->count; i++)
        w->tensors[i].data.offset += sizeof len + len;
    TRY(disk_write((place){w->draft.fd}, &len, sizeof len, err));
    TRY(disk_write((place){w->draft.fd, sizeof len}, text, used, err));
    return disk_write((place){w->draft.fd, sizeof len + used}, "        ", len - used, err);
}

static gkv_status lay_out(tensor_writer *w, fault *err)
{
    for (size_t i = 0; i < w->count; i++)
        if (strcmp(w->tensors[i].name, METADATA) == 0)
            return fault_set(err, GKV_E_UNSUPPORTED,
                             "the format reserves the name '" METADATA "': write .npz");
    char *text = compose_header(w);
    gkv_status status = write_header(w, text, err);
    free(text);
    return status;
}

const tensor_format format_safetensors = {
    .extension = ".safetensors",
    .recognize = recognize,
    .read_headers = read_headers,
    .lay_out = lay_out,
};
