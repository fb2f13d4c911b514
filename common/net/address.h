/* Network addresses as people write them: `node7`, `10.0.0.1:7411`, `[::1]:7411`. */
#pragma once

#include "base/fault.h"

#define DEFAULT_PORT 7411
#define ADDRESS_HOST_BYTES 256

struct addrinfo;
struct sockaddr;

typedef struct address {
    char host[ADDRESS_HOST_BYTES]; /* a name or an IP address, without brackets */
    uint16_t port;
} address;

/* Returned by value, to be used in place: printf("%s", address_format(&a).text). */
typedef struct address_text {
    char text[ADDRESS_HOST_BYTES + 8];
} address_text;

/* Parses `host[:port]`. Port 0 is valid. An IPv6 address without a port needs no brackets. */
gkv_status address_parse(address *out, const char *text, fault *err);
address_text address_format(const address *a);

/* Numeric, with IPv4 in its own notation even on an IPv6 socket. The host is "" on failure. */
address address_local(int fd);
address address_peer(int fd);
address address_from_socket(const struct sockaddr *socket_address);

/* Whether the host is `localhost` or a loopback IP address. Resolves nothing. */
bool address_is_loopback(const address *a);

/* Where to listen for all of this host's addresses, of either family; and whether `a` is that. */
address address_anywhere(uint16_t port);
bool address_is_anywhere(const address *a);

/* Asks the system's resolver, which may block. The caller calls freeaddrinfo(). Fails with
 * GKV_E_LOST if the resolver says to ask again, and otherwise with GKV_E_SYSTEM. */
gkv_status address_resolve(const address *a, struct addrinfo **out, fault *err);
