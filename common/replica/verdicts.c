/* The copies' daemons have different room, but their shards must get the same answers from their
 * budgets. So the primary decides, and logs which of an event's claims it has refused.
 *
 * A backup that cannot reserve what its primary could is broken. Loans and caches it takes even
 * beyond its limit, and says so, and then the primary has them give way in both copies. */
#include "replica/state.h"

static const uint32_t shortage_for[] = {[CLAIM_LOAN] = IS_OVERDRAWN, [CLAIM_CACHE] = IS_CROWDED};

static gkv_status decide(replica *r, budget_claim claim, uint64_t bytes, fault *err)
{
    gkv_status status =
        r->tether.troubles & shortage_for[claim]
            ? fault_set(err, GKV_E_MEMORY, "the --max-memory of the slot's backup has no room")
            : budget_decide(&r->budget, claim, bytes, err);
    carrier c;
    if (status != GKV_OK && log_begin(r, LOG_REFUSAL, &c)) {
        carry_number(&c, r->claims);
        carry_number(&c, claim);
        carry_fault(&c, err);
        log_end(r, &c);
    }
    return status;
}

void verdicts_take_refusal(replica *r, carrier *c)
{
    fault why = {GKV_OK};
    put_u64(&r->tether.refusals, carry_number(c, 0));
    put_u8(&r->tether.refusals, (uint8_t)carry_number(c, 0));
    carry_fault(c, &why);
    put_fault(&r->tether.refusals, &why);
    c->failed |= r->tether.refusals.failed;
}

/* A refusal that no claim matches stays, which shows at the end of the event. */
static bool was_refused(replica *r, budget_claim claim, fault *err)
{
    tether *t = &r->tether;
    if (t->refusals.len == 0)
        return false;
    reader rest = reader_of(t->refusals.data + t->refusal_at, t->refusals.len - t->refusal_at);
    if (get_u64(&rest) != r->claims || get_u8(&rest) != claim)
        return false;
    get_fault(&rest, err);
    t->refusal_at = t->refusals.len - rest.len;
    if (rest.len == 0)
        t->refusal_at = t->refusals.len = 0;
    return true;
}

static gkv_status obey(replica *r, budget_claim claim, uint64_t bytes, fault *err)
{
    if (was_refused(r, claim, err))
        return err->status;
    if (claim != CLAIM_RESERVATION) {
        budget_grant(&r->budget, claim, bytes);
        return GKV_OK;
    }
    if (budget_decide(&r->budget, claim, bytes, err) == GKV_OK)
        return GKV_OK;
    fault_prefix(err, "the backup");
    break_copy(r, err);
    return err->status;
}

gkv_status verdicts_judge(budget *b, budget_claim claim, uint64_t bytes, fault *err)
{
    replica *r = CONTAINER_OF(b, replica, budget);
    r->claims++;
    return (r->standing.role == ROLE_PRIMARY || r->stopped ? decide : obey)(r, claim, bytes, err);
}

uint32_t verdicts_shortages(const replica *r)
{
    return (budget_is_overdrawn(r->config.budget) ? IS_OVERDRAWN : 0) |
           (budget_is_crowded(r->config.budget) ? IS_CROWDED : 0);
}
