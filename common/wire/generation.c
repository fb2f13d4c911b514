#include "wire/generation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

int generation_compare(generation a, generation b)
{
    if (a.run != b.run)
        return a.run < b.run ? -1 : 1;
    return (a.sequence > b.sequence) - (a.sequence < b.sequence);
}

short_text generation_text(generation g)
{
    short_text out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64 "-%06" PRIu32, g.run, g.sequence);
    return out;
}

bool generation_parse(const char *text, generation *out)
{
    char *end;
    out->run = strtoull(text, &end, 16);
    out->sequence = *end == '-' ? (uint32_t)strtoul(end + 1, NULL, 10) : 0;
    return out->sequence > 0 && strcmp(generation_text(*out).text, text) == 0;
}

void put_generation(writer *w, generation g)
{
    put_u64(w, g.run);
    put_u32(w, g.sequence);
}

generation get_generation(reader *r)
{
    generation g = {.run = get_u64(r)};
    g.sequence = get_u32(r);
    return g;
}

void put_holding(writer *w, const holding *h)
{
    size_t record = put_record(w);
    put_generation(w, h->generation);
    put_u32(w, h->server);
    put_u32(w, h->servers);
    put_u64(w, h->bytes);
    put_u64(w, h->written_s);
    put_u8(w, h->complete);
    put_u8(w, h->confirmed);
    put_record_end(w, record);
}

bool get_holding(reader *outer, holding *h)
{
    if (outer->len == 0)
        return false;
    reader r = get_record(outer);
    h->generation = get_generation(&r);
    h->server = get_u32(&r);
    h->servers = get_u32(&r);
    h->bytes = get_u64(&r);
    h->written_s = get_u64(&r);
    h->complete = get_u8(&r);
    h->confirmed = get_u8(&r);
    outer->failed |= r.failed;
    return !outer->failed;
}
