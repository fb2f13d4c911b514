/* What libFuzzer calls: fuzzer --target=NAME CORPUS [-flag=value...]
 *
 * The target's seeds are added to the corpus first. With no target, it lists them. */
#include "base/hash.h"
#include "tests/fuzz/rig/mutate.h"
#include "tests/fuzz/target.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

int LLVMFuzzerInitialize(const int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t len, size_t most, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t len, size_t most);

static const fuzz_target *chosen;
static const char *corpus;

static void add_to_corpus(const void *data, size_t len)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/seed-%016" PRIx64, corpus, hash_bytes(data, len, 0));
    FILE *out = fopen(path, "we");
    REQUIRE_THAT(out, "cannot create %s", path);
    REQUIRE(fwrite(data, 1, len, out) == len);
    REQUIRE(fclose(out) == 0);
}

int LLVMFuzzerInitialize(const int *argc, char ***argv)
{
    const char *name = *argc > 2 ? strchr((*argv)[1], '=') : NULL;
    for (const fuzz_target *const *t = fuzz_targets; *t; t++)
        if (!name)
            puts((*t)->name);
        else if (strcmp((*t)->name, name + 1) == 0)
            chosen = *t;
    if (!name)
        exit(EXIT_SUCCESS);
    REQUIRE_THAT(chosen, "there is no target '%s'", name + 1);

    struct stat info;
    corpus = (*argv)[2];
    if (stat(corpus, &info) == 0 && S_ISDIR(info.st_mode))
        chosen->seed(add_to_corpus);
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t len)
{
    chosen->run((reader){.data = data, .len = len});
    return 0;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t len, size_t most, unsigned seed)
{
    return chosen->scripted ? script_mutate(data, len, most, seed, LLVMFuzzerMutate)
                            : LLVMFuzzerMutate(data, len, most);
}
