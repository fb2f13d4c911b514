/* Keys and certificates for tests, as files in the scratch directory. */
#pragma once

#include "net/tls.h"

#define SECRET_A "00112233445566778899aabbccddeeff00112233445566778899aabbccddeeff"
#define SECRET_B "ffeeddccbbaa99887766554433221100ffeeddccbbaa99887766554433221100"

/* Both write NAME.crt and NAME.key with the openssl program, and return them as `cert` and `key`,
 * with the authority as `ca`. NAME is also the common name. */
tls_files make_authority(const char *name);

/* `hosts` is such as "IP:127.0.0.1,DNS:localhost". Negative `days` make one that has expired. */
tls_files make_certificate(tls_files authority, const char *name, const char *hosts, int days);
