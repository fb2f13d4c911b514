#include "client/lib/control/mesh.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/control/connect.h"
#include "net/sharing.h"

#include <arpa/inet.h>
#include <stdio.h>

#define REMEDY "give key_file (see gradkv keygen), certificates, or insecure=true"

static link_role role_of_ranks(const gkv *kv)
{
    return has_servers(kv) ? TO_RANK : TO_SLOT;
}

static gkv_status attach_own_shard(gkv *kv, uint32_t rank, fault *err)
{
    local_link *s = &kv->to_own_shard;
    endpoint near, far;
    if (!shard_connect(
            host_shard(kv->own_shard),
            &(visitor){&kv->greeting, &GRANT_ALL, "local", LINK_IN_PROCESS, local_link_wake, s},
            &far))
        return fault_no_memory(err);
    if (link_by_pointer(kv, (link_config){.role = role_of_ranks(kv), .rank = rank}, s, &near,
                        err) != GKV_OK) {
        far.ops->closed(far.self, err, clock_now_us());
        return err->status;
    }
    s->ends[0] = near;
    s->ends[1] = far;
    return GKV_OK;
}

static gkv_status link_to_self(gkv *kv, uint32_t rank, fault *err)
{
    driver_claim(&kv->driver);
    gkv_status status = attach_own_shard(kv, rank, err);
    driver_release(&kv->driver);
    return status;
}

static void note_if_running(void *arg, const job_view *job)
{
    *(bool *)arg |= job->running;
}

bool serves_live_run(gkv *kv)
{
    bool running = false;
    shard_each_job(host_shard(kv->own_shard), note_if_running, &running);
    return running;
}

static bool is_full(gkv *kv)
{
    return serves_live_run(kv) &&
           shard_peer_count(host_shard(kv->own_shard)) >= (size_t)kv->settings.size;
}

/* That frees the root's port for the program's next connection. */
void stop_accepting_when_full(gkv *kv)
{
    if (kv->acceptor && is_full(kv)) {
        acceptor *old = kv->acceptor;
        kv->acceptor = NULL;
        acceptor_free(old);
    }
}

static void on_arrival(void *arg, arrival *client)
{
    gkv *kv = arg;
    fault ignored;
    welcome answer = {client->greeting.version, 1, .machine = kv->machine};
    if (kv->settings.shared_memory == CHOICE_AUTO)
        answer.ring_bytes = sharing_ring_bytes(kv->settings.size - 1);
    /* Unanswered, a rank that is early for the next connection tries again. */
    if (is_full(kv) || client->greeting.lane != 0)
        stream_close(&client->stream);
    else if (acceptor_welcome(client, answer, &ignored) == GKV_OK)
        host_adopt(kv->own_shard, client->stream, &client->greeting, &client->rights,
                   address_format(&client->peer).text, &ignored);
}

static gkv_status start_accepting(gkv *kv, address at, address_text *own, fault *err)
{
    acceptor_config config = {
        .listen = at,
        .security = kv->security,
        .insecure = kv->settings.insecure,
        .remedy = REMEDY,
        .log = &kv->log,
        .max_pending = GKV_MAX_RANKS,
        .arrived = on_arrival,
        .arg = kv,
    };
    driver_claim(&kv->driver);
    gkv_status status = acceptor_new(&kv->acceptor, kv->base, &config, err);
    if (status == GKV_OK) {
        at = acceptor_address(kv->acceptor);
        *own = address_format(&at);
    }
    driver_release(&kv->driver);
    return status == GKV_OK || kv->settings.rank == RANK_ANY
               ? status
               : fault_prefix(err, "rank %u", kv->settings.rank);
}

static bool has_root(const gkv *kv)
{
    return *kv->settings.root_address.host != '\0';
}

/* The one host that all ranks can reach, each by its own name for it. */
static const address *meeting_place(const gkv *kv)
{
    return has_root(kv) ? &kv->settings.root_address : &kv->settings.addresses[0];
}

/* Whether other hosts may have to reach a rank of the meeting place. What its name resolves to does
 * not tell: Debian gives a host's own name a loopback address. */
static bool expects_other_hosts(const gkv *kv)
{
    return kv->settings.several_hosts || !address_is_loopback(meeting_place(kv));
}

static bool may_listen_anywhere(const gkv *kv)
{
    return kv->settings.insecure || tls_context_checks_clients(kv->security);
}

/* A name may also stand for an address that is translated on the way. */
static gkv_status accept_as_root(gkv *kv, address_text *own, fault *err)
{
    address at = kv->settings.root_address;
    struct in6_addr room;
    bool numeric =
        inet_pton(AF_INET, at.host, &room) == 1 || inet_pton(AF_INET6, at.host, &room) == 1;
    bool anywhere = (!numeric || address_is_loopback(&at)) && expects_other_hosts(kv);
    if (anywhere && may_listen_anywhere(kv))
        return start_accepting(kv, address_anywhere(at.port), own, err);
    TRY(start_accepting(kv, at, own, err));
    if (anywhere)
        log_warn(&kv->log,
                 "rank 0 listens on %s, which no other host can reach: if one has to, " REMEDY,
                 own->text);
    return GKV_OK;
}

gkv_status connect_root(gkv *kv, address toward_server, address_text *own, fault *err)
{
    const settings *s = &kv->settings;
    if (s->size == 1)
        return link_to_self(kv, 0, err);
    if (has_root(kv) && s->rank == 0) {
        TRY(link_to_self(kv, 0, err));
        return accept_as_root(kv, own, err);
    }

    attempt a = {kv, .role = role_of_ranks(kv), .own = toward_server};
    snprintf(a.label, sizeof a.label, "rank 0 (%s)", address_format(&s->root_address).text);
    if (s->root_by_run_id)
        a.hint =
            " (the port comes from the run id, which GRADKV_RUN_ID makes the same on all hosts)";
    welcome answer;
    dial_config how = {.deadline_us = clock_now_us() + s->connect_timeout_us};
    if (has_root(kv) && link_to(&a, &s->root_address, 0, how, &answer, err) != GKV_OK)
        return fault_prefix(err, "rank 0");

    /* The address that reaches the root is the likeliest to be reachable by the other ranks. */
    a.own.port = 0;
    if (address_is_loopback(&a.own) && expects_other_hosts(kv) && may_listen_anywhere(kv))
        a.own = address_anywhere(0);
    return start_accepting(kv, a.own, own, err);
}

static gkv_status connect_rank(gkv *kv, uint32_t rank, const char *text, fault *err)
{
    address to;
    TRY(address_parse(&to, text, err));
    if (address_is_anywhere(&to))
        text_copy(to.host, sizeof to.host, meeting_place(kv)->host);
    attempt a = {kv, .role = role_of_ranks(kv), rank};
    snprintf(a.label, sizeof a.label, "rank %u (%s)", rank, address_format(&to).text);
    welcome answer;
    return link_to(&a, &to, 0, (dial_config){.once = true, .any_host_name = true}, &answer, err);
}

gkv_status connect_ranks(gkv *kv, uint32_t own_rank, reader addresses, fault *err)
{
    driver_claim(&kv->driver);
    stop_accepting_when_full(kv);
    driver_release(&kv->driver);
    for (uint32_t rank = 0; rank < (uint32_t)kv->settings.size; rank++) {
        const char *text = get_text(&addresses, ADDRESS_TEXT_BYTES);
        TRY(check_read(&addresses, "list of the ranks' addresses", err));
        if (rank == 0 && (has_root(kv) || kv->settings.size == 1))
            continue;
        if (rank == own_rank)
            TRY(link_to_self(kv, rank, err));
        else if (connect_rank(kv, rank, text, err) != GKV_OK)
            return kv->failed ? err->status : fault_prefix(err, "rank %u", rank);
    }
    return GKV_OK;
}
