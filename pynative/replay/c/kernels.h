/* Calling a kernel. For small arrays, a ufunc's inner loop is called without its set-up. */

#define SMALL 8192 /* Elements. Above this, NumPy's own set-up costs little and frees the GIL. */

/* The position of a ufunc's inner loop for just these arrays, if one call of it will do. Else -1.
 * That takes small, contiguous arrays of numbers, each 0-d or of the shape of `*like`. */
static int
find_inner_loop(PyUFuncObject *ufunc, Values *arguments, PyArrayObject **like)
{
    int count = ufunc->nin;
    if (ufunc->core_enabled || ufunc->nout != 1 || count < 1 || count > 2)
        return -1;
    if (count != arguments->count)
        return -1;
    char types[2];
    *like = NULL;
    for (int i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)arguments->items[i];
        if (!PyArray_CheckExact(array) || !PyArray_ISCARRAY_RO(array) || !PyArray_ISNUMBER(array))
            return -1;
        if (!*like || PyArray_NDIM(*like) == 0)
            *like = array;
        else if (PyArray_NDIM(array) != 0 && !PyArray_SAMESHAPE(array, *like))
            return -1;
        types[i] = (char)PyArray_TYPE(array);
    }
    npy_intp size = PyArray_SIZE(*like);
    if (size == 0 || size > SMALL || (size == 1 && PyArray_NDIM(*like) != 0))
        return -1; /* For one element NumPy chooses other strides, and loops go by strides. */
    for (int k = 0; k < ufunc->ntypes; k++) {
        const char *listed = ufunc->types + k * (count + 1);
        if (listed[0] == types[0] && listed[count - 1] == types[count - 1])
            return ufunc->functions[k] ? k : -1; /* NumPy keeps some loops elsewhere. */
    }
    return -1;
}

static PyObject *
call_inner_loop(PyUFuncObject *ufunc, int loop, Values *arguments, PyArrayObject *like)
{
    int count = ufunc->nin, type = ufunc->types[loop * (count + 1) + count];
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(like), PyArray_DIMS(like), type);
    if (!result)
        return NULL;
    char *data[3];
    npy_intp strides[3], size = PyArray_SIZE(like);
    for (int i = 0; i <= count; i++) {
        PyArrayObject *array = (PyArrayObject *)(i < count ? arguments->items[i] : result);
        data[i] = PyArray_BYTES(array);
        strides[i] = i < count && PyArray_NDIM(array) == 0 ? 0 : PyArray_ITEMSIZE(array);
    }
    ufunc->functions[loop](data, &size, strides, ufunc->data ? ufunc->data[loop] : NULL);
    if (PyErr_Occurred())
        Py_CLEAR(result);
    return result;
}

/* The last of `arguments` go by the names in `keywords`. */
static PyObject *
call_kernel(PyObject *kernel, Values *arguments, PyObject *keywords, int ignores_fp_errors)
{
    Py_ssize_t named = PyTuple_GET_SIZE(keywords), positional = arguments->count - named;
    if (Py_IS_TYPE(kernel, &PyUFunc_Type) && named == 0 && ignores_fp_errors) {
        PyArrayObject *like;
        int loop = find_inner_loop((PyUFuncObject *)kernel, arguments, &like);
        if (loop >= 0)
            return call_inner_loop((PyUFuncObject *)kernel, loop, arguments, like);
    }
    for (Py_ssize_t i = 0; i < named; i++)
        if (positional < 0 || !PyUnicode_Check(ITEMS(keywords)[i]))
            return damaged("a plan whose keywords do not name its last arguments");
    if (!ignores_fp_errors)
        return PyObject_Vectorcall(kernel, arguments->items, positional, named ? keywords : NULL);
    PyObject *result = NULL, *context = PyContext_Copy(FP_ERRORS_IGNORED);
    if (context && PyContext_Enter(context) == 0) {
        result = PyObject_Vectorcall(kernel, arguments->items, positional, named ? keywords : NULL);
        if (PyContext_Exit(context) < 0)
            Py_CLEAR(result);
    }
    Py_XDECREF(context);
    return result;
}
