#include "server/monitor/monitor.h"

#include "net/acceptor.h"

#include <event2/buffer.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdlib.h>

enum { MAX_HEADER_BYTES = 8192, TIMEOUT_S = 10, PAUSE_US = 100000 };

struct monitor {
    monitor_config config;
    struct evhttp *http;
    int fd;
};

static void reply(struct evhttp_request *request, int code, const char *text)
{
    evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
                      "text/plain; version=0.0.4; charset=utf-8");
    if (evhttp_request_get_command(request) != EVHTTP_REQ_HEAD)
        evbuffer_add_printf(evhttp_request_get_output_buffer(request), "%s%s", text,
                            code == HTTP_OK ? "" : "\n");
    evhttp_send_reply(request, code, NULL, NULL);
}

static monitor_page page_at(const struct evhttp_uri *uri)
{
    const char *path = evhttp_uri_get_path(uri), *query = evhttp_uri_get_query(uri);
    if (path && strcmp(path, "/metrics") == 0)
        return PAGE_METRICS;
    if (path && strcmp(path, "/healthz") == 0)
        return query && strcmp(query, "verbose") == 0 ? PAGE_VERBOSE_HEALTH : PAGE_HEALTH;
    return PAGE_NONE;
}

static void on_request(struct evhttp_request *request, void *arg)
{
    const monitor_config *config = arg;
    monitor_page page = page_at(evhttp_request_get_evhttp_uri(request));
    if (page == PAGE_NONE) {
        reply(request, HTTP_NOTFOUND, "gradkvd serves /metrics and /healthz");
        return;
    }

    char *text = NULL;
    size_t len;
    fault err;
    FILE *out = open_memstream(&text, &len);
    gkv_status status = out ? config->write(config->arg, page, out, &err) : fault_no_memory(&err);
    if (out && (ferror(out) | fclose(out)))
        status = fault_no_memory(&err);
    reply(request, status == GKV_OK ? HTTP_OK : HTTP_SERVUNAVAIL,
          status == GKV_OK ? text : err.message);
    free(text);
}

static void resume(evutil_socket_t fd, short events, void *listener)
{
    (void)fd, (void)events;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the listener would otherwise spin. */
static void pause_listener(struct evconnlistener *listener, void *arg)
{
    (void)arg;
    if (event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume, listener,
                        &(struct timeval){.tv_usec = PAUSE_US}) == 0)
        evconnlistener_disable(listener);
}

/* The endpoint has no authentication, so the rule for clients in plain text holds for it too. */
static acceptor_config as_listener(const monitor_config *config)
{
    return (acceptor_config){.listen = config->listen,
                             .insecure = config->is_public,
                             .remedy = "give --public-metrics to let anyone read the metrics"};
}

gkv_status monitor_check(const monitor_config *config, fault *err)
{
    acceptor_config listener = as_listener(config);
    return acceptor_check(&listener, err);
}

static gkv_status start(monitor *m, struct event_base *base, fault *err)
{
    m->http = evhttp_new(base);
    if (!m->http)
        return fault_no_memory(err);
    evhttp_set_allowed_methods(m->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(m->http, MAX_HEADER_BYTES);
    evhttp_set_max_body_size(m->http, 0);
    evhttp_set_timeout(m->http, TIMEOUT_S);
    evhttp_set_gencb(m->http, on_request, &m->config);

    acceptor_config listener = as_listener(&m->config);
    TRY(acceptor_listen(&listener, &m->fd, err));
    struct evhttp_bound_socket *bound = evhttp_accept_socket_with_handle(m->http, m->fd);
    if (!bound) {
        evutil_closesocket(m->fd);
        return fault_no_memory(err);
    }
    evconnlistener_set_error_cb(evhttp_bound_socket_get_listener(bound), pause_listener);
    return GKV_OK;
}

gkv_status monitor_new(monitor **out, struct event_base *base, const monitor_config *config,
                       fault *err)
{
    monitor *m = calloc(1, sizeof *m);
    if (!m)
        return fault_no_memory(err);
    m->config = *config;
    gkv_status status = start(m, base, err);
    if (status == GKV_OK)
        *out = m;
    else
        monitor_free(m);
    return status;
}

void monitor_free(monitor *m)
{
    if (m && m->http)
        evhttp_free(m->http);
    free(m);
}

address monitor_address(const monitor *m)
{
    return address_local(m->fd);
}
