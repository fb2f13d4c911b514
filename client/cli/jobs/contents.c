#include "client/cli/jobs/contents.h"

#include "base/text.h"
#include "client/cli/support/must.h"

#include <fnmatch.h>
#include <string.h>

gkv_status observer_list_keys(invocation *call, gkv *kv, const char *glob, key_list *keys,
                              fault *err)
{
    /* A key's own name, such as "w[0]", beats the pattern that it looks like. */
    gkv_list *list;
    *keys = (key_list){invocation_own(call, NEW(const gkv_key_info *, 0), free)};
    if (!glob || gkv_stat(kv, glob, false, &list) != GKV_OK) {
        const gkv_job_info *job;
        gkv_status status = library(gkv_keys(kv, glob, &list), err);
        if (status == GKV_E_NOT_FOUND)
            TRY(observer_describe_job(call, kv, &job, err));
        if (status == GKV_E_NOT_FOUND && job_is_keyless(job))
            return GKV_OK;
        TRY(status);
    }
    invocation_own_list(call, list);
    keys->count = gkv_list_count(list);
    keys->at = invocation_own(call, NEW(const gkv_key_info *, keys->count), free);
    for (size_t i = 0; i < keys->count; i++) {
        keys->at[i] = gkv_list_key(list, i);
        keys->bytes += keys->at[i]->bytes;
    }
    return GKV_OK;
}

static int compare_name(const void *name, const void *key)
{
    return strcmp(name, (*(const gkv_key_info *const *)key)->name);
}

const gkv_key_info *key_list_find(const key_list *keys, const char *name)
{
    const gkv_key_info **found = bsearch(name, keys->at, keys->count, sizeof(void *), compare_name);
    return found ? *found : NULL;
}

gkv_status observer_list_publications(invocation *call, gkv *kv, const char *glob,
                                      publication_list *out, fault *err)
{
    gkv_list *all;
    *out = (publication_list){0};
    gkv_status status = gkv_publications(kv, &all);
    if (status == GKV_E_UNSUPPORTED || status == GKV_E_NOT_FOUND)
        return GKV_OK;
    TRY(library(status, err));
    invocation_own_list(call, all);
    out->at = invocation_own(call, NEW(const gkv_publication_info *, gkv_list_count(all)), free);
    const gkv_publication_info *p;
    for (size_t i = 0; (p = gkv_list_publication(all, i)); i++) {
        if (glob && strcmp(glob, p->name) == 0) {
            out->at[0] = p;
            out->count = 1;
            break;
        }
        if (!glob || fnmatch(glob, p->name, 0) == 0)
            out->at[out->count++] = p;
    }
    return GKV_OK;
}

const gkv_publication_info *publication_list_find(const publication_list *list, const char *name)
{
    for (size_t i = 0; i < list->count; i++)
        if (strcmp(list->at[i]->name, name) == 0)
            return list->at[i];
    return NULL;
}

gkv_status observer_describe_key(invocation *call, gkv *kv, const char *name, bool summarize,
                                 const gkv_key_info **key, fault *err)
{
    gkv_list *list;
    gkv_status status = library(gkv_stat(kv, name, summarize, &list), err);
    if (status == GKV_OK)
        *key = gkv_list_key(invocation_own_list(call, list), 0);
    if (status != GKV_E_NOT_FOUND)
        return status;

    key_list keys;
    TRY(observer_list_keys(call, kv, NULL, &keys, err));
    publication_list all;
    if (observer_list_publications(call, kv, NULL, &all, err) == GKV_OK &&
        publication_list_find(&all, name))
        return fault_set(err, status,
                         "job '%s' has no key '%s', but a publication: 'gradkv follow' reads it, "
                         "and 'gradkv unpublish' removes it",
                         gkv_job(kv), name);
    const char *nearest = NULL;
    size_t least = min_u64(strlen(name) / 3 + 1, 4);
    for (size_t i = 0; i < keys.count; i++) {
        size_t distance = text_distance(name, keys.at[i]->name);
        if (distance > 0 && distance < least) {
            least = distance;
            nearest = keys.at[i]->name;
        }
    }
    if (nearest)
        return fault_set(err, status, "job '%s' has no key '%s': did you mean '%s'?", gkv_job(kv),
                         name, nearest);
    return fault_set(err, status, "job '%s' has no key '%s'", gkv_job(kv), name);
}
