#include "base/clock.h"
#include "client/cli/jobs/map_report.h"
#include "client/cli/jobs/observer.h"
#include "client/cli/support/must.h"

#include <string.h>

#define POLL_US 100000

typedef struct settings {
    bool gone, force;
    uint64_t patience_us;
} settings;

static const flag flags[] = {
    {0,
     NULL,
     {"gone", OPTION_BOOL, offsetof(settings, gone), NULL,
      "remove: the server will never come back"}},
    FORCE_FLAG("do not ask before giving up data"),
    {0,
     "TIME",
     {"patience", OPTION_TIME, offsetof(settings, patience_us), "30s",
      "fail when nothing has moved for this long", 0.05, 1e8}},
};

/* ---- Waiting for slots ---- */

typedef struct watch {
    const char *options;
    gkv_map *map;
    size_t slot_count;
    bool *awaited; /* by slot */
} watch;

typedef struct tally {
    size_t awaited, done, copying;
} tally;

static tally count_slots(const watch *w)
{
    tally t = {0};
    for (size_t i = 0; i < min_u64(w->slot_count, w->map->slot_count); i++) {
        t.awaited += w->awaited[i];
        t.done += w->awaited[i] && slot_is_ok(w->map->slots[i]);
        t.copying += w->awaited[i] && strcmp(w->map->slots[i]->state, "copying") == 0;
    }
    return t;
}

/* A server that is down explains what the others complain of. */
static const gkv_server_info *find_culprit(const gkv_map *map)
{
    const gkv_server_info *found = NULL;
    for (size_t i = 0; i < map->server_count; i++)
        if (*map->servers[i]->problem && (!found || (found->answers && !map->servers[i]->answers)))
            found = map->servers[i];
    return found;
}

static gkv_status give_up(const watch *w, uint64_t waited_us, fault *err)
{
    tally t = count_slots(w);
    const gkv_server_info *culprit = find_culprit(w->map);
    fault_format(err, GKV_E_TIMEOUT, "job '%s': only %zu of %s in place, and none has moved for %s",
                 w->map->job, t.done, spell_count(t.awaited, "slot").text,
                 text_duration(waited_us).text);
    if (!culprit)
        text_append(err->message, sizeof err->message, ": the servers' logs may say why");
    else
        text_append(err->message, sizeof err->message, ": server %s: %s. The servers keep trying%s",
                    culprit->address, culprit->problem,
                    culprit->answers ? ""
                                     : "; if that one is gone for good, remove it with --gone");
    return err->status;
}

static gkv_status look_again(watch *w, fault *err)
{
    gkv_map *newer;
    nanosleep(&(struct timespec){.tv_nsec = POLL_US * 1000L}, NULL);
    TRY(library(gkv_read_map(w->options, &newer), err));
    gkv_map_free(w->map);
    w->map = newer;
    return GKV_OK;
}

/* A copy may take any time, so one that is under way counts as progress. */
static gkv_status await_slots(watch *w, uint64_t patience_us, fault *err)
{
    uint64_t moved_us = clock_now_us();
    size_t most_done = 0, told = SIZE_MAX;
    for (gkv_status status = GKV_OK;; status = look_again(w, err)) {
        if (status != GKV_OK && !observer_is_cut_off(status))
            return status;
        tally t = count_slots(w);
        if (t.done != told && (t.done < t.awaited || told != SIZE_MAX))
            notice("%zu of %s in place", told = t.done, spell_count(t.awaited, "slot").text);
        if (t.done == t.awaited)
            return GKV_OK;
        if (t.done > most_done || (status == GKV_OK && t.copying > 0))
            moved_us = clock_now_us();
        most_done = max_u64(most_done, t.done);
        if (clock_now_us() - moved_us >= patience_us)
            return status == GKV_OK ? give_up(w, patience_us, err) : status;
    }
}

/* ---- The actions ---- */

static bool is_concerned(const gkv_slot_info *before, const gkv_slot_info *now, const char *server)
{
    const char *const places[] = {before->primary, before->backup, now->primary,
                                  now->wanted_primary, now->wanted_backup};
    for (size_t i = 0; i < COUNT_OF(places); i++)
        if (strcmp(places[i], server) == 0)
            return true;
    return strcmp(before->wanted_primary, now->wanted_primary) != 0 ||
           strcmp(before->wanted_backup, now->wanted_backup) != 0;
}

static gkv_status remove_server(const watch *w, const settings *s, const char *address,
                                gkv_map **map, fault *err)
{
    gkv_status status =
        library(gkv_remove_server(w->options, address, s->gone ? GKV_GONE : 0, map), err);
    if (status != GKV_E_DATA || !s->gone)
        return status;
    notice("%s", err->message);
    TRY(confirm(s->force, err, "give up the data on %s", address));
    return library(gkv_remove_server(w->options, address, GKV_GONE | GKV_ACCEPT_LOSS, map), err);
}

static gkv_status change(invocation *call, watch *w, bool adds, fault *err)
{
    const settings *s = call->settings;
    const char *address = call->operands[1];
    gkv_map *map;
    TRY(adds ? library(gkv_add_server(w->options, address, &map), err)
             : remove_server(w, s, address, &map, err));
    const char *name = invocation_own(call, must(strdup(map->concerned)), free);
    for (size_t i = 0; i < min_u64(w->slot_count, map->slot_count); i++)
        w->awaited[i] = is_concerned(w->map->slots[i], map->slots[i], name);
    gkv_map_free(w->map);
    w->map = map;
    TRY(await_slots(w, s->patience_us, err));
    if (!call->json)
        say(stdout, TONE_PLAIN, "%s %s %s job '%s'", adds ? "added" : "removed", name,
            adds ? "to" : "from", w->map->job);
    return GKV_OK;
}

static gkv_status settle(const invocation *call, watch *w, fault *err)
{
    for (size_t i = 0; i < w->slot_count; i++)
        w->awaited[i] = true;
    TRY(await_slots(w, ((const settings *)call->settings)->patience_us, err));
    if (!call->json)
        say(stdout, TONE_PLAIN, "job '%s' is %ssettled", w->map->job,
            w->map->redundant ? "redundant and " : "");
    return GKV_OK;
}

static void print_map(const gkv_map *map)
{
    say(stdout, TONE_HEADING, "job '%s'", map->job);
    map_print_summary(map, stdout, 0);
    putchar('\n');
    map_print_servers(map, stdout, 0);
    putchar('\n');
    map_print_slots(map, stdout, 0, SIZE_MAX);
}

typedef enum action { SHOW, WAIT, ADD, REMOVE, ACTION_COUNT } action;

static gkv_status parse_action(const invocation *call, action *out, fault *err)
{
    static const char *const names[] = {[WAIT] = "wait", [ADD] = "add", [REMOVE] = "remove"};
    *out = call->operand_count == 0 ? SHOW : WAIT;
    while (*out != SHOW && *out < ACTION_COUNT && strcmp(names[*out], call->operands[0]) != 0)
        ++*out;
    if (*out == ACTION_COUNT || (*out >= ADD) != (call->operand_count == 2))
        return fault_set(err, GKV_E_INVALID,
                         "expected add ADDRESS, remove ADDRESS, wait or nothing");
    if (((const settings *)call->settings)->gone && *out != REMOVE)
        return fault_set(err, GKV_E_INVALID, "--gone goes with remove");
    return GKV_OK;
}

static gkv_status run(invocation *call, fault *err)
{
    action chosen;
    watch w = {0};
    TRY(parse_action(call, &chosen, err));
    TRY(library(gkv_read_map(observer_options(call, NULL), &w.map), err));
    w.options = observer_options(call, w.map->job);
    w.slot_count = w.map->slot_count;
    w.awaited = invocation_own(call, NEW(bool, w.slot_count), free);
    gkv_status status = chosen == SHOW   ? GKV_OK
                        : chosen == WAIT ? settle(call, &w, err)
                                         : change(call, &w, chosen == ADD, err);
    if (status == GKV_OK && call->json)
        json_print(map_to_json(w.map));
    else if (chosen == SHOW)
        print_map(w.map);
    gkv_map_free(w.map);
    return status;
}

const command command_servers = {
    .name = "servers",
    .operands = "[add ADDRESS | remove ADDRESS | wait]",
    .summary = "show which server has each slot, and add or remove one",
    .help = "For a job with replicas or spare slots, even while it trains. 'add' and 'remove'\n"
            "return when the slots have moved, and 'wait' when every slot is in its place\n"
            "and has its backup. If one of them gives up, or you end it, the move goes on.\n"
            "\n"
            "  gradkv servers --job ads add ps4\n"
            "  ssh ps1 systemctl restart gradkvd && gradkv servers --job ads wait",
    .max_operands = 2,
    .prints_data = true,
    FLAGS(settings, flags),
    .run = run,
};
