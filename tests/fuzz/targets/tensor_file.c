/* .npy, .npz and safetensors files, from their headers to their values. */
#include "client/cli/formats/tensor_file.h"
#include "math/dtype.h"
#include "tests/fuzz/target.h"

#include <stdio.h>
#include <stdlib.h>
#include <zip.h>

/* A few bytes of an archive may rightly unpack to far more. */
#define MOST_LOADED_BYTES MIB

static void read_tensor(tensor_file *file, tensor *t)
{
    fault err;
    if (t->stored_bytes > MOST_LOADED_BYTES || !accepted(tensor_load(file, t, NULL, &err), &err))
        return;
    uint64_t len = 1;
    for (uint32_t d = 0; d < t->shape.ndim; d++)
        len *= t->shape.dims[d];
    REQUIRE(len == t->len && dtype_valid((int)t->dtype));
    void *values = malloc(len * dtype_size(t->dtype) + 1);
    REQUIRE(values);
    REQUIRE_THAT(tensor_read(file, t, 0, values, len, &err) == GKV_OK, "%s", err.message);
    free(values);
}

static void read_file(const void *data, size_t len)
{
    tensor_file *file;
    fault err;
    if (!accepted(tensor_file_open(&file, as_file(data, len), &err), &err))
        return;
    for (tensor *t = file->tensors; t < file->tensors + file->count; t++) {
        REQUIRE(tensor_file_find(file, t->name) == t);
        read_tensor(file, t);
    }
    tensor_file_free(file);
}

/* The headers begin with their own lengths, which few mutations would keep right. So an input may
 * also be a header, a NUL and the data. */
enum { AS_IT_IS, NPY, SAFETENSORS, FORMS };

static writer assemble(int form, reader input)
{
    size_t header_bytes = strnlen((const char *)input.data, input.len);
    writer w = {0};
    if (form == NPY) {
        put_bytes(&w, "\x93NUMPY\x01", 8);
        put_u16(&w, (uint16_t)header_bytes);
    } else {
        put_u64(&w, header_bytes);
    }
    put_bytes(&w, input.data, header_bytes);
    if (get_bytes(&input, header_bytes + 1))
        put_bytes(&w, input.data, input.len);
    return w;
}

static void run(reader input)
{
    int form = get_u8(&input) % FORMS;
    if (form == AS_IT_IS) {
        read_file(input.data, input.len);
        return;
    }
    writer w = assemble(form, input);
    read_file(w.data, w.len);
    writer_fini(&w);
}

static void sow_archive(sow_fn *sow, const writer *member, int method)
{
    zip_source_t *memory = zip_source_buffer_create(NULL, 0, 0, NULL);
    zip_t *archive = zip_open_from_source(memory, ZIP_TRUNCATE, NULL);
    REQUIRE(archive);
    zip_source_keep(memory);
    for (zip_uint64_t i = 0; i < 2; i++) {
        zip_source_t *source = zip_source_buffer(archive, member->data, member->len, 0);
        REQUIRE(zip_file_add(archive, i ? "b.npy" : "a.npy", source, 0) >= 0);
        REQUIRE(zip_set_file_compression(archive, i, method, 0) == 0);
        REQUIRE(zip_file_set_mtime(archive, i, 1 << 30, 0) == 0);
    }
    REQUIRE(zip_close(archive) == 0 && zip_source_open(memory) == 0);
    uint8_t bytes[1024] = {AS_IT_IS};
    sow(bytes, 1 + (size_t)zip_source_read(memory, bytes + 1, sizeof bytes - 1));
    zip_source_close(memory);
    zip_source_free(memory);
}

static void sow_header(sow_fn *sow, uint8_t form, const char *header, size_t data_bytes)
{
    writer parts = {0};
    put_u8(&parts, form);
    put_bytes(&parts, header, strlen(header) + 1);
    for (size_t i = 0; i < data_bytes; i++)
        put_u8(&parts, (uint8_t)i);
    writer file = assemble(form, (reader){.data = parts.data + 1, .len = parts.len - 1});
    sow_writer(sow, &parts);
    put_u8(&parts, AS_IT_IS);
    put_bytes(&parts, file.data, file.len);
    sow_writer(sow, &parts);
    if (form == NPY && data_bytes == 24) {
        sow_archive(sow, &file, ZIP_CM_STORE);
        sow_archive(sow, &file, ZIP_CM_DEFLATE);
    }
    writer_fini(&file);
}

static void seed(sow_fn *sow)
{
    static const char *const numpy[] = {"<f4", ">f8", "<f2", "|b1", ">u8", "<u2", "<c8", "|O8"};
    static const char *const safe[] = {"F32", "F64", "BF16", "BOOL", "U64", "I16", "C64", "X"};
    char header[300];
    for (size_t i = 0; i < COUNT_OF(numpy); i++) {
        size_t bytes = 6 * (size_t)(numpy[i][2] - '0');
        snprintf(header, sizeof header, "{'descr': '%s', 'fortran_order': %s, 'shape': (2, 3), }\n",
                 numpy[i], i % 2 ? "False" : "True");
        sow_header(sow, NPY, header, bytes);
        snprintf(header, sizeof header,
                 "{\"__metadata__\":{\"a\":\"b\"},"
                 "\"w\":{\"dtype\":\"%s\",\"shape\":[2,3],\"data_offsets\":[1,%zu]},"
                 "\"b\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[0,1]}}",
                 safe[i], bytes + 1);
        sow_header(sow, SAFETENSORS, header, bytes + 1);
    }
    sow_header(sow, NPY, "{'descr': [('a', '<i4')], 'fortran_order': False, 'shape': (1L,)}", 4);
}

const fuzz_target fuzz_tensor_file = {"tensor_file", run, seed};
