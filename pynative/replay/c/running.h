/* `run_plan` of plan/running.py, with the easy cases of loading.py and results.py. */

#define FEW 256 /* Elements. For more, the loader's own cast may be quicker than NumPy's. */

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
load(PyObject *loader, PyObject *value)
{
    if (loader == load_data && peek_data(value))
        return Py_NewRef(peek_data(value));
    if (loader == load_each_data)
        return map_tensors(peek_data, value, loader);
    if (loader == index_parts && !PyTuple_CheckExact(value))
        return tuple_of(&value, 1);
    if (PyMethod_Check(loader) && peek(value, Tensor__master) == Py_None) {
        PyObject *dtype = peek(PyMethod_GET_SELF(loader), CastLoader_astype);
        PyObject *data = peek_data(value);
        int is_few = data && PyArray_CheckExact(data) && PyArray_SIZE((PyArrayObject *)data) <= FEW;
        if (is_few && dtype && PyArray_DescrCheck(dtype))
            return astype(data, dtype);
    }
    return PyObject_CallOneArg(loader, value);
}

/* Fill the gaps in a plan's arguments. False, with an error set, if that fails. */
static int
load_arguments(PyObject *loaders, Values *values, Values *arguments)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(loaders); i++) {
        PyObject *pair = ITEMS(loaders)[i];
        int is_pair = PyTuple_Check(pair) && PyTuple_GET_SIZE(pair) == 2;
        Py_ssize_t end = Py_MIN(values->count, arguments->count);
        Py_ssize_t position = is_pair ? as_position(ITEMS(pair)[0], end) : -1;
        PyObject *loaded = position < 0 ? damaged("a loader that is no (position, function)")
                                        : load(ITEMS(pair)[1], values->items[position]);
        if (!loaded)
            return 0;
        Py_SETREF(arguments->items[position], loaded);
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
spec_for(PyObject *plan, PyArrayObject *array)
{
    PyObject *spec = peek(plan, Plan_out_spec);
    if (peek(plan, Plan_out_dtype) != (PyObject *)PyArray_DESCR(array))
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

/* `finish_plain` for a result that needs no rounding, and is no view of a Parameter.
 * For any other, NULL with no error. `viewed` is the first input of an op that views, or NULL. */
static PyObject *
finish_easily(PyObject *plan, PyObject *result, PyObject *viewed)
{
    if (viewed && peek(viewed, Tensor__master) != Py_None)
        return NULL;
    PyObject *array = NULL, *tensor = NULL;
    if (PyArray_CheckExact(result))
        array = Py_NewRef(result);
    else if (PyArray_IsScalar(result, Generic))
        array = PyArray_FromScalar(result, NULL);
    PyObject *spec = array ? spec_for(plan, (PyArrayObject *)array) : NULL;
    if (spec && array == peek_data(viewed))
        tensor = Py_NewRef(viewed);
    else if (spec && (tensor = Tensor__data.owner->tp_alloc(Tensor__data.owner, 0))) {
        AT(tensor, Tensor__data) = Py_NewRef(array);
        AT(tensor, Tensor__spec) = Py_NewRef(spec);
        AT(tensor, Tensor__master) = Py_NewRef(Py_None);
    }
    Py_XDECREF(array);
    Py_XDECREF(spec);
    return tensor;
}

static PyObject *
run_plan(PyObject *plan, Values *values)
{
    PyObject *loaders = Py_XNewRef(peek_tuple(plan, Plan_loaders));
    PyObject *keywords = Py_XNewRef(peek_tuple(plan, Plan_keywords));
    PyObject *kernel = Py_XNewRef(peek(plan, Plan_kernel));
    PyObject *finish = Py_XNewRef(peek(plan, Plan_finish));
    PyObject *result = NULL, *output = NULL;
    int needs_quiet = peek(plan, Plan_needs_quiet) != Py_False;
    Values arguments;
    if (!fill(&arguments, peek(plan, Plan_arguments)) || !(loaders && keywords && kernel && finish))
        damaged("something other than a prepared plan");
    else if (load_arguments(loaders, values, &arguments))
        result = call_kernel(kernel, &arguments, keywords, needs_quiet);
    release(&arguments);

    int is_view = peek(plan, Plan_is_view) != Py_False;
    if (result && finish == finish_plain)
        output = finish_easily(plan, result, is_view && values->count ? values->items[0] : NULL);
    if (result && !output && !PyErr_Occurred()) {
        PyObject *tuple = tuple_of(values->items, values->count);
        if (tuple)
            output = PyObject_Vectorcall(finish, (PyObject *[]){plan, result, tuple}, 3, NULL);
        Py_XDECREF(tuple);
    }
    Py_XDECREF(loaders);
    Py_XDECREF(keywords);
    Py_XDECREF(kernel);
    Py_XDECREF(finish);
    Py_XDECREF(result);
    return output;
}
