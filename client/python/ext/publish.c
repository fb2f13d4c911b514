/* Publishing. gradkv._named has laid the tensors out, and Python keeps them through the call. */
#include "binding.h"

/* A tuple of ints, in memory for PyMem_Free(). None gives NULL. */
static bool parse_dims(PyObject *tuple, uint32_t ndim, const uint64_t **out)
{
    if (tuple == Py_None)
        return true;
    uint64_t *dims = PyMem_Calloc(ndim, sizeof *dims);
    *out = dims;
    if (!dims)
        PyErr_NoMemory();
    for (uint32_t i = 0; dims && i < ndim && !PyErr_Occurred(); i++) {
        PyObject *number = PyTuple_GetItem(tuple, i);
        dims[i] = number ? PyLong_AsUnsignedLongLong(number) : 0;
    }
    return !PyErr_Occurred();
}

static bool parse_tensor(PyObject *item, gkv_named_tensor *t)
{
    PyObject *shape, *start, *extent;
    unsigned long long address;
    if (!PyArg_ParseTuple(item, "O&sO!OOK", text_from_object, &t->name, &t->dtype, &PyTuple_Type,
                          &shape, &start, &extent, &address))
        return false;
    t->data = (const void *)(uintptr_t)address;
    t->ndim = (uint32_t)PyTuple_Size(shape);
    return parse_dims(shape, t->ndim, &t->shape) && parse_dims(start, t->ndim, &t->start) &&
           parse_dims(extent, t->ndim, &t->extent);
}

static void free_tensors(gkv_named_tensor *tensors, size_t count)
{
    for (size_t i = 0; tensors && i < count; i++) {
        PyMem_Free((void *)tensors[i].shape);
        PyMem_Free((void *)tensors[i].start);
        PyMem_Free((void *)tensors[i].extent);
    }
    PyMem_Free(tensors);
}

/* Their strings belong to the list. */
static gkv_named_tensor *parse_tensors(PyObject *list, size_t count)
{
    gkv_named_tensor *tensors = PyMem_Calloc(count, sizeof *tensors);
    if (!tensors)
        return (gkv_named_tensor *)PyErr_NoMemory();
    for (size_t i = 0; i < count; i++)
        if (!parse_tensor(PyList_GetItem(list, (Py_ssize_t)i), &tensors[i])) {
            free_tensors(tensors, count);
            return NULL;
        }
    return tensors;
}

PyObject *connection_publish(connection *conn, PyObject *args)
{
    const char *name;
    PyObject *list, *result = NULL;
    Py_buffer note;
    int collective, wait;
    if (!PyArg_ParseTuple(args, "O&O!y*pp", text_from_object, &name, &PyList_Type, &list, &note,
                          &collective, &wait))
        return NULL;
    size_t count = (size_t)PyList_Size(list);
    gkv_named_tensor *tensors = parse_tensors(list, count);
    request *published = tensors ? request_new(conn) : NULL;
    call c;
    if (published && call_begin(&c, conn)) {
        uint64_t version = 0;
        gkv_status status = gkv_publish(conn->kv, name, tensors, count, note.buf, (size_t)note.len,
                                        collective ? GKV_COLLECTIVE : 0, &version,
                                        wait ? NULL : request_handle(published, 1));
        if (!wait)
            result = call_end_with_request(&c, status, published);
        else if (call_end(&c, status))
            result = PyLong_FromUnsignedLongLong(version);
    }
    Py_XDECREF((PyObject *)published);
    free_tensors(tensors, count);
    PyBuffer_Release(&note);
    return result;
}

PyObject *connection_unpublish(connection *conn, PyObject *name)
{
    const char *text;
    call c;
    if (!text_from_object(name, &text) || !call_begin(&c, conn))
        return NULL;
    return call_end_with_none(&c, gkv_unpublish(conn->kv, text));
}
