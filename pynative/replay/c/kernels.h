/* Calling a kernel. For small arrays, a ufunc's inner loop is called without its set-up. */

#define SMALL 8192 /* Elements. Above this, NumPy's own set-up costs little and frees the GIL. */

/* An operand that broadcasts is expanded into a buffer. NumPy expands small operands too. */
#define EXPANDED_BYTES 4096
#define EXPANDED_ELEMENTS 1024

typedef struct {
    int rank;
    npy_intp sizes[NPY_MAXDIMS], elements;
} Shape;

/* The size of an array along an axis of a shape whose rank may be greater. */
static npy_intp
size_along(PyArrayObject *array, Shape *shape, int axis)
{
    axis -= shape->rank - PyArray_NDIM(array);
    return axis < 0 ? 1 : PyArray_DIM(array, axis);
}

/* Find the shape that two arrays broadcast to. False if there is none, or it is empty or large. */
static int
broadcast_shape(PyArrayObject *first, PyArrayObject *last, Shape *shape)
{
    shape->rank = Py_MAX(PyArray_NDIM(first), PyArray_NDIM(last));
    shape->elements = 1;
    for (int axis = 0; axis < shape->rank; axis++) {
        npy_intp a = size_along(first, shape, axis), b = size_along(last, shape, axis);
        npy_intp size = shape->sizes[axis] = a == 1 ? b : a;
        if ((b != 1 && b != size) || size == 0 || size > SMALL || (shape->elements *= size) > SMALL)
            return 0;
    }
    return 1;
}

/* Whether broadcasting an array to a shape takes no copy, or a small one. */
static int
broadcasts_cheaply(PyArrayObject *array, Shape *shape)
{
    npy_intp size = shape->elements, own_size = PyArray_SIZE(array);
    return own_size == 1 || own_size == size ||
           (size <= EXPANDED_ELEMENTS && size * PyArray_ITEMSIZE(array) <= EXPANDED_BYTES);
}

/* Repeat each block, from the last, so that none is overwritten before it is read. */
static inline void
repeat_blocks(char *buffer, npy_intp blocks, npy_intp bytes, npy_intp times)
{
    for (npy_intp from = blocks - 1; from >= 0; from--)
        for (npy_intp to = from * times; to < (from + 1) * times; to++)
            memmove(buffer + to * bytes, buffer + from * bytes, bytes);
}

/* Write an array into a buffer, broadcast to a shape. */
static void
expand(PyArrayObject *array, Shape *shape, char *buffer)
{
    npy_intp blocks = PyArray_SIZE(array), bytes = PyArray_ITEMSIZE(array);
    memcpy(buffer, PyArray_BYTES(array), blocks * bytes);
    for (int axis = shape->rank - 1; axis >= 0; axis--) {
        npy_intp size = shape->sizes[axis];
        if (size_along(array, shape, axis) == size)
            blocks /= size;
        else if (bytes == 4) /* With a constant size, the compiler calls no function. */
            repeat_blocks(buffer, blocks, 4, size);
        else if (bytes == 8)
            repeat_blocks(buffer, blocks, 8, size);
        else if (bytes == 2)
            repeat_blocks(buffer, blocks, 2, size);
        else if (bytes == 1)
            repeat_blocks(buffer, blocks, 1, size);
        else
            repeat_blocks(buffer, blocks, bytes, size);
        bytes *= size;
    }
}

/* The position of a ufunc's inner loop for just these arrays, if one call of it will do. Else -1.
 * That takes small, contiguous arrays of numbers. `shape` gets the result's shape. */
static int
find_inner_loop(PyUFuncObject *ufunc, Values *arguments, Shape *shape)
{
    int count = ufunc->nin;
    if (ufunc->core_enabled || ufunc->nout != 1 || count < 1 || count > 2)
        return -1;
    if (count != arguments->count)
        return -1;
    char types[2];
    for (int i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)arguments->items[i];
        if (!PyArray_CheckExact(array) || !PyArray_ISCARRAY_RO(array) || !PyArray_ISNUMBER(array))
            return -1;
        types[i] = (char)PyArray_TYPE(array);
    }
    PyArrayObject *first = (PyArrayObject *)arguments->items[0];
    PyArrayObject *last = (PyArrayObject *)arguments->items[count - 1];
    if (!broadcast_shape(first, last, shape) || !broadcasts_cheaply(first, shape) ||
        !broadcasts_cheaply(last, shape))
        return -1;
    if (shape->elements == 1 && shape->rank != 0)
        return -1; /* For one element NumPy chooses other strides, and loops go by strides. */
    for (int k = 0; k < ufunc->ntypes; k++) {
        const char *listed = ufunc->types + k * (count + 1);
        if (listed[0] == types[0] && listed[count - 1] == types[count - 1])
            return ufunc->functions[k] ? k : -1; /* NumPy keeps some loops elsewhere. */
    }
    return -1;
}

/* Fill `result` and return it. This takes the reference to `result`, which may be NULL. */
static PyObject *
call_inner_loop(PyUFuncObject *ufunc, int loop, Values *arguments, Shape *shape, PyObject *result)
{
    if (!result)
        return NULL;
    npy_longdouble buffers[2][EXPANDED_BYTES / sizeof(npy_longdouble)]; /* Aligned for any dtype. */
    char *data[3];
    npy_intp strides[3], size = shape->elements;
    for (int i = 0, count = ufunc->nin; i <= count; i++) {
        PyArrayObject *array = (PyArrayObject *)(i < count ? arguments->items[i] : result);
        npy_intp own_size = PyArray_SIZE(array);
        data[i] = PyArray_BYTES(array);
        strides[i] = i < count && own_size == 1 ? 0 : PyArray_ITEMSIZE(array);
        if (i < count && own_size != 1 && own_size != size)
            expand(array, shape, data[i] = (char *)buffers[i]);
    }
    ufunc->functions[loop](data, &size, strides, ufunc->data ? ufunc->data[loop] : NULL);
    if (PyErr_Occurred())
        Py_CLEAR(result);
    return result;
}

/* The ufunc that a kernel of ops/library/in_place.py computes into its first input, or NULL. */
static PyObject *
in_place_ufunc(PyObject *kernel)
{
    PyObject *names = PyFunction_Check(kernel) ? ((PyFunctionObject *)kernel)->func_dict : NULL;
    return names ? PyDict_GetItemString(names, "in_place_ufunc") : NULL;
}

/* Whether an inner loop may write its results of a type straight into its input `x1`. */
static int
can_overwrite(PyArrayObject *x1, PyArrayObject *x2, int type)
{
    uintptr_t start1 = (uintptr_t)PyArray_BYTES(x1), start2 = (uintptr_t)PyArray_BYTES(x2);
    int overlap = start1 < start2 + PyArray_NBYTES(x2) && start2 < start1 + PyArray_NBYTES(x1);
    return !overlap && PyArray_NDIM(x1) && PyArray_ISWRITEABLE(x1) && PyArray_TYPE(x1) == type;
}

/* The kernel's result, if an inner loop can give it. Else NULL, with no error unless that fails. */
static PyObject *
try_inner_loop(PyObject *kernel, Values *arguments)
{
    PyObject *in_place = in_place_ufunc(kernel);
    PyUFuncObject *ufunc = (PyUFuncObject *)(in_place ? in_place : kernel);
    Shape shape;
    int loop = Py_IS_TYPE(ufunc, &PyUFunc_Type) ? find_inner_loop(ufunc, arguments, &shape) : -1;
    if (loop < 0)
        return NULL;
    int type = ufunc->types[loop * ufunc->nargs + ufunc->nin];
    PyArrayObject *x1 = (PyArrayObject *)arguments->items[0];
    PyArrayObject *x2 = (PyArrayObject *)arguments->items[ufunc->nin - 1];
    PyObject *result = NULL;
    if (!in_place)
        result = PyArray_SimpleNew(shape.rank, shape.sizes, type);
    else if (PyArray_NDIM(x1) == shape.rank && PyArray_SIZE(x1) == shape.elements &&
             can_overwrite(x1, x2, type))
        result = Py_NewRef(x1);
    return call_inner_loop(ufunc, loop, arguments, &shape, result);
}

/* The last of `arguments` go by the names in `keywords`. */
static PyObject *
call_kernel(PyObject *kernel, Values *arguments, PyObject *keywords, int ignores_fp_errors)
{
    Py_ssize_t named = PyTuple_GET_SIZE(keywords), positional = arguments->count - named;
    if (named == 0 && ignores_fp_errors) {
        PyObject *result = try_inner_loop(kernel, arguments);
        if (result || PyErr_Occurred())
            return result;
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
