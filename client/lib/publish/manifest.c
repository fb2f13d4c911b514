#include "client/lib/publish/manifest.h"

#include "base/hash.h"
#include "schema/spec.h"
#include "wire/frame.h"
#include "wire/messages.h"

#include <inttypes.h>
#include <stdlib.h>

#define DTYPE_TEXT_BYTES 16
#define MANIFEST_RUN_ID 0
#define PADDED_BYTES (4 * KIB) /* so that a longer note seldom changes the last page's size */

unsigned gkv_element_bits(const char *dtype)
{
    static const struct {
        const char *name;
        unsigned bits;
    } known[] = {
        {"F4", 4},          {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"BOOL", 8},    {"U8", 8},
        {"I8", 8},          {"F8_E5M2", 8}, {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8},
        {"F8_E5M2FNUZ", 8}, {"I16", 16},    {"U16", 16},    {"F16", 16},    {"BF16", 16},
        {"I32", 32},        {"U32", 32},    {"F32", 32},    {"C64", 64},    {"F64", 64},
        {"I64", 64},        {"U64", 64},
    };
    for (size_t i = 0; dtype && i < COUNT_OF(known); i++)
        if (strcmp(known[i].name, dtype) == 0)
            return known[i].bits;
    return 0;
}

/* ---- Runs ---- */

uint64_t run_page_id(const page_run *run, uint64_t index)
{
    return hash_u64(index, run->id);
}

page_shape run_page_shape(const page_run *run, uint64_t index)
{
    return (page_shape){(uint32_t)min_u64(run->bytes - index * FULL_PAGE_BYTES, FULL_PAGE_BYTES),
                        run->width};
}

page_run manifest_run(uint64_t bytes)
{
    return (page_run){MANIFEST_RUN_ID, bytes, sizeof(uint64_t)};
}

/* ---- Boxes ---- */

uint64_t count_elements(const uint64_t *extent, uint32_t ndim)
{
    uint64_t count = 1;
    for (uint32_t d = 0; d < ndim; d++)
        count *= extent[d];
    return count;
}

static gkv_status check_bounds(const gkv_named_tensor *t, unsigned bits, fault *err)
{
    uint64_t room = 1;
    for (uint32_t d = 0; d < t->ndim; d++) {
        if (__builtin_mul_overflow(room, max_u64(t->shape[d], 1), &room) || room > MAX_KEY_ELEMS)
            return fault_set(err, GKV_E_INVALID, "it has more than 2^48 elements");
        if (t->start[d] > t->shape[d] || t->extent[d] > t->shape[d] - t->start[d])
            return fault_set(err, GKV_E_INVALID,
                             "its box has %" PRIu64 " indices from %" PRIu64
                             " on in dimension %u, which has %" PRIu64,
                             t->extent[d], t->start[d], d, t->shape[d]);
        if (bits < 8 && t->extent[d] != t->shape[d])
            return fault_set(err, GKV_E_UNSUPPORTED, "%s cannot be cut into boxes", t->dtype);
    }
    if (count_elements(t->extent, t->ndim) * bits % 8 != 0)
        return fault_set(err, GKV_E_INVALID, "its elements of %s do not fill whole bytes",
                         t->dtype);
    return GKV_OK;
}

static gkv_status describe(tensor_box *box, fault *err)
{
    static const uint64_t origin[GKV_MAX_DIMS];
    gkv_named_tensor *t = &box->of;
    unsigned bits = gkv_element_bits(t->dtype);
    if (!bits)
        return fault_set(err, GKV_E_INVALID, "its dtype '%s' is none of safetensors', such as BF16",
                         t->dtype ? t->dtype : "");
    if (t->ndim > GKV_MAX_DIMS)
        return fault_set(err, GKV_E_INVALID, "it has more than %d dimensions", GKV_MAX_DIMS);
    if (t->ndim > 0 && (!t->shape || !t->start != !t->extent))
        return fault_set(err, GKV_E_INVALID, "it needs a shape, and a start for an extent");
    t->shape = t->ndim ? t->shape : origin;
    t->start = t->start ? t->start : origin;
    t->extent = t->extent ? t->extent : t->shape;
    TRY(check_bounds(t, bits, err));

    uint64_t id = hash_text(t->dtype, hash_text(t->name, 0));
    id = hash_bytes(t->start, t->ndim * sizeof *t->start, id);
    id = hash_bytes(t->extent, t->ndim * sizeof *t->extent, id);
    box->run = (page_run){id, count_elements(t->extent, t->ndim) * bits / 8, (bits + 7) / 8};
    return GKV_OK;
}

gkv_status box_describe(tensor_box *box, const gkv_named_tensor *tensor, fault *err)
{
    *box = (tensor_box){*tensor};
    TRY(check_name("tensor", tensor->name, GKV_MAX_KEY_BYTES, err));
    return describe(box, err) == GKV_OK ? GKV_OK : fault_prefix(err, "tensor '%s'", tensor->name);
}

static void pad_to(writer *w, size_t multiple)
{
    while (w->len % multiple != 0 && !w->failed)
        put_u8(w, 0);
}

void put_box(writer *w, const tensor_box *box)
{
    const gkv_named_tensor *t = &box->of;
    put_text(w, t->name);
    put_text(w, t->dtype);
    put_u8(w, (uint8_t)t->ndim);
    pad_to(w, sizeof(uint64_t));
    put_bytes(w, t->shape, t->ndim * sizeof(uint64_t));
    put_bytes(w, t->start, t->ndim * sizeof(uint64_t));
    put_bytes(w, t->extent, t->ndim * sizeof(uint64_t));
    put_u64(w, box->run.id);
}

void put_manifest_end(writer *w, const void *note, size_t note_bytes)
{
    put_text(w, "");
    put_u32(w, (uint32_t)note_bytes);
    put_bytes(w, note, note_bytes);
    pad_to(w, PADDED_BYTES);
}

/* The manifest's length is a multiple of 8, so what is left of it tells the alignment. */
static const uint64_t *get_words(reader *r, uint64_t count)
{
    get_bytes(r, r->len % sizeof(uint64_t));
    return (const uint64_t *)get_bytes(r, count * sizeof(uint64_t));
}

static gkv_status get_box(reader *r, const char *name, tensor_box *box, fault *err)
{
    gkv_named_tensor t = {name};
    t.dtype = get_text(r, DTYPE_TEXT_BYTES);
    t.ndim = get_u8(r);
    t.shape = get_words(r, t.ndim);
    t.start = get_words(r, t.ndim);
    t.extent = get_words(r, t.ndim);
    uint64_t run_id = get_u64(r);
    TRY(check_read(r, "manifest", err));
    TRY(box_describe(box, &t, err));
    box->run.id = run_id;
    box->digests = get_words(r, run_pages(&box->run));
    return check_read(r, "manifest", err);
}

/* ---- Parsing ---- */

/* What it takes to put each tensor's boxes together, by their first indices. */
typedef struct ordered_box {
    tensor_box box;
    size_t tensor;
} ordered_box;

static uint64_t first_index(const tensor_box *box)
{
    return box->of.ndim ? box->of.start[0] : 0;
}

static int by_tensor(const void *left, const void *right)
{
    const ordered_box *a = left, *b = right;
    uint64_t a_key = a->tensor, b_key = b->tensor;
    if (a_key == b_key) {
        a_key = first_index(&a->box);
        b_key = first_index(&b->box);
    }
    return (a_key > b_key) - (a_key < b_key);
}

/* A tensor is numbered by where the text of its name first stands. */
static gkv_status read_boxes(manifest *m, writer *boxes, map *names, map *runs, fault *err)
{
    reader r = reader_of(m->bytes.data, m->bytes.len);
    for (const char *name; *(name = get_text(&r, GKV_MAX_KEY_BYTES)); m->box_count++) {
        ordered_box next;
        TRY(get_box(&r, name, &next.box, err));
        const char *first = map_get(names, hash_text(name, 0));
        bool is_new_run = !map_get(runs, next.box.run.id);
        next.tensor = (size_t)((first ? first : name) - (const char *)m->bytes.data);
        put_bytes(boxes, &next, sizeof next);
        if (boxes->failed || (!first && !map_put(names, hash_text(name, 0), (void *)name)) ||
            (is_new_run && !map_put(runs, next.box.run.id, m)))
            return fault_no_memory(err);
        m->tensor_bytes += is_new_run ? next.box.run.bytes : 0;
    }
    m->note_bytes = get_u32(&r);
    m->note = get_bytes(&r, m->note_bytes);
    if (names->count > GKV_MAX_PUBLISHED_TENSORS)
        return fault_set(err, GKV_E_INVALID, "it has more than %d tensors",
                         GKV_MAX_PUBLISHED_TENSORS);
    return check_read(&r, "manifest", err);
}

static bool boxes_overlap(const gkv_named_tensor *a, const gkv_named_tensor *b)
{
    for (uint32_t d = 0; d < a->ndim; d++)
        if (max_u64(a->start[d], b->start[d]) >=
            min_u64(a->start[d] + a->extent[d], b->start[d] + b->extent[d]))
            return false;
    return true;
}

static gkv_status check_cover(const manifest_tensor *t, fault *err)
{
    const gkv_named_tensor *first = &t->boxes->of;
    const tensor_box *end = t->boxes + t->box_count;
    for (const tensor_box *box = t->boxes; box < end; box++)
        if (strcmp(box->of.dtype, first->dtype) != 0 || box->of.ndim != first->ndim ||
            memcmp(box->of.shape, first->shape, first->ndim * sizeof *first->shape) != 0)
            return fault_set(err, GKV_E_MISMATCH, "its boxes differ on its dtype or shape");

    uint64_t covered = 0, all = count_elements(first->shape, first->ndim);
    for (const tensor_box *box = t->boxes; box < end; box++) {
        uint64_t after = first->ndim ? box->of.start[0] + box->of.extent[0] : 1;
        for (const tensor_box *other = box + 1; other < end && first_index(other) < after; other++)
            if (boxes_overlap(&box->of, &other->of))
                return fault_set(err, GKV_E_MISMATCH, "some of its elements are given twice");
        covered += count_elements(box->of.extent, first->ndim);
    }
    if (covered != all)
        return fault_set(err, GKV_E_MISMATCH,
                         "only %" PRIu64 " of its %" PRIu64
                         " elements are given: ranks that each have a slice must publish "
                         "collectively",
                         covered, all);
    return GKV_OK;
}

static gkv_status group_boxes(manifest *m, ordered_box *all, size_t tensor_count, fault *err)
{
    m->boxes = calloc(m->box_count + 1, sizeof *m->boxes);
    m->tensors = calloc(tensor_count + 1, sizeof *m->tensors);
    if (!m->boxes || !m->tensors)
        return fault_no_memory(err);
    if (!all)
        return GKV_OK;
    qsort(all, m->box_count, sizeof *all, by_tensor);
    for (size_t i = 0; i < m->box_count;) {
        manifest_tensor *t = &m->tensors[m->tensor_count++];
        size_t first = i;
        do
            m->boxes[i] = all[i].box;
        while (++i < m->box_count && all[i].tensor == all[first].tensor);
        *t = (manifest_tensor){.boxes = &m->boxes[first], .box_count = i - first};
        if (check_cover(t, err) != GKV_OK)
            return fault_prefix(err, "tensor '%s'", t->boxes->of.name);
    }
    return GKV_OK;
}

gkv_status manifest_parse(manifest *m, fault *err)
{
    if (m->bytes.failed)
        return fault_no_memory(err);
    if (m->bytes.len > MOST_MANIFEST_BYTES)
        return fault_set(err, GKV_E_INVALID, "the description of its tensors has more than 1 GiB");
    writer boxes = {0};
    map names = {0}, runs = {0};
    gkv_status status = read_boxes(m, &boxes, &names, &runs, err);
    if (status == GKV_OK)
        status = group_boxes(m, (ordered_box *)boxes.data, names.count, err);
    writer_fini(&boxes);
    map_fini(&names);
    map_fini(&runs);
    return status;
}

void manifest_fini(manifest *m)
{
    writer_fini(&m->bytes);
    free(m->boxes);
    free(m->tensors);
    *m = (manifest){0};
}
