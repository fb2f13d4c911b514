/* The errands that only ask. They are answered from what the daemon knows, without the registry. */
#include "server/cluster/node.h"

#include "base/clock.h"
#include "base/text.h"
#include "wire/survey.h"

#include <fnmatch.h>

static const char *next_job(const cluster_node *n, const grant *rights, const char *after)
{
    const char *next = NULL;
    LIST_EACH (known_job, j, &n->jobs, link)
        if (j->is_sound && !j->map.dropped && strcmp(j->name, after) > 0 &&
            (!next || strcmp(j->name, next) < 0) && fnmatch(rights->jobs, j->name, 0) == 0)
            next = j->name;
    return next;
}

void put_job_names(writer *w, size_t room_bytes, const cluster_node *n, const grant *rights,
                   const char *after)
{
    enum { LONGEST_BYTES = GKV_MAX_JOB_BYTES + 8 };
    while (w->len + LONGEST_BYTES <= room_bytes && (after = next_job(n, rights, after)))
        put_text(w, after);
}

static slot_service service_of(const tenant *t)
{
    replica_standing standing = copy_get_report(t->copy).standing;
    if (standing.role != ROLE_PRIMARY || standing.backing == BACKING_LOST)
        return SERVICE_NONE;
    return standing.backing == BACKING_WHOLE     ? SERVICE_BACKED
           : standing.backing == BACKING_SEEDING ? SERVICE_SEEDING
                                                 : SERVICE_ALONE;
}

static void note_hindrance(const cluster_node *n, const slot_map *m, uint32_t index,
                           job_survey *out)
{
    const map_slot *s = &m->slots[index];
    uint8_t wanted[] = {s->wanted_primary, s->wanted_backup};
    for (size_t i = 0; i < COUNT_OF(wanted) && !*out->trouble; i++) {
        if (wanted[i] == NO_SERVER || (wanted[i] == s->backup.server && slot_has_backup(s)))
            continue;
        const char *name = m->servers[wanted[i]].name, *why = peer_trouble(n, name);
        if (why)
            text_append(out->trouble, sizeof out->trouble, "cannot copy slot %u to %s: %s", index,
                        name, why);
    }
}

void survey_job(writer *w, const cluster_node *n, const errand *e)
{
    const known_job *j = node_find_job(n, e->job);
    job_survey out = {0};
    if (n->cut_off.status != GKV_OK)
        text_append(out.trouble, sizeof out.trouble, "cannot reach etcd: %s", n->cut_off.message);
    else if (j && j->flaw.status != GKV_OK)
        text_copy(out.trouble, sizeof out.trouble, j->flaw.message);
    else if (j && j->lack.status != GKV_OK)
        text_copy(out.trouble, sizeof out.trouble, j->lack.message);
    else if (j && clock_now_us() < j->start_after_us)
        text_copy(out.trouble, sizeof out.trouble, j->start_failure.message);
    LIST_EACH (tenant, t, &n->tenants, link) {
        if (!j || !t->serves || t->birth != e->birth || t->slot >= j->map.slot_count)
            continue;
        out.slots[t->slot] = (uint8_t)service_of(t);
        note_hindrance(n, &j->map, t->slot, &out);
    }
    put_job_survey(w, &out);
}
