#include "tests/system/credentials.h"

#include "tests/support/support.h"

#define NEW_KEY "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"

static tls_files files_named(const char *name)
{
    return (tls_files){.cert = scratch_path(scratch_text("%s.crt", name)),
                       .key = scratch_path(scratch_text("%s.key", name))};
}

tls_files make_authority(const char *name)
{
    tls_files files = files_named(name);
    files.ca = files.cert;
    (void)RUN_OK("openssl", "req", "-x509", NEW_KEY, "-subj", scratch_text("/CN=%s", name),
                 "-keyout", files.key, "-out", files.cert);
    return files;
}

tls_files make_certificate(tls_files authority, const char *name, const char *hosts, int days)
{
    tls_files files = files_named(name);
    files.ca = authority.cert;
    const char *request = scratch_path("request.csr");
    (void)RUN_OK("openssl", "req", NEW_KEY, "-subj", scratch_text("/CN=%s", name), "-addext",
                 scratch_text("subjectAltName=%s", hosts), "-keyout", files.key, "-out", request);
    (void)RUN_OK("openssl", "x509", "-req", "-in", request, "-CA", authority.cert, "-CAkey",
                 authority.key, "-copy_extensions", "copy", "-days", scratch_text("%d", days),
                 "-out", files.cert);
    return files;
}
