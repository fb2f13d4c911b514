/* XXH3, whose values are fixed for good: placement and checksums depend on them. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t hash_bytes(const void *data, size_t len, uint64_t seed);
uint64_t hash_text(const char *text, uint64_t seed);
uint64_t hash_u64(uint64_t value, uint64_t seed);
