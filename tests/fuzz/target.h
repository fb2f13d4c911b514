/* A fuzz target: a parser, what must hold whatever it is given, and inputs to start from. A target
 * is one file of targets/ and one row of the table in target.c. None opens a socket. */
#pragma once

#include "base/bytes.h"
#include "base/fault.h"

typedef void sow_fn(const void *data, size_t len);

typedef struct fuzz_target {
    const char *name;
    void (*run)(reader input);
    void (*seed)(sow_fn *sow); /* made by today's encoders, so that they never go stale */
    bool scripted;             /* its input is steps (rig/script.h), to be mutated as such */
} fuzz_target;

extern const fuzz_target fuzz_shard, fuzz_worker, fuzz_library, fuzz_checkpoint, fuzz_codec,
    fuzz_options, fuzz_tensor_file, fuzz_manifest, fuzz_rank_table, fuzz_shared_memory, fuzz_small,
    fuzz_publication, fuzz_delta;

extern const fuzz_target *const fuzz_targets[]; /* ends with NULL */

_Noreturn void require_fail(const char *file, int line, const char *format, ...) PRINTF_LIKE(3, 4);

#define REQUIRE_THAT(condition, ...)                                                               \
    ((condition) ? (void)0 : require_fail(__FILE__, __LINE__, __VA_ARGS__))
#define REQUIRE(condition) REQUIRE_THAT(condition, "%s", #condition)

/* One line of UTF-8 that cannot steer a terminal. */
void require_printable(const char *text);

/* Whether `status` is GKV_OK. If it is not, `err` must have it, and a printable message. */
bool accepted(gkv_status status, const fault *err);

/* malloc() that allocations.c never fails. */
void *spare_alloc(size_t bytes);

/* The rest of the input, in a block of just that size, and with a NUL after it. Free it. */
char *rest_as_text(reader *input);

/* The path of a file in memory that holds these bytes, until the next call. */
const char *as_file(const void *data, size_t len);

/* An empty directory in $TMPDIR. */
#define DIRECTORY_BYTES 256
void directory_make(char path[DIRECTORY_BYTES]);
void directory_remove(const char *path);

/* Sows one byte, by which a target chooses among its parsers, and a text. */
void sow_text(sow_fn *sow, uint8_t choice, const char *text);

void sow_file(sow_fn *sow, const char *path);

/* Sows each file that matches a pattern relative to the source tree, and returns how many did. */
size_t sow_files(sow_fn *sow, const char *pattern);

void sow_writer(sow_fn *sow, writer *w); /* and finishes it */
