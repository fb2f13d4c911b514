/* Whom each end trusts, and how it says why not. */
#include "base/text.h"
#include "net/tls_private.h"
#include "wire/hello.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

static SSL_SESSION *session_of_key(SSL *ssl, const key_entry *key)
{
    static const unsigned char aes_128_gcm_sha256[] = {0x13, 0x01};
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && SSL_SESSION_set1_master_key(session, key->secret, sizeof key->secret) &&
        SSL_SESSION_set_cipher(session, SSL_CIPHER_find(ssl, aes_128_gcm_sha256)) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *hash, const unsigned char **name, size_t *len,
                     SSL_SESSION **session)
{
    (void)hash; /* all our suites have the same */
    const tls_session *t = SSL_get_app_data(ssl);
    *name = (const unsigned char *)t->key->rights.name;
    *len = strlen(t->key->rights.name);
    *session = session_of_key(ssl, t->key);
    return *session != NULL;
}

static int find_key(SSL *ssl, const unsigned char *name, size_t len, SSL_SESSION **session)
{
    tls_session *t = SSL_get_app_data(ssl);
    text_copy(t->offered_name, min_u64(len + 1, sizeof t->offered_name), (const char *)name);
    t->key = keyfile_find_key(&t->context->keys, name, len);
    *session = t->key ? session_of_key(ssl, t->key) : NULL;
    return !t->key || *session;
}

/* A server that has the key shows no certificate. Left to itself, OpenSSL would accept one. */
static int refuse_certificate(int verified, X509_STORE_CTX *chain)
{
    (void)verified, (void)chain;
    return 0;
}

bool tls_expect_host(SSL *ssl, const char *host)
{
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), host))
        return true;
    SSL_set_hostflags(ssl, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    return SSL_set1_host(ssl, host) && SSL_set_tlsext_host_name(ssl, host);
}

gkv_status tls_session_dial(tls_session **out, tls_context *c, int fd, const char *host, fault *err)
{
    if (c->keys.count > 1)
        return fault_set(err, GKV_E_INVALID,
                         "key_file has %zu entries, but a client's must hold only its own key",
                         c->keys.count);
    TRY(tls_session_new(out, c, fd, err));
    tls_session *t = *out;
    SSL_set_connect_state(t->ssl);
    if (c->keys.secret_count > 0) {
        t->key = c->keys.entries;
        SSL_set_psk_use_session_callback(t->ssl, offer_key);
    }
    SSL_set_verify(t->ssl, SSL_VERIFY_PEER, t->key ? refuse_certificate : NULL);
    if (t->key || !host || tls_expect_host(t->ssl, host))
        return GKV_OK;
    tls_session_free(t);
    *out = NULL;
    return fault_set(err, GKV_E_INVALID, "a certificate cannot name the host '%s'", host);
}

gkv_status tls_session_accept(tls_session **out, tls_context *c, int fd, fault *err)
{
    TRY(tls_session_new(out, c, fd, err));
    SSL *ssl = (*out)->ssl;
    SSL_set_accept_state(ssl);
    SSL_set_psk_find_session_callback(ssl, find_key);
    /* OpenSSL demands one of a server that takes both keys and certificates. */
    SSL_set_session_id_context(ssl, (const unsigned char *)"gradkv", 6);
    /* A client with no certificate gets through the handshake, to be refused in words. */
    SSL_set_verify(ssl, c->has_ca ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, NULL);
    return GKV_OK;
}

/* Gives "" unless the certificate has exactly one, and it fits. */
static void get_common_name(X509 *certificate, char out[PEER_TEXT_BYTES])
{
    const X509_NAME *subject = X509_get_subject_name(certificate);
    int at = X509_NAME_get_index_by_NID(subject, NID_commonName, -1);
    *out = '\0';
    if (at < 0 || X509_NAME_get_index_by_NID(subject, NID_commonName, at) >= 0)
        return;
    unsigned char *text = NULL;
    int len =
        ASN1_STRING_to_UTF8(&text, X509_NAME_ENTRY_get_data(X509_NAME_get_entry(subject, at)));
    if (len > 0 && len < PEER_TEXT_BYTES && strlen((char *)text) == (size_t)len)
        text_copy(out, PEER_TEXT_BYTES, (char *)text);
    OPENSSL_free(text);
}

static gkv_status grant_certificate(const keyfile *keys, X509 *certificate, grant *out, fault *err)
{
    char name[PEER_TEXT_BYTES];
    get_common_name(certificate, name);
    const key_entry *entry = keyfile_find_certificate(keys, name);
    if (!entry && keys->count > 0)
        return fault_set(err, GKV_E_DENIED,
                         "the server's keys file has no line for the certificate '%s'", name);
    *out = entry ? entry->rights : GRANT_ALL;
    text_copy(out->name, sizeof out->name, *name ? name : "unnamed certificate");
    return GKV_OK;
}

gkv_status tls_session_grant(const tls_session *t, grant *out, fault *err)
{
    const tls_context *c = t->context;
    X509 *certificate = SSL_get0_peer_certificate(t->ssl);
    if (t->key && SSL_session_reused(t->ssl))
        *out = t->key->rights;
    else if (c->has_ca && certificate && SSL_get_verify_result(t->ssl) == X509_V_OK)
        return grant_certificate(&c->keys, certificate, out, err);
    else if (!tls_context_checks_clients(c))
        *out = GRANT_ALL;
    else
        return fault_set(err, GKV_E_DENIED, "the server requires %s",
                         c->keys.secret_count > 0
                             ? "a key: give key_file"
                             : "a client certificate: give tls_cert and tls_key");
    return GKV_OK;
}

static void explain_to_server(tls_session *t, int reason)
{
    fault *err = &t->failure;
    if (reason == SSL_R_CERTIFICATE_VERIFY_FAILED)
        fault_format(err, GKV_E_DENIED, "its certificate is not valid: %s",
                     X509_verify_cert_error_string(SSL_get_verify_result(t->ssl)));
    else if (reason == SSL_R_BINDER_DOES_NOT_VERIFY)
        fault_format(err, GKV_E_DENIED, "it has the wrong secret for key '%s'", t->offered_name);
    else if (*t->offered_name && !t->key)
        fault_format(err, GKV_E_DENIED, "its key '%s' is unknown here", t->offered_name);
    else if (reason > SSL_AD_REASON_OFFSET)
        fault_format(err, GKV_E_DENIED, "it does not accept our certificate: %s",
                     tls_error_reason());
    else if (!t->key && !t->context->has_certificate)
        fault_format(err, GKV_E_DENIED, "it offers no key");
}

static void explain_to_client(tls_session *t, int reason)
{
    fault *err = &t->failure;
    bool distrusted = reason == SSL_R_CERTIFICATE_VERIFY_FAILED;
    bool refused = reason > SSL_AD_REASON_OFFSET && reason != SSL_R_TLSV1_ALERT_PROTOCOL_VERSION;
    if (memcmp(t->opening, GREETING_MAGIC, sizeof t->opening) == 0)
        fault_format(err, GKV_E_DENIED,
                     "the server does not use TLS, but key_file (GRADKV_KEY_FILE) or a tls_ option "
                     "asks for it");
    else if (t->opening[0] != SSL3_RT_HANDSHAKE && t->opening[0] != SSL3_RT_ALERT)
        fault_format(err, GKV_E_PROTOCOL, "it speaks neither TLS nor the gradkv protocol");
    else if (t->key && distrusted)
        fault_format(err, GKV_E_DENIED, "the server has a certificate, but not the key '%s'",
                     t->key->rights.name);
    else if (t->key && refused)
        fault_format(err, GKV_E_DENIED, "the server does not accept the key '%s': %s",
                     t->key->rights.name,
                     reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE ? "it has none of that name"
                                                                   : "it has another secret");
    else if (distrusted)
        fault_format(err, GKV_E_DENIED, "the server's certificate is not valid: %s",
                     X509_verify_cert_error_string(SSL_get_verify_result(t->ssl)));
    else if (reason == SSL_R_SSLV3_ALERT_HANDSHAKE_FAILURE && t->opening[0] == SSL3_RT_ALERT)
        fault_format(err, GKV_E_DENIED,
                     "the server has no certificate, and requires a key: give key_file");
    else if (refused)
        fault_format(err, GKV_E_DENIED, "the server does not accept our certificate: %s",
                     tls_error_reason());
}

void tls_session_explain(tls_session *t)
{
    unsigned long code = ERR_peek_last_error();
    int reason = ERR_GET_LIB(code) == ERR_LIB_SSL ? ERR_GET_REASON(code) : 0;
    if (SSL_get_shutdown(t->ssl) & SSL_RECEIVED_SHUTDOWN && code == 0) {
        fault_format(&t->failure, GKV_E_LOST, "the connection was closed");
        return;
    }
    fault_format(&t->failure, GKV_E_PROTOCOL, "TLS failed: %s", tls_error_reason());

    /* Until the greeting is over, not only the handshake: a client learns that its certificate was
     * refused when it first reads. */
    if (!t->read_ahead)
        (SSL_is_server(t->ssl) ? explain_to_server : explain_to_client)(t, reason);
    ERR_clear_error();
}
