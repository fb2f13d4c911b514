#include "net/tls.h"

#include "net/tls_private.h"

#include <openssl/err.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Suites of one hash only: OpenSSL silently ignores a key whose hash is not the chosen suite's. */
#define CIPHER_SUITES "TLS_AES_128_GCM_SHA256:TLS_CHACHA20_POLY1305_SHA256"

const char *tls_error_reason(void)
{
    unsigned long code = ERR_peek_error();
    const char *reason =
        ERR_SYSTEM_ERROR(code) ? strerror(ERR_GET_REASON(code)) : ERR_reason_error_string(code);
    return reason ? reason : "unknown error";
}

/* Without this, OpenSSL would ask for the password on the terminal. */
static int no_password(char *buffer, int size, int writing, void *asked)
{
    (void)size, (void)writing;
    *buffer = '\0';
    *(bool *)asked = true;
    return -1;
}

static gkv_status load_certificate(SSL_CTX *ssl, const tls_files *files, fault *err)
{
    bool encrypted = false;
    SSL_CTX_set_default_passwd_cb(ssl, no_password);
    SSL_CTX_set_default_passwd_cb_userdata(ssl, &encrypted);
    bool has_chain = SSL_CTX_use_certificate_chain_file(ssl, files->cert) == 1;
    bool has_key = has_chain && SSL_CTX_use_PrivateKey_file(ssl, files->key, SSL_FILETYPE_PEM) == 1;
    SSL_CTX_set_default_passwd_cb_userdata(ssl, NULL);

    if (!has_chain)
        return fault_set(err, GKV_E_INVALID, "cannot read a PEM certificate from %s: %s",
                         files->cert, tls_error_reason());
    if (encrypted)
        return fault_set(err, GKV_E_INVALID,
                         "the private key %s has a password: remove it with openssl pkey",
                         files->key);
    if (!has_key && ERR_GET_LIB(ERR_peek_error()) != ERR_LIB_X509)
        return fault_set(err, GKV_E_INVALID, "cannot read a PEM private key from %s: %s",
                         files->key, tls_error_reason());
    if (!has_key || SSL_CTX_check_private_key(ssl) != 1)
        return fault_set(err, GKV_E_INVALID, "the private key %s is not that of the certificate %s",
                         files->key, files->cert);
    return GKV_OK;
}

/* An OpenSSL that is not the system's, as in the wheel, does not know where the authorities are. */
static void trust_system(SSL_CTX *ssl)
{
    static const char *const bundles[] = {
        "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Red Hat, Fedora */
        "/etc/ssl/ca-bundle.pem",                            /* SUSE */
    };
    SSL_CTX_set_default_verify_paths(ssl);
    if (getenv(X509_get_default_cert_file_env()) || access(X509_get_default_cert_area(), F_OK) == 0)
        return;
    for (size_t i = 0; i < sizeof bundles / sizeof *bundles; i++)
        if (SSL_CTX_load_verify_file(ssl, bundles[i]) == 1)
            return;
}

static gkv_status check_pair(const tls_files *files, fault *err)
{
    if (!files->cert != !files->key)
        return fault_set(err, GKV_E_INVALID, "%s",
                         files->cert ? "a TLS certificate was given without its private key"
                                     : "a TLS private key was given without its certificate");
    return GKV_OK;
}

static gkv_status load_certificates(SSL_CTX *ssl, const tls_files *files, fault *err)
{
    if (files->cert)
        TRY(load_certificate(ssl, files, err));
    if (files->ca && SSL_CTX_load_verify_file(ssl, files->ca) != 1)
        return fault_set(err, GKV_E_INVALID, "cannot read a PEM certificate authority from %s: %s",
                         files->ca, tls_error_reason());
    return GKV_OK;
}

static gkv_status load_files(tls_context *c, const tls_files *files, fault *err)
{
    if (files->key_file)
        TRY(keyfile_read(&c->keys, files->key_file, err));
    TRY(load_certificates(c->ssl, files, err));
    if (c->keys.count > c->keys.secret_count && !(files->ca && files->cert))
        return fault_set(err, GKV_E_INVALID,
                         "keys file %s has 'certificate' lines, which need a TLS certificate, its "
                         "private key and a certificate authority",
                         files->key_file);
    /* Only servers are judged by these: with no `ca`, no client is asked for a certificate. */
    if (!files->ca && !files->key_file)
        trust_system(c->ssl);
    c->has_certificate = files->cert != NULL;
    c->has_ca = files->ca != NULL;
    return GKV_OK;
}

static gkv_status configure(tls_context *c, fault *err)
{
    c->ssl = SSL_CTX_new(TLS_method());
    c->transport = tls_transport_new();
    if (!c->ssl || !c->transport || !SSL_CTX_set_min_proto_version(c->ssl, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(c->ssl, CIPHER_SUITES))
        return fault_set(err, GKV_E_SYSTEM, "cannot set up TLS 1.3: %s", tls_error_reason());

    /* Nothing can be resumed, so a "reused" session always means that a key was proven. */
    SSL_CTX_set_num_tickets(c->ssl, 0);
    SSL_CTX_set_session_cache_mode(c->ssl, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_options(c->ssl, SSL_OP_NO_TICKET);
    SSL_CTX_clear_options(c->ssl, SSL_OP_ALLOW_NO_DHE_KEX);
    return GKV_OK;
}

static void destroy(tls_context *c)
{
    SSL_CTX_free(c->ssl);
    BIO_meth_free(c->transport);
    keyfile_fini(&c->keys);
    free(c);
}

gkv_status tls_context_new(tls_context **out, const tls_files *files, fault *err)
{
    *out = NULL;
    TRY(check_pair(files, err));
    if (!files->key_file && !files->ca && !files->cert)
        return GKV_OK;

    /* OpenSSL's clean-up at exit would pull its state from under threads that still run. */
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    tls_context *c = calloc(1, sizeof *c);
    if (!c)
        return fault_no_memory(err);
    c->references = 1;

    ERR_clear_error();
    gkv_status status = configure(c, err);
    if (status == GKV_OK)
        status = load_files(c, files, err);
    ERR_clear_error();
    if (status == GKV_OK)
        *out = c;
    else
        destroy(c);
    return status;
}

tls_context *tls_context_ref(tls_context *c)
{
    if (c)
        c->references++;
    return c;
}

void tls_context_unref(tls_context *c)
{
    if (c && --c->references == 0)
        destroy(c);
}

bool tls_context_can_accept(const tls_context *c)
{
    return c && (c->has_certificate || c->keys.secret_count > 0);
}

bool tls_context_checks_clients(const tls_context *c)
{
    return c && (c->has_ca || c->keys.count > 0);
}

const char *tls_context_describe(const tls_context *c)
{
    if (!c)
        return "no TLS";
    if (c->keys.secret_count > 0)
        return c->keys.count > c->keys.secret_count
                   ? "TLS 1.3 with pre-shared keys and certificates"
                   : "TLS 1.3 with pre-shared keys";
    return c->has_ca ? "TLS 1.3 with certificates" : "TLS 1.3 with the server's certificate only";
}

static gkv_status configure_foreign(SSL_CTX *ssl, const tls_files *files, fault *err)
{
    if (!ssl || !SSL_CTX_set_min_proto_version(ssl, TLS1_2_VERSION))
        return fault_set(err, GKV_E_SYSTEM, "cannot set up TLS: %s", tls_error_reason());
    SSL_CTX_set_verify(ssl, SSL_VERIFY_PEER, NULL);
    TRY(load_certificates(ssl, files, err));
    if (!files->ca)
        trust_system(ssl);
    return GKV_OK;
}

gkv_status tls_foreign_client_new(SSL_CTX **out, const tls_files *files, fault *err)
{
    *out = NULL;
    TRY(check_pair(files, err));
    OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL);
    ERR_clear_error();
    SSL_CTX *ssl = SSL_CTX_new(TLS_client_method());
    gkv_status status = configure_foreign(ssl, files, err);
    ERR_clear_error();
    if (status == GKV_OK)
        *out = ssl;
    else
        SSL_CTX_free(ssl);
    return status;
}
