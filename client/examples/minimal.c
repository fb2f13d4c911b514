/* Each worker knows one point. Together they find the place that is nearest to all of them.
 *
 *     gradkv run -n 4 -- build/bin/minimal */
#include <gradkv.h>
#include <stdio.h>
#include <stdlib.h>

static void check(gkv_status status)
{
    if (status != GKV_OK) {
        fprintf(stderr, "%s\n", gkv_error());
        exit(1);
    }
}

int main(void)
{
    gkv *kv;
    check(gkv_open(&kv, "optimizer=sgd lr=0.1"));
    float point[2] = {gkv_rank(kv), 10 * gkv_rank(kv)}, w[2] = {0}, gradient[2];
    check(gkv_init(kv, "w", GKV_F32(w, 2), NULL));

    for (int step = 0; step < 200; step++) {
        for (int i = 0; i < 2; i++)
            gradient[i] = w[i] - point[i];
        check(gkv_pushpull(kv, "w", GKV_F32(gradient, 2), GKV_F32(w, 2)));
    }

    printf("w = (%.2f, %.2f)\n", w[0], w[1]);
    check(gkv_close(kv));
}
