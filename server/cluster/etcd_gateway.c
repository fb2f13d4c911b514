#include "server/cluster/etcd_gateway.h"

#include "base/text.h"
#include "net/tls.h"
#include "server/cluster/http_client.h"

#include <event2/http.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>

#define URL_BYTES (sizeof "https://" + sizeof(address_text))
#define QUOTED_BYTES 120 /* of a reply that is not etcd's */

typedef struct member {
    char url[URL_BYTES];
    http_client *client;
} member;

struct etcd_gateway {
    SSL_CTX *tls; /* NULL if no URL is https */
    member members[ETCD_MAX_ENDPOINTS];
    size_t count, current;
};

static bool parse_url(const char *url, address *server, bool *secure)
{
    struct evhttp_uri *uri = evhttp_uri_parse(url);
    if (!uri)
        return false;
    const char *scheme = evhttp_uri_get_scheme(uri), *host = evhttp_uri_get_host(uri);
    const char *path = evhttp_uri_get_path(uri);
    int port = evhttp_uri_get_port(uri);
    *secure = scheme && strcmp(scheme, "https") == 0;
    bool valid = (*secure || (scheme && strcmp(scheme, "http") == 0)) && host && port > 0 &&
                 (!*path || strcmp(path, "/") == 0) && !strpbrk(url, "?#") &&
                 address_parse(server, host, &(fault){0}) == GKV_OK;
    server->port = (uint16_t)port;
    evhttp_uri_free(uri);
    return valid;
}

static gkv_status add_member(etcd_gateway *g, const char *url, size_t len, const tls_files *files,
                             fault *err)
{
    if (g->count == ETCD_MAX_ENDPOINTS)
        return fault_set(err, GKV_E_INVALID, "give at most %d URLs of etcd", ETCD_MAX_ENDPOINTS);
    member *m = &g->members[g->count++];
    snprintf(m->url, sizeof m->url, "%.*s", (int)len, url);
    address server;
    bool secure;
    if (len >= sizeof m->url || !parse_url(m->url, &server, &secure))
        return fault_set(err, GKV_E_INVALID,
                         "'%s' is not a URL of etcd: write http://HOST:PORT or https://HOST:PORT, "
                         "with an IPv6 address in brackets",
                         m->url);
    if (!secure && (files->ca || files->cert || files->key))
        return fault_set(err, GKV_E_INVALID,
                         "TLS files were given for etcd, but %s would not use them: write https://",
                         m->url);
    if (secure && !g->tls && tls_foreign_client_new(&g->tls, files, err) != GKV_OK)
        return fault_prefix(err, "etcd");
    return http_client_new(&m->client, &server, secure ? g->tls : NULL, err);
}

static gkv_status add_members(etcd_gateway *g, const etcd_config *config, fault *err)
{
    const tls_files files = {.ca = config->ca, .cert = config->cert, .key = config->key};
    const char *url = config->urls ? config->urls : "";
    if (strchr(url, '@')) /* and do not repeat the password in a message */
        return fault_set(err, GKV_E_INVALID,
                         "a URL of etcd cannot have a user or password: use a client certificate");
    for (;;) {
        url += strspn(url, " ");
        size_t len = strcspn(url, ",");
        TRY(add_member(g, url, len, &files, err));
        if (url[len] == '\0')
            return GKV_OK;
        url += len + 1;
    }
}

gkv_status etcd_gateway_new(etcd_gateway **out, const etcd_config *config, fault *err)
{
    etcd_gateway *g = calloc(1, sizeof *g);
    gkv_status status = g ? add_members(g, config, err) : fault_no_memory(err);
    if (status != GKV_OK)
        etcd_gateway_free(g);
    *out = status == GKV_OK ? g : NULL;
    return status;
}

void etcd_gateway_free(etcd_gateway *g)
{
    if (!g)
        return;
    for (size_t i = 0; i < g->count; i++)
        http_client_free(g->members[i].client);
    SSL_CTX_free(g->tls);
    free(g);
}

static gkv_status explain(const http_reply *reply, const json_t *json, fault *err)
{
    const char *message = json_string_value(json_object_get(json, "message"));
    bool denied = reply->code == 401 || reply->code == 403;
    if (reply->code != HTTP_OK && message)
        return fault_set(err, denied ? GKV_E_DENIED : GKV_E_LOST, "HTTP status %d: %.300s",
                         reply->code, message);
    return fault_set(err, denied ? GKV_E_DENIED : GKV_E_PROTOCOL,
                     "the reply is not etcd's JSON: HTTP status %d, '%.*s'", reply->code,
                     (int)min_u64(reply->len_bytes, QUOTED_BYTES), reply->body);
}

static gkv_status parse_reply(const http_reply *reply, json_t **answer, fault *err)
{
    json_t *json = json_loadb(reply->body, reply->len_bytes, 0, NULL);
    const json_t *revision = json_object_get(json_object_get(json, "header"), "revision");
    if (reply->code == HTTP_OK && json_is_string(revision)) {
        *answer = json;
        return GKV_OK;
    }
    gkv_status status = explain(reply, json, err);
    json_decref(json);
    return status;
}

static gkv_status post_in_turn(etcd_gateway *g, const http_post *post, json_t **answer, fault *err)
{
    char causes[FAULT_MESSAGE_BYTES] = "";
    for (size_t tried = 1;; tried++) {
        const member *m = &g->members[g->current];
        http_reply reply;
        if (http_client_post(m->client, post, &reply, err) == GKV_OK &&
            parse_reply(&reply, answer, err) == GKV_OK)
            return GKV_OK;
        text_append(causes, sizeof causes, "%s %s: %s", tried == 1 ? "etcd at" : "; at", m->url,
                    err->message);
        g->current = (g->current + 1) % g->count;
        if (tried == g->count || (reply.sent && !post->repeatable))
            return fault_set(err, err->status, "%s", causes);
    }
}

gkv_status etcd_gateway_call(etcd_gateway *g, const etcd_method *method, json_t *request,
                             json_t **answer, fault *err)
{
    char *body = request ? json_dumps(request, JSON_COMPACT) : NULL;
    json_decref(request);
    if (!body)
        return fault_no_memory(err);
    const http_post post = {.path = method->path,
                            .body = body,
                            .repeatable = method->repeatable,
                            .timeout_us = ETCD_TIMEOUT_US,
                            .max_reply_bytes = method->max_reply_bytes};
    gkv_status status = post_in_turn(g, &post, answer, err);
    free(body);
    return status;
}
