/* Batches: the blocking kind, and the Request type for those that go on in the background. */
#include "binding.h"

#include <math.h>

/* Waiting in slices lets signal handlers run outside the library, and lets a close get its turn. */
#define WAIT_SLICE_S 0.05

/* Outlives its Python object if that is dropped early, since the library still uses the tensors. */
typedef struct flight {
    letter completion;
    connection *conn;
    gkv_request *handle;
    size_t op_count;
    loan tensors;
    PyObject *callback;
    enum { FLIGHT_BORROWING, FLIGHT_DELIVERING, FLIGHT_INTERRUPTED, FLIGHT_LANDED } stage;
    bool dropped; /* its Python object is gone */
    bool seen;    /* Python has been told how it ended */
} flight;

struct request {
    PyObject ob_base;
    flight *flight;
};

PyObject *connection_execute(connection *conn, PyObject *ops)
{
    loan tensors;
    size_t count;
    call c;
    gkv_op *array = loan_begin(&tensors, ops, &count);
    bool done =
        array && call_begin(&c, conn) && call_end(&c, gkv_execute(conn->kv, array, count, NULL));
    PyMem_Free(array);
    return loan_end(&tensors, done) && done ? Py_NewRef(Py_None) : NULL;
}

/* Gives back the tensors of a request that has completed. Copying outputs back runs Python, so a
 * second thread may come by meanwhile, and must not return before they are filled. If a copy
 * raises, as under Ctrl-C, the next to come goes on from it. */
static bool flight_land(flight *f)
{
    while (f->stage == FLIGHT_DELIVERING)
        nap();
    if (f->stage == FLIGHT_LANDED)
        return true;
    f->conn->loans -= f->stage == FLIGHT_BORROWING;
    f->stage = FLIGHT_DELIVERING;
    bool delivered = gkv_wait(f->handle, 0) != GKV_OK || loan_deliver(&f->tensors);
    if (delivered)
        loan_end(&f->tensors, false);
    f->stage = delivered ? FLIGHT_LANDED : FLIGHT_INTERRUPTED;
    return delivered;
}

/* A refusal or a failed checkpoint leaves the run alive, so with nobody to raise it to, it would
 * pass unnoticed. */
static void warn_if_refused(flight *f)
{
    gkv_status status = gkv_wait(f->handle, 0);
    if (!f->seen && status != GKV_OK && (status < GKV_E_PENDING || status == GKV_E_SYSTEM))
        Py_XDECREF(package_call("gradkv.request", "warn_unseen", "(O&)", TEXT(gkv_error())));
}

static void flight_free(flight *f)
{
    if (f->handle && f->conn->state != CONNECTION_FORKED) {
        if (flight_land(f))
            warn_if_refused(f);
        gkv_request_free(f->handle);
    }
    loan_end(&f->tensors, false);
    Py_DECREF((PyObject *)f->conn);
    PyMem_Free(f);
}

static void on_complete(void *arg, gkv_request *handle, gkv_status status)
{
    (void)handle, (void)status;
    flight *f = arg;
    mailbox_ready(&f->conn->mail, &f->completion);
}

void request_deliver(letter *completion)
{
    flight *f = (flight *)((char *)completion - offsetof(flight, completion));
    if (f->dropped) {
        flight_free(f);
        return;
    }
    PyObject *callback = f->callback;
    f->callback = NULL;
    Py_XDECREF(PyObject_CallNoArgs(callback));
    Py_DECREF(callback);
}

request *request_new(connection *conn)
{
    request *self = (request *)PyType_GenericAlloc(request_type, 0);
    flight *f = self ? PyMem_Calloc(1, sizeof *f) : NULL;
    if (!f) {
        Py_XDECREF((PyObject *)self);
        return (request *)PyErr_NoMemory();
    }
    self->flight = f;
    f->conn = (connection *)Py_NewRef((PyObject *)conn);
    return self;
}

gkv_request **request_handle(request *self, size_t result_count)
{
    self->flight->op_count = result_count;
    return &self->flight->handle;
}

PyObject *call_end_with_request(call *c, gkv_status status, request *self)
{
    flight *f = self->flight;
    if (status == GKV_OK)
        gkv_on_complete(f->handle, on_complete, f);
    bool started = call_end(c, status);
    f->conn->loans += f->handle != NULL;
    return started ? Py_NewRef((PyObject *)self) : NULL;
}

PyObject *connection_submit(connection *conn, PyObject *ops)
{
    request *self = request_new(conn);
    if (!self)
        return NULL;
    flight *f = self->flight;
    PyObject *result = NULL;
    call c;
    gkv_op *array = loan_begin(&f->tensors, ops, &f->op_count);
    if (array && call_begin(&c, conn))
        result =
            call_end_with_request(&c, gkv_submit(conn->kv, array, f->op_count, &f->handle), self);
    PyMem_Free(array);
    Py_DECREF((PyObject *)self);
    return result;
}

PyObject *connection_checkpoint(connection *conn, PyObject *args)
{
    Py_buffer state;
    int replica_set, wait;
    if (!PyArg_ParseTuple(args, "y*ip", &state, &replica_set, &wait))
        return NULL;
    request *self = request_new(conn);
    PyObject *result = NULL;
    call c;
    if (self && call_begin_alone(&c, conn)) {
        gkv_status status = gkv_checkpoint(conn->kv, state.buf, (size_t)state.len, replica_set,
                                           wait ? NULL : &self->flight->handle);
        result = wait ? call_end_with_none(&c, status) : call_end_with_request(&c, status, self);
    }
    Py_XDECREF((PyObject *)self);
    PyBuffer_Release(&state);
    return result;
}

static void flight_drop(flight *f)
{
    f->dropped = true;
    if (f->handle && f->conn->state != CONNECTION_FORKED &&
        mailbox_want(&f->conn->mail, &f->completion))
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    flight_free(f);
    if (PyErr_Occurred())
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, value, traceback);
}

static void request_dealloc(request *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->flight)
        flight_drop(self->flight);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool flight_check_process(const flight *f)
{
    return f->conn->state != CONNECTION_FORKED || connection_check_open(f->conn);
}

static bool flight_completed(const flight *f)
{
    return f->stage != FLIGHT_BORROWING || f->completion.ready;
}

/* Otherwise the thread that closes or has reserved it has the library to itself. */
static bool may_enter(const connection *conn)
{
    return conn->state == CONNECTION_OPEN && !conn->reserved;
}

/* Waits at most `timeout_s`, and says whether the request has completed. */
static bool flight_await(flight *f, double timeout_s)
{
    if (flight_completed(f))
        return true;
    if (!may_enter(f->conn)) {
        nap();
        return flight_completed(f);
    }
    f->conn->calls++;
    PyThreadState *thread = PyEval_SaveThread();
    gkv_status status = gkv_wait(f->handle, timeout_s);
    PyEval_RestoreThread(thread);
    f->conn->calls--;
    return status != GKV_E_PENDING;
}

static PyObject *request_wait(request *self, PyObject *arg)
{
    flight *f = self->flight;
    double left_s = PyFloat_AsDouble(arg), deadline_s = monotonic_s() + left_s;
    if (PyErr_Occurred() || !flight_check_process(f))
        return NULL;
    if (!flight_completed(f) && may_enter(f->conn) && !connection_check_open(f->conn))
        return NULL;
    while (!flight_await(f, fmin(fmax(left_s, 0), WAIT_SLICE_S))) {
        if (PyErr_CheckSignals() < 0)
            return NULL;
        left_s = deadline_s - monotonic_s();
        if (!(left_s > 0))
            Py_RETURN_FALSE;
    }
    return flight_land(f) ? Py_NewRef(Py_True) : NULL;
}

static PyObject *request_check(request *self, PyObject *Py_UNUSED(args))
{
    self->flight->seen = true;
    gkv_status status = gkv_wait(self->flight->handle, 0);
    return status == GKV_OK ? Py_NewRef(Py_None) : raise_status(status, gkv_error());
}

static PyObject *build_result(void *handle, size_t index)
{
    const gkv_result *result = gkv_request_result(handle, index);
    return Py_BuildValue(
        "(KNNNd)", result->version, build_ranks(result->skipped, result->skipped_count),
        PyBool_FromLong(result->overflowed), PyBool_FromLong(result->created), result->grad_norm);
}

static PyObject *request_results(request *self, PyObject *Py_UNUSED(args))
{
    flight *f = self->flight;
    return build_list(build_result, f->handle, gkv_request_result(f->handle, 0) ? f->op_count : 0);
}

static PyObject *request_watch(request *self, PyObject *callback)
{
    flight *f = self->flight;
    if (!flight_check_process(f))
        return NULL;
    if (flight_completed(f) || !mailbox_want(&f->conn->mail, &f->completion))
        Py_RETURN_FALSE;
    if (!f->callback)
        f->callback = Py_NewRef(callback);
    Py_RETURN_TRUE;
}

static PyObject *request_cancel(request *self, PyObject *Py_UNUSED(args))
{
    flight *f = self->flight;
    call c;
    if (flight_completed(f) || !may_enter(f->conn))
        Py_RETURN_NONE;
    if (!call_begin(&c, f->conn))
        return NULL;
    gkv_cancel(f->handle);
    return call_end_with_none(&c, GKV_OK);
}

/* gradkv/_core.pyi describes these. */
static PyMethodDef methods[] = {
    {"wait", (PyCFunction)request_wait, METH_O, NULL},
    {"check", (PyCFunction)request_check, METH_NOARGS, NULL},
    {"results", (PyCFunction)request_results, METH_NOARGS, NULL},
    {"watch", (PyCFunction)request_watch, METH_O, NULL},
    {"cancel", (PyCFunction)request_cancel, METH_NOARGS, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, request_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec request_spec = {
    .name = "gradkv._core.Request",
    .basicsize = sizeof(request),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
