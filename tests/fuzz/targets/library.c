/* The library's public calls, with the payloads of their replies spoiled: listings, reports, scans,
 * catalogs, and the workers' state in a checkpoint. */
#include "client/lib/client.h"
#include "tests/fuzz/rig/tamper.h"
#include "tests/fuzz/rig/tour.h"
#include "tests/fuzz/target.h"

#include <stdlib.h>

/* Stands between the rank's own shard and its worker. */
static struct {
    const endpoint_ops *worker;
    reader steps;
    uint32_t payloads; /* so far */
} middle;

static gkv_status receive(void *self, const frame *f, slice *payload, uint64_t now_us, fault *err)
{
    if (payload->len == 0)
        return middle.worker->receive(self, f, payload, now_us, err);
    packet p = packet_of(f, payload->data, payload->len);
    for (reader rest = middle.steps; rest.len >= sizeof(step);) {
        step s;
        memcpy(&s, get_bytes(&rest, sizeof s), sizeof s);
        s.what = TAMPER_SET_BYTES + s.what % 3;
        if (s.verb == DO_TAMPER && s.who == middle.payloads)
            tamper(&p, &s);
    }
    middle.payloads++;
    frame spoiled;
    gkv_status status = frame_decode(p.header, &spoiled, err);
    if (status == GKV_OK)
        status = middle.worker->receive(self, &spoiled, &(slice){.data = p.payload, .len = p.len},
                                        now_us, err);
    free(p.payload);
    return status;
}

static void run(reader input)
{
    char directory[DIRECTORY_BYTES];
    directory_make(directory);
    gkv *kv;
    REQUIRE_THAT(tour_open(&kv, directory) == GKV_OK, "%s", gkv_error());

    driver_claim(&kv->driver);
    middle.worker = kv->to_own_shard.ends[0].ops;
    middle.steps = input;
    middle.payloads = 0;
    endpoint_ops ops = *middle.worker;
    ops.receive = receive;
    kv->to_own_shard.ends[0].ops = &ops;
    driver_release(&kv->driver);

    gkv_status status = tour_take(kv, input.len == 0);
    REQUIRE_THAT(status == GKV_OK || input.len > 0, "%s", gkv_error());
    accepted(status, thread_fault());
    gkv_close(kv);
    directory_remove(directory);
}

static void seed(sow_fn *sow)
{
    sow("", 0);
    for (uint8_t payload = 0; payload < 48; payload++)
        sow(&(step){DO_TAMPER, payload, .flags = 4, .value = 2}, sizeof(step));
}

const fuzz_target fuzz_library = {"library", run, seed, true};
