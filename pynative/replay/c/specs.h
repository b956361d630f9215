/* The spec of a result: the easy cases of `spec_of` in ops/spec.py. */

/* Whether an array has a shape, in which `unknown` stands for any size. It may be NULL. */
static int
has_shape(PyArrayObject *array, PyObject *shape, PyObject *unknown)
{
    if (!shape || PyTuple_GET_SIZE(shape) != PyArray_NDIM(array))
        return 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        PyObject *size = ITEMS(shape)[axis];
        if (size != unknown && as_position(size, PY_SSIZE_T_MAX) != PyArray_DIM(array, axis))
            return 0;
    }
    return 1;
}

/* `f"{dtype.name}{array.shape}"`, for an array with at least one axis. */
static PyObject *
spec_key(PyObject *dtype, PyArrayObject *array)
{
    /* It is written backwards. A size has at most 19 digits, and 2 characters come before it. */
    char text[NPY_MAXDIMS * 21 + 2], *end = text + sizeof(text), *start = end;
    *--start = ')';
    if (PyArray_NDIM(array) == 1)
        *--start = ',';
    for (int axis = PyArray_NDIM(array) - 1; axis >= 0; axis--) {
        npy_intp size = PyArray_DIM(array, axis);
        do
            *--start = (char)('0' + size % 10);
        while (size /= 10);
        if (axis > 0)
            *--start = ' ';
        *--start = axis > 0 ? ',' : '(';
    }
    PyObject *name = PyObject_GetAttr(dtype, name_name);
    PyObject *shape = name ? PyUnicode_FromStringAndSize(start, end - start) : NULL;
    PyObject *key = shape ? PyUnicode_Concat(name, shape) : NULL;
    Py_XDECREF(name);
    Py_XDECREF(shape);
    return key;
}

/* `_build`: a plain spec like `predicted`, with the shape of an array of the same rank. */
static PyObject *
new_spec(PyObject *predicted, PyObject *dtype, PyObject *shape, PyArrayObject *array)
{
    PyObject *spec = TensorSpec_key.owner->tp_alloc(TensorSpec_key.owner, 0);
    if (!spec)
        return NULL;
    Slot same[] = {TensorSpec_ndim, TensorSpec_dtype, TensorSpec_layout, TensorSpec_device,
                   TensorSpec_rank_key};
    for (size_t i = 0; i < Py_ARRAY_LENGTH(same); i++)
        AT(spec, same[i]) = Py_XNewRef(AT(predicted, same[i]));
    AT(spec, TensorSpec_shape) = Py_NewRef(shape);
    if (!(AT(spec, TensorSpec_size) = PyLong_FromSsize_t(PyArray_SIZE(array))) ||
        !(AT(spec, TensorSpec_key) = spec_key(dtype, array)))
        Py_CLEAR(spec);
    return spec;
}

/* The interned spec if there is one. A new one is not interned: most are soon dropped. */
static PyObject *
spec_of(PyObject *predicted, PyObject *dtype, PyArrayObject *array)
{
    PyObject *shape = PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array));
    PyObject *specs = shape ? PyDict_GetItemWithError(INTERNED, dtype) : NULL;
    PyObject *spec = specs ? Py_XNewRef(PyDict_GetItemWithError(specs, shape)) : NULL;
    if (specs && !spec && !PyErr_Occurred())
        spec = new_spec(predicted, dtype, shape, array);
    Py_XDECREF(shape);
    return spec;
}

/* The spec of an array of the predicted dtype, with the sizes that the prediction leaves unknown.
 * NULL, maybe with no error, if the shape is not as predicted. `input` may be NULL. */
static PyObject *
spec_for(PyObject *predicted, PyArrayObject *array, PyObject *input)
{
    PyObject *shape = peek_tuple(predicted, TensorSpec_shape);
    if (has_shape(array, shape, NULL))
        return Py_NewRef(predicted);
    PyObject *dtype = peek(predicted, TensorSpec_dtype);
    if (!dtype || !has_shape(array, shape, Py_None))
        return NULL;
    PyObject *own = peek(input, Tensor__spec); /* Most often the result is like the first input. */
    if (peek(own, TensorSpec_rank_key) == peek(predicted, TensorSpec_rank_key) &&
        has_shape(array, peek_tuple(own, TensorSpec_shape), NULL))
        return Py_NewRef(own);
    Py_INCREF(predicted);
    PyObject *spec = spec_of(predicted, dtype, array);
    Py_DECREF(predicted);
    return spec;
}
