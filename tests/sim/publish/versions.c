#include "tests/sim/publish/versions.h"

#include "tests/sim/census.h"
#include "wire/pages.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char *const names[MOST_TENSORS] = {FIRST_TENSOR, "t1", "t2", "t3", "t4",  "t5",
                                                "t6",         "t7", "t8", "t9", "t10", "t11"};

void versions_init(versions *v, dice *d, bool forgetful)
{
    *v = (versions){roll(d), .forgetful = forgetful};
    for (size_t i = 0; i < MOST_TENSORS; i++)
        v->lens[i] = FIRST_TENSOR_ELEMS + any_scale(d, 1, i == 0 ? SMALL_PAGE_BYTES : 1024);
    if (one_in(d, 16))
        v->lens[0] += FULL_PAGE_BYTES / sizeof(uint16_t);
}

/* 0 if the try leaves the tensor out. */
static uint64_t len_in(const versions *v, uint32_t try, size_t tensor)
{
    dice d = dice_for(v->seed + try / 3, tensor);
    return tensor > 0 && one_in(&d, 5) ? 0 : v->lens[tensor] << (tensor > 0 && one_in(&d, 5));
}

/* Of every three tensors one stays, one changes here and there, and one changes all over. */
static uint16_t element(uint32_t try, size_t tensor, uint64_t index)
{
    uint64_t start = index * 40503 + tensor;
    return (uint16_t)(start + (tensor % 3 == 0 ? (index + try) / 64 : tensor % 3 == 1 ? try : 0));
}

void versions_make_next(versions *v, tensor_set *out)
{
    REQUIRE(++v->tries < MOST_TRIES, "too many tries");
    *out = (tensor_set){v->tries};
    for (size_t t = 0; t < MOST_TENSORS; t++) {
        uint64_t len = out->shapes[t] = len_in(v, out->try, t);
        if (len == 0)
            continue;
        uint16_t *values = malloc(len * sizeof *values);
        REQUIRE(values, "out of memory");
        for (uint64_t i = 0; i < len; i++)
            values[i] = element(out->try, t, i);
        out->tensors[out->count++] =
            (gkv_named_tensor){names[t], "BF16", 1, &out->shapes[t], .data = values};
    }
}

void tensor_set_fini(tensor_set *s)
{
    for (size_t i = 0; i < s->count; i++)
        free((void *)s->tensors[i].data);
}

static void note_number(versions *v, uint32_t try, uint64_t number)
{
    REQUIRE(!v->numbers[try] || v->numbers[try] == number,
            "try %u is both version %" PRIu64 " and %" PRIu64, try, v->numbers[try], number);
    v->numbers[try] = number;
    for (uint32_t other = 1; other <= v->tries; other++) {
        bool same_history =
            !v->forgetful || (v->histories[try] && v->histories[other] == v->histories[try]);
        REQUIRE(other == try || v->numbers[other] != number || !same_history,
                "tries %u and %u are both version %" PRIu64, other, try, number);
    }
}

void versions_acknowledge(versions *v, uint32_t try, uint64_t number)
{
    sim_say("try %u is version %" PRIu64, try, number);
    note_number(v, try, number);
    v->acknowledged = max_u64(v->acknowledged, number);
}

static void judge_tensor(gkv_follower *f, const gkv_fetched *got, size_t index, uint32_t try,
                         size_t tensor, gkv_slice wanted)
{
    REQUIRE(index < got->tensor_count && strcmp(got->tensors[index]->name, names[tensor]) == 0 &&
                got->tensors[index]->shape[0] == wanted.stop - wanted.start,
            "try %u has another tensor in the place of %s", try, names[tensor]);
    uint16_t *values = malloc(got->tensors[index]->bytes);
    REQUIRE(values && gkv_follower_apply(f, index, &(void *){values}, 1) == GKV_OK, "no tensor");
    for (uint64_t i = wanted.start; i < wanted.stop; i++)
        REQUIRE(values[i - wanted.start] == element(try, tensor, i),
                "element %" PRIu64 " of %s is not that of try %u", i, names[tensor], try);
    free(values);
}

void versions_judge(versions *v, gkv_follower *f, const gkv_fetched *got, const gkv_slice *of_first)
{
    uint32_t try = 0;
    REQUIRE(got->note_bytes == sizeof try, "a note that nobody wrote");
    memcpy(&try, got->note, sizeof try);
    REQUIRE(try >= 1 && try <= v->tries, "a note that nobody wrote");
    sim_say("has try %u as version %" PRIu64, try, got->version);
    census_note("judged", "a version that a follower has");
    v->histories[try] = got->history;
    note_number(v, try, got->version);

    size_t index = 0;
    for (size_t t = 0; t < MOST_TENSORS; t++) {
        gkv_slice all = {.stop = len_in(v, try, t)};
        if (all.stop > 0)
            judge_tensor(f, got, index++, try, t, t == 0 && of_first ? *of_first : all);
    }
    REQUIRE(index == got->tensor_count, "try %u has tensors that nobody published", try);
}
