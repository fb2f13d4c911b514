#include "client/cli/transfer/transfer.h"

#include "client/cli/output/spell.h"
#include "client/cli/support/must.h"

#include <string.h>
#include <unistd.h>

/* The library calls the streams of a request one at a time. */
typedef struct stream {
    transfer *batch;
    const tensor *tensor;
    uint64_t first;
} stream;

static bool take_piece(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    stream *s = arg;
    uint64_t start_bytes = s->first * gkv_dtype_size(s->tensor->dtype);
    progress_add(s->batch->bar, len_bytes);
    return disk_write(place_after(s->tensor->data, start_bytes + offset_bytes), data, len_bytes,
                      &s->batch->failure) == GKV_OK;
}

static bool fill_piece(void *arg, uint64_t offset_bytes, void *data, size_t len_bytes)
{
    stream *s = arg;
    size_t size = gkv_dtype_size(s->tensor->dtype);
    progress_add(s->batch->bar, len_bytes);
    return tensor_read(s->batch->source, s->tensor, offset_bytes / size, data, len_bytes / size,
                       &s->batch->failure) == GKV_OK;
}

transfer transfer_start(size_t capacity, const tensor_file *source)
{
    return (transfer){
        .ops = NEW(gkv_op, capacity), .streams = NEW(stream, capacity), .source = source};
}

void transfer_add(transfer *b, gkv_op op, const tensor *t)
{
    b->streams[b->count] = (stream){b, t, op.first};
    op.stream = op.kind == GKV_PULL ? take_piece : fill_piece;
    op.stream_arg = &b->streams[b->count];
    op.options = op.options ? must(strdup(op.options)) : NULL;
    b->ops[b->count++] = op;
    b->bytes += (op.in.len + op.out.len) * gkv_dtype_size(t->dtype);
}

gkv_status transfer_finish(transfer *b, gkv *kv, progress *bar, gkv_request **request, fault *err)
{
    b->bar = bar;
    gkv_status status =
        b->count ? library(gkv_execute(kv, b->ops, b->count, request), err) : GKV_OK;
    for (size_t i = 0; i < b->count; i++)
        free((char *)b->ops[i].options);
    free(b->ops);
    free(b->streams);
    if (b->failure.status != GKV_OK)
        return (*err = b->failure).status;
    return transfer_explain(status, err);
}

gkv_status transfer_explain(gkv_status status, fault *err)
{
    if (status == GKV_E_DATA && strstr(err->message, "torn read"))
        return fault_set(err, status, "%s (--allow-torn)", err->message);
    return status;
}

gkv_status transfer_pull(gkv *kv, span *spans, size_t count, bool allow_torn, const char *label,
                         fault *err)
{
    if (count == 0)
        return GKV_OK;
    transfer b = transfer_start(count, NULL);
    for (const span *s = spans; s < spans + count; s++) {
        gkv_op op = {
            .kind = GKV_PULL,
            .flags = (s->len < s->tensor->len ? GKV_RANGE : 0) | (allow_torn ? GKV_ALLOW_TORN : 0),
            .key = s->key ? s->key : s->tensor->name,
            .out = gkv_tensor_of(s->tensor->dtype, NULL, s->len),
            .first = s->first,
        };
        transfer_add(&b, op, s->tensor);
    }
    gkv_request *request = NULL;
    progress bar = progress_start("reading", b.bytes);
    gkv_status status = transfer_finish(&b, kv, &bar, &request, err);
    progress_end(&bar);
    if (b.failure.status != GKV_OK)
        return fault_prefix(err, "%s", label);
    TRY(status);
    for (size_t i = 0; i < count; i++)
        spans[i].version = gkv_request_result(request, i)->version;
    gkv_request_free(request);
    return GKV_OK;
}

gkv_status transfer_make_room(invocation *call, tensor *tensors, size_t count,
                              uint64_t wanted_bytes, tensor_file **file, fault *err)
{
    *file = operand_own(call,
                        tensor_file_adopt("scratch space (TMPDIR says where)", -1, tensors, count));
    TRY(scratch_open(&(*file)->fd, wanted_bytes, err));
    place next = {(*file)->fd};
    for (size_t i = 0; i < count; i++) {
        tensors[i].data = next;
        next.offset += tensors[i].stored_bytes;
    }
    /* What is never filled reads as zeros, and takes no space. */
    if (ftruncate(next.fd, (off_t)next.offset) != 0)
        return fault_errno(err, "%s", (*file)->path);
    return GKV_OK;
}

gkv_status transfer_set(gkv *kv, const tensor_list *tensors, const char *const *names, fault *err)
{
    transfer b = transfer_start(tensors->count, tensors->file);
    for (size_t i = 0; i < tensors->count; i++) {
        const tensor *t = tensors->at[i];
        char options[sizeof "shape=" + sizeof(long_text)];
        snprintf(options, sizeof options, "shape=%s", spell_shape(&t->shape).text);
        gkv_op op = {.kind = GKV_SET,
                     .key = names[i],
                     .in = gkv_tensor_of(t->dtype, NULL, t->len),
                     .options = options};
        transfer_add(&b, op, t);
    }
    progress bar = progress_start("storing", b.bytes);
    gkv_status status = transfer_finish(&b, kv, &bar, NULL, err);
    progress_end(&bar);
    return status;
}
