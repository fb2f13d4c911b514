#include "base/bytes.h"

#include "base/text.h"

#include <stdlib.h>

bool writer_grow(writer *w, size_t more_bytes)
{
    size_t capacity = max_u64(256, 2 * (w->len + more_bytes));
    uint8_t *data = w->failed ? NULL : realloc(w->on_heap ? w->data : NULL, capacity);
    if (!data) {
        w->failed = true;
        return false;
    }
    if (!w->on_heap && w->len > 0)
        memcpy(data, w->data, w->len);
    w->data = data;
    w->capacity = capacity;
    w->on_heap = true;
    return true;
}

void writer_fini(writer *w)
{
    if (w->on_heap)
        free(w->data);
    *w = (writer){0};
}

void put_text(writer *w, const char *text)
{
    size_t len = strlen(text);
    put_u32(w, (uint32_t)len);
    put_bytes(w, text, len + 1);
}

size_t put_record(writer *w)
{
    put_u32(w, 0);
    return w->len;
}

void put_record_end(writer *w, size_t start)
{
    uint32_t len = (uint32_t)(w->len - start);
    if (!w->failed)
        memcpy(w->data + start - sizeof len, &len, sizeof len);
}

const char *get_text(reader *r, size_t max_bytes)
{
    size_t len = get_u32(r);
    const char *text = (const char *)get_bytes(r, len + 1);
    if (text && len <= max_bytes && strnlen(text, len + 1) == len && text_is_utf8(text))
        return text;
    r->failed = true;
    return "";
}

reader get_record(reader *r)
{
    size_t len = get_u32(r);
    const uint8_t *data = get_bytes(r, len);
    return (reader){.data = data, .len = r->failed ? 0 : len, .failed = r->failed};
}
