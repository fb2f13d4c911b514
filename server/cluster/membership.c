#include "server/cluster/membership.h"

#include "base/text.h"
#include "server/cluster/etcd.h"

#include <unistd.h>

static gkv_status check_peers(const char *peers, fault *err)
{
    for (const char *at = peers; *(at += strspn(at, ", "));) {
        char one[SERVER_NAME_BYTES];
        size_t len = strcspn(at, ", ");
        text_copy(one, min_u64(len + 1, sizeof one), at);
        if (address_parse(&(address){0}, one, err) != GKV_OK)
            return fault_prefix(err, "--peers");
        at += len;
    }
    return GKV_OK;
}

/* With certificates, a daemon shows its peers the one that it shows its clients. */
static gkv_status load_peer_security(tls_context **out, const settings *s, fault *err)
{
    tls_files files = s->peer_key ? (tls_files){s->peer_key}
                                  : (tls_files){NULL, s->tls_ca, s->tls_cert, s->tls_key};
    if (s->keys && !s->peer_key && !s->tls_ca)
        return fault_set(
            err, GKV_E_INVALID,
            "--etcd with --keys needs --peer-key: a key that the other daemons know as "
            "an admin's");
    return tls_context_new(out, &files, err);
}

gkv_status membership_init(membership *m, const settings *s, fault *err)
{
    if (!s->etcd && (s->peers || s->peer_key))
        return fault_set(err, GKV_E_INVALID, "--peers and --peer-key need --etcd");
    if (!s->etcd)
        return GKV_OK;
    if (s->advertise && address_parse(&(address){0}, s->advertise, err) != GKV_OK)
        return fault_prefix(err, "--advertise");
    if (!s->peers && !address_is_loopback(&s->listen_address))
        return fault_set(
            err, GKV_E_INVALID,
            "--etcd beyond loopback needs --peers: the daemons that this one may dial");
    TRY(s->peers ? check_peers(s->peers, err) : GKV_OK);
    TRY(load_peer_security(&m->peer_security, s, err));
    etcd_config config = {s->etcd, s->cluster, s->etcd_ca, s->etcd_cert, s->etcd_key};
    return etcd_new(&m->etcd, &config, err);
}

gkv_status membership_reload(membership *m, const settings *s, cluster_node *node, fault *err)
{
    tls_context *fresh;
    TRY(load_peer_security(&fresh, s, err));
    cluster_set_peer_security(node, fresh);
    tls_context_unref(m->peer_security);
    m->peer_security = fresh;
    return GKV_OK;
}

void membership_fini(membership *m)
{
    etcd_free(&m->etcd);
    tls_context_unref(m->peer_security);
}

static address own_address(const settings *s, const address *bound)
{
    address own = s->listen_address;
    own.port = bound->port;
    if (s->advertise)
        address_parse(&own, s->advertise, &(fault){0});
    else if (address_is_anywhere(bound))
        gethostname(own.host, sizeof own.host - 1);
    return own;
}

cluster_config membership_config(membership *m, const settings *s, const address *bound)
{
    address own = own_address(s, bound);
    text_copy(m->name, sizeof m->name, address_format(&own).text);
    return (cluster_config){m->etcd,          m->name,         s->peers,
                            m->peer_security, s->peer_timeout, s->data_dir};
}
