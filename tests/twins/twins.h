/* Checks that an instruction set gives the bits of the scalar one, over odd lengths, misaligned
 * arrays and hostile values. They need no test framework, so they also run cross-compiled. */
#pragma once

#include "math/kernels.h"

typedef struct twins {
    const kernels *k;  /* the set under test */
    uint64_t digest;   /* of all results so far, with every NaN taken as the same */
    char failure[256]; /* the first case that differed */
} twins;

bool twins_reduce(twins *t);
bool twins_divide_convert_within(twins *t);
bool twins_optimizers(twins *t);
bool twins_codecs(twins *t);
