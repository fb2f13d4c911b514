#include "client/lib/publish/upload.h"

#include "client/lib/publish/conveyor.h"

typedef struct outgoing {
    parcel parcel;
    page_record record; /* with no digest until it is worked out, and no data */
    const uint8_t *values;
    size_t delta_at;
    held_page *copy; /* may be NULL */
} outgoing;

static size_t page_count(const upload *u)
{
    return u->pages.len / sizeof(outgoing);
}

static outgoing *page_at(const upload *u, size_t index)
{
    return (outgoing *)u->pages.data + index;
}

static void rewind_writer(writer *w)
{
    w->len = 0;
    w->failed = false;
}

void upload_begin(upload *u, bool copies)
{
    u->copies = copies;
    u->copy.era++;
    rewind_writer(&u->pages);
    rewind_writer(&u->deltas);
}

static void set_form(outgoing *page, page_form form, size_t len_bytes)
{
    page->record.form = form;
    page->record.len_bytes = (uint32_t)len_bytes;
    page->parcel.sent_bytes = (uint32_t)(PAGE_RECORD_BYTES + len_bytes);
}

/* Brings the copy up to date. A page that is new to it may not be new to the servers, so that is
 * first offered by its digest alone. */
static void compare(upload *u, outgoing *page)
{
    held_page *copy = page->copy;
    delta change = {DELTA_NONE};
    if (copy->digest)
        change = delta_advance(u->coder, copy->shape, copy->values, page->values);
    else
        memcpy(copy->values, page->values, copy->shape.bytes);
    page->values = copy->values;
    if (change.kind == DELTA_NONE) {
        page->record.digest = copy->digest;
        return;
    }
    page->record.base_digest = copy->digest;
    page->delta_at = u->deltas.len;
    copy->digest = 0;
    if (change.kind == DELTA_SPARSE)
        put_bytes(&u->deltas, change.data, change.len);
    if (change.kind == DELTA_SPARSE && !u->deltas.failed)
        set_form(page, PAGE_DELTA, change.len);
    else
        set_form(page, PAGE_WHOLE, copy->shape.bytes);
}

gkv_status upload_add(upload *u, const page_run *run, const void *values, size_t *first, fault *err)
{
    *first = page_count(u);
    if (u->copies && !u->coder && !(u->coder = delta_coder_new(kernels_best())))
        return fault_no_memory(err);
    for (uint64_t index = 0; index < run_pages(run); index++) {
        page_record record = {run_page_id(run, index), .shape = run_page_shape(run, index)};
        outgoing page = {{record.id, record.shape.bytes, PAGE_RECORD_BYTES},
                         record,
                         (const uint8_t *)values + index * FULL_PAGE_BYTES};
        if (u->copies && !(page.copy = page_cache_obtain(&u->copy, record.id, record.shape)))
            return fault_no_memory(err);
        if (page.copy)
            compare(u, &page);
        put_bytes(&u->pages, &page, sizeof page);
    }
    return u->pages.failed ? fault_no_memory(err) : GKV_OK;
}

void upload_digest(upload *u)
{
    for (size_t i = 0; i < page_count(u); i++) {
        outgoing *page = page_at(u, i);
        if (page->record.digest)
            continue;
        page->record.digest = page_digest(page->record.shape, page->values);
        if (page->copy)
            page->copy->digest = page->record.digest;
    }
}

uint64_t upload_page_digest(const upload *u, size_t index)
{
    return page_at(u, index)->record.digest;
}

static void put_page(void *arg, const parcel *p, frame *f, writer *body)
{
    (void)f;
    const upload *u = arg;
    const outgoing *page = (const outgoing *)p;
    put_page_record(body, &page->record);
    put_bytes(body,
              page->record.form == PAGE_DELTA ? u->deltas.data + page->delta_at : page->values,
              page->record.len_bytes);
}

static gkv_status take_answer(void *arg, parcel *p, reader *reply, fault *err)
{
    (void)arg;
    outgoing *page = (outgoing *)p;
    p->done = !get_u8(reply);
    if (!p->done && page->record.form == PAGE_WHOLE)
        return fault_protocol(err, "a server asks again for a whole page");
    set_form(page, PAGE_WHOLE, p->page_bytes);
    return GKV_OK;
}

gkv_status upload_send(upload *u, const aside *to, uint64_t serial, fault *err)
{
    page_cache_sweep(&u->copy);
    conveyor c = {to->kv, {FRAME_STAGE, .serial = serial}, u, put_page, take_answer};
    return conveyor_run(&c, u->pages.data, page_count(u), sizeof(outgoing), err);
}

void upload_fini(upload *u)
{
    page_cache_fini(&u->copy);
    delta_coder_free(u->coder);
    writer_fini(&u->pages);
    writer_fini(&u->deltas);
}
