/* Moving records: OpenSSL encrypts between the caller's memory and two buffers, and never touches
 * the socket. So it cannot raise SIGPIPE, and a write never has to be repeated. */
#include "net/tls_session.h"

#include "net/socket.h"
#include "net/tls_private.h"

#include <openssl/err.h>
#include <string.h>
#include <sys/socket.h>

enum {
    RECORD_BYTES = SSL3_RT_MAX_PLAIN_LENGTH,
    RECORD_ROOM_BYTES = RECORD_BYTES + 64, /* with its header and tag, and a key update before it */

    /* AES-GCM is safe for 2^24.5 records a key (RFC 8446, 5.5), which a long run exceeds. */
    RECORDS_PER_KEY = 1 << 16,
};

static bool failed(const tls_session *t)
{
    return t->failure.status != GKV_OK;
}

static int closed(const tls_session *t, fault *err)
{
    *err = t->failure;
    return STREAM_CLOSED;
}

static size_t room(const tls_buffer *buffer)
{
    return sizeof buffer->data - buffer->end;
}

/* A failure to send is not kept as the session's: the peer's last words can still be read. */
static int send_held(tls_session *t, fault *err)
{
    tls_buffer *out = &t->out;
    if (out->end == 0)
        return 0;
    struct iovec held = {out->data + out->start, out->end - out->start};
    ssize_t sent = socket_write(t->fd, &held, 1, err);
    if (sent < 0)
        return (int)sent;
    out->start += (size_t)sent;
    if (out->start < out->end)
        return STREAM_AGAIN;
    out->start = out->end = 0;
    return 0;
}

static void receive(tls_session *t, size_t wanted)
{
    tls_buffer *in = &t->in;
    struct iovec space = {in->data, sizeof in->data};
    if (!t->read_ahead)
        space.iov_len = min_u64(space.iov_len, wanted);
    ssize_t got = socket_read(t->fd, &space, 1, &t->failure);
    in->start = 0;
    in->end = got > 0 ? (size_t)got : 0;
    t->drained = in->end < space.iov_len;
    for (size_t i = 0; i < in->end && t->opening_len < sizeof t->opening; i++)
        t->opening[t->opening_len++] = in->data[i];
}

static int transport_read(BIO *bio, char *data, size_t len, size_t *done)
{
    tls_session *t = BIO_get_data(bio);
    tls_buffer *in = &t->in;
    if (in->start == in->end && !t->drained)
        receive(t, len);
    *done = min_u64(len, in->end - in->start);
    memcpy(data, in->data + in->start, *done);
    in->start += *done;
    BIO_clear_retry_flags(bio);
    if (*done == 0)
        BIO_set_retry_read(bio);
    return *done > 0;
}

static int transport_write(BIO *bio, const char *data, size_t len, size_t *done)
{
    tls_session *t = BIO_get_data(bio);
    *done = min_u64(len, room(&t->out));
    memcpy(t->out.data + t->out.end, data, *done);
    t->out.end += *done;
    BIO_clear_retry_flags(bio);
    if (*done == 0)
        BIO_set_retry_write(bio);
    return *done > 0;
}

static long transport_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

BIO_METHOD *tls_transport_new(void)
{
    BIO_METHOD *method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "gradkv");
    if (method) {
        BIO_meth_set_read_ex(method, transport_read);
        BIO_meth_set_write_ex(method, transport_write);
        BIO_meth_set_ctrl(method, transport_control);
    }
    return method;
}

gkv_status tls_session_new(tls_session **out, tls_context *c, int fd, fault *err)
{
    /* The buffers are not cleared, so that a quiet connection does not occupy their pages. */
    tls_session *t = malloc(sizeof *t);
    if (!t)
        return fault_no_memory(err);
    memset(t, 0, offsetof(tls_session, in));
    t->in.start = t->in.end = t->out.start = t->out.end = 0;
    t->context = tls_context_ref(c);
    t->fd = fd;
    t->ssl = SSL_new(c->ssl);
    BIO *bio = t->ssl && SSL_set_app_data(t->ssl, t) ? BIO_new(c->transport) : NULL;
    if (!bio) {
        tls_session_free(t);
        return fault_no_memory(err);
    }
    BIO_set_data(bio, t);
    BIO_set_init(bio, 1);
    SSL_set_bio(t->ssl, bio, bio);
    *out = t;
    return GKV_OK;
}

void tls_session_free(tls_session *t)
{
    if (!t)
        return;
    SSL_free(t->ssl);
    tls_context_unref(t->context);
    free(t);
}

void tls_session_read_ahead(tls_session *t)
{
    t->read_ahead = true;
}

/* Returns whether it filled `into`. */
static bool decrypt(tls_session *t, struct iovec into, size_t *total)
{
    for (size_t at = 0, got; at < into.iov_len; at += got, *total += got) {
        if (SSL_read_ex(t->ssl, (char *)into.iov_base + at, into.iov_len - at, &got))
            continue;
        if (SSL_get_error(t->ssl, 0) != SSL_ERROR_WANT_READ)
            tls_session_explain(t);
        return false;
    }
    return true;
}

ssize_t tls_session_read(tls_session *t, const struct iovec *iov, int count, fault *err)
{
    if (failed(t))
        return closed(t, err);
    ERR_clear_error();
    t->drained = false;
    size_t total = 0;
    for (int i = 0; i < count && decrypt(t, iov[i], &total);)
        i++;
    if (total == 0)
        return failed(t) ? closed(t, err) : STREAM_AGAIN;
    if (failed(t))
        shutdown(t->fd, SHUT_RD); /* makes it readable, so that the caller comes back to be told */
    return (ssize_t)total;
}

/* What is left of a write. */
typedef struct cursor {
    const struct iovec *iov, *end;
    size_t offset;
} cursor;

/* Takes up to `limit` contiguous bytes; none only at the end. */
static struct iovec take(cursor *c, size_t limit)
{
    for (; c->iov < c->end && c->offset == c->iov->iov_len; c->iov++)
        c->offset = 0;
    if (c->iov == c->end)
        return (struct iovec){0};
    struct iovec piece = {(char *)c->iov->iov_base + c->offset,
                          min_u64(limit, c->iov->iov_len - c->offset)};
    c->offset += piece.iov_len;
    return piece;
}

/* Encrypts the next record, joining short pieces so that a header costs no record of its own.
 * Returns its length: 0 at the end, or on failure. */
static size_t encrypt_record(tls_session *t, cursor *c)
{
    uint8_t joined[RECORD_BYTES];
    struct iovec record = take(c, RECORD_BYTES);
    if (record.iov_len == 0)
        return 0;
    if (record.iov_len < RECORD_BYTES) {
        size_t len = 0;
        for (struct iovec piece = record; piece.iov_len > 0; piece = take(c, RECORD_BYTES - len)) {
            memcpy(joined + len, piece.iov_base, piece.iov_len);
            len += piece.iov_len;
        }
        record = (struct iovec){joined, len};
    }
    if (++t->records % RECORDS_PER_KEY == 0)
        SSL_key_update(t->ssl, SSL_KEY_UPDATE_NOT_REQUESTED);
    size_t written = 0;
    if (!SSL_write_ex(t->ssl, record.iov_base, record.iov_len, &written))
        tls_session_explain(t);
    return written;
}

ssize_t tls_session_write(tls_session *t, const struct iovec *iov, int count, fault *err)
{
    int held = tls_session_flush(t, err);
    if (held != 0)
        return held;
    ERR_clear_error();
    cursor c = {iov, iov + count};
    size_t total = 0, len = 0;
    do {
        while (room(&t->out) >= RECORD_ROOM_BYTES && (len = encrypt_record(t, &c)) > 0)
            total += len;
        held = tls_session_flush(t, err);
    } while (held == 0 && len > 0);
    return held == STREAM_CLOSED ? held : (ssize_t)total;
}

int tls_session_flush(tls_session *t, fault *err)
{
    return failed(t) ? closed(t, err) : send_held(t, err);
}

int tls_session_handshake(tls_session *t, fault *err)
{
    int result, held;
    do {
        ERR_clear_error();
        t->drained = false;
        result = SSL_get_error(t->ssl, SSL_do_handshake(t->ssl));
        held = send_held(t, err); /* also the alert of a failure */
    } while (result == SSL_ERROR_WANT_WRITE && held == 0);

    bool waiting = result == SSL_ERROR_WANT_READ || result == SSL_ERROR_WANT_WRITE;
    if (!waiting && result != SSL_ERROR_NONE)
        tls_session_explain(t);
    else if (!waiting && t->key && !SSL_session_reused(t->ssl))
        fault_format(&t->failure, GKV_E_DENIED, "the handshake did not prove the key '%s'",
                     t->key->rights.name);
    if (failed(t))
        return closed(t, err);
    return waiting && held != STREAM_CLOSED ? STREAM_AGAIN : held;
}
