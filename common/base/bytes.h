/* Little-endian fields, written and read one by one.
 *
 * Both cursors remember a failure, so that a run of fields needs one check, at its end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__,
               "tensors go on the wire as they lie in memory");

/* Starts zeroed, or on memory of the caller's, and moves to the heap when it outgrows that. */
typedef struct writer {
    uint8_t *data;
    size_t len, capacity;
    bool on_heap;
    bool failed; /* out of memory */
} writer;

#define WRITER_ON(array) ((writer){.data = (array), .capacity = sizeof(array)})

bool writer_grow(writer *w, size_t more_bytes);
void writer_fini(writer *w);

static inline void put_bytes(writer *w, const void *data, size_t len)
{
    if (len == 0 || (len > w->capacity - w->len && !writer_grow(w, len)))
        return;
    memcpy(w->data + w->len, data, len);
    w->len += len;
}

/* A u32 length, the bytes and a NUL, so that a reader can use the text where it lies. */
void put_text(writer *w, const char *text);

/* A record is a u32 length and that many bytes, so that a reader can skip fields that a later
 * version appended. put_record() returns what to give to put_record_end(). */
size_t put_record(writer *w);
void put_record_end(writer *w, size_t start);

typedef struct reader {
    const uint8_t *data;
    size_t len;
    bool failed; /* ran past the end, or met a bad text; all later reads give zeros */
} reader;

static inline const uint8_t *get_bytes(reader *r, size_t len)
{
    if (r->failed || len > r->len) {
        r->failed = true;
        return NULL;
    }
    const uint8_t *at = r->data;
    if (len > 0)
        r->data += len;
    r->len -= len;
    return at;
}

/* Points into the reader's bytes. Fails, and gives "", unless it is UTF-8 of at most `max_bytes`.
 */
const char *get_text(reader *r, size_t max_bytes);

reader get_record(reader *r);

#define DEFINE_FIELD(name, type)                                                                   \
    static inline void put_##name(writer *w, type value)                                           \
    {                                                                                              \
        put_bytes(w, &value, sizeof value);                                                        \
    }                                                                                              \
    static inline type get_##name(reader *r)                                                       \
    {                                                                                              \
        type value = 0;                                                                            \
        const uint8_t *at = get_bytes(r, sizeof value);                                            \
        if (at)                                                                                    \
            memcpy(&value, at, sizeof value);                                                      \
        return value;                                                                              \
    }

DEFINE_FIELD(u8, uint8_t)
DEFINE_FIELD(u16, uint16_t)
DEFINE_FIELD(u32, uint32_t)
DEFINE_FIELD(i32, int32_t)
DEFINE_FIELD(u64, uint64_t)
DEFINE_FIELD(f64, double)

#undef DEFINE_FIELD
