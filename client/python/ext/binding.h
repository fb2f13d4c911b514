/* gradkv._core: the thin layer between the gradkv package and libgradkv.
 *
 * The library's own thread never runs Python: waiting there for the GIL would stop its heartbeats.
 * It posts log lines and completions to a mailbox, which a Python thread empties.
 *
 * The GIL guards everything here but the mailbox. A function that returns false or NULL has set an
 * exception. */
#pragma once

/* The result must run on 3.11, whichever Python's headers it is built with. Those of 3.13 ignore
 * PY_SSIZE_T_CLEAN, which 3.11 needs for formats with '#'. It is left undefined, so that such a
 * format fails in every build. */
#define Py_LIMITED_API 0x030b0000 /* the first with the buffer protocol */
#include <Python.h>

/* From 3.12 on these objects are immortal, and Python's own macros take no reference to them. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#include "gradkv.h"
#include "mailbox.h"

/* ---- module.c ---- */

extern PyTypeObject *request_type, *follower_type;

/* Raises the subclass of gradkv.Error that stands for `status`, and returns NULL. */
PyObject *raise_status(gkv_status status, const char *message);

/* Calls a function of the package; `format` is Py_BuildValue()'s and makes a tuple. */
PyObject *package_call(const char *module, const char *function, const char *format, ...);

/* For "O&": a str, or NULL for None. Text that C cannot hold is a gradkv.InvalidError. */
int text_from_object(PyObject *object, void *text);

/* For "O&": a str, with whatever is not UTF-8 replaced. */
PyObject *text_to_object(void *text);
#define TEXT(text) text_to_object, (text)

double monotonic_s(void);

/* Lets other threads run for a moment. */
void nap(void);

/* ---- connection.c ---- */

typedef enum connection_state {
    CONNECTION_NEW,
    CONNECTION_OPEN,
    CONNECTION_CLOSING,
    CONNECTION_CLOSED,
    CONNECTION_FORKED, /* this process is a child of the one that opened it */
} connection_state;

typedef struct connection {
    PyObject ob_base;
    gkv *kv;
    _Atomic connection_state state;
    bool reserved;           /* for a call that no other may overlap */
    size_t calls;            /* threads inside the library, which gkv_close() may not overlap */
    size_t calls_aside;      /* those of them that are followers', and have no part in the run */
    size_t loans;            /* requests that still borrow tensors */
    uint64_t sent, received; /* the last counts, for after the close */
    mailbox mail;
} connection;

extern PyType_Spec connection_spec;

/* ---- call.c ---- */

bool connection_check_open(const connection *conn);
bool connection_check_open_aside(const connection *conn); /* even if it is reserved */
bool check_outside_call(void);                            /* which a signal handler may not be */

/* One call into the library. Between call_begin() and call_end() the GIL is released. */
typedef struct call {
    connection *conn;
    PyThreadState *thread;
    double deadline_s;
    bool raised; /* by a signal handler */
    bool alone;
    const _Atomic bool *cancelled; /* of a call aside: this ends it, and so does a close */
} call;

bool call_begin(call *c, connection *conn);

/* Waits for other threads' calls, and bars more. */
bool call_begin_alone(call *c, connection *conn);

/* These begin one without checking the connection. */
void call_enter(call *c, connection *conn);
void call_enter_aside(call *c, connection *conn, const _Atomic bool *cancelled);

/* The library's hook, for this thread's call. */
bool call_is_interrupted(void *arg);

bool call_end(call *c, gkv_status status);
PyObject *call_end_with_none(call *c, gkv_status status);

/* ---- loan.c ---- */

/* The tensors that one batch borrows from Python. */
typedef struct loan {
    Py_buffer *views;
    size_t view_count;
    PyObject *adapted;    /* a list of what gradkv._tensors.adapt() gave, or NULL */
    Py_ssize_t delivered; /* how many of those need no more copying back */
    bool is_batch;
} loan;

/* Fills `tensor` from `object`, for which the loan must have a view to spare. */
bool loan_borrow(loan *l, PyObject *object, const char *key, bool reads, bool writes,
                 gkv_tensor *tensor);

/* Turns a list of gradkv._ops.Op into an array, which the caller gives to PyMem_Free(). Its strings
 * belong to the list. The loan must be ended, whatever the result. */
gkv_op *loan_begin(loan *l, PyObject *ops, size_t *count);

/* Fills the outputs that went through a copy. After a failure, another call goes on from there. */
bool loan_deliver(loan *l);

/* Gives the tensors back. With `deliver` it fills the outputs first, and one Ctrl-C is raised only
 * when they are full. */
bool loan_end(loan *l, bool deliver);

/* ---- request.c ---- */

extern PyType_Spec request_spec;

typedef struct request request;

/* A Request is made first. A call of the library then fills its handle, and is ended by the last of
 * these, which gives a further reference. */
request *request_new(connection *conn);
gkv_request **request_handle(request *self, size_t result_count);
PyObject *call_end_with_request(call *c, gkv_status status, request *self);

PyObject *connection_execute(connection *conn, PyObject *ops);
PyObject *connection_submit(connection *conn, PyObject *ops);
PyObject *connection_checkpoint(connection *conn, PyObject *args);

/* Acts on the letter of a request that has completed. */
void request_deliver(letter *completion);

/* ---- table.c ---- */

PyObject *connection_scan(connection *conn, PyObject *args);
PyObject *connection_changes(connection *conn, PyObject *args);

/* ---- publish.c ---- */

PyObject *connection_publish(connection *conn, PyObject *args);
PyObject *connection_unpublish(connection *conn, PyObject *name);

/* ---- follower.c ---- */

extern PyType_Spec follower_spec;

PyObject *connection_follow(connection *conn, PyObject *args);

/* ---- cluster.c ---- */

PyObject *module_read_map(PyObject *Py_UNUSED(module), PyObject *args);
PyObject *module_add_server(PyObject *Py_UNUSED(module), PyObject *args);
PyObject *module_remove_server(PyObject *Py_UNUSED(module), PyObject *args);

/* ---- inspect.c ---- */

/* A list of `count` items, each made by `build`. */
PyObject *build_list(PyObject *(*build)(void *source, size_t index), void *source, size_t count);
PyObject *build_ranks(const int *ranks, size_t count);
PyObject *build_shape(const uint64_t *shape, size_t ndim);

PyObject *connection_gather(connection *conn, PyObject *args);
PyObject *connection_keys(connection *conn, PyObject *args);
PyObject *connection_stat(connection *conn, PyObject *args);
PyObject *connection_jobs(connection *conn, PyObject *Py_UNUSED(args));
PyObject *connection_checkpoints(connection *conn, PyObject *verify);
PyObject *connection_publications(connection *conn, PyObject *Py_UNUSED(args));
PyObject *connection_restore(connection *conn, PyObject *Py_UNUSED(args));
PyObject *module_options(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args));
