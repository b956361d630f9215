/* Finding a plan: the easy cases of replay/keys.py. */

static int
is_tuple_of_ints(PyObject *value)
{
    if (!PyTuple_CheckExact(value))
        return 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); i++)
        if (!PyLong_CheckExact(ITEMS(value)[i]))
            return 0;
    return 1;
}

static PyObject *
key_part(PyObject *key_function, PyObject *value)
{
    PyObject *part = NULL, *type = (PyObject *)Py_TYPE(value);
    if (value == Py_None || key_function == dynamic_attribute_key)
        part = Py_None;
    else if (key_function == operand_key)
        part = PyFloat_CheckExact(value) || PyLong_CheckExact(value) ? type : peek_key(value);
    else if (key_function == sequence_key)
        return map_tensors(peek_key, value, sequence_key);
    else if (key_function == index_key && (PyLong_CheckExact(value) || PySlice_Check(value)))
        part = type;
    else if (key_function == attribute_key && PyBool_Check(value))
        part = value == Py_True ? TRUE_KEY : FALSE_KEY;
    else if (key_function == attribute_key)
        part = PyLong_CheckExact(value) || is_tuple_of_ints(value) ? value : NULL;
    return part ? Py_NewRef(part) : PyObject_CallOneArg(key_function, value);
}

/* The plan for these values. If there is none, NO_KEY where a value has no key, and else None. */
static PyObject *
look_up(PyObject *dispatcher, PyObject *context_key, Values *values)
{
    PyObject *functions = Py_XNewRef(peek_tuple(dispatcher, OpDispatcher_key_functions));
    PyObject *found = Py_XNewRef(peek(dispatcher, OpDispatcher_executables));
    int is_whole = functions && found && PyTuple_GET_SIZE(functions) == values->count;
    if (!is_whole)
        Py_XSETREF(found, damaged("no plans, or no key function for each parameter"));
    /* One level of dicts for the context, then one for each value. */
    for (Py_ssize_t i = -1; found && PyDict_CheckExact(found) && i < values->count; i++) {
        PyObject *part =
            i < 0 ? Py_NewRef(context_key) : key_part(ITEMS(functions)[i], values->items[i]);
        PyObject *next = part ? PyDict_GetItemWithError(found, part) : NULL;
        if (!next && !PyErr_Occurred())
            next = part == NO_KEY ? NO_KEY : Py_None;
        Py_SETREF(found, Py_XNewRef(next));
        Py_XDECREF(part);
    }
    Py_XDECREF(functions);
    return found;
}
