#include "client/cli/transfer/snapshot.h"

#include "client/cli/support/must.h"
#include "client/cli/support/shape.h"
#include "client/cli/transfer/transfer.h"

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

static gkv_status check_free(const named_keys *keys, const gkv_key_info *table, const char *suffix,
                             fault *err)
{
    const named_key *rival = named_keys_find(keys, name_half(table, suffix).text);
    if (!rival || rival->key->is_table)
        return GKV_OK;
    return fault_set(err, GKV_E_UNSUPPORTED,
                     "table '%s' needs the name of key '%s': leave one of them out, with a pattern",
                     table->name, rival->name);
}

static tensor tensor_for(const named_key *n)
{
    shape dims = shape_of(n->key->ndim - n->is_complex, n->key->shape);
    return tensor_of(n->name,
                     n->is_complex ? element_from_numpy("c8") : element_from_dtype(n->key->dtype),
                     &dims);
}

static void list_tensors(snapshot *s)
{
    s->tensors = NEW(tensor, s->keys.count + 3 * s->table_count);
    for (const named_key *n = s->keys.at; n < s->keys.at + s->keys.count; n++)
        if (!n->key->is_table)
            s->tensors[s->count++] = tensor_for(n);
    for (const row_set *r = s->tables; r < s->tables + s->table_count; r++) {
        s->tensors[s->count++] = tensor_of(name_half(r->table, TABLE_IDS).text,
                                           element_from_numpy("u8"), &(shape){1, {r->count}});
        s->tensors[s->count++] = row_set_tensor(r, name_half(r->table, TABLE_ROWS).text);
        if (!r->changes)
            continue;
        s->tensors[s->count++] =
            tensor_of(name_half(r->table, TABLE_DELETED).text, element_from_numpy("u8"),
                      &(shape){1, {r->changes->deleted_count}});
        s->tensors[s->count++] = tensor_of(name_half(r->table, TABLE_COMPLETE).text,
                                           element_from_numpy("b1"), &(shape){0});
    }
    qsort(s->tensors, s->count, sizeof *s->tensors, tensor_by_name);
    for (size_t i = 0; i < s->count; i++)
        s->bytes += s->tensors[i].stored_bytes;
}

static gkv_status check_one_table(const named_keys *keys, fault *err)
{
    size_t count = 0;
    for (size_t i = 0; i < keys->count; i++)
        count += keys->at[i].key->is_table;
    if (count == 1 || keys->count == 0)
        return GKV_OK;
    return fault_set(err, GKV_E_INVALID,
                     "--since is for one table, and these keys include %zu: name it after the file",
                     count);
}

static gkv_status plan_table(invocation *call, snapshot *s, const gkv_key_info *table,
                             const char *since, fault *err)
{
    row_set *rows = &s->tables[s->table_count++];
    TRY(check_free(&s->keys, table, TABLE_IDS, err));
    TRY(check_free(&s->keys, table, TABLE_ROWS, err));
    if (!since)
        return row_set_scan(call, s->kv, table, SIZE_MAX, rows, err);
    TRY(check_free(&s->keys, table, TABLE_DELETED, err));
    TRY(check_free(&s->keys, table, TABLE_COMPLETE, err));
    return row_set_changed(call, s->kv, table, since, rows, err);
}

gkv_status snapshot_plan(invocation *call, gkv *kv, const char *glob, const char *since,
                         snapshot *out, fault *err)
{
    *out = (snapshot){kv};
    const named_keys *keys = &out->keys;
    TRY(renames_list(call, kv, glob, &out->keys, err));
    out->tables = invocation_own(call, NEW(row_set, keys->count), free);
    if (since)
        TRY(check_one_table(keys, err));
    for (size_t i = 0; i < keys->count; i++)
        if (keys->at[i].key->is_table)
            TRY(plan_table(call, out, keys->at[i].key, since, err));
    list_tensors(out);
    return GKV_OK;
}

static const tensor *find_tensor(const snapshot *s, const char *name)
{
    return bsearch(&(tensor){.name = (char *)name}, s->tensors, s->count, sizeof(tensor),
                   tensor_by_name);
}

static const tensor *find_half(const snapshot *s, const row_set *rows, const char *suffix)
{
    return find_tensor(s, name_half(rows->table, suffix).text);
}

static int by_key(const void *a, const void *b)
{
    return strcmp(((const span *)a)->key, ((const span *)b)->key);
}

static gkv_status copy_values(const tensor *from, const tensor *to, fault *err)
{
    char chunk[64 * KIB];
    for (uint64_t at = 0; at < to->stored_bytes; at += sizeof chunk) {
        size_t len = min_u64(sizeof chunk, to->stored_bytes - at);
        TRY(disk_read(place_after(from->data, at), chunk, len, err));
        TRY(disk_write(place_after(to->data, at), chunk, len, err));
    }
    return GKV_OK;
}

/* A key with several names is read once, and then copied. */
static gkv_status fill_dense(const snapshot *s, bool allow_torn, const char *label, fault *err)
{
    span *all = NEW(span, s->count), *read = NEW(span, s->count);
    size_t count = 0, read_count = 0;
    for (const named_key *n = s->keys.at; n < s->keys.at + s->keys.count; n++)
        if (!n->key->is_table)
            all[count++] = (span){find_tensor(s, n->name), 0, n->key->len, .key = n->key->name};
    qsort(all, count, sizeof *all, by_key);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || by_key(&all[i - 1], &all[i]) != 0)
            read[read_count++] = all[i];
    gkv_status status = transfer_pull(s->kv, read, read_count, allow_torn, label, err);
    for (size_t i = 1; status == GKV_OK && i < count; i++)
        if (by_key(&all[i - 1], &all[i]) == 0 &&
            copy_values(all[i - 1].tensor, all[i].tensor, err) != GKV_OK)
            status = fault_prefix(err, "%s", label);
    free(all);
    free(read);
    return status;
}

static gkv_status fill_half(const snapshot *s, const row_set *rows, const char *suffix,
                            const void *data, fault *err)
{
    const tensor *t = find_half(s, rows, suffix);
    return disk_write(t->data, data, t->stored_bytes, err);
}

static gkv_status fill_all_but_rows(const snapshot *s, const row_set *r, fault *err)
{
    TRY(fill_half(s, r, TABLE_IDS, r->ids, err));
    if (!r->changes)
        return GKV_OK;
    TRY(fill_half(s, r, TABLE_DELETED, r->changes->deleted, err));
    return fill_half(s, r, TABLE_COMPLETE, &r->changes->complete, err);
}

/* The dense keys go in one batch, and no whole table may change from before that until after it. */
gkv_status snapshot_fill(const snapshot *s, bool allow_torn, const char *label, fault *err)
{
    TRY(fill_dense(s, allow_torn, label, err));
    for (row_set *r = s->tables; r < s->tables + s->table_count; r++) {
        if (fill_all_but_rows(s, r, err) != GKV_OK)
            return fault_prefix(err, "%s", label);
        TRY(row_set_read(r, s->kv, find_half(s, r, TABLE_ROWS)->data, allow_torn, label, err));
        if (!allow_torn && !r->changes)
            TRY(row_set_check_whole(r, s->kv, err));
    }
    return GKV_OK;
}
