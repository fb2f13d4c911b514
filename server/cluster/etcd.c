/* The gateway writes bytes as base64 and 64-bit numbers as strings, and leaves out whatever is
 * empty, zero or false. */
#include "server/cluster/etcd.h"

#include "base/text.h"
#include "server/cluster/etcd_gateway.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>

#define PREFIX_BYTES (sizeof "/gradkv//" + ETCD_MAX_CLUSTER_BYTES)
#define KEY_BYTES (PREFIX_BYTES + GKV_MAX_JOB_BYTES)
#define BASE64_BYTES(len) (((len) + 2) / 3 * 4)
#define ENTRY_JSON_BYTES (BASE64_BYTES(KEY_BYTES) + BASE64_BYTES(ETCD_MAX_VALUE_BYTES) + 256)

static const etcd_method range_method = {.path = "/v3/kv/range",
                                         .repeatable = true,
                                         .max_reply_bytes = ETCD_MAX_JOBS * ENTRY_JSON_BYTES};
static const etcd_method txn_method = {.path = "/v3/kv/txn", .max_reply_bytes = 64 * KIB};

typedef struct etcd {
    etcd_gateway *gateway;
    char prefix[PREFIX_BYTES];
} etcd;

typedef struct entry {
    char *key, *value; /* each is followed by a NUL */
    size_t key_bytes, value_bytes;
    uint64_t revision;
} entry;

static bool is_job_name(const char *name)
{
    return strlen(name) <= GKV_MAX_JOB_BYTES && text_is_utf8(name);
}

static json_t *encode(const void *data, size_t len)
{
    unsigned char *text = malloc(BASE64_BYTES(len) + 1);
    if (!text)
        return NULL;
    EVP_EncodeBlock(text, data, (int)len);
    json_t *json = json_string((const char *)text);
    free(text);
    return json;
}

static gkv_status malformed(const char *field, fault *err)
{
    return fault_set(err, GKV_E_PROTOCOL, "etcd's list of jobs has a malformed '%s'", field);
}

/* The caller frees `*out`, even after a failure. */
static gkv_status decode(const json_t *kv, const char *field, char **out, size_t *len, fault *err)
{
    const json_t *json = json_object_get(kv, field);
    const char *text = json ? json_string_value(json) : "";
    size_t text_len = json_string_length(json);
    if (!text)
        return malformed(field, err);
    *out = malloc(text_len / 4 * 3 + 1);
    if (!*out)
        return fault_no_memory(err);
    int padded = EVP_DecodeBlock((unsigned char *)*out, (const unsigned char *)text, (int)text_len);
    if (padded < 0 || (size_t)padded / 3 * 4 != text_len)
        return malformed(field, err);
    *len = padded ? (size_t)padded - (text[text_len - 1] == '=') - (text[text_len - 2] == '=') : 0;
    (*out)[*len] = '\0';
    return GKV_OK;
}

static gkv_status parse_entry(const etcd *e, const json_t *kv, entry *out, fault *err)
{
    TRY(decode(kv, "key", &out->key, &out->key_bytes, err));
    TRY(decode(kv, "value", &out->value, &out->value_bytes, err));
    if (strncmp(out->key, e->prefix, strlen(e->prefix)) != 0)
        return malformed("key", err);
    const char *digits = json_string_value(json_object_get(kv, "mod_revision"));
    if (digits && digits[strspn(digits, "0123456789")] == '\0')
        out->revision = strtoull(digits, NULL, 10);
    return out->revision > 0 && out->revision <= INT64_MAX ? GKV_OK
                                                           : malformed("mod_revision", err);
}

/* A key that no swap can have written is no job's, and must not stop the cluster. */
static void visit_entry(const etcd *e, const entry *n, registry_visitor *visit, void *arg)
{
    const char *job = n->key + strlen(e->prefix);
    if (strlen(n->key) == n->key_bytes && is_job_name(job))
        visit(arg, job, (reader){(const uint8_t *)n->value, n->value_bytes}, n->revision);
}

static gkv_status visit_range(const etcd *e, const json_t *answer, registry_visitor *visit,
                              void *arg, fault *err)
{
    const json_t *kvs = json_object_get(answer, "kvs");
    size_t count = json_array_size(kvs);
    if (kvs && !json_is_array(kvs))
        return malformed("kvs", err);
    if (count > ETCD_MAX_JOBS || json_is_true(json_object_get(answer, "more")))
        return fault_set(err, GKV_E_MEMORY,
                         "etcd has more than %d keys under %s: delete those of jobs that are gone",
                         ETCD_MAX_JOBS, e->prefix);
    entry *entries = calloc(count + 1, sizeof *entries);
    if (!entries)
        return fault_no_memory(err);

    gkv_status status = GKV_OK;
    for (size_t i = 0; i < count && status == GKV_OK; i++)
        status = parse_entry(e, json_array_get(kvs, i), &entries[i], err);
    for (size_t i = 0; i < count; i++) {
        if (status == GKV_OK)
            visit_entry(e, &entries[i], visit, arg);
        free(entries[i].key);
        free(entries[i].value);
    }
    free(entries);
    return status;
}

static gkv_status etcd_read(void *self, registry_visitor *visit, void *arg, fault *err)
{
    etcd *e = self;
    size_t len = strlen(e->prefix);
    char end[PREFIX_BYTES]; /* the first key that lacks the prefix */
    memcpy(end, e->prefix, sizeof end);
    end[len - 1]++;

    /* A range is linearizable unless it asks to be "serializable". */
    json_t *answer, *request = json_pack("{s:o, s:o, s:i}", "key", encode(e->prefix, len),
                                         "range_end", encode(end, len), "limit", ETCD_MAX_JOBS);
    TRY(etcd_gateway_call(e->gateway, &range_method, request, &answer, err));
    gkv_status status = visit_range(e, answer, visit, arg, err);
    json_decref(answer);
    return status;
}

/* etcd compares an absent key as one of revision 0. */
static json_t *swap_request(const char *key, uint64_t revision, reader value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, revision);
    json_t *compare = json_pack("{s:o, s:s, s:s, s:s}", "key", encode(key, strlen(key)), "target",
                                "MOD", "result", "EQUAL", "mod_revision", digits);
    json_t *put = json_pack("{s:o, s:o}", "key", encode(key, strlen(key)), "value",
                            encode(value.data, value.len));
    return json_pack("{s:[o], s:[{s:o}]}", "compare", compare, "success", "request_put", put);
}

static gkv_status etcd_swap(void *self, const char *job, uint64_t revision, reader value,
                            fault *err)
{
    etcd *e = self;
    if (!is_job_name(job))
        return fault_set(err, GKV_E_INVALID, "a job's name must be UTF-8 of at most %d bytes",
                         GKV_MAX_JOB_BYTES);
    if (value.len > ETCD_MAX_VALUE_BYTES)
        return fault_set(err, GKV_E_INVALID, "job '%s': %zu bytes are over the %s allowed in etcd",
                         job, value.len, text_size(ETCD_MAX_VALUE_BYTES).text);
    char key[KEY_BYTES];
    snprintf(key, sizeof key, "%s%s", e->prefix, job);

    json_t *answer;
    TRY(etcd_gateway_call(e->gateway, &txn_method, swap_request(key, revision, value), &answer,
                          err));
    bool swapped = json_is_true(json_object_get(answer, "succeeded"));
    json_decref(answer);
    if (!swapped)
        return fault_set(err, GKV_E_BUSY, "job '%s' is not at revision %" PRIu64 " in etcd", job,
                         revision);
    return GKV_OK;
}

gkv_status etcd_new(registry *out, const etcd_config *config, fault *err)
{
    *out = (registry){0};
    /* With a '/', job "c" of cluster "a/b" would be job "b/c" of cluster "a". */
    const char *cluster = config->cluster ? config->cluster : "";
    if (!*cluster || strlen(cluster) > ETCD_MAX_CLUSTER_BYTES || strchr(cluster, '/') ||
        !text_is_utf8(cluster))
        return fault_set(
            err, GKV_E_INVALID,
            "'%.300s' cannot name a cluster: write 1 to %d bytes of UTF-8 without a '/'", cluster,
            ETCD_MAX_CLUSTER_BYTES);
    etcd *e = calloc(1, sizeof *e);
    if (!e)
        return fault_no_memory(err);
    snprintf(e->prefix, sizeof e->prefix, "/gradkv/%s/", cluster);
    gkv_status status = etcd_gateway_new(&e->gateway, config, err);
    if (status == GKV_OK)
        *out = (registry){.read = etcd_read, .swap = etcd_swap, .self = e};
    else
        free(e);
    return status;
}

void etcd_free(registry *r)
{
    etcd *e = r->self;
    if (e)
        etcd_gateway_free(e->gateway);
    free(e);
    *r = (registry){0};
}
