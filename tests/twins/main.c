/* twins            checks the best set against scalar, and prints a digest of the results
 * twins SET DIGEST also requires that set to be the best, and that digest */
#include "tests/twins/twins.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv)
{
    twins t = {.k = kernels_best()};
    if (!twins_reduce(&t) || !twins_divide_convert_within(&t) || !twins_optimizers(&t) ||
        !twins_codecs(&t)) {
        fprintf(stderr, "%s\n", t.failure);
        return 1;
    }
    char digest[17];
    snprintf(digest, sizeof digest, "%016" PRIx64, t.digest);
    if (argc == 3 && (strcmp(argv[1], t.k->name) != 0 || strcmp(argv[2], digest) != 0)) {
        fprintf(stderr, "wanted %s with digest %s, but ran %s with digest %s\n", argv[1], argv[2],
                t.k->name, digest);
        return 1;
    }
    puts(digest);
    return 0;
}
