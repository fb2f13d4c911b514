/* The Connection type: its life, and the calls that need no file of their own. */
#include "binding.h"

#include <stdlib.h>

static void log_line(void *arg, gkv_log_level level, const char *line)
{
    mailbox_log(&((connection *)arg)->mail, (int)level, line);
}

static PyObject *connection_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    connection *conn = (connection *)PyType_GenericNew(type, args, keywords);
    if (conn)
        mailbox_init(&conn->mail);
    return (PyObject *)conn;
}

/* The thread that reads the mail holds a reference until the connection is closed. */
static void connection_dealloc(connection *conn)
{
    PyTypeObject *type = Py_TYPE((PyObject *)conn);
    if (conn->state != CONNECTION_FORKED)
        mailbox_fini(&conn->mail);
    PyObject_Free(conn);
    Py_DECREF(type);
}

static PyObject *connection_open(connection *conn, PyObject *arg)
{
    const char *options;
    if (!text_from_object(arg, &options) || !check_outside_call())
        return NULL;
    gkv_hooks hooks = {sizeof hooks, conn, log_line, call_is_interrupted};
    gkv *kv = NULL;
    call c;
    call_enter(&c, conn);
    gkv_status status = gkv_open_with(&kv, options, &hooks);
    PyObject *result = call_end_with_none(&c, status);
    if (status == GKV_OK) {
        conn->kv = kv;
        conn->state = CONNECTION_OPEN;
    }
    return result;
}

/* Waits for the calls of other threads. If it must give up, leaving the run ends them. */
static void await_other_calls(connection *conn, double deadline_s)
{
    while (conn->calls > 0 && monotonic_s() < deadline_s && PyErr_CheckSignals() == 0)
        nap();
    if (conn->calls > 0) {
        PyThreadState *thread = PyEval_SaveThread();
        gkv_abandon(conn->kv, "it was closed while another of its threads waited");
        PyEval_RestoreThread(thread);
    }
    while (conn->calls > 0)
        nap();
}

static void count_traffic(connection *conn)
{
    if (conn->kv) {
        conn->sent = gkv_bytes_sent(conn->kv);
        conn->received = gkv_bytes_received(conn->kv);
    }
}

static PyObject *connection_close(connection *conn, PyObject *arg)
{
    double deadline_s = monotonic_s() + PyFloat_AsDouble(arg);
    if (PyErr_Occurred() || !check_outside_call())
        return NULL;
    if (conn->state != CONNECTION_NEW && conn->state != CONNECTION_OPEN)
        Py_RETURN_FALSE;
    conn->state = CONNECTION_CLOSING;
    await_other_calls(conn, deadline_s);
    bool raised = PyErr_Occurred() != NULL;

    count_traffic(conn);
    gkv *kv = conn->kv;
    conn->kv = NULL;
    call c;
    call_enter(&c, conn);
    c.deadline_s = deadline_s;
    c.raised = raised;
    gkv_status status = gkv_close(kv);
    mailbox_close(&conn->mail);
    bool closed_well = call_end(&c, status);
    conn->state = CONNECTION_CLOSED;
    return closed_well ? Py_NewRef(Py_True) : NULL;
}

static PyObject *connection_forked(connection *conn, PyObject *Py_UNUSED(args))
{
    gkv_close(conn->kv);
    conn->kv = NULL;
    conn->state = CONNECTION_FORKED;
    Py_RETURN_NONE;
}

static PyObject *connection_read_mail(connection *conn, PyObject *log)
{
    for (;;) {
        PyThreadState *thread = PyEval_SaveThread();
        letter *news = mailbox_take(&conn->mail);
        PyEval_RestoreThread(thread);
        if (!news)
            Py_RETURN_NONE;
        if (news->line) {
            Py_XDECREF(PyObject_CallFunction(log, "iO&", news->level, TEXT(news->line)));
            free(news);
        } else {
            request_deliver(news);
        }
        if (PyErr_Occurred())
            PyErr_WriteUnraisable((PyObject *)conn);
    }
}

static PyObject *connection_describe(connection *conn, PyObject *Py_UNUSED(args))
{
    if (!connection_check_open(conn))
        return NULL;
    return Py_BuildValue("(iisO&NN)", gkv_rank(conn->kv), gkv_size(conn->kv), gkv_mode(conn->kv),
                         TEXT(gkv_job(conn->kv)), PyBool_FromLong(gkv_resumed(conn->kv)),
                         PyBool_FromLong(gkv_joined_late(conn->kv)));
}

static PyObject *connection_traffic(connection *conn, PyObject *Py_UNUSED(args))
{
    count_traffic(conn);
    return Py_BuildValue("(KK)", conn->sent, conn->received);
}

static PyObject *connection_is_open(connection *conn, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(conn->state == CONNECTION_OPEN);
}

static PyObject *connection_is_idle(connection *conn, PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(conn->calls == 0 && conn->loans == 0);
}

static PyObject *connection_health(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    return call_begin(&c, conn) ? call_end_with_none(&c, gkv_health(conn->kv)) : NULL;
}

/* Works while a close waits for other threads too, as it is what ends their calls. */
static PyObject *give_up(connection *conn, PyObject *arg, gkv_status (*how)(gkv *, const char *))
{
    const char *why;
    if (!text_from_object(arg, &why) || !check_outside_call())
        return NULL;
    if (!conn->kv)
        Py_RETURN_NONE;
    call c;
    call_enter(&c, conn);
    return call_end_with_none(&c, how(conn->kv, why));
}

static PyObject *connection_abort(connection *conn, PyObject *why)
{
    return give_up(conn, why, gkv_abort);
}

static PyObject *connection_abandon(connection *conn, PyObject *why)
{
    return give_up(conn, why, gkv_abandon);
}

static PyObject *connection_regroup(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    return call_begin_alone(&c, conn) ? call_end_with_none(&c, gkv_regroup(conn->kv)) : NULL;
}

static PyObject *connection_abort_run(connection *conn, PyObject *arg)
{
    const char *why;
    call c;
    if (!text_from_object(arg, &why) || !call_begin(&c, conn))
        return NULL;
    return call_end_with_none(&c, gkv_abort_run(conn->kv, why));
}

static PyObject *connection_evict(connection *conn, PyObject *args)
{
    int rank;
    const char *why;
    call c;
    if (!PyArg_ParseTuple(args, "iO&", &rank, text_from_object, &why) || !call_begin(&c, conn))
        return NULL;
    return call_end_with_none(&c, gkv_evict(conn->kv, rank, why));
}

static PyObject *connection_set_counts(connection *conn, PyObject *args)
{
    const char *key;
    unsigned long long version, steps;
    call c;
    if (!PyArg_ParseTuple(args, "O&KK", text_from_object, &key, &version, &steps) ||
        !call_begin(&c, conn))
        return NULL;
    return call_end_with_none(&c, gkv_set_counts(conn->kv, key, version, steps));
}

static PyObject *connection_recover(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    return call_begin_alone(&c, conn) ? call_end_with_none(&c, gkv_recover(conn->kv)) : NULL;
}

static PyObject *connection_drop(connection *conn, PyObject *Py_UNUSED(args))
{
    call c;
    return call_begin(&c, conn) ? call_end_with_none(&c, gkv_drop(conn->kv)) : NULL;
}

/* gradkv/_core.pyi describes these. */
static PyMethodDef methods[] = {
    {"open", (PyCFunction)connection_open, METH_O, NULL},
    {"close", (PyCFunction)connection_close, METH_O, NULL},
    {"forked", (PyCFunction)connection_forked, METH_NOARGS, NULL},
    {"read_mail", (PyCFunction)connection_read_mail, METH_O, NULL},
    {"describe", (PyCFunction)connection_describe, METH_NOARGS, NULL},
    {"traffic", (PyCFunction)connection_traffic, METH_NOARGS, NULL},
    {"is_open", (PyCFunction)connection_is_open, METH_NOARGS, NULL},
    {"is_idle", (PyCFunction)connection_is_idle, METH_NOARGS, NULL},
    {"health", (PyCFunction)connection_health, METH_NOARGS, NULL},
    {"abort", (PyCFunction)connection_abort, METH_O, NULL},
    {"abandon", (PyCFunction)connection_abandon, METH_O, NULL},
    {"regroup", (PyCFunction)connection_regroup, METH_NOARGS, NULL},
    {"checkpoint", (PyCFunction)connection_checkpoint, METH_VARARGS, NULL},
    {"restore", (PyCFunction)connection_restore, METH_NOARGS, NULL},
    {"checkpoints", (PyCFunction)connection_checkpoints, METH_O, NULL},
    {"execute", (PyCFunction)connection_execute, METH_O, NULL},
    {"submit", (PyCFunction)connection_submit, METH_O, NULL},
    {"gather", (PyCFunction)connection_gather, METH_VARARGS, NULL},
    {"changes", (PyCFunction)connection_changes, METH_VARARGS, NULL},
    {"scan", (PyCFunction)connection_scan, METH_VARARGS, NULL},
    {"keys", (PyCFunction)connection_keys, METH_VARARGS, NULL},
    {"stat", (PyCFunction)connection_stat, METH_VARARGS, NULL},
    {"set_counts", (PyCFunction)connection_set_counts, METH_VARARGS, NULL},
    {"publish", (PyCFunction)connection_publish, METH_VARARGS, NULL},
    {"unpublish", (PyCFunction)connection_unpublish, METH_O, NULL},
    {"follow", (PyCFunction)connection_follow, METH_VARARGS, NULL},
    {"publications", (PyCFunction)connection_publications, METH_NOARGS, NULL},
    {"jobs", (PyCFunction)connection_jobs, METH_NOARGS, NULL},
    {"recover", (PyCFunction)connection_recover, METH_NOARGS, NULL},
    {"drop", (PyCFunction)connection_drop, METH_NOARGS, NULL},
    {"evict", (PyCFunction)connection_evict, METH_VARARGS, NULL},
    {"abort_run", (PyCFunction)connection_abort_run, METH_O, NULL},
    {NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, connection_new},
    {Py_tp_dealloc, connection_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec connection_spec = {
    .name = "gradkv._core.Connection",
    .basicsize = sizeof(connection),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
