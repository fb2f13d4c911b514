/* The baseline's connections: non-blocking TCP, plain or under TLS 1.3 with AES-128-GCM. */
#pragma once

#include <openssl/ssl.h>
#include <stdbool.h>

typedef struct bare_link {
    int fd;
    SSL *tls;
    bool readable, writable; /* as far as is known, so that no call is made in vain */
} bare_link;

/* An address is IPV4:PORT. link_dial() tries for a while, as the other side may still be starting.
 */
int link_listen(const char *address);
bare_link link_accept(int listener, bool tls);
bare_link link_dial(const char *address, bool tls);

/* Move what they can without waiting, and return how much that was. */
size_t link_send(bare_link *link, const void *data, size_t len_bytes);
size_t link_receive(bare_link *link, void *data, size_t len_bytes);

/* Sends what TLS has gathered, and returns whether all of it has gone. */
bool link_flush(bare_link *link);
