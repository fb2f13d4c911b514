#include "tests/bench/bare_link.h"

#include "tests/bench/trial.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#define TLS_BUFFER_BYTES (256 * KIB) /* many records to a system call, in both directions */
#define DIAL_ATTEMPTS 3000           /* 10 ms apart */

static struct sockaddr_in parse_address(const char *text)
{
    char host[INET_ADDRSTRLEN];
    int len = (int)strcspn(text, ":");
    struct sockaddr_in address = {.sin_family = AF_INET};
    snprintf(host, sizeof host, "%.*s", len, text);
    if (!text[len] || inet_pton(AF_INET, host, &address.sin_addr) != 1)
        die("'%s' is not IPV4:PORT", text);
    address.sin_port = htons((uint16_t)must_parse(text + len + 1));
    return address;
}

/* The key guards nothing: only the cipher's cost matters here. */
static unsigned server_key(SSL *tls, const char *identity, unsigned char *key, unsigned room)
{
    (void)tls, (void)identity, (void)room;
    memset(key, 1, 32);
    return 32;
}

static unsigned client_key(SSL *tls, const char *hint, char *identity, unsigned identity_room,
                           unsigned char *key, unsigned room)
{
    snprintf(identity, identity_room, "bare");
    return server_key(tls, hint, key, room);
}

static SSL *shake_hands(int fd, bool as_server)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
    SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256");
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_psk_server_callback(context, server_key);
    SSL_CTX_set_psk_client_callback(context, client_key);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, TLS_BUFFER_BYTES);
    SSL *tls = SSL_new(context);
    SSL_CTX_free(context);

    BIO *gather = BIO_new(BIO_f_buffer());
    BIO_set_write_buffer_size(gather, TLS_BUFFER_BYTES);
    SSL_set_bio(tls, BIO_new_socket(fd, 0), BIO_push(gather, BIO_new_socket(fd, 0)));
    if ((as_server ? SSL_accept(tls) : SSL_connect(tls)) != 1)
        die("the TLS handshake failed");
    return tls;
}

static bare_link link_of(int fd, bool tls, bool as_server)
{
    int on = 1;
    if (setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0)
        die("no connection: %s", strerror(errno));
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno")); /* as gradkv does */
    bare_link link = {fd, tls ? shake_hands(fd, as_server) : NULL, true, true};
    fcntl(fd, F_SETFL, O_NONBLOCK);
    return link;
}

int link_listen(const char *address)
{
    struct sockaddr_in at = parse_address(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (bind(fd, (struct sockaddr *)&at, sizeof at) != 0 || listen(fd, SOMAXCONN) != 0)
        die("cannot listen on %s: %s", address, strerror(errno));
    return fd;
}

bare_link link_accept(int listener, bool tls)
{
    return link_of(accept(listener, NULL, NULL), tls, true);
}

bare_link link_dial(const char *address, bool tls)
{
    struct sockaddr_in to = parse_address(address);
    for (int attempt = 0; attempt < DIAL_ATTEMPTS; attempt++) {
        int fd = socket(AF_INET, SOCK_STREAM, 0);
        if (connect(fd, (struct sockaddr *)&to, sizeof to) == 0)
            return link_of(fd, tls, false);
        close(fd);
        usleep(10000);
    }
    die("cannot reach %s", address);
}

static size_t plain_outcome(ssize_t moved, size_t wanted, bool *ready)
{
    if (moved == 0 || (moved < 0 && errno != EAGAIN))
        die("a peer has gone");
    *ready = moved == (ssize_t)wanted;
    return moved < 0 ? 0 : (size_t)moved;
}

/* TLS moves a record at a time. */
static size_t tls_move(bare_link *link, char *data, size_t len_bytes, bool *ready)
{
    size_t total = 0;
    for (size_t moved; total < len_bytes; total += moved) {
        int ok = ready == &link->readable
                     ? SSL_read_ex(link->tls, data + total, len_bytes - total, &moved)
                     : SSL_write_ex(link->tls, data + total, len_bytes - total, &moved);
        if (ok)
            continue;
        int why = SSL_get_error(link->tls, ok);
        if (why != SSL_ERROR_WANT_READ && why != SSL_ERROR_WANT_WRITE)
            die("a peer has gone");
        *ready = false;
        break;
    }
    return total;
}

size_t link_send(bare_link *link, const void *data, size_t len_bytes)
{
    if (!link->writable || len_bytes == 0)
        return 0;
    if (link->tls)
        return tls_move(link, (char *)data, len_bytes, &link->writable);
    return plain_outcome(send(link->fd, data, len_bytes, MSG_NOSIGNAL), len_bytes, &link->writable);
}

size_t link_receive(bare_link *link, void *data, size_t len_bytes)
{
    if (!link->readable || len_bytes == 0)
        return 0;
    if (link->tls)
        return tls_move(link, data, len_bytes, &link->readable);
    return plain_outcome(recv(link->fd, data, len_bytes, 0), len_bytes, &link->readable);
}

bool link_flush(bare_link *link)
{
    BIO *gathered = link->tls ? SSL_get_wbio(link->tls) : NULL;
    if (!gathered || BIO_wpending(gathered) == 0)
        return true;
    if (link->writable)
        link->writable = BIO_flush(gathered) == 1;
    return link->writable;
}
