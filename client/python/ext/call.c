/* How a call leaves Python and comes back. */
#include "binding.h"

#include <math.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Thread_local call *current_call;

/* Only the main thread runs signal handlers, so no other needs to take the GIL here. */
bool call_is_interrupted(void *arg)
{
    (void)arg;
    call *c = current_call;
    if (!c)
        return false;
    if (!c->raised && syscall(SYS_gettid) == getpid()) {
        PyEval_RestoreThread(c->thread);
        c->raised = PyErr_CheckSignals() < 0;
        c->thread = PyEval_SaveThread();
    }
    if (c->cancelled && (*c->cancelled || c->conn->state != CONNECTION_OPEN))
        return true;
    return c->raised || monotonic_s() > c->deadline_s;
}

static bool refuse(gkv_status status, const char *why)
{
    raise_status(status, why);
    return false;
}

bool check_outside_call(void)
{
    return !current_call ||
           refuse(GKV_E_INVALID, "a signal handler cannot use gradkv while its thread waits in a "
                                 "gradkv call: set a flag, or raise an exception to abort the run");
}

bool connection_check_open_aside(const connection *conn)
{
    if (conn->state == CONNECTION_FORKED)
        return refuse(GKV_E_INVALID, "this store was opened before a fork, and only the parent can "
                                     "use it: call gradkv.open() in the child");
    if (conn->state != CONNECTION_OPEN)
        return refuse(GKV_E_INVALID, "this store is closed");
    return check_outside_call();
}

bool connection_check_open(const connection *conn)
{
    if (!connection_check_open_aside(conn))
        return false;
    if (conn->reserved)
        return refuse(GKV_E_INVALID, "this store cannot be used while another thread regroups, "
                                     "takes a checkpoint or restores one");
    return true;
}

void call_enter(call *c, connection *conn)
{
    conn->calls++;
    *c = (call){.conn = conn, .deadline_s = INFINITY};
    current_call = c;
    c->thread = PyEval_SaveThread();
}

bool call_begin(call *c, connection *conn)
{
    if (!connection_check_open(conn))
        return false;
    call_enter(c, conn);
    return true;
}

bool call_begin_alone(call *c, connection *conn)
{
    if (!connection_check_open(conn))
        return false;
    conn->reserved = true;
    while (conn->calls > conn->calls_aside && PyErr_CheckSignals() == 0)
        nap();
    conn->reserved = false;
    if (PyErr_Occurred() || !connection_check_open(conn))
        return false;
    conn->reserved = true;
    call_enter(c, conn);
    c->alone = true;
    return true;
}

void call_enter_aside(call *c, connection *conn, const _Atomic bool *cancelled)
{
    conn->calls_aside++;
    call_enter(c, conn);
    c->cancelled = cancelled;
}

bool call_end(call *c, gkv_status status)
{
    PyEval_RestoreThread(c->thread);
    current_call = NULL;
    c->conn->calls--;
    c->conn->calls_aside -= c->cancelled != NULL;
    if (c->alone)
        c->conn->reserved = false;
    return !c->raised && (status == GKV_OK || refuse(status, gkv_error()));
}

PyObject *call_end_with_none(call *c, gkv_status status)
{
    return call_end(c, status) ? Py_NewRef(Py_None) : NULL;
}
