#include "tests/fuzz/rig/tamper.h"

#include "math/dtype.h"
#include "schema/placement.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>

enum { AT_DTYPE = 1, AT_LEN_BYTES = 4, AT_FLAGS = 8, AT_LEN_ELEMS = 12, AT_KEY = 16 };

/* Every field of the header but the payload's length, which follows the payload. */
static const struct {
    uint8_t offset, width;
} fields[] = {{0, 1},  {1, 1},  {2, 1},  {3, 1},  {8, 4},  {12, 4}, {16, 8}, {24, 8},
              {32, 8}, {40, 8}, {48, 8}, {56, 4}, {60, 4}, {64, 4}, {68, 4}};

static void change(uint8_t *at, size_t width, bool add, uint64_t value)
{
    uint64_t old = 0;
    if (add)
        memcpy(&old, at, width);
    value += old;
    memcpy(at, &value, width);
}

static void set_payload(packet *p, const void *data, size_t data_bytes, size_t len)
{
    uint8_t *payload = spare_alloc(len);
    size_t kept = min_u64(len, data_bytes);
    if (kept > 0)
        memcpy(payload, data, kept);
    memset(payload + kept, 0, len - kept);
    free(p->payload);
    p->payload = payload;
    p->len = len;
    change(p->header + AT_LEN_BYTES, 4, false, len);
}

packet packet_of(const frame *f, const void *payload, size_t len)
{
    packet p = {0};
    frame_encode(f, p.header);
    set_payload(&p, payload, len, len);
    return p;
}

packet packet_copy(const packet *p)
{
    packet copy = *p;
    copy.payload = NULL;
    set_payload(&copy, p->payload, p->len, p->len);
    return copy;
}

void tamper(packet *p, const step *how)
{
    tampering kind = how->what % TAMPERING_COUNT;
    size_t field = how->with % COUNT_OF(fields), width = (size_t)1 << how->with % 4;
    if (kind == TAMPER_SET_FIELD || kind == TAMPER_ADD_TO_FIELD) {
        change(p->header + fields[field].offset, fields[field].width, kind == TAMPER_ADD_TO_FIELD,
               how->value);
    } else if (kind == TAMPER_TOGGLE_FLAG) {
        p->header[AT_FLAGS + how->with / 8 % 4] ^= 1 << how->with % 8;
    } else if (kind == TAMPER_AIM_AT_KEY) {
        const char *name = samples[how->with % SAMPLE_COUNT].name;
        change(p->header + AT_KEY, 8, false, how->value % 2 ? collective_id(name) : key_id(name));
    } else if ((kind == TAMPER_SET_BYTES || kind == TAMPER_ADD_TO_BYTES) && p->len >= width) {
        change(p->payload + (uint16_t)how->flags % (p->len - width + 1), width,
               kind == TAMPER_ADD_TO_BYTES, how->value);
    } else if (kind == TAMPER_RESIZE) {
        set_payload(p, p->payload, p->len, (how->value + (how->with % 2 ? p->len : 0)) % KIB);
    } else if (kind == TAMPER_RECOUNT && dtype_valid(p->header[AT_DTYPE])) {
        size_t len = how->value % (PAGE_ELEMS + 2);
        change(p->header + AT_LEN_ELEMS, 4, false, len);
        set_payload(p, p->payload, p->len, len * dtype_size(p->header[AT_DTYPE]));
    }
}
