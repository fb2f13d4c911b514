/* Error feedback: what earlier encodings lost joins the next one. */
#include "codec/chunk.h"
#include "math/vector.h"

void ISA_NAME(feedback)(float *residual, const float *in, size_t len)
{
    const vf32 limit = V_SPLAT(vf32, FEEDBACK_LIMIT);
    FOR_VECTORS(at, n, len, {
        vf32 sum = v_load(residual, at, n) + v_load(in, at, n);
        v_store(residual, at, n, v_clamp(sum, -limit, limit));
    });
}
