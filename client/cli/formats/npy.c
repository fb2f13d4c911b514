/* NumPy's .npy: a magic string, a version, a length, a Python dict that describes one array, and
 * the array's bytes. */
#include "base/text.h"
#include "client/cli/formats/format.h"
#include "client/cli/support/must.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_LEN (sizeof MAGIC - 1)
#define MAX_HEADER_BYTES MIB
#define HEADER_ALIGNMENT 64

static void skip_spaces(const char **at)
{
    *at += strspn(*at, " \t\r\n");
}

static bool accept(const char **at, const char *token)
{
    skip_spaces(at);
    bool found = strncmp(*at, token, strlen(token)) == 0;
    if (found)
        *at += strlen(token);
    return found;
}

/* Cuts what does not fit. */
static bool parse_string(const char **at, char *out, size_t out_bytes)
{
    if (!accept(at, "'") && !accept(at, "\""))
        return false;
    const char *start = *at, *end = start;
    for (; *end != start[-1]; end++) {
        end += *end == '\\';
        if (!*end)
            return false;
    }
    snprintf(out, out_bytes, "%.*s", (int)(end - start), start);
    *at = end + 1;
    return true;
}

/* Skips the rest of a list that describes a structured dtype. */
static bool skip_fields(const char **at, tensor *t)
{
    for (size_t depth = 1; depth > 0;) {
        char text[8];
        if (parse_string(at, text, sizeof text)) {
            t->pickled |= strcmp(text, "|O") == 0;
            continue;
        }
        if (!**at)
            return false;
        depth = depth + (**at == '[') - (**at == ']');
        ++*at;
    }
    return true;
}

static bool parse_descr(const char **at, tensor *t)
{
    if (accept(at, "[")) {
        text_copy(t->type_name, sizeof t->type_name, "structured");
        return skip_fields(at, t);
    }
    if (!parse_string(at, t->type_name, sizeof t->type_name) || !*t->type_name)
        return false;
    const char *code = t->type_name + (strchr("<>|=", *t->type_name) != NULL);
    t->big_endian = *t->type_name == '>';
    t->type = element_from_numpy(code);
    t->pickled = *code == 'O';
    if (t->pickled)
        text_copy(t->type_name, sizeof t->type_name, "object");
    return true;
}

/* Counts, but does not keep, dimensions past the limit. */
static bool parse_shape(const char **at, shape *out)
{
    if (!accept(at, "("))
        return false;
    while (!accept(at, ")")) {
        if (!isdigit((unsigned char)**at))
            return false;
        char *end;
        uint64_t dim = strtoull(*at, &end, 10);
        if (out->ndim < GKV_MAX_DIMS)
            out->dims[out->ndim] = dim;
        out->ndim++;
        *at = end + (*end == 'L'); /* as Python 2 wrote it */
        if (!accept(at, ","))
            return accept(at, ")");
    }
    return true;
}

static bool parse_order(const char **at, tensor *t)
{
    t->fortran_order = accept(at, "True");
    return t->fortran_order || accept(at, "False");
}

static bool parse_dict(const char *at, tensor *t)
{
    enum { DESCR = 1, ORDER = 2, SHAPE = 4 };
    unsigned missing = DESCR | ORDER | SHAPE;
    if (!accept(&at, "{"))
        return false;
    while (missing) {
        char key[16];
        if (!parse_string(&at, key, sizeof key) || !accept(&at, ":"))
            return false;
        if (missing & DESCR && strcmp(key, "descr") == 0 && parse_descr(&at, t))
            missing -= DESCR;
        else if (missing & ORDER && strcmp(key, "fortran_order") == 0 && parse_order(&at, t))
            missing -= ORDER;
        else if (missing & SHAPE && strcmp(key, "shape") == 0 && parse_shape(&at, &t->stored_shape))
            missing -= SHAPE;
        else
            return false;
        if (!accept(&at, ",") && missing)
            return false;
    }
    return accept(&at, "}");
}

static gkv_status parse_header(const char *text, uint64_t data_bytes, tensor *t, fault *err)
{
    if (!parse_dict(text, t))
        return fault_damaged(err, "the header is not a dict of descr, fortran_order and shape");
    if (t->stored_shape.ndim > GKV_MAX_DIMS)
        return fault_set(err, GKV_E_UNSUPPORTED, "%u dimensions are over the limit of %d",
                         t->stored_shape.ndim, GKV_MAX_DIMS);
    TRY(format_derive(t, 0, err));
    if (!t->type)
        t->stored_bytes = data_bytes;
    if (t->stored_bytes != data_bytes)
        return fault_set(
            err, GKV_E_DATA,
            "%s: the header describes %" PRIu64 " bytes of data, and %" PRIu64 " follow it",
            data_bytes < t->stored_bytes ? "truncated" : "damaged", t->stored_bytes, data_bytes);
    return GKV_OK;
}

gkv_status npy_read_header(npy_source source, void *arg, uint64_t size_bytes, tensor *t, fault *err)
{
    uint8_t start[MAGIC_LEN + 2];
    TRY(source(arg, start, sizeof start, err));
    if (memcmp(start, MAGIC, MAGIC_LEN) != 0)
        return fault_damaged(err, "it does not start as a NumPy array does");
    unsigned major = start[MAGIC_LEN], minor = start[MAGIC_LEN + 1];
    if (major < 1 || major > 3)
        return fault_set(err, GKV_E_UNSUPPORTED, "unknown .npy version %u.%u: gradkv reads 1 to 3",
                         major, minor);

    uint32_t len = 0;
    size_t len_bytes = major == 1 ? 2 : 4;
    TRY(source(arg, &len, len_bytes, err));
    t->data.offset = sizeof start + len_bytes + len;
    if (t->data.offset > size_bytes)
        return fault_set(err, GKV_E_DATA, "truncated: it ends within its header of %u bytes", len);
    if (len > MAX_HEADER_BYTES)
        return fault_damaged(err, "a header of %u bytes is over the limit of 1 MiB", len);

    char *text = NEW(char, len);
    gkv_status status = source(arg, text, len, err);
    if (status == GKV_OK)
        status = parse_header(text, size_bytes - t->data.offset, t, err);
    free(text);
    return status;
}

gkv_status npy_write_header(tensor *t, place start, fault *err)
{
    enum { PREFIX_BYTES = MAGIC_LEN + 4 };
    char header[10 * HEADER_ALIGNMENT] = MAGIC "\x01";
    char *dict = header + PREFIX_BYTES;
    size_t room = sizeof header - PREFIX_BYTES;
    text_append(dict, room, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                t->type->size_bytes == 1 ? '|' : '<', t->type->numpy);
    for (uint32_t d = 0; d < t->stored_shape.ndim; d++)
        text_append(dict, room, "%s%" PRIu64, d ? ", " : "", t->stored_shape.dims[d]);
    text_append(dict, room, "%s), }", t->stored_shape.ndim == 1 ? "," : "");

    size_t used = PREFIX_BYTES + strlen(dict);
    size_t total = ceil_div(used + 1, HEADER_ALIGNMENT) * HEADER_ALIGNMENT;
    memset(header + used, ' ', total - used);
    header[total - 1] = '\n';
    uint16_t len = (uint16_t)(total - PREFIX_BYTES);
    memcpy(dict - sizeof len, &len, sizeof len);
    t->data = place_after(start, total);
    return disk_write(start, header, total, err);
}

static bool recognize(const uint8_t magic[MAGIC_BYTES])
{
    return memcmp(magic, MAGIC, MAGIC_LEN) == 0;
}

static gkv_status read_next(void *arg, void *data, size_t len, fault *err)
{
    place *at = arg;
    TRY(disk_read(*at, data, len, err));
    at->offset += len;
    return GKV_OK;
}

static gkv_status read_headers(tensor_file *file, fault *err)
{
    TRY(format_allocate(file, 1, err));
    const char *name = basename(file->path);
    size_t suffix = format_by_extension(name) ? strlen(strrchr(name, '.')) : 0;
    tensor *t = &file->tensors[file->count++];
    *t = (tensor){.name = must(strndup(name, strlen(name) - suffix)), .data.fd = file->fd};
    return npy_read_header(read_next, &(place){file->fd}, file->size_bytes, t, err);
}

static gkv_status lay_out(tensor_writer *w, fault *err)
{
    if (w->count != 1)
        return fault_set(
            err, GKV_E_UNSUPPORTED,
            "a .npy file holds one array, and there are %zu: name one dense key, or write "
            ".safetensors or .npz",
            w->count);
    return npy_write_header(w->tensors, (place){w->draft.fd}, err);
}

const tensor_format format_npy = {
    .extension = ".npy",
    .recognize = recognize,
    .read_headers = read_headers,
    .lay_out = lay_out,
};
