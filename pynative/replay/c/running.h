/* `run_executable` of backend/executable.py, with the easy cases of backend/cpu/. */

#define FEW 256 /* Elements. For more, the unwrapper's own cast may be quicker than NumPy's. */

static PyObject *
astype(PyObject *array, PyObject *dtype)
{
    Py_INCREF(array);
    Py_INCREF(dtype); /* The new array takes this reference. */
    PyArrayObject *source = (PyArrayObject *)array;
    PyObject *cast = PyArray_NewLikeArray(source, NPY_KEEPORDER, (PyArray_Descr *)dtype, 0);
    if (cast && PyArray_CopyInto((PyArrayObject *)cast, source) < 0)
        Py_CLEAR(cast);
    Py_DECREF(array);
    return cast;
}

static PyObject *
unwrap(PyObject *unwrapper, PyObject *value)
{
    if (unwrapper == unwrap_data && peek_data(value))
        return Py_NewRef(peek_data(value));
    if (unwrapper == unwrap_each_data)
        return map_tensors(peek_data, value, unwrapper);
    if (unwrapper == index_parts && !PyTuple_CheckExact(value))
        return tuple_of(&value, 1);
    PyObject *cast = PyMethod_Check(unwrapper) ? PyMethod_GET_SELF(unwrapper) : NULL;
    if (peek(cast, NumberCast_number_type) == (PyObject *)Py_TYPE(value)) {
        PyObject *constants = peek(cast, NumberCast_constants), *cached = NULL;
        if (constants && PyDict_Check(constants) && (cached = PyDict_GetItem(constants, value)))
            return Py_NewRef(cached);
    }
    else if (cast && peek(value, Tensor__storage) == Py_None) {
        PyObject *dtype = peek(cast, TensorCast_astype);
        PyObject *data = peek_data(value);
        int is_few = data && PyArray_CheckExact(data) && PyArray_SIZE((PyArrayObject *)data) <= FEW;
        if (is_few && dtype && PyArray_DescrCheck(dtype))
            return astype(data, dtype);
    }
    return PyObject_CallOneArg(unwrapper, value);
}

/* Fill the gaps in a plan's arguments. False, with an error set, if that fails. */
static int
unwrap_arguments(PyObject *unwrappers, Values *values, Values *arguments)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(unwrappers); i++) {
        PyObject *pair = ITEMS(unwrappers)[i];
        int is_pair = PyTuple_Check(pair) && PyTuple_GET_SIZE(pair) == 2;
        Py_ssize_t end = Py_MIN(values->count, arguments->count);
        Py_ssize_t position = is_pair ? as_position(ITEMS(pair)[0], end) : -1;
        PyObject *unwrapped = position < 0 ? damaged("a unwrapper that is no (position, function)")
                                        : unwrap(ITEMS(pair)[1], values->items[position]);
        if (!unwrapped)
            return 0;
        Py_SETREF(arguments->items[position], unwrapped);
    }
    return 1;
}

static int
has_shape(PyArrayObject *array, PyObject *shape)
{
    if (!shape || PyTuple_GET_SIZE(shape) != PyArray_NDIM(array))
        return 0;
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        if (as_position(ITEMS(shape)[axis], PY_SSIZE_T_MAX) != PyArray_DIM(array, axis))
            return 0;
    return 1;
}

/* The spec of a plan's one output, if the array is as predicted. Else NULL, maybe with no error. */
static PyObject *
spec_for(PyObject *executable, PyArrayObject *array)
{
    PyObject *spec = peek(executable, Executable_out_spec);
    if (peek(executable, Executable_out_dtype) != (PyObject *)PyArray_DESCR(array))
        return NULL;
    if (has_shape(array, peek_tuple(spec, TensorSpec_shape)))
        return Py_NewRef(spec);
    if (peek(spec, TensorSpec_shape) != Py_None || !peek(spec, TensorSpec_dtype))
        return NULL;
    /* The plan serves results of any shape, as that of a slice does. */
    PyObject *dtype = Py_NewRef(peek(spec, TensorSpec_dtype));
    PyObject *shape = PyArray_IntTupleFromIntp(PyArray_NDIM(array), PyArray_DIMS(array));
    spec = shape ? PyObject_Vectorcall(spec_of, (PyObject *[]){shape, dtype}, 2, NULL) : NULL;
    Py_XDECREF(shape);
    Py_DECREF(dtype);
    return spec;
}

/* `wrap_plain_output` for a result that needs no rounding, and is no view of a Parameter.
 * For any other, NULL with no error. `viewed` is the first input of an op that views, or NULL. */
static PyObject *
wrap_easily(PyObject *executable, PyObject *result, PyObject *viewed)
{
    if (viewed && peek(viewed, Tensor__storage) != Py_None)
        return NULL;
    PyObject *array = NULL, *tensor = NULL;
    if (PyArray_CheckExact(result))
        array = Py_NewRef(result);
    else if (PyArray_IsScalar(result, Generic))
        array = PyArray_FromScalar(result, NULL);
    PyObject *spec = array ? spec_for(executable, (PyArrayObject *)array) : NULL;
    if (spec && array == peek_data(viewed))
        tensor = Py_NewRef(viewed);
    else if (spec && (tensor = Tensor__data.owner->tp_alloc(Tensor__data.owner, 0))) {
        AT(tensor, Tensor__data) = Py_NewRef(array);
        AT(tensor, Tensor__spec) = Py_NewRef(spec);
        AT(tensor, Tensor__storage) = Py_NewRef(Py_None);
    }
    Py_XDECREF(array);
    Py_XDECREF(spec);
    return tensor;
}

static PyObject *
run_executable(PyObject *executable, Values *values)
{
    PyObject *unwrappers = Py_XNewRef(peek_tuple(executable, Executable_unwrap_inputs));
    PyObject *keywords = Py_XNewRef(peek_tuple(executable, Executable_keywords));
    PyObject *kernel = Py_XNewRef(peek(executable, Executable_kernel));
    PyObject *wrap_outputs = Py_XNewRef(peek(executable, Executable_wrap_outputs));
    PyObject *result = NULL, *output = NULL;
    int ignores_fp_errors = peek(executable, Executable_ignores_fp_errors) != Py_False;
    Values arguments;
    int is_whole = unwrappers && keywords && kernel && wrap_outputs;
    if (!fill(&arguments, peek(executable, Executable_arguments)) || !is_whole)
        damaged("something other than a prepared plan");
    else if (unwrap_arguments(unwrappers, values, &arguments))
        result = call_kernel(kernel, &arguments, keywords, ignores_fp_errors);
    release(&arguments);

    int is_view = peek(executable, Executable_is_view) != Py_False;
    PyObject *viewed = is_view && values->count ? values->items[0] : NULL;
    if (result && wrap_outputs == wrap_plain_output)
        output = wrap_easily(executable, result, viewed);
    if (result && !output && !PyErr_Occurred()) {
        PyObject *tuple = tuple_of(values->items, values->count);
        PyObject *all[] = {executable, result, tuple};
        if (tuple)
            output = PyObject_Vectorcall(wrap_outputs, all, 3, NULL);
        Py_XDECREF(tuple);
    }
    Py_XDECREF(unwrappers);
    Py_XDECREF(keywords);
    Py_XDECREF(kernel);
    Py_XDECREF(wrap_outputs);
    Py_XDECREF(result);
    return output;
}
