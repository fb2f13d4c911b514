#include "wire/reports.h"

void put_summary(writer *w, const summary *s, const uint64_t bins[GKV_HISTOGRAM_BINS])
{
    put_u64(w, s->finite);
    put_u64(w, s->zeros);
    put_u64(w, s->nans);
    put_u64(w, s->infinities);
    put_f64(w, s->min);
    put_f64(w, s->max);
    put_f64(w, s->sum);
    put_f64(w, s->sum_squares);
    for (int i = 0; i < GKV_HISTOGRAM_BINS; i++)
        put_u64(w, bins[i]);
}

void get_summary(reader *r, summary *s, uint64_t bins[GKV_HISTOGRAM_BINS])
{
    s->finite = get_u64(r);
    s->zeros = get_u64(r);
    s->nans = get_u64(r);
    s->infinities = get_u64(r);
    s->min = get_f64(r);
    s->max = get_f64(r);
    s->sum = get_f64(r);
    s->sum_squares = get_f64(r);
    for (int i = 0; i < GKV_HISTOGRAM_BINS; i++)
        bins[i] = get_u64(r);
}

static const char *get_any_text(reader *r)
{
    return get_text(r, FAULT_MESSAGE_BYTES);
}

static bool finish(reader *outer, const reader *record)
{
    outer->failed |= record->failed;
    return !outer->failed;
}

void put_job_report(writer *w, const job_report *job, uint32_t version)
{
    size_t record = put_record(w);
    put_text(w, job->name);
    put_text(w, job->state);
    put_text(w, job->failure);
    put_u8(w, job->temporary);
    put_u8(w, job->leads);
    put_u32(w, job->size);
    put_u64(w, job->keys);
    put_u64(w, job->value_bytes);
    put_u64(w, job->memory_bytes);
    put_u64(w, job->rounds);
    put_u64(w, job->bytes_in);
    put_u64(w, job->bytes_out);
    if (version >= 2) {
        put_u8(w, job->has_checkpoint);
        put_u64(w, job->checkpoint_age_s);
        put_u64(w, job->failed_checkpoints);
        put_text(w, job->checkpoint_failure);
    }
    put_record_end(w, record);
}

bool get_job_report(reader *outer, job_report *job)
{
    if (outer->len == 0)
        return false;
    reader r = get_record(outer);
    job->name = get_text(&r, GKV_MAX_JOB_BYTES);
    job->state = get_any_text(&r);
    job->failure = get_any_text(&r);
    job->temporary = get_u8(&r);
    job->leads = get_u8(&r);
    job->size = get_u32(&r);
    job->keys = get_u64(&r);
    job->value_bytes = get_u64(&r);
    job->memory_bytes = get_u64(&r);
    job->rounds = get_u64(&r);
    job->bytes_in = get_u64(&r);
    job->bytes_out = get_u64(&r);
    job->has_checkpoint = get_u8(&r);
    job->checkpoint_age_s = get_u64(&r);
    job->failed_checkpoints = get_u64(&r);
    job->checkpoint_failure = get_any_text(&r);
    return finish(outer, &r);
}

void put_rank_report(writer *w, const rank_report *rank)
{
    size_t record = put_record(w);
    put_u32(w, rank->rank);
    put_u32(w, rank->pid);
    put_text(w, rank->name);
    put_text(w, rank->host);
    put_text(w, rank->address);
    put_text(w, rank->state);
    put_u64(w, rank->since_push_us);
    put_u64(w, rank->kept_waiting_us);
    put_u32(w, rank->group);
    put_u8(w, rank->same_links);
    put_text(w, rank->same_links ? "" : rank->links);
    put_record_end(w, record);
}

bool get_rank_report(reader *outer, rank_report *rank)
{
    if (outer->len == 0)
        return false;
    reader r = get_record(outer);
    rank->rank = get_u32(&r);
    rank->pid = get_u32(&r);
    rank->name = get_any_text(&r);
    rank->host = get_any_text(&r);
    rank->address = get_any_text(&r);
    rank->state = get_any_text(&r);
    rank->since_push_us = get_u64(&r);
    rank->kept_waiting_us = get_u64(&r);
    rank->group = get_u32(&r);
    rank->same_links = get_u8(&r);
    rank->links = get_any_text(&r);
    return finish(outer, &r);
}

void put_wait_report(writer *w, const wait_report *wait)
{
    size_t record = put_record(w);
    put_text(w, wait->key);
    put_text(w, wait->text);
    put_u64(w, wait->round);
    put_u64(w, wait->waiting_us);
    put_u32(w, wait->missing_count);
    put_bytes(w, wait->missing, wait->missing_count * sizeof(uint32_t));
    put_record_end(w, record);
}

bool get_wait_report(reader *outer, wait_report *wait)
{
    if (outer->len == 0)
        return false;
    reader r = get_record(outer);
    wait->key = get_any_text(&r);
    wait->text = get_any_text(&r);
    wait->round = get_u64(&r);
    wait->waiting_us = get_u64(&r);
    wait->missing_count = get_u32(&r);
    wait->missing = get_bytes(&r, wait->missing_count * sizeof(uint32_t));
    return finish(outer, &r);
}
