/* Clients coming to a job and going: as applicants, members and observers. */
#pragma once

#include "shard/job.h"

extern const roster_ops job_roster_ops;

gkv_status handle_join(message *m, fault *err);
gkv_status handle_enter(message *m, fault *err);
gkv_status handle_describe(message *m, fault *err);
gkv_status handle_drain(message *m, fault *err);
gkv_status handle_leave(message *m, fault *err);
gkv_status handle_fail(message *m, fault *err);

/* The peer's connection has ended. May free the job. */
void job_detach(peer *p, const fault *why);

bool peer_may_see(const peer *p, const char *job_name);

/* A job that has a map is served only by the copies of its slots, and they serve no other. */
gkv_status check_served_here(const shard *s, const char *job_name, fault *err);
