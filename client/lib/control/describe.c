#include "client/lib/control/describe.h"

#include "base/text.h"
#include "client/lib/calls.h"

#include <string.h>

static bool are_alike(const link_note *a, const link_note *b)
{
    return link_is_shown(a) && strcmp(a->transport, b->transport) == 0 &&
           strcmp(a->why, b->why) == 0;
}

/* "3 by shared memory, 4 by TCP (it is on another host)" */
static void sum_up_links(const gkv *kv, char *out, size_t out_bytes)
{
    const link_note *end = kv->links + worker_link_count(kv->worker);
    *out = '\0';
    for (const link_note *n = kv->links; n < end; n++) {
        const link_note *first = kv->links;
        while (link_is_shown(n) && !are_alike(first, n))
            first++;
        if (!link_is_shown(n) || first != n)
            continue;
        size_t count = 0;
        for (const link_note *other = n; other < end; other++)
            count += are_alike(other, n);
        text_append(out, out_bytes, "%s%zu by %s", *out ? ", " : "", count, n->transport);
        if (*n->why)
            text_append(out, out_bytes, " (%s)", n->why);
    }
}

static void log_group(const gkv *kv)
{
    char others[MAX_GROUP_RANKS * 8] = "";
    for (int i = 0; i < kv->group_size; i++)
        if (kv->group[i] != kv->rank)
            text_append(others, sizeof others, "%s%d", *others ? ", " : "", kv->group[i]);
    if (*others)
        log_info(&kv->log,
                 "rank %d shares its host with rank%s %s, and they sum their values before they "
                 "send them",
                 kv->rank, kv->group_size > 2 ? "s" : "", others);
    if (kv->sums_first)
        log_info(&kv->log,
                 "the servers are few, so the hosts sum their pushes before they send them");
}

gkv_status describe_links(gkv *kv, fault *err)
{
    log_group(kv);
    if (!has_servers(kv))
        return GKV_OK; /* nobody could ask */
    char links[LINKS_TEXT_BYTES];
    sum_up_links(kv, links, sizeof links);
    writer body = {0};
    put_u32(&body, kv->group_size > 0 ? (uint32_t)kv->group[0] : RANK_ANY);
    put_text(&body, links);
    gkv_request *r;
    TRY(calls_new(kv, every_server(kv), (frame){FRAME_DESCRIBE}, &body, &r, err));
    EACH_OP (o, &r->core)
        o->call.one_way = true;
    return calls_execute(r, NULL, err);
}
