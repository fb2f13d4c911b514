#include "client/lib/publish/download.h"

#include "base/hash.h"
#include "client/lib/publish/conveyor.h"

#define ASKING_BYTES 16

typedef struct incoming {
    parcel parcel;
    held_page *copy;
    uint64_t digest; /* that it is to have; 0 for the manifest's, which is checked as a whole */
} incoming;

static void ask_afresh(incoming *page)
{
    page->copy->digest = 0;
    page->parcel.alone = page->parcel.page_bytes > SMALL_PAGE_BYTES;
}

static gkv_status want_page(download *d, const page_run *run, uint64_t index, uint64_t digest,
                            fault *err)
{
    uint64_t id = run_page_id(run, index);
    page_shape s = run_page_shape(run, index);
    if (page_cache_wants(&d->copy, id)) { /* for a tensor that is tied to this one */
        const held_page *other = map_get(&d->copy.pages, id);
        return other->shape.bytes == s.bytes
                   ? GKV_OK
                   : fault_set(err, GKV_E_DATA, "its manifest gives a page two sizes");
    }
    incoming page = {{id, s.bytes, ASKING_BYTES}, page_cache_obtain(&d->copy, id, s), digest};
    if (!page.copy)
        return fault_no_memory(err);
    d->all_bytes += s.bytes;
    if (digest && page.copy->digest == digest) {
        d->done_bytes += s.bytes;
        return GKV_OK;
    }
    if (!page.copy->digest)
        ask_afresh(&page);
    put_bytes(&d->pages, &page, sizeof page);
    return d->pages.failed ? fault_no_memory(err) : GKV_OK;
}

gkv_status download_want(download *d, const tensor_box *box, uint64_t first, uint64_t end,
                         fault *err)
{
    for (uint64_t index = first; index < end; index++)
        TRY(want_page(d, &box->run, index, max_u64(box->digests[index], 1), err));
    return GKV_OK;
}

static void put_question(void *arg, const parcel *p, frame *f, writer *body)
{
    (void)arg;
    if (p->alone) {
        f->flags = FLAG_WANT;
        f->key = p->id;
    } else {
        put_u64(body, p->id);
        put_u64(body, ((const incoming *)p)->copy->digest);
    }
}

static bool apply_deltas(download *d, held_page *copy, unsigned count, reader *reply)
{
    bool sound = true;
    while (count-- > 0) {
        uint32_t len = get_u32(reply);
        const uint8_t *data = get_bytes(reply, len);
        sound = sound && data && delta_apply(d->coder, copy->shape, copy->values, data, len);
    }
    return sound;
}

/* A page that deltas do not bring to its digest is read whole, once. */
static gkv_status take_answer(void *arg, parcel *p, reader *reply, fault *err)
{
    download *d = arg;
    incoming *page = (incoming *)p;
    held_page *copy = page->copy;
    unsigned answer = p->alone ? READ_WHOLE : get_u8(reply);
    if (answer == READ_LATER || answer == READ_ALONE) {
        p->alone = answer == READ_ALONE;
        return GKV_OK;
    }
    const uint8_t *whole = answer == READ_WHOLE ? get_bytes(reply, p->page_bytes) : NULL;
    TRY(check_read(reply, "page", err));
    bool had_base = !whole && copy->digest;
    if (whole)
        memcpy(copy->values, whole, p->page_bytes);
    bool sound = whole || (had_base && apply_deltas(d, copy, answer, reply));
    copy->digest = sound ? page_digest(copy->shape, copy->values) : 0;
    p->done = sound && (!page->digest || copy->digest == page->digest);
    if (!p->done) {
        ask_afresh(page);
        return had_base ? GKV_OK : fault_set(err, GKV_E_DATA, "a page has arrived damaged");
    }
    d->done_bytes += p->page_bytes;
    if (d->progress && page->digest)
        d->progress(d->progress_arg, d->done_bytes, d->all_bytes);
    return GKV_OK;
}

static gkv_status fetch_wanted(download *d, const aside *from, uint64_t serial, fault *err)
{
    conveyor c = {from->kv, {FRAME_READ, .serial = serial}, d, put_question, take_answer};
    gkv_status status =
        conveyor_run(&c, d->pages.data, d->pages.len / sizeof(incoming), sizeof(incoming), err);
    writer_fini(&d->pages);
    d->done_bytes = d->all_bytes = 0;
    return status;
}

gkv_status download_manifest(download *d, const aside *from, const edition_info *info,
                             manifest *out, fault *err)
{
    page_run run = manifest_run(info->manifest_bytes);
    if (run.bytes > MOST_MANIFEST_BYTES || run.bytes % run.width != 0)
        return fault_protocol(err, "a manifest of an impossible size");
    if (!d->coder && !(d->coder = delta_coder_new(kernels_best())))
        return fault_no_memory(err);
    writer_fini(&d->pages);
    d->copy.era++;
    for (uint64_t index = 0; index < run_pages(&run); index++)
        TRY(want_page(d, &run, index, 0, err));
    TRY(fetch_wanted(d, from, info->serial, err));

    for (uint64_t index = 0; index < run_pages(&run); index++) {
        const held_page *page = map_get(&d->copy.pages, run_page_id(&run, index));
        put_bytes(&out->bytes, page->values, page->shape.bytes);
    }
    if (out->bytes.failed ||
        hash_bytes(out->bytes.data, out->bytes.len, 0) == info->manifest_digest)
        return manifest_parse(out, err);
    for (uint64_t index = 0; index < run_pages(&run); index++)
        ((held_page *)map_get(&d->copy.pages, run_page_id(&run, index)))->digest = 0;
    return fault_set(err, GKV_E_DATA, "its manifest has arrived damaged");
}

gkv_status download_pages(download *d, const aside *from, uint64_t serial, fault *err)
{
    page_cache_sweep(&d->copy);
    if (d->progress)
        d->progress(d->progress_arg, d->done_bytes, d->all_bytes);
    return fetch_wanted(d, from, serial, err);
}

void download_fini(download *d)
{
    page_cache_fini(&d->copy);
    delta_coder_free(d->coder);
    writer_fini(&d->pages);
}
