#include "client/cli/dump/manifest.h"

#include "client/cli/formats/disk.h"
#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/json_file.h"
#include "client/cli/support/must.h"
#include "client/cli/support/path.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>

#define FORMAT "gradkv-dump"
#define FORMAT_VERSION 1
#define MAX_MANIFEST_BYTES (1024 * MIB)
#define MAX_COUNT ((int64_t)1 << 53) /* which every reader of JSON can hold */

static const char *const file_names[DUMP_FILE_COUNT] = {
    [GKV_ARRAY_VALUE] = "values.safetensors",        [GKV_ARRAY_MASTER] = "master.safetensors",
    [GKV_ARRAY_RESIDUAL] = "residual.safetensors",   [GKV_ARRAY_STATE_0] = "state_0.safetensors",
    [GKV_ARRAY_STATE_1] = "state_1.safetensors",     [GKV_ARRAY_STATE_2] = "state_2.safetensors",
    [GKV_ARRAY_LAST_PUSH] = "last_push.safetensors", [DUMP_IDS] = "ids.safetensors",
    [DUMP_WORKERS] = "workers.safetensors",
};

manifest manifest_start(invocation *call, const char *folder)
{
    manifest m = {folder, invocation_own(call, path_in(folder, "manifest.json"), free)};
    for (int i = 0; i < DUMP_FILE_COUNT; i++)
        m.files[i].path = invocation_own(call, path_in(folder, file_names[i]), free);
    return m;
}

void manifest_report(const invocation *call, const manifest *m, const char *verb,
                     const char *preposition, uint64_t bytes)
{
    if (call->json) {
        json_t *report = json_of_transfer(m->job, m->folder, m->key_count, bytes);
        json_object_set_new(report, "checkpoint", must(json_pack("s?", m->checkpoint)));
        json_print(report);
        return;
    }
    say(stdout, TONE_PLAIN, "%s %s (%s) of job '%s' %s %s%s%s", verb,
        spell_count(m->key_count, "key").text, text_size(bytes).text, m->job, preposition,
        m->folder, m->checkpoint ? ", as of checkpoint " : "", m->checkpoint ? m->checkpoint : "");
}

/* ---- Writing ---- */

static json_t *to_json(const manifest *m)
{
    json_t *files = must(json_object()), *keys = must(json_object());
    for (int i = 0; i < DUMP_FILE_COUNT; i++)
        if (m->files[i].present)
            json_object_set_new(files, file_names[i],
                                must(json_pack("{s:s}", "sha256", m->files[i].sha256)));
    for (const dumped_key *k = m->keys; k < m->keys + m->key_count; k++)
        json_object_set_new(
            keys, k->name,
            must(json_pack("{s:b, s:s, s:s, s:o, s:o}", "table", k->is_table, "options", k->options,
                           "configured", k->configured, "version", json_of_count(k->version),
                           "steps", json_of_count(k->steps))));
    return must(json_pack("{s:s, s:i, s:s, s:s, s:s?, s:o, s:o}", "format", FORMAT,
                          "format_version", FORMAT_VERSION, "gradkv_version", GKV_VERSION, "job",
                          m->job, "checkpoint", m->checkpoint, "files", files, "keys", keys));
}

gkv_status manifest_write(const manifest *m, fault *err)
{
    json_t *root = to_json(m);
    char *text = must(json_dumps(root, JSON_INDENT(2)));
    json_decref(root);
    size_t len = strlen(text);
    text[len++] = '\n';
    gkv_status status = draft_write_file(m->path, text, len, err);
    free(text);
    return status;
}

/* ---- Reading ---- */

#define UNPACK(value, err, ...)                                                                    \
    do {                                                                                           \
        json_error_t why;                                                                          \
        if (json_unpack_ex(value, &why, 0, __VA_ARGS__) != 0)                                      \
            return fault_set(err, GKV_E_DATA, "%s", why.text);                                     \
    } while (0)

static gkv_status read_key(json_t *entry, dumped_key *k, fault *err)
{
    int is_table;
    int64_t version, steps;
    UNPACK(entry, err, "{s:b, s:s, s:s}", "table", &is_table, "options", &k->options, "configured",
           &k->configured);
    TRY(json_read_count(entry, "version", MAX_COUNT, &version, err));
    TRY(json_read_count(entry, "steps", MAX_COUNT, &steps, err));
    k->is_table = is_table;
    k->version = (uint64_t)version;
    k->steps = (uint64_t)steps;
    return GKV_OK;
}

static gkv_status read_file(const char *name, json_t *entry, manifest *m, fault *err)
{
    for (int i = 0; i < DUMP_FILE_COUNT; i++) {
        if (strcmp(name, file_names[i]) == 0) {
            m->files[i].present = true;
            UNPACK(entry, err, "{s?s}", "sha256", &m->files[i].sha256);
            return GKV_OK;
        }
    }
    return fault_set(err, GKV_E_DATA, "a dump has no such file");
}

static gkv_status check_format(const json_t *root, fault *err)
{
    const char *format = json_string_value(json_object_get(root, "format"));
    int64_t version;
    if (!format || strcmp(format, FORMAT) != 0)
        return fault_set(err, GKV_E_DATA, "this is not the manifest of a dump of gradkv's");
    TRY(json_read_count(root, "format_version", INT32_MAX, &version, err));
    if (version != FORMAT_VERSION)
        return fault_set(err, GKV_E_UNSUPPORTED,
                         "it has format version %" PRId64 ", and gradkv %s reads version %d",
                         version, GKV_VERSION, FORMAT_VERSION);
    return GKV_OK;
}

static gkv_status from_json(invocation *call, json_t *root, manifest *m, fault *err)
{
    json_t *checkpoint, *files, *keys, *entry;
    const char *name;
    TRY(check_format(root, err));
    UNPACK(root, err, "{s:s, s:o, s:o, s:o}", "job", &m->job, "checkpoint", &checkpoint, "files",
           &files, "keys", &keys);
    m->checkpoint = json_string_value(checkpoint);
    if (!json_is_object(files) || !json_is_object(keys))
        return fault_set(err, GKV_E_DATA, "files and keys must be objects");
    json_object_foreach(files, name, entry)
    {
        if (read_file(name, entry, m, err) != GKV_OK)
            return fault_prefix(err, "file '%s'", name);
    }
    m->keys = invocation_own(call, NEW(dumped_key, json_object_size(keys)), free);
    json_object_foreach(keys, name, entry)
    {
        dumped_key *k = &m->keys[m->key_count++];
        k->name = name;
        if (read_key(entry, k, err) != GKV_OK)
            return fault_prefix(err, "key '%s'", name);
    }
    return GKV_OK;
}

gkv_status manifest_read(invocation *call, manifest *m, fault *err)
{
    struct stat info;
    if (stat(m->folder, &info) != 0)
        return fault_errno(err, "cannot open %s", m->folder);
    if (!S_ISDIR(info.st_mode))
        return fault_set(err, GKV_E_DATA,
                         "%s is a file, and a dump is a folder: 'gradkv import' reads tensor files",
                         m->folder);
    if (stat(m->path, &info) != 0)
        return errno != ENOENT ? fault_errno(err, "cannot open %s", m->path)
                               : fault_set(err, GKV_E_NOT_FOUND,
                                           "%s has no manifest.json, so it is not a dump, or one "
                                           "that was not finished",
                                           m->folder);
    if (!S_ISREG(info.st_mode) || (uint64_t)info.st_size > MAX_MANIFEST_BYTES)
        return fault_set(err, GKV_E_DATA, "%s must be a regular file of up to 1 GiB", m->path);
    json_t *root;
    TRY(json_file_read(m->path, &root, err));
    invocation_own_json(call, root);
    return from_json(call, root, m, err) == GKV_OK ? GKV_OK : fault_prefix(err, "%s", m->path);
}

/* ---- Checksums ---- */

typedef struct checksum {
    char text[2 * EVP_MAX_MD_SIZE + 1];
} checksum;

static gkv_status sum_file(const char *path, progress *bar, checksum *out, fault *err)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return fault_errno(err, "cannot open %s", path);
    EVP_MD_CTX *sum = must(EVP_MD_CTX_new());
    bool summed = EVP_DigestInit(sum, EVP_sha256());
    uint8_t piece[64 * KIB];
    unsigned len = 0;
    while (!feof(file) && !ferror(file)) {
        size_t got = fread(piece, 1, sizeof piece, file);
        summed = summed && EVP_DigestUpdate(sum, piece, got);
        progress_add(bar, got);
    }
    gkv_status status = ferror(file) ? fault_errno(err, "cannot read %s", path) : GKV_OK;
    if (!summed || !EVP_DigestFinal(sum, piece, &len))
        status = fault_set(err, GKV_E_SYSTEM, "OpenSSL cannot compute SHA-256");
    *out = (checksum){""};
    for (unsigned i = 0; i < len; i++)
        text_append(out->text, sizeof out->text, "%02x", piece[i]);
    EVP_MD_CTX_free(sum);
    fclose(file);
    return status;
}

gkv_status manifest_sum_files(invocation *call, manifest *m, uint64_t about_bytes, fault *err)
{
    progress bar = progress_start("checksums", about_bytes);
    gkv_status status = GKV_OK;
    for (dumped_file *f = m->files; status == GKV_OK && f < m->files + DUMP_FILE_COUNT; f++) {
        checksum *sum = invocation_own(call, NEW(checksum, 1), free);
        f->sha256 = sum->text;
        status = f->present ? sum_file(f->path, &bar, sum, err) : GKV_OK;
    }
    progress_end(&bar);
    return status;
}

gkv_status manifest_check_files(const manifest *m, uint64_t about_bytes, fault *err)
{
    progress bar = progress_start("checking", about_bytes);
    gkv_status status = GKV_OK;
    for (const dumped_file *f = m->files; status == GKV_OK && f < m->files + DUMP_FILE_COUNT; f++) {
        checksum sum;
        if (f->sha256 && (status = sum_file(f->path, &bar, &sum, err)) == GKV_OK &&
            strcasecmp(sum.text, f->sha256) != 0)
            status = fault_set(err, GKV_E_DATA,
                               "%s is damaged: its SHA-256 is not the manifest's (if you changed "
                               "the file yourself, remove its sha256 there)",
                               f->path);
    }
    progress_end(&bar);
    return status;
}
