#include "worker/clip.h"

#include "worker/key.h"
#include "worker/link.h"

#include <float.h>
#include <math.h>

#define EPSILON 1e-6 /* that PyTorch adds to the norm */

gkv_status clip_check(const op *o, fault *err)
{
    const key_spec *spec = &o->key->spec;
    if (o->next_merged && op_is_clipped(o->next_merged) != op_is_clipped(o))
        return fault_set(err, GKV_E_INVALID,
                         "only some of its pushes in this request have max_grad_norm");
    if (op_is_clipped(o) && (spec->optimizer == OPTIMIZER_NONE || !dtypes[spec->dtype].is_float ||
                             spec->consistency != CONSISTENCY_SYNC))
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "max_grad_norm needs a float key with an optimizer, and consistency=sync");
    return GKV_OK;
}

void clip_expect(op *o)
{
    for (size_t i = 0; i < o->step.piece_count; i++)
        o->step.pieces[i].unmeasured = true;
    o->request->norm->unmeasured += o->step.piece_count - 1;
}

static void send_divisor(op *o, double norm)
{
    bool finite = isfinite(norm);
    double divisor = fmin((norm + EPSILON) / o->args.max_grad_norm, DBL_MAX);
    frame f = {FRAME_CLIP, .flags = finite ? 0 : FLAG_SKIP, .key = o->id,
               .divisor = finite ? fmax(divisor, 1) : 1, .birth = o->step.header.birth};
    for (const piece *p = o->step.pieces; p < o->step.pieces + o->step.piece_count; p++)
        if (!p->flow.leg)
            outbox_add(&worker_of(o)->links[p->span.shard]->out, &f, NULL);
    o->step.reply_flags |= finite ? 0 : FLAG_OVERFLOW;
    if (o->holds & HOLDS_LOAN)
        o->result.grad_norm = o->result.skipped_count > 0 ? NAN : norm;
}

gkv_status clip_take(piece *p, reader *body, fault *err)
{
    request *r = p->op->request;
    if (!p->unmeasured)
        return fault_protocol(err, "a sum of squares that was not asked for");
    p->unmeasured = false;
    TRY(add_squares(body, &r->norm->sum, err));
    if (--r->norm->unmeasured > 0)
        return GKV_OK;
    double norm = squares_norm(&r->norm->sum);
    EACH_OP (o, r)
        if (op_is_clipped(o) && op_is_pending(o))
            send_divisor(o, norm);
    return GKV_OK;
}
