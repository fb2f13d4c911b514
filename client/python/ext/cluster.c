/* The calls about a job's map. It becomes a tuple, in the order of gradkv.cluster. */
#include "binding.h"

static PyObject *build_server(void *map, size_t index)
{
    const gkv_server_info *s = ((const gkv_map *)map)->servers[index];
    return Py_BuildValue("(O&NNNO&)", TEXT(s->address), PyBool_FromLong(s->leaving),
                         PyBool_FromLong(s->answers), PyBool_FromLong(s->reaches_etcd),
                         TEXT(s->problem));
}

static PyObject *build_slot(void *map, size_t index)
{
    const gkv_slot_info *s = ((const gkv_map *)map)->slots[index];
    return Py_BuildValue("(O&O&O&O&s)", TEXT(s->primary), TEXT(s->backup), TEXT(s->wanted_primary),
                         TEXT(s->wanted_backup), s->state);
}

/* Takes the GIL back, and converts and frees the map. */
static PyObject *end_with_map(PyThreadState *thread, gkv_status status, gkv_map *map)
{
    PyEval_RestoreThread(thread);
    if (status != GKV_OK)
        return raise_status(status, gkv_error());
    PyObject *result =
        Py_BuildValue("(O&iNNNNN)", TEXT(map->job), map->replicas, PyBool_FromLong(map->redundant),
                      PyBool_FromLong(map->settled), PyBool_FromLong(map->etcd_reached),
                      build_list(build_server, map, map->server_count),
                      build_list(build_slot, map, map->slot_count));
    gkv_map_free(map);
    return result;
}

PyObject *module_read_map(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *options;
    if (!PyArg_ParseTuple(args, "O&", text_from_object, &options))
        return NULL;
    gkv_map *map = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    gkv_status status = gkv_read_map(options, &map);
    return end_with_map(thread, status, map);
}

PyObject *module_add_server(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *options, *server;
    if (!PyArg_ParseTuple(args, "O&O&", text_from_object, &options, text_from_object, &server))
        return NULL;
    gkv_map *map = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    gkv_status status = gkv_add_server(options, server, &map);
    return end_with_map(thread, status, map);
}

PyObject *module_remove_server(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *options, *server;
    int gone, accept_loss;
    if (!PyArg_ParseTuple(args, "O&O&pp", text_from_object, &options, text_from_object, &server,
                          &gone, &accept_loss))
        return NULL;
    uint32_t flags = (gone ? GKV_GONE : 0) | (accept_loss ? GKV_ACCEPT_LOSS : 0);
    gkv_map *map = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    gkv_status status = gkv_remove_server(options, server, flags, &map);
    return end_with_map(thread, status, map);
}
