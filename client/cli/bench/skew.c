#include "client/cli/bench/skew.h"

#include "base/util.h"
#include "math/random.h"

#include <math.h>

/* A prime above any number of rows. Multiplying by it shuffles the indexes, so that frequent rows
 * are not neighbours in a server's memory. */
#define SHUFFLE 2654435761U

uint64_t skew_id(uint64_t index)
{
    return random_mix(index ^ 0x5851f42d4c957f2d);
}

void skew_draw(uint64_t rows, double exponent, uint64_t *state, uint64_t *ids, size_t count)
{
    double power = 1 - exponent, span = log1p((double)rows), area = expm1(power * span);
    for (size_t i = 0; i < count; i++) {
        double share = (double)(random_mix(*state += 0x9e3779b97f4a7c15) >> 11) * 0x1p-53;
        double place = expm1(power == 0 ? share * span : log1p(share * area) / power);
        ids[i] = skew_id(min_u64((uint64_t)place, rows - 1) * SHUFFLE % rows);
    }
}
