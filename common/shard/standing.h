/* What a shard reports of a job's condition, and the writes of observers, which are part of that.
 *
 * An observer's write is a small run of its own. It begins on every slot, which is when it learns
 * the job's condition, and is confirmed when every slot has its share. A slot that loses the
 * observer in between marks what it has written, so the job is known to be interrupted. */
#pragma once

#include "roster/condition.h"
#include "shard/job.h"

gkv_status handle_report(message *m, fault *err);
gkv_status handle_begin_write(message *m, fault *err);
gkv_status handle_confirm(message *m, fault *err);

/* `asker` may be NULL, for one that would not write. */
slot_report job_report_to(const job *j, const peer *asker);
void peer_send_report(peer *p, const frame *asked, const slot_report *report);

/* Judges by this slot alone, for what has not been judged by all. */
gkv_status job_check_action(const job *j, const peer *asker, job_action action, fault *err);

/* Ends the write of an observer, or of all, as unfinished. */
void write_cut_off(peer *p);
void writes_cut_off(job *j);

/* Whether this slot has keys to look for. It says where the job is if not in memory. */
gkv_status job_check_present(const job *j, fault *err);
