#include "shard/adjust.h"

#include "base/text.h"
#include "shard/round.h"
#include "shard/rows.h"

/* Whether the rank's wish counts, as no lower rank has set that value for the coming round. */
static bool prevails(part *p, peer *from, int index, const char *name, double wish, double present)
{
    uint32_t other = p->configured_by[index] - 1U; /* RANK_ANY if nobody has */
    if (other != RANK_ANY && other != from->rank && present != wish && p->data->home)
        peer_notice(from, "key '%s': rank %u configures %s=%s, and rank %u %s; the lower rank wins",
                    p->name, from->rank, name, text_real(wish).text, other,
                    text_real(present).text);
    if (other >= from->rank)
        p->configured_by[index] = (uint16_t)(from->rank + 1);
    return other >= from->rank;
}

static void defer_to_lower_ranks(part *p, peer *from, hyper_change *wish)
{
    part_next_round(p);
    for (int i = 0; i < HYPER_FIRST_FIXED; i++)
        if (wish->mask >> i & 1 &&
            !prevails(p, from, i, hyper_name(i), wish->values[i], p->data->hyper[i]))
            wish->mask &= ~(1U << i);
    wish->bounds = wish->bounds && prevails(p, from, HYPER_FIRST_FIXED, "max_rows",
                                            (double)wish->max_rows, (double)p->data->max_rows);
}

/* A member sends this after its last round has closed, and the next cannot close without it. So to
 * apply the change at once is to apply it from that round on, on every part alike. */
gkv_status handle_configure(message *m, fault *err)
{
    hyper_change wish;
    TRY(get_hyper_change(&m->body, &wish, err));
    part *p = part_find(m, err);
    if (!p && m->frame->flags & FLAG_WANT)
        return err->status;
    if (!p) {
        const part *successor = map_get(&m->job->parts, m->frame->key);
        if (successor && part_is_ready(successor) && successor->data->home)
            peer_notice(m->from,
                        "key '%s' has been replaced since this rank last used it, so its configure "
                        "has no effect",
                        successor->name);
        return GKV_OK;
    }
    if (m->from->run && part_is_sync(p))
        defer_to_lower_ranks(p, m->from, &wish);
    if (part_apply(p, (change){CHANGE_CONFIGURE, .hyper = &wish}, err) != GKV_OK)
        return fault_prefix(err, "configuring key '%s'", p->name);
    p->written_by = m->from->write.serial;
    if (wish.bounds)
        TRY(rows_begin_eviction(p, err));
    if (m->frame->flags & FLAG_WANT)
        peer_reply(m->from, m->frame, NULL);
    return GKV_OK;
}

/* Accepts what a failed run left: of one key, at a version and step that all its parts then share,
 * or with no key, of the batches that were half written. */
gkv_status handle_mend(message *m, fault *err)
{
    (void)err;
    peer_reply(m->from, m->frame, NULL);
    if (m->frame->key == 0) {
        LIST_EACH (part, each, &m->job->keys, link)
            if (each->data)
                part_note(each, (change){CHANGE_TAG, .batch = BATCH_UNWRITTEN});
        return GKV_OK;
    }
    part *p = map_get(&m->job->parts, m->frame->key);
    if (p && part_is_ready(p) && !part_in_flux(p)) {
        part_note(p, (change){CHANGE_MEND, .counts = {m->frame->version, m->frame->steps}});
        part_drop_packets(p);
    }
    return GKV_OK;
}
