#include "client/cli/formats/transpose.h"

#include "client/cli/support/must.h"

#include <assert.h>
#include <string.h>

/* The array is cut into boxes that are long at both ends of its shape, so that reads and writes
 * both move long runs. In a box, as in a Fortran file, the first dimension varies fastest. */
typedef struct box {
    shape whole, size;
    uint64_t origin[GKV_MAX_DIMS];
} box;

static uint64_t volume(const shape *dims)
{
    uint64_t product = 1;
    for (uint32_t d = 0; d < dims->ndim; d++)
        product *= dims->dims[d];
    return product;
}

static shape choose_tile(const shape *whole, uint64_t tile_elems)
{
    shape tile = {whole->ndim};
    for (uint32_t d = 0; d < tile.ndim; d++)
        tile.dims[d] = 1;
    for (bool front = true; volume(&tile) < min_u64(tile_elems, volume(whole)); front = !front) {
        uint32_t d = front ? 0 : tile.ndim - 1;
        while (tile.dims[d] == whole->dims[d])
            d = front ? d + 1 : d - 1;
        tile.dims[d] = min_u64(tile.dims[d] * 2, whole->dims[d]);
    }
    return tile;
}

static box reversed(const box *b)
{
    box out = *b;
    for (uint32_t d = 0, last = b->whole.ndim - 1; d <= last; d++) {
        out.whole.dims[d] = b->whole.dims[last - d];
        out.size.dims[d] = b->size.dims[last - d];
        out.origin[d] = b->origin[last - d];
    }
    return out;
}

/* Where the box's index-th element is in the whole array. */
static uint64_t position(const box *b, uint64_t index)
{
    uint64_t at = 0, stride = 1;
    for (uint32_t d = 0; d < b->whole.ndim; d++) {
        assert(b->size.dims[d] > 0);
        at += (b->origin[d] + index % b->size.dims[d]) * stride;
        index /= b->size.dims[d];
        stride *= b->whole.dims[d];
    }
    return at;
}

static gkv_status move_box(const box *b, place file, bool writing, char *data, size_t element_bytes,
                           fault *err)
{
    uint64_t run = 1;
    for (uint32_t d = 0; d < b->size.ndim; d++) {
        run *= b->size.dims[d];
        if (b->size.dims[d] != b->whole.dims[d])
            break;
    }
    for (uint64_t i = 0; i < volume(&b->size); i += run, data += run * element_bytes) {
        place at = place_after(file, position(b, i) * element_bytes);
        TRY(writing ? disk_write(at, data, run * element_bytes, err)
                    : disk_read(at, data, run * element_bytes, err));
    }
    return GKV_OK;
}

static void reorder(const shape *size, const char *in, char *out, size_t element_bytes)
{
    uint64_t index[GKV_MAX_DIMS] = {0}, stride[GKV_MAX_DIMS], count = 1;
    for (uint32_t d = 0; d < size->ndim; d++) {
        stride[d] = count * element_bytes;
        count *= size->dims[d];
    }
    for (uint64_t from = 0; count-- > 0; out += element_bytes) {
        memcpy(out, in + from, element_bytes);
        for (uint32_t d = size->ndim; d-- > 0;) {
            from += stride[d];
            if (++index[d] < size->dims[d])
                break;
            from -= index[d] * stride[d];
            index[d] = 0;
        }
    }
}

static bool next_box(box *b, const shape *tile)
{
    for (uint32_t d = tile->ndim; d-- > 0;) {
        b->origin[d] += tile->dims[d];
        if (b->origin[d] >= b->whole.dims[d])
            b->origin[d] = 0;
        b->size.dims[d] = min_u64(tile->dims[d], b->whole.dims[d] - b->origin[d]);
        if (b->origin[d] > 0)
            return true;
    }
    return false;
}

gkv_status transpose(place from, place to, const shape *dims, size_t element_bytes,
                     uint64_t tile_elems, progress *bar, fault *err)
{
    shape tile = choose_tile(dims, tile_elems);
    char *in = NEW(char, volume(&tile) * element_bytes);
    char *out = NEW(char, volume(&tile) * element_bytes);
    box b = {.whole = *dims, .size = tile};
    gkv_status status;
    do {
        box flipped = reversed(&b);
        status = move_box(&b, from, false, in, element_bytes, err);
        if (status != GKV_OK)
            break;
        reorder(&b.size, in, out, element_bytes);
        status = move_box(&flipped, to, true, out, element_bytes, err);
        progress_add(bar, volume(&b.size) * element_bytes);
    } while (status == GKV_OK && next_box(&b, &tile));
    free(in);
    free(out);
    return status;
}
