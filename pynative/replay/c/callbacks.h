/* Handing a call back to Python. */

typedef struct {
    PyObject *const *args; /* The values of the keywords follow the positional ones. */
    Py_ssize_t count;
    PyObject *keywords;    /* Their names, or NULL. */
} Given;

static PyObject *
keywords_of(Given given)
{
    PyObject *kwargs = PyDict_New();
    for (Py_ssize_t i = 0; kwargs && given.keywords && i < PyTuple_GET_SIZE(given.keywords); i++)
        if (PyDict_SetItem(kwargs, ITEMS(given.keywords)[i], given.args[given.count + i]) < 0)
            Py_CLEAR(kwargs);
    return kwargs;
}

/* self.<method>(first, values, args, kwargs), without whichever of the first two is NULL. */
static PyObject *
call_back(PyObject *self, PyObject *method, PyObject *first, Values *values, Given given)
{
    PyObject *tuple = values ? tuple_of(values->items, values->count) : NULL, *result = NULL;
    PyObject *args = tuple_of(given.args, given.count), *kwargs = keywords_of(given);
    if (args && kwargs && (tuple || !values)) {
        PyObject *all[] = {self, first, tuple, args, kwargs}, *present[5];
        size_t count = 0;
        for (int i = 0; i < 5; i++)
            if (all[i])
                present[count++] = all[i];
        result = PyObject_VectorcallMethod(method, present, count, NULL);
    }
    Py_XDECREF(tuple);
    Py_XDECREF(args);
    Py_XDECREF(kwargs);
    return result;
}

/* Let self.<method>(error), with any given arguments after it, raise the error that is set. */
static PyObject *
pass_error(PyObject *self, PyObject *method, Given *given)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *never = given ? call_back(self, method, error, NULL, *given)
                            : PyObject_CallMethodOneArg(self, method, error);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return never;
}

/* Reset a context variable, and release the token. Any error that is set stays. */
static void
reset(PyObject *variable, PyObject *token)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (PyContextVar_Reset(variable, token) < 0)
        PyErr_WriteUnraisable(token);
    Py_DECREF(token);
    PyErr_Restore(type, error, traceback);
}
