/* Two copies of a slot never both answer, and none answers after a later one has. It
 * also requires that no backup comes to differ, since the simulator gives none a cause. */
#include "replica/replica.h"
#include "server/cluster/copy.h"
#include "tests/sim/census.h"
#include "tests/sim/os/kernel.h"

#include <string.h>

#define MOST_WATCHED 256

REAL(replica *, replica_new, const replica_config *config, bool is_primary, uint64_t origin_us);
REAL(void, replica_stop, replica *r, const fault *why, bool keeps);
REAL(void, replica_promote, replica *r, uint64_t now_us);
REAL(void, replica_go_alone, replica *r);
REAL(gkv_status, replica_admit, replica *r, const visitor *client, uint64_t now_us, fault *err);
REAL(void, tether_cut, replica *r, const fault *why);

typedef struct watched {
    const replica *replica; /* NULL if it is free */
    const process *owner;
    uint64_t birth;
    uint32_t slot;
    bool is_replaced;
} watched;

static watched copies[MOST_WATCHED];

static watched *find(const replica *r)
{
    watched *w = copies;
    while (w->replica != r)
        REQUIRE(++w < copies + MOST_WATCHED, "too many copies");
    return w;
}

/* A primary that waits for its backup is stopped by that one's silence. */
static void crown(const watched *king)
{
    for (watched *w = copies; w < copies + MOST_WATCHED && !king->owner->killed; w++) {
        if (!w->replica || w == king || w->birth != king->birth || w->slot != king->slot ||
            w->owner->killed || replica_get_standing(w->replica)->role != ROLE_PRIMARY)
            continue;
        REQUIRE(replica_get_standing(w->replica)->backing >= BACKING_WHOLE,
                "slot %u gets a primary while %s answers for it", w->slot, w->owner->name);
        census_note("judged", "a takeover from a primary that lives");
        w->is_replaced = true;
    }
}

/* A copy begins with its configuration. */
STAND_IN(replica *, replica_new, const replica_config *config, bool is_primary, uint64_t origin_us)
{
    const copy_config *of = config->arg;
    replica *r = real_replica_new(config, is_primary, origin_us);
    watched *w = find(NULL);
    *w = (watched){r, process_self(), of->birth, of->slot};
    if (is_primary)
        crown(w);
    return r;
}

STAND_IN(void, replica_stop, replica *r, const fault *why, bool keeps)
{
    find(r)->replica = NULL;
    real_replica_stop(r, why, keeps);
}

STAND_IN(void, replica_promote, replica *r, uint64_t now_us)
{
    census_note("replicas", "a backup takes over");
    crown(find(r));
    real_replica_promote(r, now_us);
}

STAND_IN(void, replica_go_alone, replica *r)
{
    const watched *w = find(r);
    REQUIRE(!w->is_replaced || w->owner->killed,
            "slot %u goes on here, after another has taken over", w->slot);
    census_note("replicas", "a primary goes on without its backup");
    real_replica_go_alone(r);
}

STAND_IN(gkv_status, replica_admit, replica *r, const visitor *client, uint64_t now_us, fault *err)
{
    gkv_status status = real_replica_admit(r, client, now_us, err);
    REQUIRE(status != GKV_E_DATA || find(r)->is_replaced, "%s", err->message);
    return status;
}

STAND_IN(void, tether_cut, replica *r, const fault *why)
{
    REQUIRE((why->status != GKV_E_DATA && why->status != GKV_E_PROTOCOL) || process_self()->killed,
            "%s", why->message);
    real_tether_cut(r, why);
}
