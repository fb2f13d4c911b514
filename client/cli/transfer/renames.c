#include "client/cli/transfer/renames.h"

#include "client/cli/support/must.h"

#include <fnmatch.h>
#include <jansson.h>
#include <string.h>

static bool is_list(const gkv_key_info *key)
{
    return strncmp(key->name, RENAMES_PREFIX, strlen(RENAMES_PREFIX)) == 0;
}

static bool is_sound(json_t *list)
{
    const char *key;
    json_t *how;
    json_object_foreach(list, key, how)
    {
        const json_t *names = json_object_get(how, "names");
        for (size_t i = 0; i < json_array_size(names); i++) {
            size_t len = json_string_length(json_array_get(names, i));
            if (len == 0 || len > GKV_MAX_KEY_BYTES)
                return false;
        }
        if (!json_is_array(names))
            return false;
    }
    return json_is_object(list);
}

static gkv_status read_list(gkv *kv, const gkv_key_info *key, json_t *all, fault *err)
{
    char *text = NEW(char, key->bytes);
    gkv_status status =
        library(gkv_pull(kv, key->name, gkv_tensor_of(key->dtype, text, key->len)), err);
    json_t *list = status == GKV_OK ? json_loadb(text, key->bytes, 0, NULL) : NULL;
    free(text);
    if (status == GKV_OK && !(is_sound(list) && json_object_update(all, list) == 0))
        status = fault_set(err, GKV_E_DATA,
                           "key '%s' is not a list of names, as gradkv.torch writes there: remove "
                           "it with 'gradkv rm'",
                           key->name);
    json_decref(list);
    return status;
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const named_key *)a)->name, ((const named_key *)b)->name);
}

const named_key *named_keys_find(const named_keys *keys, const char *name)
{
    return bsearch(&(named_key){name}, keys->at, keys->count, sizeof *keys->at, by_name);
}

static void add_names(named_keys *out, const gkv_key_info *key, const json_t *how)
{
    const json_t *names = json_object_get(how, "names");
    bool is_complex = json_is_true(json_object_get(how, "complex")) &&
                      key->dtype == GKV_DTYPE_F32 && key->ndim && key->shape[key->ndim - 1] == 2;
    if (!how && !is_list(key))
        out->at[out->count++] = (named_key){key->name, key};
    for (size_t i = 0; i < json_array_size(names); i++)
        out->at[out->count++] =
            (named_key){json_string_value(json_array_get(names, i)), key, is_complex};
}

static gkv_status apply(invocation *call, const key_list *keys, const json_t *renames,
                        named_keys *out, fault *err)
{
    size_t most = keys->count;
    for (size_t i = 0; i < keys->count; i++)
        most +=
            json_array_size(json_object_get(json_object_get(renames, keys->at[i]->name), "names"));
    *out = (named_keys){invocation_own(call, NEW(named_key, most), free)};
    for (size_t i = 0; i < keys->count; i++) {
        const gkv_key_info *key = keys->at[i];
        add_names(out, key, key->is_table ? NULL : json_object_get(renames, key->name));
    }
    qsort(out->at, out->count, sizeof *out->at, by_name);
    for (const named_key *n = out->at + 1; n < out->at + out->count; n++)
        if (by_name(n - 1, n) == 0)
            return fault_set(err, GKV_E_DATA,
                             "keys '%s' and '%s' both stand for '%s': remove the one that the "
                             "model does not use, with 'gradkv rm'",
                             n[-1].key->name, n->key->name, n->name);
    return GKV_OK;
}

/* As with keys, a name such as "w[0]" beats the pattern that it looks like. */
static void keep_matches(named_keys *keys, const char *glob)
{
    bool is_name = named_keys_find(keys, glob);
    size_t kept = 0;
    for (const named_key *n = keys->at; n < keys->at + keys->count; n++)
        if ((is_name ? strcmp(glob, n->name) : fnmatch(glob, n->name, 0)) == 0)
            keys->at[kept++] = *n;
    keys->count = kept;
}

gkv_status renames_list(invocation *call, gkv *kv, const char *glob, named_keys *out, fault *err)
{
    key_list lists, keys;
    json_t *renames = invocation_own_json(call, must(json_object()));
    TRY(observer_list_keys(call, kv, RENAMES_PREFIX "*", &lists, err));
    for (size_t i = 0; i < lists.count; i++)
        TRY(read_list(kv, lists.at[i], renames, err));
    TRY(observer_list_keys(call, kv, lists.count ? NULL : glob, &keys, err));
    TRY(apply(call, &keys, renames, out, err));
    if (lists.count && glob)
        keep_matches(out, glob);
    return GKV_OK;
}
