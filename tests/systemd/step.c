/* step [checkpoint]: adds 1 to the job's key "count", and prints it. */
#include "gradkv.h"

#include <stdio.h>

int main(int argc, char **argv)
{
    (void)argv;
    gkv *kv;
    float count = 0, one = 1;
    if (gkv_open(&kv, "servers=127.0.0.1 job=steps") != GKV_OK ||
        gkv_init(kv, "count", GKV_F32(&count, 1), "optimizer=add") != GKV_OK ||
        gkv_pushpull(kv, "count", GKV_F32(&one, 1), GKV_F32(&count, 1)) != GKV_OK ||
        (argc > 1 && gkv_checkpoint(kv, NULL, 0, 0, NULL) != GKV_OK) || gkv_close(kv) != GKV_OK) {
        fprintf(stderr, "step: %s\n", gkv_error());
        return 1;
    }
    printf("%g\n", count);
    return 0;
}
