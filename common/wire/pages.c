#include "wire/pages.h"

#include "base/hash.h"
#include "wire/frame.h"

uint64_t publication_id(const char *name)
{
    return hash_text(name, 0);
}

void put_edition_info(writer *w, const edition_info *info)
{
    size_t start = put_record(w);
    put_u64(w, info->serial);
    put_u64(w, info->base);
    put_u64(w, info->history);
    put_u64(w, info->version);
    put_u64(w, info->time_s);
    put_u64(w, info->tensor_count);
    put_u64(w, info->tensor_bytes);
    put_u64(w, info->manifest_bytes);
    put_u64(w, info->manifest_digest);
    put_record_end(w, start);
}

edition_info get_edition_info(reader *r)
{
    reader fields = get_record(r);
    edition_info info;
    info.serial = get_u64(&fields);
    info.base = get_u64(&fields);
    info.history = get_u64(&fields);
    info.version = get_u64(&fields);
    info.time_s = get_u64(&fields);
    info.tensor_count = get_u64(&fields);
    info.tensor_bytes = get_u64(&fields);
    info.manifest_bytes = get_u64(&fields);
    info.manifest_digest = get_u64(&fields);
    r->failed |= fields.failed;
    return info;
}

void put_sighting(writer *w, const sighting *s)
{
    put_u64(w, s->last_serial);
    put_edition_info(w, &s->current);
    put_edition_info(w, &s->sealed);
}

gkv_status get_sighting(reader *r, sighting *s, fault *err)
{
    s->last_serial = get_u64(r);
    s->current = get_edition_info(r);
    s->sealed = get_edition_info(r);
    return check_read(r, "description of a publication", err);
}

uint64_t page_digest(page_shape s, const void *values)
{
    return max_u64(hash_bytes(values, s.bytes, s.width), 1);
}

void put_page_record(writer *w, const page_record *page)
{
    put_u64(w, page->id);
    put_u64(w, page->digest);
    put_u64(w, page->base_digest);
    put_u32(w, page->shape.bytes);
    put_u8(w, (uint8_t)page->shape.width);
    put_u8(w, (uint8_t)page->form);
    put_u32(w, page->len_bytes);
}

static bool is_page_shape(page_shape s)
{
    return (s.width == 1 || s.width == 2 || s.width == 4 || s.width == 8) && s.bytes > 0 &&
           s.bytes <= FULL_PAGE_BYTES && s.bytes % s.width == 0;
}

static bool has_right_length(const page_record *page)
{
    if (page->form == PAGE_DELTA)
        return page->len_bytes > 0 && page->len_bytes < page->shape.bytes;
    return page->len_bytes == (page->form == PAGE_WHOLE ? page->shape.bytes : 0);
}

gkv_status get_page_record(reader *r, page_record *page, fault *err)
{
    page->id = get_u64(r);
    page->digest = get_u64(r);
    page->base_digest = get_u64(r);
    page->shape.bytes = get_u32(r);
    page->shape.width = get_u8(r);
    page->form = get_u8(r);
    page->len_bytes = get_u32(r);
    page->data = NULL;
    r->failed |= !is_page_shape(page->shape) || page->form > PAGE_WHOLE || !has_right_length(page);
    return check_read(r, "page", err);
}
