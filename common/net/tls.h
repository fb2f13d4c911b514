/* The credentials of TLS 1.3 connections: pre-shared keys, certificates, or both.
 *
 * Dialling. With a key, the server must hold the same key; no certificate will do instead.
 * Otherwise the server's certificate must be signed by `ca` (or, without one, by an authority that
 * the system trusts), and `cert` is shown if the server asks for it.
 *
 * Accepting. A client proves a key of `key_file`, or a certificate signed by `ca`. A certificate
 * has the rights of its line in `key_file`, or all rights if there is no such file. */
#pragma once

#include "base/fault.h"

#include <stdbool.h>

struct ssl_ctx_st;
struct ssl_st;

typedef struct tls_files {
    const char *key_file, *ca, *cert, *key; /* paths; each may be NULL */
} tls_files;

/* Never changes, so any threads may share it. Connections keep their own reference. */
typedef struct tls_context tls_context;

/* Reads the files. With none, the context is NULL, which everywhere means plain text. */
gkv_status tls_context_new(tls_context **out, const tls_files *files, fault *err);
tls_context *tls_context_ref(tls_context *c);
void tls_context_unref(tls_context *c);

/* Fails if a certificate of the chain in `cert`, or every one in `ca`, is not valid today. */
gkv_status tls_check_dates(const tls_files *files, fault *err);

/* Whether it has a key or a certificate to show to a client. */
bool tls_context_can_accept(const tls_context *c);

/* Whether clients must prove who they are. */
bool tls_context_checks_clients(const tls_context *c);

/* For logs: "no TLS", "TLS 1.3 with pre-shared keys", ... */
const char *tls_context_describe(const tls_context *c);

/* For dialling servers that are not gradkv's, with certificates and TLS 1.2 or later. `key_file` is
 * not used. The caller calls SSL_CTX_free(), and tls_expect_host() for each connection. */
gkv_status tls_foreign_client_new(struct ssl_ctx_st **out, const tls_files *files, fault *err);

/* Has the server's certificate name `host`, which may be an IP address. */
bool tls_expect_host(struct ssl_st *ssl, const char *host);
