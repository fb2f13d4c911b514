/* Turns a reduced gradient into a part's next value, a range at a time. */
#pragma once

#include "slot/stored.h"
#include "wire/payload.h"

typedef struct update {
    uint64_t at;
    size_t len;     /* within one page */
    slice gradient; /* at accumulator width; with no optimizer it is overwritten */
    uint64_t step;
    bool new_states;

    /* Whether references to the page can only be to elements before `at`, as when a round moves
     * through a page that it has already made its own. */
    bool continues_page;

    /* The results, which the caller drops. */
    slice plain;
    frame packed_as; /* its codec is CODEC_NONE if there is only the plain form */
    slice packed;
    bool overflowed;
} update;

/* For slot_apply(). False when out of memory. */
bool dense_update(scratch *tools, stored *p, update *u);
