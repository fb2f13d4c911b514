#include "slot/partial_sum.h"

bool partial_sum_add(array *sums, uint64_t *summed, const scratch *tools, reduce_op op, uint64_t at,
                     const frame *f, slice values, double weight)
{
    gkv_dtype type = sums->dtype;
    size_t len = f->len_elems, overlap = min_u64(*summed - at, len);
    reduce_input incoming = {values.data, f->dtype, weight};
    *summed = max_u64(*summed, at + len);

    if (overlap == 0 && f->dtype == type) {
        if (!array_store(sums, tools->pool, at, len, values))
            return false;
        incoming.data = array_at(sums, at);
        if (weight != 1)
            tools->kernels->reduce(op, type, array_at(sums, at), &incoming, 1, len);
        return true;
    }
    if (!array_provide(sums, tools->pool, at))
        return false;
    if (overlap > 0) {
        reduce_input both[] = {{array_at(sums, at), type, 1}, incoming};
        tools->kernels->reduce(op, type, array_at(sums, at), both, 2, overlap);
    }
    if (overlap < len) {
        incoming.data = values.data + overlap * dtype_size(f->dtype);
        tools->kernels->reduce(op, type, array_at(sums, at + overlap), &incoming, 1, len - overlap);
    }
    return true;
}
