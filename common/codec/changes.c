/* Compares two pages by vectors of 32-bit words, and looks at elements only in words that differ.
 */
#include "codec/changes.h"

#include "base/util.h"
#include "math/vector.h"

#define WORD_BYTES sizeof(uint32_t)
#define BLOCK_BYTES (64 * WORD_BYTES) /* a bit of a u64 for each word */
#define LINE_BYTES 64
#define AHEAD_BYTES 2048

typedef struct scan {
    const uint8_t *base, *values;
    uint8_t *advanced;
    uint8_t *gaps, *differences; /* the ends of the streams */
    size_t next;                 /* the element after the last change */
} scan;

INLINE uint64_t unequal_words(const uint8_t *base, const uint8_t *values)
{
    uint64_t words = 0;
    FOR_VECTORS(at, n, BLOCK_BYTES / WORD_BYTES, {
        vi32 before, after;
        V_READ(before, uint32_t, base, at, n);
        V_READ(after, uint32_t, values, at, n);
        words |= (uint64_t)v_mask_to_bits(WHERE(before != after)) << at;
    });
    return words;
}

/* Orders the differences of a width by their size: -1, 1, -2, 2 ... become 1, 2, 3, 4 ... */
INLINE uint64_t zigzag(size_t width, uint64_t difference)
{
    const size_t unused_bits = 64 - 8 * width;
    const int64_t extended = (int64_t)(difference << unused_bits) >> unused_bits;
    return (uint64_t)extended << 1 ^ (uint64_t)(extended >> 63);
}

INLINE void note_change(size_t width, scan *s, size_t index)
{
    const uint64_t after = element_at(width, s->values, index);
    uint64_t code = zigzag(width, after - element_at(width, s->base, index));
    if (code == 0)
        return;
    if (s->advanced)
        memcpy(s->advanced + index * width, &after, width);

    size_t gap = index - s->next;
    for (; gap >= GAP_GOES_ON; gap -= GAP_GOES_ON)
        *s->gaps++ = GAP_GOES_ON;
    *s->gaps++ = (uint8_t)gap;
    s->next = index + 1;

    for (; code >= DIFFERENCE_GOES_ON; code /= DIFFERENCE_GOES_ON)
        *s->differences++ = (uint8_t)(code | DIFFERENCE_GOES_ON);
    *s->differences++ = (uint8_t)code;
}

/* Those of the elements that overlap bytes [from, to). */
INLINE void note_changes(size_t width, scan *s, size_t from, size_t to)
{
    for (size_t index = max_u64(from / width, s->next); index * width < to; index++)
        note_change(width, s, index);
}

/* Goes straight to the bytes that differ: a branch on which half of a word has changed would be
 * mispredicted every other time. */
INLINE void note_word(size_t width, scan *s, size_t word)
{
    const uint32_t bits =
        (uint32_t)(element_at(WORD_BYTES, s->base, word) ^ element_at(WORD_BYTES, s->values, word));
    if (bits != 0)
        note_changes(width, s, word * WORD_BYTES + (size_t)__builtin_ctz(bits) / 8,
                     (word + 1) * WORD_BYTES - (size_t)__builtin_clz(bits) / 8);
}

INLINE void scan_page(size_t width, scan *s, size_t bytes)
{
    size_t block = 0;
    for (; block + BLOCK_BYTES <= bytes; block += BLOCK_BYTES) {
        /* Keeps the memory busy while the changes are noted. */
        const size_t ahead = min_u64(block + AHEAD_BYTES, bytes - BLOCK_BYTES);
        for (size_t line = ahead; line < ahead + BLOCK_BYTES; line += LINE_BYTES) {
            __builtin_prefetch(s->base + line);
            __builtin_prefetch(s->values + line);
        }
        uint64_t words = unequal_words(s->base + block, s->values + block);
        for (; words != 0; words &= words - 1)
            note_word(width, s, block / WORD_BYTES + (size_t)__builtin_ctzll(words));
    }
    note_changes(width, s, block, bytes);
}

void ISA_NAME(find_changes)(page_shape shape, const uint8_t *base, const uint8_t *values,
                            uint8_t *advanced, changes *out)
{
    scan s = {base, values, advanced, out->data[GAPS], out->data[DIFFERENCES], 0};
    WITH_WIDTH(shape.width, scan_page, &s, shape.bytes);
    out->len[GAPS] = (size_t)(s.gaps - out->data[GAPS]);
    out->len[DIFFERENCES] = (size_t)(s.differences - out->data[DIFFERENCES]);
}
