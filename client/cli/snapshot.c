#include "client/cli/snapshot.h"

#include "client/cli/must.h"
#include "client/cli/transfer.h"

#include <string.h>

typedef struct half_name {
    char text[TENSOR_MAX_NAME_BYTES + 1];
} half_name;

static half_name name_half(const gkv_key_info *table, const char *suffix)
{
    half_name out;
    snprintf(out.text, sizeof out.text, "%s%s", table->name, suffix);
    return out;
}

static gkv_status check_free(const key_list *keys, const gkv_key_info *table, const char *suffix,
                             fault *err)
{
    const gkv_key_info *rival = key_list_find(keys, name_half(table, suffix).text);
    if (!rival || rival->is_table)
        return GKV_OK;
    return fault_set(err, GKV_E_UNSUPPORTED,
                     "table '%s' needs the name of key '%s': leave one of them out, with a pattern",
                     table->name, rival->name);
}

static int by_name(const void *a, const void *b)
{
    return strcmp(((const tensor *)a)->name, ((const tensor *)b)->name);
}

static void list_tensors(snapshot *s, const key_list *keys)
{
    s->tensors = NEW(tensor, keys->count + s->table_count);
    for (size_t i = 0; i < keys->count; i++)
        if (!keys->at[i]->is_table)
            s->tensors[s->count++] = tensor_like(keys->at[i]);
    for (const row_set *r = s->tables; r < s->tables + s->table_count; r++) {
        s->tensors[s->count++] = tensor_of(name_half(r->table, TABLE_IDS).text,
                                           element_from_numpy("u8"), &(shape){1, {r->count}});
        s->tensors[s->count++] = row_set_tensor(r, name_half(r->table, TABLE_ROWS).text);
    }
    qsort(s->tensors, s->count, sizeof *s->tensors, by_name);
    for (size_t i = 0; i < s->count; i++)
        s->bytes += s->tensors[i].stored_bytes;
}

gkv_status snapshot_plan(invocation *call, gkv *kv, const key_list *keys, snapshot *out, fault *err)
{
    *out = (snapshot){kv, invocation_own(call, NEW(row_set, keys->count), free)};
    for (size_t i = 0; i < keys->count; i++) {
        const gkv_key_info *key = keys->at[i];
        if (!key->is_table)
            continue;
        TRY(check_free(keys, key, TABLE_IDS, err));
        TRY(check_free(keys, key, TABLE_ROWS, err));
        TRY(row_set_scan(call, kv, key, SIZE_MAX, &out->tables[out->table_count++], err));
    }
    list_tensors(out, keys);
    return GKV_OK;
}

static const tensor *find_half(const snapshot *s, const row_set *rows, const char *suffix)
{
    half_name name = name_half(rows->table, suffix);
    return bsearch(&(tensor){.name = name.text}, s->tensors, s->count, sizeof(tensor), by_name);
}

static gkv_status fill_dense(const snapshot *s, bool allow_torn, const char *label, fault *err)
{
    span *spans = NEW(span, s->count);
    for (size_t i = 0; i < s->count; i++)
        spans[i] = (span){&s->tensors[i], 0, s->tensors[i].len};
    for (const row_set *r = s->tables; r < s->tables + s->table_count; r++) {
        spans[find_half(s, r, TABLE_IDS) - s->tensors].tensor = NULL;
        spans[find_half(s, r, TABLE_ROWS) - s->tensors].tensor = NULL;
    }
    size_t count = 0;
    for (size_t i = 0; i < s->count; i++)
        if (spans[i].tensor)
            spans[count++] = spans[i];
    gkv_status status = transfer_pull(s->kv, spans, count, allow_torn, label, err);
    free(spans);
    return status;
}

/* The dense keys go in one batch, and no table may change from before that until after it. */
gkv_status snapshot_fill(const snapshot *s, bool allow_torn, const char *label, fault *err)
{
    TRY(fill_dense(s, allow_torn, label, err));
    for (row_set *r = s->tables; r < s->tables + s->table_count; r++) {
        const tensor *ids = find_half(s, r, TABLE_IDS);
        if (disk_write(ids->data, r->ids, ids->stored_bytes, err) != GKV_OK)
            return fault_prefix(err, "%s", label);
        TRY(row_set_read(r, s->kv, find_half(s, r, TABLE_ROWS)->data, allow_torn, label, err));
        if (!allow_torn)
            TRY(row_set_check_whole(r, s->kv, err));
    }
    return GKV_OK;
}
