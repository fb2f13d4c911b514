/* Mutating a script step by step. Byte by byte, most changes would only scramble it. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef size_t byte_mutator(uint8_t *data, size_t len, size_t most);

/* Returns the new length. `mutate_bytes` knows the values that the code has been comparing with. */
size_t script_mutate(uint8_t *data, size_t len, size_t most, uint64_t seed,
                     byte_mutator *mutate_bytes);
