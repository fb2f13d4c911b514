/* The Follower type. gradkv.follower lets one thread at a time fetch or apply. */
#include "binding.h"

#include <stdlib.h>
#include <string.h>

typedef struct follower {
    PyObject ob_base;
    connection *conn;
    gkv_follower *handle; /* gkv_close() frees it, so it means nothing unless `conn` is open */
    PyObject *fetched;    /* describes what gkv_follower_apply() would copy, or is NULL */
    _Atomic bool closed;
    bool busy; /* a thread is in the library with it */
} follower;

static gkv_slice *parse_slices(PyObject *list, size_t count)
{
    gkv_slice *slices = PyMem_Calloc(count, sizeof *slices);
    if (!slices)
        return (gkv_slice *)PyErr_NoMemory();
    for (gkv_slice *s = slices; s < slices + count; s++)
        if (!PyArg_ParseTuple(PyList_GetItem(list, s - slices), "O&iKK", text_from_object, &s->name,
                              &s->dim, &s->start, &s->stop)) {
            PyMem_Free(slices);
            return NULL;
        }
    return slices;
}

PyObject *connection_follow(connection *conn, PyObject *args)
{
    const char *name;
    PyObject *list;
    int only_listed;
    if (!PyArg_ParseTuple(args, "O&O!p", text_from_object, &name, &PyList_Type, &list,
                          &only_listed))
        return NULL;
    follower *self = (follower *)PyType_GenericAlloc(follower_type, 0);
    if (!self)
        return NULL;
    self->conn = (connection *)Py_NewRef((PyObject *)conn);
    size_t count = (size_t)PyList_Size(list);
    gkv_slice *slices = parse_slices(list, count);
    call c;
    if (!slices || !call_begin(&c, conn) ||
        !call_end(&c, gkv_follow(conn->kv, name, slices, count, only_listed ? GKV_ONLY_LISTED : 0,
                                 &self->handle)))
        Py_CLEAR(self);
    PyMem_Free(slices);
    return (PyObject *)self;
}

/* In between, neither it nor its store is freed, whatever Python runs meanwhile. */
static void follower_enter(follower *self)
{
    self->busy = true;
    self->conn->calls++;
    self->conn->calls_aside++;
}

static void follower_leave(follower *self)
{
    self->busy = false;
    self->conn->calls--;
    self->conn->calls_aside--;
}

static void follower_release(follower *self)
{
    gkv_follower *handle = self->handle;
    self->handle = NULL;
    if (!handle || self->conn->state != CONNECTION_OPEN)
        return;
    follower_enter(self);
    PyThreadState *thread = PyEval_SaveThread();
    gkv_follower_free(handle);
    PyEval_RestoreThread(thread);
    follower_leave(self);
}

static void follower_dealloc(follower *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    follower_release(self);
    Py_XDECREF(self->fetched);
    Py_DECREF((PyObject *)self->conn);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *follower_close(follower *self, PyObject *Py_UNUSED(args))
{
    if (!check_outside_call())
        return NULL;
    self->closed = true;
    while (self->busy && self->conn->state != CONNECTION_FORKED)
        nap();
    follower_release(self);
    Py_RETURN_NONE;
}

static bool follower_check_open(const follower *self)
{
    if (self->closed)
        raise_status(GKV_E_INVALID, "this follower is closed");
    return !self->closed && connection_check_open_aside(self->conn);
}

static PyObject *follower_check(follower *self, PyObject *Py_UNUSED(args))
{
    return follower_check_open(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *build_tensor(void *fetched, size_t index)
{
    const gkv_fetched_tensor *t = ((const gkv_fetched *)fetched)->tensors[index];
    return Py_BuildValue("(O&sNn)", TEXT(t->name), t->dtype, build_shape(t->shape, t->ndim),
                         (Py_ssize_t)t->same_as);
}

static PyObject *build_version(const gkv_fetched *fetched)
{
    PyObject *note = PyBytes_FromStringAndSize(fetched->note, (Py_ssize_t)fetched->note_bytes);
    return note ? Py_BuildValue("(KNN)", fetched->version, note,
                                build_list(build_tensor, (void *)fetched, fetched->tensor_count))
                : NULL;
}

static bool follower_call_begin(call *c, follower *self)
{
    if (!connection_check_open_aside(self->conn))
        return false;
    follower_enter(self);
    call_enter_aside(c, self->conn, &self->closed);
    return true;
}

/* Keeps the description true even if a signal handler has raised, as addresses are made from it. */
static void describe_fetch(follower *self, gkv_status status, const gkv_fetched *fetched)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (status == GKV_OK || gkv_follower_apply(self->handle, 0, NULL, 0) != GKV_OK)
        Py_CLEAR(self->fetched);
    if (status == GKV_OK)
        self->fetched = build_version(fetched);
    if (type)
        PyErr_Restore(type, value, traceback);
}

/* Raising runs Python, and so maybe a signal handler whose close waits until this has left. */
static PyObject *follower_leave_with(follower *self, gkv_status status, const char *why)
{
    follower_leave(self);
    if (PyErr_Occurred())
        return NULL;
    return status == GKV_OK ? Py_NewRef(Py_None) : raise_status(status, why);
}

static PyObject *follower_fetch(follower *self, PyObject *arg)
{
    double timeout_s = PyFloat_AsDouble(arg);
    if (PyErr_Occurred())
        return NULL;
    if (self->closed || self->conn->state != CONNECTION_OPEN)
        return raise_status(GKV_E_INTERRUPTED, "the follower or its store was closed");
    call c;
    if (!follower_call_begin(&c, self))
        return NULL;
    const gkv_fetched *fetched;
    gkv_status status = gkv_follower_fetch(self->handle, timeout_s, &fetched);
    char *why = status == GKV_OK ? NULL : strdup(gkv_error()); /* which describing overwrites */
    call_end(&c, GKV_OK);
    describe_fetch(self, status, fetched);
    PyObject *result = follower_leave_with(self, status, why);
    free(why);
    return result;
}

static PyObject *follower_fetched(follower *self, PyObject *Py_UNUSED(args))
{
    return Py_NewRef(self->fetched ? self->fetched : Py_None);
}

static PyObject *follower_apply(follower *self, PyObject *args)
{
    Py_ssize_t first;
    PyObject *list;
    if (!PyArg_ParseTuple(args, "nO!", &first, &PyList_Type, &list))
        return NULL;
    size_t count = (size_t)PyList_Size(list);
    void **outs = PyMem_Calloc(count, sizeof *outs);
    if (!outs)
        return PyErr_NoMemory();
    for (size_t i = 0; i < count && !PyErr_Occurred(); i++)
        outs[i] = PyLong_AsVoidPtr(PyList_GetItem(list, (Py_ssize_t)i));
    PyObject *result = NULL;
    call c;
    if (!PyErr_Occurred() && follower_check_open(self) && follower_call_begin(&c, self)) {
        gkv_status status = gkv_follower_apply(self->handle, (size_t)first, outs, count);
        call_end(&c, GKV_OK);
        result = follower_leave_with(self, status, gkv_error());
    }
    PyMem_Free(outs);
    return result;
}

/* gradkv/_core.pyi describes these. */
static PyMethodDef methods[] = {
    {"check", (PyCFunction)follower_check, METH_NOARGS, NULL},
    {"fetch", (PyCFunction)follower_fetch, METH_O, NULL},
    {"fetched", (PyCFunction)follower_fetched, METH_NOARGS, NULL},
    {"apply", (PyCFunction)follower_apply, METH_VARARGS, NULL},
    {"close", (PyCFunction)follower_close, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, follower_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec follower_spec = {
    .name = "gradkv._core.Follower",
    .basicsize = sizeof(follower),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
