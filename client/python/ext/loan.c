/* Python's objects as tensors. A plain buffer is lent as it is; gradkv._tensors deals with the
 * rest, and explains what cannot be a tensor. */
#include "binding.h"

static gkv_dtype view_dtype(const Py_buffer *view)
{
    static const struct {
        char code;
        gkv_dtype dtype;
    } formats[] = {
        {'f', GKV_DTYPE_F32}, {'d', GKV_DTYPE_F64}, {'e', GKV_DTYPE_F16},
        {'b', GKV_DTYPE_I8},  {'B', GKV_DTYPE_U8},  {'i', GKV_DTYPE_I32},
        {'l', GKV_DTYPE_I64}, {'q', GKV_DTYPE_I64}, {'?', GKV_DTYPE_BOOL},
    };
    const char *format = view->format ? view->format : "B";
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (format[0] == formats[i].code && format[1] == '\0' &&
            (size_t)view->itemsize == gkv_dtype_size(formats[i].dtype))
            return formats[i].dtype;
    return GKV_DTYPE_NONE;
}

static bool borrow_buffer(loan *l, PyObject *object, bool writes, gkv_tensor *tensor)
{
    Py_buffer *view = &l->views[l->view_count];
    if (!PyObject_CheckBuffer(object))
        return false;
    if (PyObject_GetBuffer(object, view, PyBUF_RECORDS_RO) < 0) {
        PyErr_Clear();
        return false;
    }
    gkv_dtype dtype = view_dtype(view);
    if (dtype == GKV_DTYPE_NONE || (writes && view->readonly) ||
        (uintptr_t)view->buf % (size_t)view->itemsize != 0 || !PyBuffer_IsContiguous(view, 'C')) {
        PyBuffer_Release(view);
        return false;
    }
    *tensor = gkv_tensor_of(dtype, view->buf, (uint64_t)(view->len / view->itemsize));
    l->view_count++;
    return true;
}

bool loan_borrow(loan *l, PyObject *object, const char *key, bool reads, bool writes,
                 gkv_tensor *tensor)
{
    if (borrow_buffer(l, object, writes, tensor))
        return true;
    if (!l->adapted && !(l->adapted = PyList_New(0)))
        return false;
    PyObject *adapted = package_call("gradkv._tensors", "adapt", "(Osiii)", object, key, reads,
                                     writes, l->is_batch);
    PyObject *address, *owner, *deliver;
    bool borrowed = adapted && PyArg_ParseTuple(adapted, "OKiOO", &address, &tensor->len,
                                                &tensor->dtype, &owner, &deliver);
    if (borrowed) {
        tensor->data = PyLong_AsVoidPtr(address);
        borrowed = PyList_Append(l->adapted, adapted) == 0;
    }
    Py_XDECREF(adapted);
    return borrowed;
}

static bool parse_op(loan *l, PyObject *item, gkv_op *op)
{
    PyObject *in = Py_None, *out = Py_None, *id_array = Py_None;
    if (!PyArg_ParseTuple(item, "iO&|OOO&IdiiKKOId", &op->kind, text_from_object, &op->key, &in,
                          &out, text_from_object, &op->options, &op->flags, &op->weight,
                          &op->priority, &op->root, &op->newer_than, &op->first, &id_array,
                          &op->array, &op->max_grad_norm))
        return false;
    gkv_tensor ids = GKV_NO_TENSOR; /* gradkv.table has made them int64 */
    if (id_array != Py_None && !loan_borrow(l, id_array, op->key, true, false, &ids))
        return false;
    op->ids = ids.data;
    op->id_count = ids.dtype == GKV_DTYPE_I64 ? ids.len : 0;
    if (in != Py_None && !loan_borrow(l, in, op->key, true, in == out, &op->in))
        return false;
    if (in == out)
        op->out = op->in;
    else if (out != Py_None) /* one that goes through a copy must keep the rows that do not come */
        return loan_borrow(l, out, op->key, op->flags & GKV_CHANGED, true, &op->out);
    return true;
}

gkv_op *loan_begin(loan *l, PyObject *ops, size_t *count)
{
    *l = (loan){.is_batch = true};
    Py_ssize_t len = PyList_Size(ops);
    if (len < 0)
        return NULL;
    *count = (size_t)len;
    gkv_op *array = PyMem_Calloc(*count, sizeof *array);
    l->views = PyMem_Calloc(3 * *count, sizeof *l->views);
    bool parsed = array && l->views;
    if (!parsed)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; parsed && i < len; i++)
        parsed = parse_op(l, PyList_GetItem(ops, i), &array[i]);
    if (parsed)
        return array;
    PyMem_Free(array);
    return NULL;
}

bool loan_deliver(loan *l)
{
    for (; l->adapted && l->delivered < PyList_Size(l->adapted); l->delivered++) {
        PyObject *copy_back = PyTuple_GetItem(PyList_GetItem(l->adapted, l->delivered), 4);
        if (copy_back == Py_None)
            continue;
        PyObject *result = PyObject_CallNoArgs(copy_back);
        if (!result)
            return false;
        Py_DECREF(result);
    }
    return true;
}

bool loan_end(loan *l, bool deliver)
{
    loan ended = *l;
    *l = (loan){0};
    bool delivered = !deliver || loan_deliver(&ended);
    if (!delivered) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        loan_deliver(&ended);
        PyErr_Restore(type, value, traceback);
    }
    for (size_t i = 0; i < ended.view_count; i++)
        PyBuffer_Release(&ended.views[i]);
    PyMem_Free(ended.views);
    Py_XDECREF(ended.adapted);
    return delivered;
}
