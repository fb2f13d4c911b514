/* The keys file. Each line gives a pre-shared key, or client certificates, a role on some jobs:
 *
 *     NAME  SECRET       read|write|admin  JOB-GLOB     SECRET is 64 hexadecimal digits
 *     NAME  certificate  read|write|admin  JOB-GLOB     NAME is a pattern for the common name
 *
 * A word that starts with '#' starts a comment. Errors name the line and quote nothing from it. */
#pragma once

#include "base/fault.h"
#include "wire/grant.h"

#define KEY_SECRET_BYTES 32
#define KEYFILE_MAX_BYTES MIB

typedef struct key_entry {
    grant rights;
    bool is_certificate;
    uint8_t secret[KEY_SECRET_BYTES];
    unsigned line;
} key_entry;

typedef struct keyfile {
    key_entry *entries;
    size_t count;
    size_t secret_count; /* the entries that are not certificates */
} keyfile;

/* A file without entries is an error. A failure leaves `out` empty. */
gkv_status keyfile_read(keyfile *out, const char *path, fault *err);

/* Wipes the secrets. */
void keyfile_fini(keyfile *keys);

/* The key of that name, or the first line whose pattern matches a certificate's name, or NULL. */
const key_entry *keyfile_find_key(const keyfile *keys, const void *name, size_t len);
const key_entry *keyfile_find_certificate(const keyfile *keys, const char *common_name);
