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
peek_index_data(PyObject *part) { return peek_basic_index_type(part) ? part : peek_data(part); }

static PyObject *
unwrap(PyObject *unwrapper, PyObject *value)
{
    if (unwrapper == unwrap_data && peek_data(value))
        return Py_NewRef(peek_data(value));
    if (unwrapper == unwrap_each_data)
        return map_items(peek_data, value, unwrapper);
    if (unwrapper == unchanged)
        return Py_NewRef(value);
    if (unwrapper == index_parts)
        return PyTuple_CheckExact(value) ? Py_NewRef(value) : tuple_of(&value, 1);
    if (unwrapper == unwrap_index && peek_data(value))
        return PyTuple_Pack(1, peek_data(value));
    if (unwrapper == unwrap_index && PyTuple_CheckExact(value))
        return map_items(peek_index_data, value, unwrapper);
    PyObject *cast = PyMethod_Check(unwrapper) ? PyMethod_GET_SELF(unwrapper) : NULL;
    if (peek(cast, NumberCast_number_type) == (PyObject *)Py_TYPE(value)) {
        PyObject *constants = peek(cast, NumberCast_constants), *cached = NULL;
        if (constants && PyDict_Check(constants) && (cached = PyDict_GetItem(constants, value)))
            return Py_NewRef(cached);
    }
    else if (cast && peek(value, Tensor__storage) == Py_None) {
        PyObject *dtype = peek(cast, TensorCast_astype);
        PyObject *data = peek_data(value);
        PyArrayObject *array = data && PyArray_CheckExact(data) ? (PyArrayObject *)data : NULL;
        if (array && peek(cast, WrittenTensor_name) && PyArray_ISWRITEABLE(array))
            return Py_NewRef(data);
        if (array && PyArray_SIZE(array) <= FEW && dtype && PyArray_DescrCheck(dtype))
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

/* A tensor around one result, if it is as predicted. Else NULL, maybe with no error.
 * `first` is the op's first argument or NULL, and is no Parameter if the op views it. */
static PyObject *
wrap_output(PyObject *result, PyObject *predicted, PyObject *dtype, PyObject *first, int is_view)
{
    PyObject *array = NULL, *spec = NULL, *tensor = NULL;
    Py_XINCREF(predicted);
    if (PyArray_CheckExact(result))
        array = Py_NewRef(result);
    else if (PyArray_IsScalar(result, Generic))
        array = PyArray_FromScalar(result, NULL);
    if (array && dtype == (PyObject *)PyArray_DESCR((PyArrayObject *)array))
        spec = spec_for(predicted, (PyArrayObject *)array, first);
    if (spec && is_view && array == peek_data(first))
        tensor = Py_NewRef(first);
    else if (spec && (tensor = Tensor__data.owner->tp_alloc(Tensor__data.owner, 0))) {
        AT(tensor, Tensor__data) = Py_NewRef(array);
        AT(tensor, Tensor__spec) = Py_NewRef(spec);
        AT(tensor, Tensor__storage) = Py_NewRef(Py_None);
    }
    Py_XDECREF(predicted);
    Py_XDECREF(array);
    Py_XDECREF(spec);
    return tensor;
}

/* Like `wrap_output`, for the tuple or the NamedTuple that `executable.out_parts` describes. */
static PyObject *
wrap_each_output(PyObject *executable, PyObject *result, PyObject *first, int is_view)
{
    PyObject *parts = peek_tuple(executable, Executable_out_parts);
    PyObject *container = peek(executable, Executable_out_container);
    if (!parts || !container || !PyType_Check(container) ||
        !PyType_IsSubtype((PyTypeObject *)container, &PyTuple_Type) ||
        !(PyTuple_Check(result) || PyList_Check(result)))
        return NULL;
    Py_INCREF(parts);
    Py_ssize_t count = PyTuple_GET_SIZE(parts);
    Py_INCREF(container);
    PyObject *outputs = PyTuple_New(count);
    for (Py_ssize_t i = 0; outputs && i < count; i++) {
        PyObject *part = ITEMS(parts)[i], *tensor = NULL;
        if (Py_SIZE(result) == count && PyTuple_Check(part) && PyTuple_GET_SIZE(part) == 2)
            tensor = wrap_output(PySequence_Fast_ITEMS(result)[i], ITEMS(part)[0], ITEMS(part)[1],
                                 first, is_view);
        if (tensor)
            PyTuple_SET_ITEM(outputs, i, tensor);
        else
            Py_CLEAR(outputs);
    }
    if (outputs && container != (PyObject *)&PyTuple_Type) { /* tuple.__new__(container, outputs) */
        PyObject *args = tuple_of(&outputs, 1);
        PyTypeObject *type = (PyTypeObject *)container;
        Py_SETREF(outputs, args ? PyTuple_Type.tp_new(type, args, NULL) : NULL);
        Py_XDECREF(args);
    }
    Py_DECREF(container);
    Py_DECREF(parts);
    return outputs;
}

/* `wrap_plain_output` or `wrap_plain_outputs` for a built-in's result that needs no rounding, and
 * is no view of a Parameter. For any other, NULL with no error. */
static PyObject *
wrap_easily(PyObject *executable, PyObject *wrap_outputs, PyObject *result, Values *values)
{
    PyObject *first = values->count ? values->items[0] : NULL;
    int is_view = peek(executable, Executable_is_view) != Py_False;
    if (is_view && peek(first, Tensor__storage) != Py_None)
        return NULL;
    if (wrap_outputs != wrap_plain_output)
        return wrap_each_output(executable, result, first, is_view);
    return wrap_output(result, peek(executable, Executable_out_spec),
                       peek(executable, Executable_out_dtype), first, is_view);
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

    if (result)
        output = wrap_easily(executable, wrap_outputs, result, values);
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
