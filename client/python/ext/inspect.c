/* The calls that return a gkv_list. Its structs become tuples, in the order of gradkv.info. */
#include "binding.h"

PyObject *build_list(PyObject *(*build)(void *source, size_t index), void *source, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *item = build(source, i);
        if (!item || PyList_SetItem(list, (Py_ssize_t)i, item) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *build_int(void *numbers, size_t index)
{
    return PyLong_FromLong(((const int *)numbers)[index]);
}

PyObject *build_ranks(const int *ranks, size_t count)
{
    return build_list(build_int, (void *)ranks, count);
}

static PyObject *build_u64(void *numbers, size_t index)
{
    return PyLong_FromUnsignedLongLong(((const uint64_t *)numbers)[index]);
}

PyObject *build_shape(const uint64_t *shape, size_t ndim)
{
    return build_list(build_u64, (void *)shape, ndim);
}

static PyObject *build_tensor(void *list, size_t index)
{
    const gkv_tensor *part = gkv_list_tensor(list, index);
    Py_ssize_t len_bytes = (Py_ssize_t)(part->len * gkv_dtype_size(part->dtype));
    return Py_BuildValue("(iN)", part->dtype, PyByteArray_FromStringAndSize(part->data, len_bytes));
}

static PyObject *build_part(void *parts, size_t index)
{
    const gkv_part *part = (const gkv_part *)parts + index;
    return Py_BuildValue("(O&IKK)", TEXT(part->server), part->lane, part->first, part->len);
}

static PyObject *build_summary(const gkv_summary *s)
{
    if (!s)
        Py_RETURN_NONE;
    return Py_BuildValue("(ddddKKKN)", s->min, s->max, s->mean, s->norm, s->zeros, s->nans,
                         s->infinities,
                         build_list(build_u64, (void *)s->histogram, GKV_HISTOGRAM_BINS));
}

static PyObject *build_key(void *list, size_t index)
{
    const gkv_key_info *key = gkv_list_key(list, index);
    return Py_BuildValue(
        "(O&sNKKKO&NNKNO&I)", TEXT(key->name), gkv_dtype_name(key->dtype),
        build_shape(key->shape, key->ndim), key->len, key->bytes, key->version, TEXT(key->options),
        build_list(build_part, (void *)key->parts, key->part_count), build_summary(key->summary),
        key->steps, PyBool_FromLong(key->is_table), TEXT(key->declared_options), key->arrays);
}

static PyObject *build_rank(void *job, size_t index)
{
    const gkv_rank_info *rank = ((const gkv_job_info *)job)->ranks[index];
    return Py_BuildValue("(iO&O&O&LsddiO&)", rank->rank, TEXT(rank->name), TEXT(rank->host),
                         TEXT(rank->address), rank->pid, rank->state, rank->last_push_s,
                         rank->kept_waiting_s, rank->group, TEXT(rank->links));
}

static PyObject *build_wait(void *job, size_t index)
{
    const gkv_wait_info *wait = ((const gkv_job_info *)job)->waits[index];
    return Py_BuildValue("(O&KdNO&)", TEXT(wait->key), wait->round, wait->waiting_s,
                         build_ranks(wait->missing, wait->missing_count), TEXT(wait->text));
}

static PyObject *build_job(void *list, size_t index)
{
    const gkv_job_info *job = gkv_list_job(list, index);
    return Py_BuildValue("(O&sO&NiKKKKKKNNdKO&N)", TEXT(job->name), job->state, TEXT(job->failure),
                         PyBool_FromLong(job->temporary), job->size, job->keys, job->bytes,
                         job->memory_bytes, job->rounds, job->bytes_in, job->bytes_out,
                         build_list(build_rank, (void *)job, job->rank_count),
                         build_list(build_wait, (void *)job, job->wait_count),
                         job->checkpoint_age_s, job->failed_checkpoints,
                         TEXT(job->checkpoint_failure), PyBool_FromLong(job->has_map));
}

static PyObject *build_checkpoint(void *list, size_t index)
{
    const gkv_checkpoint_info *info = gkv_list_checkpoint(list, index);
    return Py_BuildValue("(sO&LKN)", info->id, TEXT(info->problem), info->time_s, info->bytes,
                         PyBool_FromLong(info->damaged));
}

static PyObject *build_follower(void *publication, size_t index)
{
    const gkv_follower_info *info = ((const gkv_publication_info *)publication)->followers[index];
    return Py_BuildValue("(O&O&K)", TEXT(info->name), TEXT(info->address), info->version);
}

static PyObject *build_publication(void *list, size_t index)
{
    const gkv_publication_info *info = gkv_list_publication(list, index);
    return Py_BuildValue("(O&KLKKN)", TEXT(info->name), info->version, info->time_s,
                         info->tensor_count, info->bytes,
                         build_list(build_follower, (void *)info, info->follower_count));
}

/* Ends a call that was to make `list`, and converts and frees that. None if there is no list. */
static PyObject *call_end_with_list(call *c, gkv_status status, gkv_list *list,
                                    PyObject *(*build)(void *list, size_t index))
{
    PyObject *result = NULL;
    if (call_end(c, status))
        result = list ? build_list(build, list, gkv_list_count(list)) : Py_NewRef(Py_None);
    gkv_list_free(list);
    return result;
}

PyObject *connection_gather(connection *conn, PyObject *args)
{
    const char *name;
    PyObject *data, *result = NULL;
    int root, everyone;
    if (!PyArg_ParseTuple(args, "O&Oip", text_from_object, &name, &data, &root, &everyone))
        return NULL;
    loan l = {.views = PyMem_Malloc(sizeof *l.views)};
    if (!l.views)
        return PyErr_NoMemory();
    gkv_tensor tensor;
    call c;
    if (loan_borrow(&l, data, name, true, false, &tensor) && call_begin(&c, conn)) {
        gkv_list *parts = NULL;
        gkv_status status = everyone ? gkv_allgather(conn->kv, name, tensor, &parts)
                                     : gkv_gather(conn->kv, name, tensor, root, &parts);
        result = call_end_with_list(&c, status, parts, build_tensor);
    }
    loan_end(&l, false);
    return result;
}

PyObject *connection_keys(connection *conn, PyObject *args)
{
    const char *glob;
    call c;
    if (!PyArg_ParseTuple(args, "O&", text_from_object, &glob) || !call_begin(&c, conn))
        return NULL;
    gkv_list *keys = NULL;
    gkv_status status = gkv_keys(conn->kv, glob, &keys);
    return call_end_with_list(&c, status, keys, build_key);
}

PyObject *connection_stat(connection *conn, PyObject *args)
{
    const char *key;
    int summarize;
    call c;
    if (!PyArg_ParseTuple(args, "O&p", text_from_object, &key, &summarize) || !call_begin(&c, conn))
        return NULL;
    gkv_list *keys = NULL;
    gkv_status status = gkv_stat(conn->kv, key, summarize, &keys);
    return call_end_with_list(&c, status, keys, build_key);
}

PyObject *connection_jobs(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    if (!call_begin(&c, conn))
        return NULL;
    gkv_list *jobs = NULL;
    gkv_status status = gkv_jobs(conn->kv, &jobs);
    return call_end_with_list(&c, status, jobs, build_job);
}

PyObject *connection_checkpoints(connection *conn, PyObject *verify)
{
    call c;
    if (!call_begin(&c, conn))
        return NULL;
    gkv_list *checkpoints = NULL;
    gkv_status status = gkv_checkpoints(conn->kv, verify == Py_True, &checkpoints);
    return call_end_with_list(&c, status, checkpoints, build_checkpoint);
}

PyObject *connection_publications(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    if (!call_begin(&c, conn))
        return NULL;
    gkv_list *publications = NULL;
    gkv_status status = gkv_publications(conn->kv, &publications);
    return call_end_with_list(&c, status, publications, build_publication);
}

PyObject *connection_restore(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    if (!call_begin_alone(&c, conn))
        return NULL;
    gkv_list *state = NULL;
    gkv_status status = gkv_restore(conn->kv, &state);
    return call_end_with_list(&c, status, state, build_tensor);
}

static PyObject *build_option(void *unused, size_t index)
{
    (void)unused;
    const gkv_option_info *option = gkv_option(index);
    return Py_BuildValue("(sssN)", option->name, option->fallback, option->help,
                         PyBool_FromLong(option->of_key));
}

PyObject *module_options(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    size_t count = 0;
    while (gkv_option(count))
        count++;
    return build_list(build_option, NULL, count);
}
