/* What each try at a version holds, and what its publishers and followers have been told. */
#pragma once

#include "gradkv.h"
#include "tests/sim/os/kernel.h"

#define MOST_TRIES 128
#define MOST_TENSORS 12

typedef struct versions {
    uint64_t seed;
    uint64_t lens[MOST_TENSORS]; /* of the tensors, which a try may double or leave out */
    uint32_t tries;              /* they count from 1, and a version's note is its try */
    uint64_t numbers[MOST_TRIES], histories[MOST_TRIES]; /* by try, once somebody knows them */
    uint64_t acknowledged;                               /* the highest number */
    bool forgetful;                                      /* its servers may lose versions */
} versions;

void versions_init(versions *v, dice *d, bool forgetful);

typedef struct tensor_set {
    uint32_t try;
    gkv_named_tensor tensors[MOST_TENSORS];
    uint64_t shapes[MOST_TENSORS];
    size_t count;
} tensor_set;

void versions_make_next(versions *v, tensor_set *out);
void tensor_set_fini(tensor_set *s);

void versions_acknowledge(versions *v, uint32_t try, uint64_t number);

/* The first tensor is always there, and has at least so many elements. */
#define FIRST_TENSOR "t0"
#define FIRST_TENSOR_ELEMS 8

/* Judges what a follower has just fetched. `of_first` may be NULL. */
void versions_judge(versions *v, gkv_follower *f, const gkv_fetched *got,
                    const gkv_slice *of_first);
