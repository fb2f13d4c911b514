#include "net/keyfile.h"

#include "base/text.h"

#include <fnmatch.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define SPACES " \t\v\f"

enum { NAME, SECRET, ROLE, JOBS, FIELDS };

static bool parse_secret(const char *text, uint8_t secret[KEY_SECRET_BYTES])
{
    if (strlen(text) != 2 * (size_t)KEY_SECRET_BYTES)
        return false;
    for (size_t i = 0; i < KEY_SECRET_BYTES; i++) {
        int high = OPENSSL_hexchar2int((unsigned char)text[2 * i]);
        int low = OPENSSL_hexchar2int((unsigned char)text[2 * i + 1]);
        if (high < 0 || low < 0)
            return false;
        secret[i] = (uint8_t)(high << 4 | low);
    }
    return true;
}

static bool parse_role(const char *text, grant_role *role)
{
    static const char *const names[] = {
        [GRANT_READ] = "read", [GRANT_WRITE] = "write", [GRANT_ADMIN] = "admin"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcasecmp(text, names[i]) == 0) {
            *role = (grant_role)i;
            return true;
        }
    }
    return false;
}

static gkv_status parse_text(char *out, size_t out_bytes, const char *text, const char *what,
                             fault *err)
{
    if (strlen(text) >= out_bytes || !text_is_utf8(text))
        return fault_set(err, GKV_E_INVALID, "the %s must be UTF-8 of at most %zu bytes", what,
                         out_bytes - 1);
    text_copy(out, out_bytes, text);
    return GKV_OK;
}

static gkv_status parse_entry(key_entry *entry, char *const fields[FIELDS], fault *err)
{
    grant *rights = &entry->rights;
    entry->is_certificate = strcasecmp(fields[SECRET], "certificate") == 0;
    if (!entry->is_certificate && !parse_secret(fields[SECRET], entry->secret))
        return fault_set(err, GKV_E_INVALID,
                         "the second word must be a secret of %d hexadecimal digits (see gradkv "
                         "keygen), or 'certificate'",
                         2 * KEY_SECRET_BYTES);
    if (!parse_role(fields[ROLE], &rights->role))
        return fault_set(err, GKV_E_INVALID, "the third word must be read, write or admin");
    TRY(parse_text(rights->name, sizeof rights->name, fields[NAME], "name", err));
    return parse_text(rights->jobs, sizeof rights->jobs, fields[JOBS], "job pattern", err);
}

static gkv_status parse_line(keyfile *keys, char *line, unsigned number, fault *err)
{
    char *fields[FIELDS], *rest;
    size_t count = 0;
    for (char *word = strtok_r(line, SPACES, &rest); word && *word != '#';
         word = strtok_r(NULL, SPACES, &rest), count++)
        if (count < FIELDS)
            fields[count] = word;
    if (count == 0)
        return GKV_OK;
    if (count != FIELDS)
        return fault_set(err, GKV_E_INVALID,
                         "expected 4 words, NAME SECRET read|write|admin JOB-GLOB, but found %zu",
                         count);

    key_entry *entry = &keys->entries[keys->count++];
    entry->line = number;
    TRY(parse_entry(entry, fields, err));
    for (const key_entry *other = keys->entries; other < entry; other++)
        if (other->is_certificate == entry->is_certificate &&
            strcmp(other->rights.name, entry->rights.name) == 0)
            return fault_set(err, GKV_E_INVALID, "line %u has the same name", other->line);
    keys->secret_count += !entry->is_certificate;
    return GKV_OK;
}

static gkv_status parse(keyfile *keys, char *text, size_t len, const char *path, fault *err)
{
    if (strlen(text) != len)
        return fault_set(err, GKV_E_INVALID, "keys file %s is not UTF-8 text", path);

    /* Sized once, since growing would leave copies of the secrets behind. */
    keys->entries = calloc(len / strlen("a certificate read *") + 1, sizeof *keys->entries);
    if (!keys->entries)
        return fault_no_memory(err);

    for (unsigned number = 1; *text; number++) {
        /* Not only at the start: files are joined by cat. */
        if (strncmp(text, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0)
            text += strlen(BYTE_ORDER_MARK);
        char *line = text, *end = text + strcspn(text, "\r\n");
        text = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
        *end = '\0';
        if (parse_line(keys, line, number, err) != GKV_OK)
            return fault_prefix(err, "keys file %s, line %u", path, number);
    }
    if (keys->count == 0)
        return fault_set(err, GKV_E_INVALID, "keys file %s holds no key (see gradkv keygen)", path);
    return GKV_OK;
}

static gkv_status read_text(const char *path, char *text, size_t *len, fault *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fault_errno(err, "cannot open keys file %s", path);
    setbuf(file, NULL); /* a buffer would be freed unwiped */
    *len = fread(text, 1, KEYFILE_MAX_BYTES + 1, file);
    gkv_status status = GKV_OK;
    if (ferror(file))
        status = fault_errno(err, "cannot read keys file %s", path);
    else if (*len > KEYFILE_MAX_BYTES)
        status = fault_set(err, GKV_E_INVALID, "keys file %s is larger than %s", path,
                           text_size(KEYFILE_MAX_BYTES).text);
    fclose(file);
    return status;
}

gkv_status keyfile_read(keyfile *out, const char *path, fault *err)
{
    *out = (keyfile){0};
    char *text = calloc(KEYFILE_MAX_BYTES + 2, 1);
    if (!text)
        return fault_no_memory(err);
    size_t len = 0;
    gkv_status status = read_text(path, text, &len, err);
    if (status == GKV_OK)
        status = parse(out, text, len, path, err);
    if (status != GKV_OK)
        keyfile_fini(out);
    explicit_bzero(text, len);
    free(text);
    return status;
}

void keyfile_fini(keyfile *keys)
{
    if (keys->entries)
        explicit_bzero(keys->entries, keys->count * sizeof *keys->entries);
    free(keys->entries);
    *keys = (keyfile){0};
}

const key_entry *keyfile_find_key(const keyfile *keys, const void *name, size_t len)
{
    for (size_t i = 0; i < keys->count; i++) {
        const key_entry *entry = &keys->entries[i];
        if (!entry->is_certificate && strlen(entry->rights.name) == len &&
            memcmp(entry->rights.name, name, len) == 0)
            return entry;
    }
    return NULL;
}

const key_entry *keyfile_find_certificate(const keyfile *keys, const char *common_name)
{
    for (size_t i = 0; i < keys->count; i++) {
        const key_entry *entry = &keys->entries[i];
        if (entry->is_certificate && fnmatch(entry->rights.name, common_name, 0) == 0)
            return entry;
    }
    return NULL;
}
