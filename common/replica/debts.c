/* The values that a backup has not been sent, and whose they are. See shard/mirror.h. */
#include "replica/state.h"

typedef struct owed {
    debt debt;
    replica *replica;
    session *debtor; /* NULL once it has closed */
    uint64_t number;
} owed;

static void owed_free(owed *o)
{
    if (o->debtor)
        map_remove(&o->debtor->debts, o->number);
    o->replica->debt_count--;
    pool_release(o);
}

static void settle(debt *d)
{
    owed *o = CONTAINER_OF(d, owed, debt);
    session *s = o->debtor;
    if (s) {
        put_u64(&s->settled, o->number);
        if (list_empty(&s->in_changed))
            list_append(&o->replica->changed, &s->in_changed);
    }
    owed_free(o);
}

debt *debt_new(session *from)
{
    replica *r = from->replica;
    owed *o = pool_alloc(r->pool, sizeof *o);
    if (!o || !map_put(&from->debts, from->inputs, o)) {
        pool_release(o);
        return NULL;
    }
    *o = (owed){{.settled = settle}, r, from, from->inputs};
    r->debt_count++;
    return &o->debt;
}

/* A client may not have heard that one was settled. */
gkv_status debt_pay(session *from, uint64_t number, slice payload, fault *err)
{
    owed *o = map_get(&from->debts, number);
    if (!o)
        return GKV_OK;
    TRY(shard_pay(from->replica->shard, &o->debt, payload, err));
    owed_free(o);
    return GKV_OK;
}

void debts_disown(session *s)
{
    MAP_EACH (owed, o, &s->debts)
        o->debtor = NULL;
    map_fini(&s->debts);
}

bool debts_can_be_paid(const replica *r)
{
    size_t count = 0;
    LIST_EACH (session, s, &r->sessions, link)
        count += s->ending.status == GKV_OK ? s->debts.count : 0;
    return count == r->debt_count;
}
