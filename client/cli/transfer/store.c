#include "client/cli/transfer/store.h"

#include "client/cli/output/spell.h"
#include "client/cli/output/terminal.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/transfer.h"

#include <string.h>

#define MOST_NOTICES 20

static gkv_status check_name(const tensor_file *file, const char *name, fault *err)
{
    if (*name && strlen(name) <= GKV_MAX_KEY_BYTES && text_is_utf8(name))
        return GKV_OK;
    return fault_set(err, GKV_E_UNSUPPORTED,
                     "%s: '%.100s' cannot name a key, which takes 1 to %d bytes of UTF-8: 'gradkv "
                     "put' stores a tensor under another name",
                     file->path, name, GKV_MAX_KEY_BYTES);
}

static gkv_status check_fit(gkv *kv, const tensor_file *file, const tensor *t,
                            const gkv_key_info *key, fault *err)
{
    if (key->is_table)
        return fault_set(err, GKV_E_MISMATCH,
                         "key '%s' is a table in job '%s', but a dense tensor in %s: remove it "
                         "first, with 'gradkv rm'",
                         key->name, gkv_job(kv), file->path);
    shape dims = shape_of_key(key);
    if (key->dtype == t->dtype && shape_equal(&dims, &t->shape))
        return GKV_OK;
    return fault_set(err, GKV_E_MISMATCH,
                     "key '%s' is %s in job '%s', but %s in %s: remove it first, with 'gradkv rm'",
                     key->name, spell_type(key->dtype, &dims).text, gkv_job(kv),
                     spell_type(t->dtype, &t->shape).text, file->path);
}

static gkv_status check_job(invocation *call, gkv *kv, const tensor_list *tensors,
                            const char *const *names, bool force, fault *err)
{
    TRY(library(gkv_check_writable(kv), err));
    const gkv_job_info *job;
    gkv_status status = observer_describe_job(call, kv, &job, err);
    if (status == GKV_E_NOT_FOUND || (status == GKV_OK && job->keys == 0))
        return GKV_OK; /* the first write creates it */
    TRY(status);
    TRY(job_check_idle(job, err));

    key_list keys;
    TRY(observer_list_keys(call, kv, NULL, &keys, err));
    const char *example = NULL;
    size_t overwritten = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const gkv_key_info *key = key_list_find(&keys, names[i]);
        if (!key)
            continue;
        TRY(check_fit(kv, tensors->file, tensors->at[i], key, err));
        if (overwritten++ == 0)
            example = key->name;
    }
    if (overwritten > 1)
        return confirm(force, err, "overwrite '%s' and %s in job '%s'", example,
                       spell_count(overwritten - 1, "more key").text, job->name);
    return example ? confirm(force, err, "overwrite '%s' in job '%s'", example, job->name) : GKV_OK;
}

static void report_conversions(const tensor_list *tensors)
{
    size_t converted = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        const tensor *t = tensors->at[i];
        if (t->type == element_from_dtype(t->dtype) || ++converted > MOST_NOTICES)
            continue;
        if (t->type->is_complex)
            notice("'%s' is %s: stored without loss as %s, the last dimension being real and "
                   "imaginary",
                   t->name, t->type_name, spell_type(t->dtype, &t->shape).text);
        else if (t->holds_ids)
            notice(
                "'%s' is u64: stored as i64 with the same bits, so ids from 2^63 up are negative",
                t->name);
        else
            notice("'%s' is %s: widened without loss to %s", t->name, t->type_name,
                   gkv_dtype_name(t->dtype));
    }
    if (converted > MOST_NOTICES)
        notice("%s widened without loss too",
               spell_count(converted - MOST_NOTICES, "more tensor").text);
}

gkv_status store_tensors(invocation *call, const tensor_list *tensors, const char *const *names,
                         bool force, fault *err)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < tensors->count; i++) {
        TRY(tensor_check_type(tensors->file, tensors->at[i], err));
        TRY(check_name(tensors->file, names[i], err));
        bytes += tensors->at[i]->len * gkv_dtype_size(tensors->at[i]->dtype);
    }
    gkv *kv;
    TRY(observe_job(call, &kv, err));
    TRY(check_job(call, kv, tensors, names, force, err));
    TRY(tensor_list_load(tensors, err));
    TRY(transfer_set(kv, tensors, names, err));

    report_conversions(tensors);
    if (call->json)
        json_print(json_of_transfer(gkv_job(kv), tensors->file->path, tensors->count, bytes));
    else
        say(stdout, TONE_PLAIN, "stored %s (%s) in job '%s'",
            spell_count(tensors->count, "key").text, text_size(bytes).text, gkv_job(kv));
    return GKV_OK;
}
