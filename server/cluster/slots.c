/* What a daemon does about each slot, given the job's map and how its own copies stand.
 *
 * Four rules leave one primary:
 * - A primary puts a backup into the map only once that has all that was answered.
 * - If their link ends, it answers nothing until it has written the backup out of the map.
 * - Only that backup can write itself in as the primary, once the link has ended.
 * - A daemon that has lost the primary's memory starts from its files only if there is no backup,
 *   and never without them.
 *
 * A write that timed out may still land. So each step that relies on a map's silence first writes
 * that map again, even unchanged. */
#include "server/cluster/node.h"

#include "base/clock.h"

#define RESTART_PAUSE_US 5000000

static bool is_of(const tenant *t, const known_job *j)
{
    return strcmp(t->job, j->name) == 0 && !t->is_discarded;
}

static bool fits_map(const tenant *t, const slot_map *m)
{
    return t->birth == m->birth && !m->dropped && t->slot < m->slot_count;
}

/* Whether the report is of the backup that it was last given. */
static bool has_backing(const tenant *t, backing wanted)
{
    return t->report.standing.role == ROLE_PRIMARY && t->report.standing.backing == wanted &&
           t->report.backup_id == t->backup_id;
}

/* After a yield, the backup has the first go. */
static bool wants_to_go_alone(const cluster_node *n, const tenant *t)
{
    return has_backing(t, BACKING_LOST) &&
           (!t->yielded_us || n->now_us - t->yielded_us >= n->config.peer_timeout_us);
}

/* ---- Editing the map ---- */

/* Under replicas=1 a backup is only the way to move. */
static void outdate_backup(const slot_map *m, map_slot *s)
{
    if (m->replicas == 1)
        s->backup = (slot_holder){NO_SERVER};
    s->backup_state = s->backup.server == NO_SERVER ? BACKUP_LIVE : BACKUP_OUTDATED;
}

static void promote_backup(const slot_map *m, map_slot *s)
{
    slot_holder former = s->primary;
    s->primary = s->backup;
    s->backup = former;
    outdate_backup(m, s);
}

static bool edit_for_copy(const cluster_node *n, const tenant *t, slot_map *m)
{
    map_slot *s = &m->slots[t->slot];
    if (t->report.standing.role == ROLE_ORPHANED && s->primary.copy != t->id) {
        if (s->backup.copy == t->id && slot_has_backup(s))
            promote_backup(m, s);
        return true;
    }
    if (s->primary.copy != t->id)
        return false;
    if (wants_to_go_alone(n, t)) {
        outdate_backup(m, s);
        return true;
    }
    if (t->report.has_files && !s->has_files)
        return s->has_files = true;
    uint8_t server = slot_map_find(m, t->backup_name);
    if (!has_backing(t, BACKING_WHOLE) || t->sends_away || s->backup.copy == t->backup_id ||
        server == NO_SERVER)
        return false;
    s->backup = (slot_holder){server, t->backup_id};
    s->backup_state = BACKUP_LIVE;
    return true;
}

static tenant name_copy(const known_job *j, uint32_t index, slot_holder holder)
{
    tenant like = {.birth = j->map.birth, .id = holder.copy, .slot = index};
    memcpy(like.job, j->name, sizeof like.job);
    return like;
}

static bool lacks_primary(const cluster_node *n, const known_job *j, const map_slot *s)
{
    return s->primary.server == slot_map_find(&j->map, n->config.name) && !slot_has_backup(s) &&
           !node_find_copy(n, j, s->primary.copy);
}

static bool is_due_to_start(const cluster_node *n, const known_job *j, const map_slot *s)
{
    return lacks_primary(n, j, s) && !n->is_leaving && n->now_us >= j->start_after_us;
}

static bool lacks_files(const cluster_node *n, const known_job *j, const map_slot *s,
                        uint32_t index)
{
    tenant primary = name_copy(j, index, s->primary);
    return s->has_files && !copy_has_files(n, &primary);
}

/* An outdated backup would take the slot back in silence, so that is left to the operator. */
gkv_status slots_check_files(const cluster_node *n, const known_job *j, uint32_t index, fault *err)
{
    const map_slot *s = &j->map.slots[index];
    if (j->map.dropped || !lacks_primary(n, j, s) || s->backup_state == BACKUP_FILED ||
        !lacks_files(n, j, s, index))
        return GKV_OK;
    return fault_set(err, GKV_E_DATA,
                     "%s lacks the files of slot %u: start it with the --data-dir that it had, or "
                     "if that is lost, stop it and run 'gradkv servers remove %s --gone'",
                     n->config.name, index, n->config.name);
}

/* For copies that the map has on this daemon, and that it does not have in memory. */
static bool edit_for_absentees(const cluster_node *n, const known_job *j, slot_map *m,
                               uint32_t index, uint8_t self)
{
    map_slot *s = &m->slots[index];
    if (s->backup.server == self && slot_has_backup(s) && !node_find_copy(n, j, s->backup.copy)) {
        s->backup_state = BACKUP_FILED;
        return true;
    }
    if (!is_due_to_start(n, j, s))
        return false;
    if (!lacks_files(n, j, s, index))
        outdate_backup(m, s);
    else if (s->backup_state == BACKUP_FILED)
        promote_backup(m, s);
    else
        return false;
    return true;
}

bool slots_edit(cluster_node *n, const known_job *j, slot_map *m)
{
    uint8_t self = slot_map_find(m, n->config.name);
    bool changed = false;
    LIST_EACH (tenant, t, &n->tenants, link)
        if (is_of(t, j) && fits_map(t, m))
            changed |= edit_for_copy(n, t, m);
    for (uint32_t i = 0; self != NO_SERVER && !m->dropped && i < m->slot_count; i++)
        changed |= edit_for_absentees(n, j, m, i, self);
    return changed;
}

/* ---- Choosing a backup ---- */

static bool can_back_up(cluster_node *n, const tenant *t, const slot_map *m, uint8_t server)
{
    if (server == NO_SERVER || m->servers[server].leaving)
        return false;
    const char *name = m->servers[server].name;
    if (t->backup_id && strcmp(name, t->backup_name) == 0)
        return true;
    return strcmp(name, n->config.name) != 0 && peer_is_usable(n, name, t->backup_id != 0);
}

/* A slot moves by having its backup where its primary is wanted. Where the wanted servers are down,
 * any other will do. */
static uint8_t choose_backup(cluster_node *n, const tenant *t, const slot_map *m)
{
    const map_slot *s = &m->slots[t->slot];
    uint8_t present = t->backup_id ? slot_map_find(m, t->backup_name) : NO_SERVER;
    if (n->is_leaving && (t->backup_id || m->replicas == 1))
        return present;
    if (can_back_up(n, t, m, s->wanted_primary))
        return s->wanted_primary;
    if (m->replicas == 1)
        return NO_SERVER;
    if (can_back_up(n, t, m, s->wanted_backup))
        return s->wanted_backup;
    if (can_back_up(n, t, m, present))
        return present;
    for (uint32_t i = 0; i < m->server_count; i++) {
        uint8_t server = (uint8_t)((t->slot / m->server_count + t->slot + i) % m->server_count);
        if (can_back_up(n, t, m, server))
            return server;
    }
    return present;
}

static void mind_backup(cluster_node *n, tenant *t, const slot_map *m)
{
    const map_slot *s = &m->slots[t->slot];
    /* An order about a backup that the copy has yet to be given would be ignored. */
    if (t->is_recruiting || t->sends_away || (t->backup_id && t->backup_id != t->report.backup_id))
        return;
    uint8_t chosen = choose_backup(n, t, m);
    const char *name = chosen == NO_SERVER ? "" : m->servers[chosen].name;
    if (!t->backup_id) {
        if (*name)
            recruit(n, t, name);
    } else if (strcmp(name, t->backup_name) != 0) {
        t->sends_away = true;
        copy_command(t->copy, ORDER_DISMISS, t->backup_id);
    } else if (has_backing(t, BACKING_WHOLE) && s->backup.copy == t->backup_id &&
               (chosen == s->wanted_primary || n->is_leaving ||
                (m->servers[s->primary.server].leaving && !m->servers[chosen].leaving))) {
        log_info(n->log, "job '%s': slot %u is handed over to %s", t->job, t->slot, name);
        t->sends_away = true;
        t->yielded_us = n->now_us;
        copy_command(t->copy, ORDER_YIELD, t->backup_id);
    }
}

/* ---- Giving orders ---- */

static void mourn_backup(cluster_node *n, tenant *t)
{
    const fault *why = &t->report.standing.trouble;
    if (!t->sends_away)
        log_warn(n->log, "job '%s': slot %u has lost its backup on %s: %s", t->job, t->slot,
                 t->backup_name, why->message);
    if (!t->sends_away || t->yielded_us)
        peer_has_failed(n, t->backup_name, t->sends_away ? &(fault){GKV_E_LOST} : why);
    t->backup_id = 0;
    t->sends_away = false;
}

static void act_as_primary(cluster_node *n, tenant *t, const slot_map *m, bool written)
{
    if (t->report.standing.role == ROLE_ORPHANED) {
        if (!t->serves)
            log_info(n->log, "job '%s': this server takes slot %u over: %s", t->job, t->slot,
                     t->report.standing.trouble.message);
        t->serves = true;
        copy_command(t->copy, ORDER_PROMOTE, 0);
        return;
    }
    if (written && wants_to_go_alone(n, t))
        copy_command(t->copy, ORDER_GO_ALONE, t->backup_id);
    if (t->backup_id && has_backing(t, BACKING_NONE))
        mourn_backup(n, t);
    if (has_backing(t, BACKING_LOST))
        n->hurries = true;
    else
        mind_backup(n, t, m);
}

static void act_for_copy(cluster_node *n, tenant *t, const slot_map *m, bool written)
{
    copy_role role = t->report.standing.role;
    bool fits = fits_map(t, m);
    if (role == ROLE_FOLLOWING && (fits || t->is_newer_than_read))
        return;
    if (fits && m->slots[t->slot].primary.copy == t->id)
        act_as_primary(n, t, m, written);
    else if (role != ROLE_ORPHANED || written || !fits)
        node_discard(t);
}

static void start_primary(cluster_node *n, known_job *j, uint32_t index)
{
    tenant like = name_copy(j, index, j->map.slots[index].primary), *started;
    fault why;
    if (node_start_copy(n, &like, true, &started, &why) == GKV_OK)
        n->is_stirred = true;
    else
        slots_note_failed_start(n, j, index, &why);
}

void slots_note_failed_start(cluster_node *n, known_job *j, uint32_t index, const fault *why)
{
    fault_format(&j->start_failure, why->status, "cannot serve slot %u: %s", index, why->message);
    log_error(n->log, "job '%s': %s", j->name, j->start_failure.message);
    j->start_after_us = clock_now_us() + RESTART_PAUSE_US;
}

void slots_act(cluster_node *n, known_job *j, bool written)
{
    const slot_map *m = &j->map;
    LIST_EACH (tenant, t, &n->tenants, link)
        if (is_of(t, j))
            act_for_copy(n, t, m, written);
    fault lack = {GKV_OK};
    for (uint32_t i = 0; !m->dropped && i < m->slot_count; i++) {
        const map_slot *s = &m->slots[i];
        if (written && is_due_to_start(n, j, s) && !lacks_files(n, j, s, i))
            start_primary(n, j, i);
        else if (lack.status == GKV_OK)
            slots_check_files(n, j, i, &lack);
    }
    if (lack.status != GKV_OK && j->lack.status == GKV_OK)
        log_error(n->log, "job '%s': %s", j->name, lack.message);
    j->lack = lack;
}

bool slots_are_leaving(const cluster_node *n)
{
    LIST_EACH (tenant, t, &n->tenants, link) {
        const known_job *j = node_find_job(n, t->job);
        if (!t->is_discarded && j && j->is_listed &&
            (t->report.standing.role == ROLE_ORPHANED || t->is_recruiting || t->backup_id))
            return true;
    }
    return false;
}
