/* Reading a table's rows without naming their ids. */
#include "binding.h"

PyObject *connection_scan(connection *conn, PyObject *args)
{
    const char *name;
    unsigned long long start;
    PyObject *id_array, *row_array, *result = NULL;
    if (!PyArg_ParseTuple(args, "O&KOO", text_from_object, &name, &start, &id_array, &row_array))
        return NULL;
    loan l = {.views = PyMem_Malloc(2 * sizeof *l.views)};
    if (!l.views)
        return PyErr_NoMemory();
    gkv_tensor ids, rows;
    call c;
    if (loan_borrow(&l, id_array, name, false, true, &ids) &&
        loan_borrow(&l, row_array, name, false, true, &rows) && call_begin(&c, conn)) {
        uint64_t cursor = start;
        size_t count = ids.dtype == GKV_DTYPE_I64 ? ids.len : 0;
        if (call_end(&c, gkv_scan_rows(conn->kv, name, &cursor, ids.data, &count, rows)))
            result = Py_BuildValue("(Kn)", cursor, (Py_ssize_t)count);
    }
    loan_end(&l, false);
    return result;
}

static PyObject *build_bytes(const void *data, size_t len_bytes)
{
    return PyByteArray_FromStringAndSize(data, (Py_ssize_t)len_bytes);
}

static PyObject *build_changes(const gkv_changes *c)
{
    return Py_BuildValue("(NNnNsN)", build_bytes(c->ids, c->count * sizeof *c->ids),
                         build_bytes(c->rows, c->count * c->dim * sizeof *c->rows),
                         (Py_ssize_t)c->dim,
                         build_bytes(c->deleted, c->deleted_count * sizeof *c->deleted), c->cursor,
                         PyBool_FromLong(c->complete));
}

PyObject *connection_changes(connection *conn, PyObject *args)
{
    const char *name, *since;
    call c;
    if (!PyArg_ParseTuple(args, "O&O&", text_from_object, &name, text_from_object, &since) ||
        !call_begin(&c, conn))
        return NULL;
    gkv_changes *changes = NULL;
    gkv_status status = gkv_table_changes(conn->kv, name, since, 0, &changes);
    PyObject *result = call_end(&c, status) ? build_changes(changes) : NULL;
    gkv_changes_free(changes);
    return result;
}
