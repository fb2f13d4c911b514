/* The parameters of well-known networks, worked out from their architectures. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define MODEL_MAX_TENSORS 256

typedef struct model {
    uint64_t lens[MODEL_MAX_TENSORS]; /* in elements, from the input's end to the output's */
    size_t count;
} model;

/* "resnet50", "vgg16" or "bert-base". Any other has no tensors. */
model model_named(const char *name);
