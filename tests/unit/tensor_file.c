/* Files here are written byte by byte from the formats' descriptions. Those of the real NumPy and
 * safetensors are in tests/python/test_cli_files.py. */
#include "client/cli/formats/tensor_writer.h"
#include "client/cli/formats/transpose.h"
#include "client/cli/support/must.h"
#include "math/dtype.h"
#include "tests/support/support.h"

#include <dirent.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

TestSuite(tensor_file, .timeout = 60);

static const char *write_parts(const char *name, const void *prefix, size_t prefix_bytes,
                               const char *header, const void *data, size_t data_bytes)
{
    const char *path = scratch_path(name);
    FILE *out = fopen(path, "w");
    fwrite(prefix, 1, prefix_bytes, out);
    fputs(header, out);
    fwrite(data ? data : scratch_alloc(data_bytes + 1), 1, data_bytes, out);
    cr_assert_eq(fclose(out), 0);
    return path;
}

static const char *write_npy(const char *dict, const void *data, size_t data_bytes)
{
    uint8_t prefix[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, strlen(dict) & 255, strlen(dict) >> 8};
    return write_parts("x.npy", prefix, sizeof prefix, dict, data, data_bytes);
}

static const char *write_safetensors(const char *json, const void *data, size_t data_bytes)
{
    uint64_t len = strlen(json);
    return write_parts("x.safetensors", &len, sizeof len, json, data, data_bytes);
}

static tensor_file *open_and_load(const char *path, fault *err)
{
    tensor_file *file;
    gkv_status status = tensor_file_open(&file, path, err);
    for (size_t i = 0; status == GKV_OK && i < file->count; i++)
        status = tensor_load(file, &file->tensors[i], NULL, err);
    if (status == GKV_OK)
        return file;
    tensor_file_free(file);
    return NULL;
}

static void expect_refusal(const char *path, const char *why)
{
    fault err;
    cr_assert_null(open_and_load(path, &err), "accepted, but: %s", why);
    CHECK_CONTAINS(err.message, path);
    CHECK_CONTAINS(err.message, why);
}

static void read_only_tensor(const char *path, gkv_dtype dtype, void *out, size_t len)
{
    fault err;
    tensor_file *file = open_and_load(path, &err);
    cr_assert(file, "%s", err.message);
    cr_assert(file->count == 1 && file->tensors->dtype == dtype && file->tensors->len == len);
    cr_assert_eq(tensor_read(file, file->tensors, 0, out, len, &err), GKV_OK);
    tensor_file_free(file);
}

Test(tensor_file, npy_header_may_have_any_order_and_spelling)
{
    static const uint8_t columns[] = {0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0xff, 0xfe};
    int32_t rows[6];
    read_only_tensor(write_npy("{ \"shape\" : (2L,3L,),'fortran_order':True,\n'descr':'>i2'}  \n",
                               columns, sizeof columns),
                     GKV_DTYPE_I32, rows, 6);
    cr_assert_arr_eq(rows, ((int32_t[]){1, 2, 3, 4, 5, -2}), sizeof rows);
}

#define NPY(descr, shape) "{'descr': " descr ", 'fortran_order': False, 'shape': " shape "}"

Test(tensor_file, bad_npy_is_refused_by_name)
{
    static const struct {
        const char *dict;
        size_t data_bytes;
        const char *why;
    } cases[] = {
        {NPY("'<f4'", "(3,)"), 11, "truncated: the header describes 12 bytes of data, and 11"},
        {NPY("'<f4'", "(3,)"), 13, "damaged: the header describes 12 bytes of data, and 13"},
        {NPY("'<f4'", "(-3,)"), 12, "damaged: the header is not a dict"},
        {NPY("'<f4'", "(3 4)"), 48, "damaged: the header is not a dict"},
        {NPY("'<f4'", "(4294967296, 4294967296)"), 0, "impossibly large"},
        {NPY("'<f4'", "(0, 99999999999999999999999)"), 0, "impossibly large"},
        {NPY("'|u1'", "(1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1)"), 1,
         "17 dimensions are over the limit"},
        {NPY("'|O'", "(1,)"), 40, "pickle"},
        {NPY("[('a', '<f4'), ('b]', '|O')]", "(1,)"), 40, "pickle"},
        {NPY("[('a', [('b', '<f4')])]", "(1,)"), 4, "no dtype that holds structured"},
        {NPY("'<U5'", "(1,)"), 20, "no dtype that holds <U5"},
        {"{'descr': '<f4', 'shape': (), 'shape': ()}", 4, "not a dict"},
        {"{'descr': '<f4', 'shape': ()}", 4, "not a dict"},
        {"{'descr': '<f4\\", 4, "not a dict"},
        {"", 0, "not a dict"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(write_npy(cases[i].dict, NULL, cases[i].data_bytes), cases[i].why);

    expect_refusal(write_parts("v.npy", "\x93NUMPY\4\0\0\0\0\0", 12, "", NULL, 0), "version 4.0");
    expect_refusal(write_parts("h.npy", "\x93NUMPY\2\0\xff\xff\xff\xff", 12, "", NULL, 9),
                   "ends within its header");
    expect_refusal(write_npy(NPY("'<u8'", "()"), &(uint64_t){1ULL << 63}, 8),
                   "9223372036854775808 does not fit");
}

#define ENTRY(name, dtype, shape, offsets)                                                         \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":" shape ",\"data_offsets\":" offsets "}"

Test(tensor_file, bad_safetensors_is_refused_by_name)
{
    static const struct {
        const char *json;
        size_t data_bytes;
        const char *why;
    } cases[] = {
        {"{" ENTRY("a", "F32", "[2]", "[0,8]") "}", 7, "truncated: 'a' ends at byte"},
        {"{" ENTRY("a", "F32", "[2]", "[0,8]") "}", 10, "2 bytes follow the last tensor"},
        {"{" ENTRY("a", "F32", "[3]", "[0,8]") "}", 8, "'a': damaged: its dtype and shape take 12"},
        {"{" ENTRY("a", "F32", "[2]", "[4,12]") "}", 12, "'a' follows a gap"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2]") "," ENTRY("b", "U8", "[2]", "[1,3]") "}", 3,
         "'b' overlaps"},
        {"{" ENTRY("a", "U8", "[1]", "[0,1]") "," ENTRY("a", "U8", "[1]", "[1,2]") "}", 2,
         "duplicate"},
        {"{" ENTRY("a", "U8", "[2]", "[2,0]") "}", 2, "data_offsets are 2 and 0"},
        {"{" ENTRY("a", "U8", "[2]", "[0,2,4]") "}", 2, "two data_offsets"},
        {"{" ENTRY("a", "U8", "[-2]", "[0,2]") "}", 2, "not a whole number"},
        {"{" ENTRY("a", "U8", "2", "[0,2]") "}", 2, "not a list"},
        {"{" ENTRY("a", "F64", "[4294967296,4294967296]", "[0,0]") "}", 0, "impossibly large"},
        {"{" ENTRY("a", "F4", "[2]", "[0,1]") "}", 1, "no dtype that holds F4"},
        {"{\"a\":", 0, "not valid JSON"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        expect_refusal(write_safetensors(cases[i].json, NULL, cases[i].data_bytes), cases[i].why);

    expect_refusal(write_parts("big", &(uint64_t){UINT64_MAX}, 8, "{}", NULL, 0),
                   "limit of 100 MB");
    expect_refusal(write_parts("cut", &(uint64_t){3}, 8, "{}", NULL, 0), "ends within its header");
}

Test(tensor_file, other_things_are_refused_by_name)
{
    expect_refusal(scratch_write("empty.npy", ""), "the file is empty");
    expect_refusal(scratch_write("model.pkl", "\x80\x04\x95 and so on"), "pickle");
    expect_refusal(scratch_write("notes.npz", "some words"), "not a .npy, .npz or safetensors");
    expect_refusal(scratch_write("cut.npz", "PK\3\4 and no more"), "truncated or damaged");
    expect_refusal(scratch_path("absent.npy"), "No such file");
    expect_refusal(scratch_dir(), "folder");
}

Test(tensor_file, f8_widens_exactly)
{
    uint8_t bytes[256];
    uint16_t e4m3[256], e5m2[256];
    for (size_t i = 0; i < 256; i++)
        bytes[i] = (uint8_t)i;
    read_only_tensor(
        write_safetensors("{" ENTRY("a", "F8_E4M3", "[256]", "[0,256]") "}", bytes, 256),
        GKV_DTYPE_F16, e4m3, 256);
    read_only_tensor(
        write_safetensors("{" ENTRY("a", "F8_E5M2", "[256]", "[0,256]") "}", bytes, 256),
        GKV_DTYPE_F16, e5m2, 256);
    for (int i = 0; i < 256; i++) {
        int sign = i & 0x80 ? -1 : 1, exponent = i >> 3 & 15;
        double got = dtype_load(GKV_DTYPE_F16, e4m3, i);
        double value = exponent ? ldexp(8 + i % 8, exponent - 10) : ldexp(i % 8, -9);
        cr_assert((i & 0x7f) == 0x7f ? isnan(got) : got == sign * value, "E4M3 %d", i);

        exponent = i >> 2 & 31;
        value = exponent ? ldexp(4 + i % 4, exponent - 17) : ldexp(i % 4, -16);
        got = dtype_load(GKV_DTYPE_F16, e5m2, i);
        cr_assert(exponent == 31 ? !isfinite(got) : got == sign * value, "E5M2 %d", i);
    }
}

Test(tensor_file, transposing_in_tiles_matches_the_index_formula)
{
    unsigned seed = 1;
    for (int trial = 0; trial < 300; trial++) {
        shape dims = {2 + rand_r(&seed) % 3};
        uint32_t len = 1;
        for (uint32_t d = 0; d < dims.ndim; d++)
            len *= dims.dims[d] = 1 + rand_r(&seed) % 9;
        uint32_t *values = scratch_alloc(len * sizeof *values);
        for (uint32_t i = 0; i < len; i++)
            values[i] = i;

        fault err;
        place from = {0};
        cr_assert_eq(scratch_open(&from.fd, 0, &err), GKV_OK);
        place to = place_after(from, len * sizeof *values);
        cr_assert_eq(disk_write(from, values, len * sizeof *values, &err), GKV_OK);
        cr_assert_eq(transpose(from, to, &dims, 4, 1 + rand_r(&seed) % 200, NULL, &err), GKV_OK);
        cr_assert_eq(disk_read(to, values, len * sizeof *values, &err), GKV_OK);
        close(from.fd);

        for (uint32_t i = 0; i < len; i++) {
            uint64_t fortran = 0, rest = i;
            for (uint32_t d = dims.ndim; d-- > 0; rest /= dims.dims[d])
                fortran = fortran * dims.dims[d] + rest % dims.dims[d];
            CHECK_THAT(values[i] == fortran, "trial %d, element %u", trial, i);
        }
    }
}

static const char *const names[] = {"w.npy", "w.npz", "w.safetensors"};
static const float weights[] = {1, 2, 3, 4, 5, 6};

static void write_weights(const char *path, bool commit)
{
    tensor *only = NEW(tensor, 1);
    *only = tensor_of("w", element_from_dtype(GKV_DTYPE_F32), &(shape){2, {2, 3}});
    tensor_writer w;
    fault err;
    cr_assert_eq(tensor_writer_init(&w, path, false, only, 1, &err), GKV_OK);
    cr_assert_eq(disk_write(place_after(w.tensors->data, 8), weights + 2, 16, &err), GKV_OK);
    cr_assert_eq(disk_write(w.tensors->data, weights, 8, &err), GKV_OK);
    cr_assert(!commit || tensor_writer_commit(&w, &err) == GKV_OK, "%s", err.message);
    tensor_writer_fini(&w);
}

static size_t count_files(void)
{
    size_t count = 0;
    DIR *folder = opendir(scratch_dir());
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

Test(tensor_file, a_file_is_replaced_only_by_a_commit)
{
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        const char *path = scratch_write(names[i], "the old one");
        size_t files = count_files();
        write_weights(path, false);
        cr_assert_str_eq(scratch_read(path, NULL), "the old one");
        write_weights(path, true);
        cr_assert_eq(count_files(), files);

        float back[6];
        read_only_tensor(path, GKV_DTYPE_F32, back, 6);
        cr_assert_arr_eq(back, weights, sizeof back);
    }
}

Test(tensor_file, every_cut_is_refused_and_no_flipped_bit_crashes)
{
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        write_weights(scratch_path(names[i]), true);
        size_t len;
        char *bytes = scratch_read(scratch_path(names[i]), &len);
        for (size_t at = 0; at < len; at++) {
            expect_refusal(write_parts("cut", bytes, at, "", NULL, 0), ": ");

            fault err;
            bytes[at] ^= (char)(1 << at % 8);
            const char *flipped = write_parts("flipped", bytes, len, "", NULL, 0);
            bytes[at] ^= (char)(1 << at % 8);
            tensor_file *file = open_and_load(flipped, &err);
            if (!file)
                CHECK_CONTAINS(err.message, flipped);
            tensor_file_free(file);
        }
    }
}
