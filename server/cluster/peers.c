/* Calling other daemons, each time on a thread of its own, and remembering which of them answer. */
#include "server/cluster/node.h"

#include "base/clock.h"
#include "base/text.h"
#include "base/thread.h"
#include "net/dial.h"

#include <stdlib.h>
#include <unistd.h>

#define PROBE_PERIOD_US 250000
#define PROOF_US 1000000             /* for which an answer shows that a peer is there */
#define LONGEST_SHUNNING_US 60000000 /* of one whose copies break */

typedef struct known_peer {
    list link;
    char name[SERVER_NAME_BYTES];
    bool is_down; /* written with the lock, as is the reason: */
    fault trouble;
    bool is_probed;
    uint64_t answered_us, probe_after_us;
    uint64_t shunning_us, shunned_us;
    gkv_status complaint; /* that was last logged */
} known_peer;

typedef struct peer_call {
    list link;
    cluster_node *node;
    pthread_t thread;
    known_peer *to;
    hello greeting;
    uint64_t primary_id; /* of the copy that recruits */
    dialled got;
    fault failure;
} peer_call;

static bool is_listed(const char *peers, const char *name)
{
    for (const char *at = peers; *at;) {
        char one[SERVER_NAME_BYTES];
        address allowed;
        size_t len = strcspn(at, ", ");
        text_copy(one, min_u64(len + 1, sizeof one), at);
        if (len > 0 && address_parse(&allowed, one, &(fault){0}) == GKV_OK &&
            strcmp(address_format(&allowed).text, name) == 0)
            return true;
        at += len + (at[len] != '\0');
    }
    return false;
}

gkv_status check_peer(const cluster_node *n, const char *name, fault *err)
{
    const cluster_config *config = &n->config;
    address to, own;
    TRY(address_parse(&to, name, err));
    TRY(address_parse(&own, config->name, err));
    if (strcmp(name, config->name) == 0 ||
        (config->peers ? is_listed(config->peers, name)
                       : address_is_loopback(&to) && address_is_loopback(&own)))
        return GKV_OK;
    return fault_set(err, GKV_E_DENIED, "%s may not dial %s: add that to its --peers", config->name,
                     name);
}

static known_peer *obtain_peer(cluster_node *n, const char *name)
{
    LIST_EACH (known_peer, p, &n->peers, link)
        if (strcmp(p->name, name) == 0)
            return p;
    known_peer *p = calloc(1, sizeof *p);
    if (p) {
        text_copy(p->name, sizeof p->name, name);
        list_append(&n->peers, &p->link);
    }
    return p;
}

/* ---- Calls ---- */

static bool node_stops(void *arg)
{
    cluster_node *n = arg;
    pthread_mutex_lock(&n->lock);
    bool stops = n->stops;
    pthread_mutex_unlock(&n->lock);
    return stops;
}

static gkv_status dial_peer(peer_call *c, fault *err)
{
    cluster_node *n = c->node;
    const char *name = c->to->name;
    address to;
    TRY(check_peer(n, name, err));
    TRY(address_parse(&to, name, err));
    pthread_mutex_lock(&n->lock);
    tls_context *security =
        n->config.peer_security ? tls_context_ref(n->config.peer_security) : NULL;
    pthread_mutex_unlock(&n->lock);
    dial_config how = {security, .once = true,
                       .deadline_us = clock_now_us() + n->config.peer_timeout_us, node_stops, n};
    gkv_status status = dial(&to, &c->greeting, &how, &c->got, err);
    tls_context_unref(security);
    TRY(status);
    if (strcmp(c->got.answer.name, name) == 0)
        return GKV_OK;
    stream_close(&c->got.stream);
    return fault_set(err, GKV_E_MISMATCH,
                     "the daemon at %s is not the one of that name in the cluster", name);
}

static void *call_main(void *arg)
{
    peer_call *c = arg;
    cluster_node *n = c->node;
    if (dial_peer(c, &c->failure) == GKV_OK)
        c->failure.status = GKV_OK;
    pthread_mutex_lock(&n->lock);
    list_append(&n->finished_calls, &c->link);
    n->is_stirred = true;
    pthread_cond_signal(&n->stirred);
    pthread_mutex_unlock(&n->lock);
    return NULL;
}

static bool begin_call(cluster_node *n, known_peer *to, const errand *e, uint64_t primary_id)
{
    peer_call *c = malloc(sizeof *c);
    if (!c)
        return false;
    *c = (peer_call){.node = n, .to = to, .primary_id = primary_id, .got.stream.fd = -1};
    c->greeting = (hello){WIRE_VERSION, .timeout_us = n->config.peer_timeout_us, .errand = *e};
    text_copy(c->greeting.who.name, sizeof c->greeting.who.name, n->config.name);
    if (thread_start(&c->thread, "peer", call_main, c, &(fault){0}) != GKV_OK) {
        free(c);
        return false;
    }
    n->calls_under_way++;
    return true;
}

/* One that is there, but whose copies break, is tried again after ever longer pauses. */
static void note_failure(known_peer *p, const fault *why, bool shuns)
{
    uint64_t now_us = clock_now_us();
    p->is_down = true;
    p->trouble = *why;
    p->answered_us = 0;
    p->probe_after_us = max_u64(p->probe_after_us, now_us + PROBE_PERIOD_US);
    if (!shuns || why->status == GKV_E_LOST || why->status == GKV_E_TIMEOUT ||
        why->status == GKV_E_BUSY)
        return;
    bool is_again = p->shunned_us && now_us - p->shunned_us < 4 * LONGEST_SHUNNING_US;
    if (!is_again || now_us - p->shunned_us >= p->shunning_us)
        p->shunning_us =
            is_again ? min_u64(2 * p->shunning_us, LONGEST_SHUNNING_US) : PROBE_PERIOD_US;
    p->shunned_us = now_us;
    p->probe_after_us = now_us + p->shunning_us;
}

void peer_has_failed(cluster_node *n, const char *name, const fault *why)
{
    known_peer *p = obtain_peer(n, name);
    if (p)
        note_failure(p, why, true);
}

const char *peer_trouble(const cluster_node *n, const char *name)
{
    LIST_EACH (known_peer, p, &n->peers, link)
        if (p->is_down && *p->trouble.message && strcmp(p->name, name) == 0)
            return p->trouble.message;
    return NULL;
}

void peers_forgive(cluster_node *n)
{
    pthread_mutex_lock(&n->lock);
    LIST_EACH (known_peer, p, &n->peers, link)
        p->is_down = false;
    pthread_mutex_unlock(&n->lock);
}

bool peer_is_usable(cluster_node *n, const char *name, bool needs_proof)
{
    known_peer *p = obtain_peer(n, name);
    uint64_t now_us = clock_now_us();
    if (!p)
        return false;
    if (!p->is_down && (!needs_proof || (p->answered_us && now_us - p->answered_us < PROOF_US)))
        return true;
    if (!p->is_probed && now_us >= p->probe_after_us)
        p->is_probed = begin_call(n, p, &(errand){ERRAND_INTRODUCE}, 0);
    return false;
}

void recruit(cluster_node *n, tenant *primary, const char *name)
{
    known_peer *to = obtain_peer(n, name);
    errand e = {ERRAND_BACKUP, .birth = primary->birth, primary->slot,
                .is_durable = n->config.data_dir != NULL};
    memcpy(e.job, primary->job, sizeof e.job);
    primary->is_recruiting = to && getentropy(&e.id, sizeof e.id) == 0 && e.id != 0 &&
                             begin_call(n, to, &e, primary->id);
}

static void hand_stream_over(cluster_node *n, peer_call *c)
{
    const errand *e = &c->greeting.errand;
    pthread_mutex_lock(&n->lock);
    LIST_EACH (tenant, t, &n->tenants, link) {
        if (t->id != c->primary_id || t->birth != e->birth || !t->is_recruiting)
            continue;
        t->is_recruiting = false;
        if (c->failure.status != GKV_OK || t->is_discarded)
            break;
        t->backup_id = e->id;
        t->sends_away = false;
        t->yielded_us = 0;
        memcpy(t->backup_name, c->to->name, sizeof t->backup_name);
        copy_recruit(t->copy, c->got.stream, e->id);
        c->got.stream = (stream){.fd = -1};
    }
    pthread_mutex_unlock(&n->lock);
}

static void finish_call(cluster_node *n, peer_call *c)
{
    known_peer *p = c->to;
    bool recruits = c->greeting.errand.kind == ERRAND_BACKUP;
    pthread_join(c->thread, NULL);
    n->calls_under_way--;
    p->is_probed &= recruits;
    pthread_mutex_lock(&n->lock);
    if (c->failure.status != GKV_OK) {
        note_failure(p, &c->failure, recruits);
        if (p->complaint != c->failure.status && !n->stops)
            log_warn(n->log, "no backup can be made there: %s", c->failure.message);
    } else if (clock_now_us() >= p->probe_after_us) {
        p->is_down = false;
        p->answered_us = clock_now_us();
    }
    pthread_mutex_unlock(&n->lock);
    p->complaint = c->failure.status;
    if (recruits)
        hand_stream_over(n, c);
    stream_close(&c->got.stream);
    free(c);
}

void take_finished_calls(cluster_node *n)
{
    for (;;) {
        pthread_mutex_lock(&n->lock);
        peer_call *c = LIST_POP(&n->finished_calls, peer_call, link);
        pthread_mutex_unlock(&n->lock);
        if (!c)
            return;
        finish_call(n, c);
    }
}

void peers_free(cluster_node *n)
{
    for (take_finished_calls(n); n->calls_under_way > 0; take_finished_calls(n)) {
        pthread_mutex_lock(&n->lock);
        while (list_empty(&n->finished_calls))
            pthread_cond_wait(&n->stirred, &n->lock);
        pthread_mutex_unlock(&n->lock);
    }
    LIST_EACH (known_peer, p, &n->peers, link)
        free(p);
}
