#include "wire/messages.h"

#include "base/text.h"
#include "wire/hello.h"

void put_entry(writer *w, const entry *e)
{
    size_t record = put_record(w);
    put_text(w, e->job);
    put_u64(w, e->run);
    put_u32(w, e->rank);
    put_u32(w, e->size);
    put_u32(w, e->seat.server);
    put_u32(w, e->seat.servers);
    put_u32(w, e->seat.lane);
    put_u32(w, e->seat.lanes);
    put_u8(w, e->if_exists);
    put_u8(w, e->on_loss);
    put_u8(w, e->temporary);
    put_u8(w, e->deterministic);
    put_u8(w, e->regrouped);
    put_u8(w, e->is_view);
    put_record_end(w, record);
}

gkv_status get_entry(reader *outer, entry *e, fault *err)
{
    reader r = get_record(outer);
    e->job = get_text(&r, GKV_MAX_JOB_BYTES);
    e->run = get_u64(&r);
    e->rank = get_u32(&r);
    e->size = get_u32(&r);
    e->seat.server = get_u32(&r);
    e->seat.servers = get_u32(&r);
    e->seat.lane = get_u32(&r);
    e->seat.lanes = get_u32(&r);
    e->if_exists = get_u8(&r);
    e->on_loss = get_u8(&r);
    e->temporary = get_u8(&r);
    e->deterministic = get_u8(&r);
    e->regrouped = get_u8(&r);
    e->is_view = get_u8(&r);
    r.failed |= !*e->job || e->size > GKV_MAX_RANKS || e->if_exists > IF_EXISTS_FAIL ||
                e->on_loss > ON_LOSS_CONTINUE || e->seat.server >= e->seat.servers ||
                e->seat.servers > MAX_SERVERS || e->seat.lane >= e->seat.lanes ||
                e->seat.lanes > MAX_LANES || e->run > INT64_MAX;
    return check_read(&r, "entry to a job", err);
}

void put_slot_report(writer *w, const slot_report *report, uint32_t version)
{
    put_u64(w, report->birth);
    put_u64(w, report->keys);
    put_u8(w, report->clean);
    put_u8(w, report->touched);
    put_u8(w, report->durable);
    if (version < 2)
        return;
    put_u64(w, report->last_id);
    put_u64(w, report->joined);
    put_u64(w, report->witnessed);
    put_u64(w, report->birth_offer);
    put_u8(w, report->running);
    put_u8(w, report->written);
    put_u8(w, report->has_checkpoints);
    put_u8(w, report->forgotten);
    put_u8(w, report->incomplete);
    put_text(w, report->unfinished);
}

gkv_status get_slot_report(reader *r, slot_report *report, fault *err)
{
    report->birth = get_u64(r);
    report->keys = get_u64(r);
    report->clean = get_u8(r);
    report->touched = get_u8(r);
    report->durable = get_u8(r);
    report->last_id = get_u64(r);
    report->joined = get_u64(r);
    report->witnessed = get_u64(r);
    report->birth_offer = get_u64(r);
    report->running = get_u8(r);
    report->written = get_u8(r);
    report->has_checkpoints = get_u8(r);
    report->forgotten = get_u8(r);
    report->incomplete = get_u8(r);
    text_copy(report->unfinished, sizeof report->unfinished,
              get_text(r, sizeof report->unfinished - 1));
    return check_read(r, "report of a slot", err);
}

void put_confirmation(writer *w, const confirmation *c)
{
    put_u64(w, c->id);
    put_u64(w, c->birth);
    put_u32(w, c->flags);
}

gkv_status get_confirmation(reader *r, confirmation *c, fault *err)
{
    c->id = get_u64(r);
    c->birth = get_u64(r);
    c->flags = get_u32(r);
    r->failed |= c->id > INT64_MAX;
    return check_read(r, "confirmation", err);
}

void put_application(writer *w, const application *a)
{
    put_entry(w, &a->entry);
    put_u32(w, a->min_workers);
    put_u64(w, a->warning_us);
    put_u64(w, a->patience_us);
    put_text(w, a->address);
    put_u32(w, a->term_count);
    for (uint32_t i = 0; i < a->term_count; i++) {
        put_u64(w, a->terms[i].value);
        put_text(w, a->terms[i].text);
    }
    if (a->last_id || a->machine) {
        put_u64(w, a->last_id);
        put_u64(w, a->machine);
    }
}

gkv_status get_application(reader *r, application *a, fault *err)
{
    TRY(get_entry(r, &a->entry, err));
    a->min_workers = get_u32(r);
    a->warning_us = get_u64(r);
    a->patience_us = get_u64(r);
    a->address = get_text(r, ADDRESS_TEXT_BYTES - 1);
    a->term_count = get_u32(r);
    r->failed |= a->term_count > MAX_TERMS || a->entry.size == 0 ||
                 a->min_workers > GKV_MAX_RANKS ||
                 (a->entry.rank >= a->entry.size && a->entry.rank != RANK_ANY);
    for (uint32_t i = 0; !r->failed && i < a->term_count; i++) {
        a->terms[i].value = get_u64(r);
        a->terms[i].text = get_text(r, TERM_TEXT_BYTES - 1);
    }
    a->last_id = r->len > 0 ? get_u64(r) : 0;
    a->machine = r->len > 0 ? get_u64(r) : 0;
    r->failed |= a->last_id >= INT64_MAX;
    return check_read(r, "request to join", err);
}

void put_admission(writer *w, const admission *a)
{
    size_t record = put_record(w);
    put_u64(w, a->run);
    put_u32(w, a->rank);
    put_u32(w, a->size);
    put_u8(w, a->regrouped);
    put_record_end(w, record);
}

gkv_status get_admission(reader *outer, admission *a, fault *err)
{
    reader r = get_record(outer);
    a->run = get_u64(&r);
    a->rank = get_u32(&r);
    a->size = get_u32(&r);
    a->regrouped = get_u8(&r);
    r.failed |= a->run == 0 || a->rank >= a->size || a->size > GKV_MAX_RANKS;
    return check_read(&r, "admission to a run", err);
}

static bool is_part_of(uint64_t first, uint64_t len, uint64_t total)
{
    return first <= total && len <= total - first;
}

void put_part_info(writer *w, const part_info *info)
{
    size_t record = put_record(w);
    put_text(w, info->name);
    put_u64(w, info->first);
    put_u64(w, info->len);
    put_u64(w, info->version);
    put_u32(w, info->birth);
    put_u8(w, (uint8_t)info->torn);
    put_spec(w, &info->spec);
    put_hyper_change(w, &info->declared);
    put_u64(w, info->steps);
    put_u8(w, info->arrays);
    put_u8(w, info->loose);
    put_u8(w, info->adopted);
    put_u8(w, info->exact);
    put_u64(w, info->batch);
    put_record_end(w, record);
}

gkv_status get_part_info(reader *outer, part_info *info, fault *err)
{
    reader r = get_record(outer);
    info->name = get_text(&r, GKV_MAX_KEY_BYTES);
    info->first = get_u64(&r);
    info->len = get_u64(&r);
    info->version = get_u64(&r);
    info->birth = get_u32(&r);
    info->torn = (tear)min_u64(get_u8(&r), TORN_BY_OBSERVER);
    TRY(get_spec(&r, &info->spec, err));
    TRY(get_hyper_change(&r, &info->declared, err));
    info->steps = get_u64(&r);
    info->arrays = get_u8(&r);
    info->loose = get_u8(&r);
    info->adopted = get_u8(&r);
    info->exact = get_u8(&r);
    info->batch = get_u64(&r);
    r.failed |= !*info->name || !is_part_of(info->first, info->len, info->spec.len);
    return check_read(&r, "description of a key", err);
}

void put_pull_request(writer *w, const pull_request *p)
{
    put_u64(w, p->end);
    put_u64(w, p->least);
    put_u64(w, p->aim);
    put_u64(w, p->patience_us);
}

gkv_status get_pull_request(reader *r, pull_request *p, fault *err)
{
    p->end = get_u64(r);
    p->least = get_u64(r);
    p->aim = get_u64(r);
    p->patience_us = get_u64(r);
    return check_read(r, "pull", err);
}

void put_collective(writer *w, const collective *c, const key_spec *spec)
{
    put_text(w, c->name);
    put_u64(w, c->first);
    put_u64(w, c->len);
    put_u64(w, spec->len);
    put_u8(w, c->kind);
    put_u8(w, (uint8_t)spec->dtype);
    put_u8(w, (uint8_t)spec->reduce);
    put_u8(w, (uint8_t)spec->pull_codec);
    put_u8(w, spec->zstd);
    put_u32(w, c->root);
    put_u32(w, c->pair[0]);
    put_u32(w, c->pair[1]);
    put_f64(w, spec->pull_threshold);
    put_f64(w, spec->pull_ratio);
    for (uint32_t i = 0; spec->shape.ndim > 1 && i < spec->shape.ndim; i++)
        put_u64(w, spec->shape.dims[i]);
}

static bool is_sound(const key_spec *s)
{
    if (!dtype_valid(s->dtype) || s->len > MAX_KEY_ELEMS || !reduce_name(s->reduce) ||
        s->pull_codec >= CODEC_COUNT)
        return false;
    if (dtypes[s->dtype].is_float ? s->reduce >= REDUCE_AND : s->reduce == REDUCE_MEAN)
        return false;
    return s->pull_codec == CODEC_NONE ||
           (dtypes[s->dtype].accumulator == GKV_DTYPE_F32 && s->pull_threshold >= 1e-30 &&
            s->pull_threshold <= 1e30 && s->pull_ratio > 0 && s->pull_ratio <= 1);
}

gkv_status get_collective(reader *r, collective *c, key_spec *spec, fault *err)
{
    *spec = (key_spec){.staleness = STALENESS_UNBOUNDED};
    c->name = get_text(r, GKV_MAX_KEY_BYTES);
    c->first = get_u64(r);
    c->len = get_u64(r);
    spec->len = get_u64(r);
    c->kind = get_u8(r);
    spec->dtype = get_u8(r);
    spec->reduce = get_u8(r);
    spec->pull_codec = get_u8(r);
    spec->zstd = get_u8(r);
    c->root = get_u32(r);
    c->pair[0] = get_u32(r);
    c->pair[1] = get_u32(r);
    spec->pull_threshold = get_f64(r);
    spec->pull_ratio = get_f64(r);
    spec->shape = (shape){r->len == 0, {spec->len}};
    while (r->len > 0 && !r->failed && spec->shape.ndim < COUNT_OF(spec->shape.dims))
        spec->shape.dims[spec->shape.ndim++] = get_u64(r);
    r->failed |= spec_check_shape(spec, err) != GKV_OK;
    r->failed |= c->kind < COLLECTIVE_ALLREDUCE || c->kind > COLLECTIVE_TRANSFER ||
                 !is_sound(spec) || !is_part_of(c->first, c->len, spec->len) ||
                 (c->kind != COLLECTIVE_ALLREDUCE && spec->pull_codec != CODEC_NONE) ||
                 (c->kind != COLLECTIVE_ALLREDUCE && c->kind != COLLECTIVE_REDUCE_SCATTER &&
                  spec->reduce != REDUCE_SUM);
    return check_read(r, "collective", err);
}

void put_consignment(writer *w, const consignment *c)
{
    put_u32(w, c->shard);
    put_u64(w, c->first);
    put_u64(w, c->total);
    put_u64(w, c->strand.part_len);
    put_u32(w, c->strand.index);
    put_u32(w, c->strand.count);
    put_u32(w, c->turn);
    put_u8(w, c->everyone);
    put_u8(w, (uint8_t)c->dtype);
    put_u8(w, (uint8_t)c->reduce);
    put_u8(w, (uint8_t)c->codec.id);
    put_f64(w, c->codec.threshold);
    put_f64(w, c->codec.ratio);
    put_u8(w, c->zstd);
    put_f64(w, c->pace);
    put_u64(w, c->call);
}

gkv_status get_consignment(reader *r, consignment *c, fault *err)
{
    c->shard = get_u32(r);
    c->first = get_u64(r);
    c->total = get_u64(r);
    uint64_t len = get_u64(r);
    uint32_t index = get_u32(r), count = get_u32(r);
    c->turn = get_u32(r);
    c->everyone = get_u8(r);
    key_spec spec = {.len = c->total};
    spec.dtype = c->dtype = get_u8(r);
    spec.reduce = get_u8(r);
    spec.pull_codec = get_u8(r); /* which is checked as the other is */
    spec.pull_threshold = get_f64(r);
    spec.pull_ratio = get_f64(r);
    c->zstd = get_u8(r);
    c->pace = get_f64(r);
    c->call = get_u64(r);
    c->opening = *r;
    r->failed |= !is_sound(&spec) || !is_part_of(c->first, len, c->total) || index >= count ||
                 count > strands_most(len) || !(c->pace > 0 && c->pace <= 1);
    TRY(check_read(r, "offer to a relay", err));
    c->strand = strand_of(len, index, count);
    c->reduce = spec.reduce;
    c->codec = spec.pull_codec == CODEC_NONE ? (codec_params){0} : spec_pull_codec(&spec);
    return GKV_OK;
}

void put_squares(writer *w, const squares *s)
{
    for (uint8_t i = 0; i < SQUARES_LIMBS; i++) {
        if (s->limbs[i]) {
            put_u8(w, i);
            put_u64(w, s->limbs[i]);
        }
    }
}

gkv_status add_squares(reader *r, squares *s, fault *err)
{
    while (r->len > 0 && !r->failed) {
        uint8_t i = get_u8(r);
        uint64_t limb = get_u64(r);
        r->failed |= i >= SQUARES_LIMBS;
        if (!r->failed)
            s->limbs[i] += limb;
    }
    return check_read(r, "sum of squares", err);
}

#define MASK_BOUNDS (1U << 31)

void put_hyper_change(writer *w, const hyper_change *change)
{
    put_u32(w, change->mask | (change->bounds ? MASK_BOUNDS : 0));
    for (int i = 0; i < HYPER_COUNT; i++)
        if (change->mask >> i & 1)
            put_f64(w, change->values[i]);
    if (change->bounds)
        put_u64(w, (uint64_t)change->max_rows);
}

gkv_status get_hyper_change(reader *r, hyper_change *change, fault *err)
{
    uint32_t mask = get_u32(r);
    change->mask = mask & ~MASK_BOUNDS;
    change->bounds = mask & MASK_BOUNDS;
    r->failed |= change->mask >> HYPER_FIRST_FIXED != 0;
    for (int i = 0; i < HYPER_COUNT; i++)
        change->values[i] = change->mask >> i & 1 ? get_f64(r) : 0;
    change->max_rows = change->bounds ? (int64_t)get_u64(r) : 0;
    r->failed |= change->max_rows < 0 || change->max_rows > (int64_t)MAX_TABLE_ROWS;
    return check_read(r, "change of hyperparameters", err);
}
