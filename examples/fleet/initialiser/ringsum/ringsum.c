/* Stands in for an extension that is built from a checkout, such as Horovod. */
#include <Python.h>
#include <kernels.h>

static PyObject *add(PyObject *module, PyObject *args) {
    double a, b;
    if (!PyArg_ParseTuple(args, "dd", &a, &b)) return NULL;
    return PyFloat_FromDouble(kernels_add(a, b));
}

static PyMethodDef methods[] = {{"add", add, METH_VARARGS, "Adds two numbers."}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "ringsum", NULL, -1, methods};

PyMODINIT_FUNC PyInit_ringsum(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "backend", BACKEND) ||
                   PyModule_AddIntConstant(module, "revision", 1)))
        Py_CLEAR(module);
    return module;
}
