/* The ranks that publish one version together. Each call here is a collective, which passes on a
 * failure of any rank in place of its part, so that none is left waiting. A team of one caller,
 * which is not `collective`, makes no call at all. */
#pragma once

#include "base/map.h"
#include "client/lib/client.h"
#include "wire/pages.h"

typedef struct team {
    gkv *kv;
    bool collective;
    char name[48];
    bool *members; /* by rank: those that drain or are lost are none */
    int size, leader;
} team;

static inline bool team_leads(const team *t)
{
    return !t->collective || t->leader == t->kv->rank;
}

/* Each takes this rank's `status`, with its message in `err`, and gives that of the team as far as
 * this rank learns it. */

/* `taken` gets the `ids` that the lower ranks have. */
gkv_status team_form(team *t, gkv_status status, const writer *ids, map *taken, fault *err);

/* At the leader, appends the other ranks' `part` to its own. */
gkv_status team_report(const team *t, gkv_status status, writer *part, fault *err);

/* Gives the leader's `info`, or its failure, to all. */
gkv_status team_announce(const team *t, gkv_status status, edition_info *info, fault *err);

void team_fini(team *t);
