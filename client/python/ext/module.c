/* The module, and what its types share. */
#include "binding.h"

#include <stdarg.h>
#include <string.h>
#include <time.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

/* For less work than this, getting the GIL back may take longer than the work. */
#define LEAST_UNLOCKED_BYTES (1 << 20)

PyTypeObject *request_type, *follower_type;

PyObject *package_call(const char *module, const char *function, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    PyObject *args = Py_VaBuildValue(format, values);
    va_end(values);
    PyObject *name = args ? PyUnicode_FromString(module) : NULL;
    PyObject *home = name ? PyImport_GetModule(name) : NULL;
    if (!home && !PyErr_Occurred())
        home = PyImport_Import(name);
    PyObject *callable = home ? PyObject_GetAttrString(home, function) : NULL;
    PyObject *result = callable ? PyObject_CallObject(callable, args) : NULL;
    Py_XDECREF(callable);
    Py_XDECREF(home);
    Py_XDECREF(name);
    Py_XDECREF(args);
    return result;
}

PyObject *raise_status(gkv_status status, const char *message)
{
    PyObject *error = package_call("gradkv.errors", "from_status", "(iO&)", status, TEXT(message));
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

int text_from_object(PyObject *object, void *text)
{
    Py_ssize_t len_bytes = 0;
    const char *utf8 = object == Py_None ? NULL : PyUnicode_AsUTF8AndSize(object, &len_bytes);
    *(const char **)text = utf8;
    if (object == Py_None || (utf8 && strlen(utf8) == (size_t)len_bytes))
        return true;
    PyErr_Clear();
    PyObject *message = PyUnicode_FromFormat("%.200A is not UTF-8 text without a NUL", object);
    if (message)
        raise_status(GKV_E_INVALID, PyUnicode_AsUTF8AndSize(message, NULL));
    Py_XDECREF(message);
    return false;
}

PyObject *text_to_object(void *text)
{
    const char *utf8 = text ? text : "";
    return PyUnicode_DecodeUTF8(utf8, (Py_ssize_t)strlen(utf8), "replace");
}

double monotonic_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void nap(void)
{
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){.tv_nsec = 500000}, NULL);
    PyEval_RestoreThread(thread);
}

/* Of the bytes at an address, since PyTorch's tensors lack the buffer protocol. */
static PyObject *module_hash(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long address, len_bytes;
    if (!PyArg_ParseTuple(args, "KK", &address, &len_bytes))
        return NULL;
    PyThreadState *thread = len_bytes >= LEAST_UNLOCKED_BYTES ? PyEval_SaveThread() : NULL;
    uint64_t hash = XXH3_64bits((const void *)(uintptr_t)address, len_bytes);
    if (thread)
        PyEval_RestoreThread(thread);
    return PyLong_FromUnsignedLongLong(hash);
}

static PyMethodDef functions[] = {
    {"hash", module_hash, METH_VARARGS, NULL},
    {"options", module_options, METH_NOARGS, NULL},
    {"read_map", module_read_map, METH_VARARGS, NULL},
    {"add_server", module_add_server, METH_VARARGS, NULL},
    {"remove_server", module_remove_server, METH_VARARGS, NULL},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "gradkv._core",
    .m_doc = "The binding of libgradkv. Use it through the gradkv package.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void);
PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    PyObject *connection_type = module ? PyType_FromSpec(&connection_spec) : NULL;
    request_type = connection_type ? (PyTypeObject *)PyType_FromSpec(&request_spec) : NULL;
    follower_type = request_type ? (PyTypeObject *)PyType_FromSpec(&follower_spec) : NULL;
    if (!follower_type || PyModule_AddType(module, request_type) < 0 ||
        PyModule_AddType(module, follower_type) < 0 ||
        PyModule_AddType(module, (PyTypeObject *)connection_type) < 0 ||
        PyModule_AddStringConstant(module, "version", gkv_version()) < 0)
        Py_CLEAR(module);
    Py_XDECREF(connection_type);
    return module;
}
