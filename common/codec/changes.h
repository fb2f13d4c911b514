/* The first stage of a delta: the changes of a page as two streams of bytes, not yet compressed. */
#pragma once

#include "codec/delta.h"
#include "math/isa.h"

#include <string.h>

#define GAP_GOES_ON 255        /* passes as many elements, and changes none */
#define DIFFERENCE_GOES_ON 128 /* the bit that says that a further byte follows */

enum { GAPS, DIFFERENCES, STREAM_COUNT };

/* Of either stream: no element takes more than twice its width. */
#define STREAM_MAX_BYTES(page_bytes) (2 * (size_t)(page_bytes))

typedef struct changes {
    uint8_t *data[STREAM_COUNT];
    size_t len[STREAM_COUNT];
} changes;

/* Fills the streams of `out`. `advanced` is NULL, or is `base` and then receives the changes. */
typedef void find_changes_loop(page_shape s, const uint8_t *base, const uint8_t *values,
                               uint8_t *advanced, changes *out);
ISA_DECLARE(find_changes_loop, find_changes);

/* Calls `function(width, ...)` with a constant, so that an element is moved by one instruction. */
#define WITH_WIDTH(width, function, ...)                                                           \
    ((width) == 1   ? function(1, __VA_ARGS__)                                                     \
     : (width) == 2 ? function(2, __VA_ARGS__)                                                     \
     : (width) == 4 ? function(4, __VA_ARGS__)                                                     \
                    : function(8, __VA_ARGS__))

static inline uint64_t element_at(size_t width, const uint8_t *page, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, page + index * width, width);
    return bits;
}
