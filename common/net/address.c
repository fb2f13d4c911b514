#include "net/address.h"

#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool parse_port(const char *text, uint16_t *port)
{
    char *end;
    unsigned long value = strtoul(text, &end, 10);
    *port = (uint16_t)value;
    return *text >= '0' && *text <= '9' && *end == '\0' && value <= UINT16_MAX;
}

static bool is_host(const char *host)
{
    if (!strchr(host, ':'))
        return *host && !strpbrk(host, " \t\r\n[]/,=@");

    char bare[ADDRESS_HOST_BYTES];
    text_copy(bare, strcspn(host, "%") + 1, host); /* without the interface of fe80::1%eth0 */
    return inet_pton(AF_INET6, bare, &(struct in6_addr){0}) == 1;
}

gkv_status address_parse(address *out, const char *text, fault *err)
{
    const char *host = text, *end = strchr(text, '\0'), *rest = end;
    const char *colon = strchr(text, ':'), *bracket = strchr(text, ']');
    if (*text == '[' && bracket) {
        host = text + 1;
        end = bracket;
        rest = bracket + 1;
    } else if (colon && colon == strrchr(text, ':')) {
        end = rest = colon;
    }

    *out = (address){.port = DEFAULT_PORT};
    if (end - host < ADDRESS_HOST_BYTES)
        memcpy(out->host, host, (size_t)(end - host));
    if (!is_host(out->host) || (*rest != '\0' && *rest != ':'))
        return fault_set(err, GKV_E_INVALID,
                         "'%s' is not an address: write HOST, HOST:PORT or [IPv6]:PORT", text);
    if (*rest == ':' && !parse_port(rest + 1, &out->port))
        return fault_set(err, GKV_E_INVALID, "address '%s': the port must be from 0 to 65535",
                         text);
    return GKV_OK;
}

address_text address_format(const address *a)
{
    address_text out;
    if (strchr(a->host, ':'))
        snprintf(out.text, sizeof out.text, "[%s]:%u", a->host, a->port);
    else
        snprintf(out.text, sizeof out.text, "%s:%u", a->host, a->port);
    return out;
}

address address_from_socket(const struct sockaddr *socket_address)
{
    address out = {0};
    if (socket_address->sa_family == AF_INET) {
        const struct sockaddr_in *v4 = (const struct sockaddr_in *)socket_address;
        inet_ntop(AF_INET, &v4->sin_addr, out.host, sizeof out.host);
        out.port = ntohs(v4->sin_port);
    } else if (socket_address->sa_family == AF_INET6) {
        const struct sockaddr_in6 *v6 = (const struct sockaddr_in6 *)socket_address;
        if (IN6_IS_ADDR_V4MAPPED(&v6->sin6_addr))
            inet_ntop(AF_INET, &v6->sin6_addr.s6_addr[12], out.host, sizeof out.host);
        else
            getnameinfo(socket_address, sizeof *v6, out.host, sizeof out.host, NULL, 0,
                        NI_NUMERICHOST);
        out.port = ntohs(v6->sin6_port);
    }
    return out;
}

address address_local(int fd)
{
    struct sockaddr_storage storage = {0};
    getsockname(fd, (struct sockaddr *)&storage, &(socklen_t){sizeof storage});
    return address_from_socket((struct sockaddr *)&storage);
}

address address_peer(int fd)
{
    struct sockaddr_storage storage = {0};
    getpeername(fd, (struct sockaddr *)&storage, &(socklen_t){sizeof storage});
    return address_from_socket((struct sockaddr *)&storage);
}

bool address_is_loopback(const address *a)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, a->host, &v4) == 1)
        return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, a->host, &v6) == 1)
        return IN6_IS_ADDR_LOOPBACK(&v6) ||
               (IN6_IS_ADDR_V4MAPPED(&v6) && v6.s6_addr[12] == IN_LOOPBACKNET);
    return strcasecmp(a->host, "localhost") == 0;
}

address address_anywhere(uint16_t port)
{
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return (address){"0.0.0.0", port};
    close(fd);
    return (address){"::", port};
}

bool address_is_anywhere(const address *a)
{
    return strcmp(a->host, "0.0.0.0") == 0 || strcmp(a->host, "::") == 0;
}

gkv_status address_resolve(const address *a, struct addrinfo **out, fault *err)
{
    char port[8];
    snprintf(port, sizeof port, "%u", a->port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int failure = getaddrinfo(a->host, port, &hints, out);
    if (failure == EAI_SYSTEM)
        return fault_errno(err, "cannot resolve '%s'", a->host);
    if (failure)
        return fault_set(err, failure == EAI_AGAIN ? GKV_E_LOST : GKV_E_SYSTEM,
                         "cannot resolve '%s': %s", a->host, gai_strerror(failure));
    return GKV_OK;
}
