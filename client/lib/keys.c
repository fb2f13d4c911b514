#include "client/lib/keys.h"

#include "client/lib/listing.h"
#include "wire/reports.h"
#include "wire/rows.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static gkv_status visit_page(reader *reply, part_visitor visit, void *arg, fault *err)
{
    reader records = get_record(reply);
    while (records.len > 0) {
        part_info info;
        TRY(get_part_info(&records, &info, err));
        TRY(visit(arg, &info, err));
    }
    return GKV_OK;
}

gkv_status list_parts(gkv *kv, const char *glob, uint32_t flags, part_visitor visit, void *arg,
                      fault *err)
{
    for (uint32_t index = 0; index < shard_count(kv); index++) {
        uint64_t id = 0, serial = 0;
        for (bool more = true; more;) {
            writer body = {0}, page;
            put_u64(&body, id);
            put_u64(&body, serial);
            put_text(&body, glob);
            TRY(call_shard(kv, index, (frame){FRAME_LIST, .flags = flags}, &body, &page, err));
            reader reply = reader_of(page.data, page.len);
            gkv_status status = visit_page(&reply, visit, arg, err);
            more = get_u8(&reply);
            id = get_u64(&reply);
            serial = get_u64(&reply);
            writer_fini(&page);
            TRY(status);
            TRY(check_read(&reply, "list of keys", err));
        }
    }
    return GKV_OK;
}

typedef struct describer {
    gkv *kv;
    gkv_list *list;
    span *spans;          /* of the key that was described last */
    const char **servers; /* their names, in the list's memory */
} describer;

static gkv_status describer_init(describer *d, gkv *kv, gkv_list **out, fault *err)
{
    *d = (describer){kv};
    TRY(client_check_blocking(kv, err));
    TRY(listing_expect(out, err));
    TRY(check_job(kv, err));
    uint32_t servers = slot_count(kv);
    d->list = listing_new(LIST_OF_KEYS);
    if (!d->list)
        return fault_no_memory(err);
    d->spans = listing_alloc(d->list, shard_count(kv) * sizeof *d->spans);
    d->servers = listing_alloc(d->list, servers * sizeof *d->servers);
    for (uint32_t i = 0; d->servers && i < servers; i++)
        d->servers[i] = listing_text(d->list, server_of(kv, i).text);
    return d->list->failed ? fault_no_memory(err) : GKV_OK;
}

/* For each shard: a table's rows, and its cells as the elements that SUMMARIZE covers. */
static gkv_status count_rows(gkv *kv, const part_info *info, span *cells, uint64_t *rows,
                             fault *err)
{
    gkv_request *r;
    frame f = {FRAME_SCAN, .key = key_id(info->name), .birth = info->birth};
    TRY(call_all(kv, every_shard(kv), f, NULL, &r, err));
    gkv_status status = GKV_OK;
    for (uint32_t i = 0; status == GKV_OK && i < shard_count(kv); i++) {
        reader reply = reply_of(r, i);
        scan_page page;
        get_scan_page(&reply, &page);
        rows[i] = page.rows;
        cells[i] = (span){.shard = i, .len = page.cells * (uint64_t)info->spec.dim};
        status = check_read(&reply, "count of rows", err);
    }
    gkv_request_free(r);
    return status;
}

static gkv_status describe_table(const describer *d, const part_info *info, gkv_key_info *key,
                                 fault *err)
{
    uint32_t count = shard_count(d->kv);
    uint64_t *rows = listing_alloc(d->list, count * sizeof *rows), dim = (uint64_t)info->spec.dim;
    gkv_part *parts = listing_alloc(d->list, count * sizeof *parts);
    if (!rows || !parts)
        return fault_no_memory(err);
    gkv_status status = count_rows(d->kv, info, d->spans, rows, err);
    if (status == GKV_E_NOT_FOUND) /* it is being deleted, and has no rows to speak of */
        count = 0;
    else
        TRY(status);
    for (uint32_t i = 0; i < count; i++) {
        seat at = seat_of(d->kv, i);
        parts[i] = (gkv_part){d->servers[at.server], at.lane, key->len, rows[i] * dim};
        key->len += parts[i].len;
    }
    key->is_table = true;
    key->arrays = row_arrays(&info->spec);
    key->ndim = 2;
    key->shape = listing_copy(d->list, (uint64_t[]){key->len / dim, dim}, 2 * sizeof dim);
    key->bytes = key->len * sizeof(float);
    key->parts = parts;
    key->part_count = count;
    return GKV_OK;
}

static gkv_status describe(void *arg, const part_info *info, fault *err)
{
    describer *d = arg;
    gkv_list *l = d->list;
    const key_spec *spec = &info->spec;
    size_t count = place_key(worker_layout(d->kv->worker), key_id(info->name), spec->len, d->spans);
    gkv_key_info *key = listing_add(l, sizeof *key);
    gkv_part *parts = listing_alloc(l, count * sizeof *parts);
    if (!key || !parts)
        return fault_no_memory(err);
    for (size_t i = 0; i < count; i++) {
        seat at = seat_of(d->kv, d->spans[i].shard);
        parts[i] = (gkv_part){d->servers[at.server], at.lane, d->spans[i].first, d->spans[i].len};
    }
    char options[SPEC_TEXT_BYTES];
    spec_format_options(spec, options);
    char declared_options[SPEC_TEXT_BYTES];
    key_spec declared = *spec;
    hyper_change_write(&info->declared, declared.hyper, &declared.max_rows);
    spec_format_options(&declared, declared_options);
    *key = (gkv_key_info){
        .name = listing_text(l, info->name),
        .dtype = spec->dtype,
        .ndim = spec->shape.ndim,
        .shape = listing_copy(l, spec->shape.dims, spec->shape.ndim * sizeof(uint64_t)),
        .len = spec->len,
        .bytes = spec->len * dtype_size(spec->dtype),
        .version = info->version,
        .options = listing_text(l, options),
        .parts = parts,
        .part_count = count,
        .declared_options = listing_text(l, declared_options),
        .steps = info->steps,
        .arrays = info->arrays,
    };
    if (l->failed)
        return fault_no_memory(err);
    return spec->dim ? describe_table(d, info, key, err) : GKV_OK;
}

gkv_status gkv_keys(gkv *kv, const char *glob, gkv_list **keys)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    describer d;
    gkv_status status = describer_init(&d, kv, keys, err);
    glob = glob && *glob ? glob : "*";
    if (status == GKV_OK)
        status = check_name("pattern", glob, GKV_MAX_KEY_BYTES, err);
    if (status == GKV_OK)
        status = list_parts(kv, glob, 0, describe, &d, err);
    if (status == GKV_OK)
        listing_sort(d.list);
    return listing_finish(d.list, status, keys, err);
}

/* Has every part go through its next stretch of elements, from `at` on. */
static gkv_status summarize_stretch(const describer *d, const gkv_key_info *key, frame f,
                                    uint64_t at, summary *all, gkv_summary *out, fault *err)
{
    gkv_request *r;
    writer range = {0};
    put_f64(&range, out->min);
    put_f64(&range, out->max);
    TRY(calls_new(d->kv, (audience){0, (uint32_t)key->part_count}, f, &range, &r, err));
    for (size_t i = 0; i < key->part_count; i++) {
        op *o = &r->core.ops[i];
        uint64_t from = min_u64(at, d->spans[i].len);
        o->call.frame.offset = d->spans[i].first + from;
        o->call.frame.len_elems = (uint32_t)min_u64(d->spans[i].len - from, SUMMARIZE_ELEMS);
        o->call.shard = d->spans[i].shard;
    }
    gkv_status status = request_execute(r, err);
    for (size_t i = 0; status == GKV_OK && i < key->part_count; i++) {
        reader reply = reply_of(r, i);
        summary one;
        uint64_t bins[GKV_HISTOGRAM_BINS];
        get_summary(&reply, &one, bins);
        summary_merge(all, &one);
        for (int bin = 0; bin < GKV_HISTOGRAM_BINS; bin++)
            out->histogram[bin] += bins[bin];
        status = check_read(&reply, "statistics", err);
    }
    gkv_request_free(r);
    return status;
}

/* The first pass finds the range that the second one's histogram divides. */
static gkv_status summarize_key(const describer *d, gkv_key_info *key, uint32_t birth, fault *err)
{
    gkv_summary *out = listing_alloc(d->list, sizeof *out);
    if (!out)
        return fault_no_memory(err);
    key->summary = out;
    uint64_t longest = 0;
    for (size_t i = 0; i < key->part_count; i++)
        longest = max_u64(longest, d->spans[i].len);
    frame f = {FRAME_SUMMARIZE, .key = key_id(key->name), .birth = birth};
    summary all = {0};
    for (uint64_t at = 0; at < longest; at += SUMMARIZE_ELEMS)
        TRY(summarize_stretch(d, key, f, at, &all, out, err));
    summary_finish(&all, out);
    f.flags = FLAG_WANT;
    for (uint64_t at = 0; all.finite > 0 && at < longest; at += SUMMARIZE_ELEMS)
        TRY(summarize_stretch(d, key, f, at, &all, out, err));
    return GKV_OK;
}

gkv_status look_up_key(gkv *kv, const char *name, part_info *info, fault *err)
{
    writer body = {0}, answer;
    put_text(&body, name);
    uint32_t home = place_home(worker_layout(kv->worker), key_id(name));
    TRY(call_shard(kv, home, (frame){FRAME_DECLARE, .flags = FLAG_LOOKUP}, &body, &answer, err));
    reader reply = reader_of(answer.data, answer.len);
    gkv_status status = get_part_info(&reply, info, err);
    writer_fini(&answer);
    info->name = name;
    return status;
}

static gkv_status stat_key(describer *d, const char *name, bool summarize, fault *err)
{
    part_info info;
    TRY(look_up_key(d->kv, name, &info, err));
    TRY(describe(d, &info, err));
    return summarize ? summarize_key(d, d->list->items[0], info.birth, err) : GKV_OK;
}

gkv_status gkv_stat(gkv *kv, const char *key, bool summarize, gkv_list **keys)
{
    STAY_CONNECTED(kv);
    fault *err = thread_fault();
    describer d;
    gkv_status status = describer_init(&d, kv, keys, err);
    if (status == GKV_OK)
        status = check_name("key", key, GKV_MAX_KEY_BYTES, err);
    if (status == GKV_OK && (status = stat_key(&d, key, summarize, err)) == GKV_E_NOT_FOUND)
        fault_prefix(err, "key '%s'", key);
    return listing_finish(d.list, status, keys, err);
}

gkv_status gkv_set_counts(gkv *kv, const char *key, uint64_t version, uint64_t steps)
{
    STAY_CONNECTED(kv);
    gkv_list *found;
    gkv_status status = gkv_stat(kv, key, false, &found);
    if (status == GKV_E_NOT_FOUND && is_observer(kv) && kv->settings.job) {
        fault missing = *thread_fault();
        TRY(gkv_check_writable(kv));
        *thread_fault() = missing;
    }
    TRY(status);
    uint64_t present = gkv_list_key(found, 0)->version;
    gkv_list_free(found);
    if (!is_observer(kv) && version != present)
        return fault_set(thread_fault(), GKV_E_UNSUPPORTED,
                         "key '%s': only role=observer can change its version, which is %" PRIu64,
                         key, present);
    frame f = {FRAME_MEND, .key = key_id(key), .steps = steps, .version = version};
    gkv_request *r;
    TRY(calls_new(kv, every_shard(kv), f, NULL, &r, thread_fault()));
    r->intent.action = ACTION_WRITE;
    return calls_execute(r, NULL, thread_fault());
}
