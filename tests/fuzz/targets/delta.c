/* A delta as it comes off the wire, for a page of any shape. Whatever page it leads to, every
 * instruction set must encode the way there alike, and that must lead there too. */
#include "codec/delta.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>

#define MAX_SETS 4

static delta_coder *coder_of(size_t set)
{
    static delta_coder *coders[MAX_SETS];
    REQUIRE(set < MAX_SETS);
    if (!coders[set])
        coders[set] = delta_coder_new(kernels_available(set));
    REQUIRE(coders[set]);
    return coders[set];
}

/* In a block of the exact size, where the sanitizer sees a write past the end. */
static uint8_t *new_base(page_shape s)
{
    uint8_t *page = malloc(s.bytes ? s.bytes : 1);
    REQUIRE(page);
    for (size_t i = 0; i < s.bytes; i++)
        page[i] = (uint8_t)(i * 37);
    return page;
}

static void require_reachable(page_shape s, const uint8_t *values)
{
    uint8_t *page = new_base(s);
    const delta expected = delta_encode(coder_of(0), s, page, values);
    for (size_t set = 1; kernels_available(set); set++) {
        uint8_t *advanced = new_base(s);
        const delta got = delta_advance(coder_of(set), s, advanced, values);
        REQUIRE(got.kind == expected.kind && got.len == expected.len);
        REQUIRE(got.len == 0 || memcmp(got.data, expected.data, got.len) == 0);
        REQUIRE(memcmp(advanced, values, s.bytes) == 0);
        free(advanced);
    }
    if (expected.kind == DELTA_SPARSE)
        REQUIRE(delta_apply(coder_of(0), s, page, expected.data, expected.len));
    REQUIRE(expected.kind == DELTA_DENSE || memcmp(page, values, s.bytes) == 0);
    free(page);
}

static void run(reader input)
{
    const uint32_t width = 1U << get_u8(&input) % 4;
    const page_shape s = {get_u16(&input) * width, width};
    if (input.failed)
        return;
    uint8_t *page = new_base(s);
    if (delta_apply(coder_of(0), s, page, input.data, input.len))
        require_reachable(s, page);
    free(page);
}

static void sow_delta(sow_fn *sow, uint8_t width_log2, uint16_t len, size_t stride_bytes)
{
    const page_shape s = {(uint32_t)len << width_log2, 1U << width_log2};
    uint8_t *base = new_base(s), *values = new_base(s);
    for (size_t i = 0; i < s.bytes; i += stride_bytes)
        values[i] += 1 + i % 3;
    const delta d = delta_encode(coder_of(0), s, base, values);
    REQUIRE(d.kind == DELTA_SPARSE);
    writer w = {0};
    put_u8(&w, width_log2);
    put_u16(&w, len);
    put_bytes(&w, d.data, d.len);
    sow_writer(sow, &w);
    free(base);
    free(values);
}

static void seed(sow_fn *sow)
{
    for (uint8_t width_log2 = 0; width_log2 < 4; width_log2++) {
        sow_delta(sow, width_log2, 67, 29);     /* streams that are stored */
        sow_delta(sow, width_log2, 3000, 41);   /* and compressed */
        sow_delta(sow, width_log2, 9001, 4099); /* long gaps */
    }
}

const fuzz_target fuzz_delta = {"delta", run, seed};
