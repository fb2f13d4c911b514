/* Whether certificates are valid today, which OpenSSL leaves to the peer to find out. */
#include "net/tls.h"

#include <openssl/err.h>
#include <openssl/pem.h>

static gkv_status refuse(const char *path, const X509 *cert, const char *what,
                         const ASN1_TIME *when, fault *err)
{
    char subject[256] = "", date[32];
    struct tm utc = {0};
    X509_NAME_oneline(X509_get_subject_name(cert), subject, sizeof subject);
    ASN1_TIME_to_tm(when, &utc);
    strftime(date, sizeof date, "%Y-%m-%d %H:%M UTC", &utc);
    return fault_set(err, GKV_E_INVALID, "the certificate '%s' in %s %s %s", subject, path, what,
                     date);
}

static gkv_status check_one(const char *path, const X509 *cert, fault *err)
{
    const ASN1_TIME *from = X509_get0_notBefore(cert), *until = X509_get0_notAfter(cert);
    if (X509_cmp_current_time(until) < 0)
        return refuse(path, cert, "expired on", until, err);
    if (X509_cmp_current_time(from) > 0)
        return refuse(path, cert, "is not valid before", from, err);
    return GKV_OK;
}

/* A chain needs all its links. Of authorities, an old one may well stand beside its successor. */
static gkv_status check_file(const char *path, bool one_will_do, fault *err)
{
    BIO *file = BIO_new_file(path, "r");
    gkv_status status = GKV_OK;
    for (X509 *cert; file && (cert = PEM_read_bio_X509_AUX(file, NULL, NULL, ""));) {
        status = check_one(path, cert, err);
        X509_free(cert);
        if ((status == GKV_OK) == one_will_do)
            break;
    }
    BIO_free(file);
    ERR_clear_error();
    return status;
}

gkv_status tls_check_dates(const tls_files *files, fault *err)
{
    if (files->cert)
        TRY(check_file(files->cert, false, err));
    return files->ca ? check_file(files->ca, true, err) : GKV_OK;
}
