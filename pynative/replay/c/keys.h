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

/* The `peek_` functions give a borrowed part of a key, or NULL with no error for a harder case. */

static PyObject *
peek_basic_index_type(PyObject *part)
{
    int is_basic =
        PyLong_CheckExact(part) || PySlice_Check(part) || part == Py_None || part == Py_Ellipsis;
    return is_basic ? (PyObject *)Py_TYPE(part) : NULL;
}

static PyObject *
peek_index_key(PyObject *part)
{
    PyObject *type = peek_basic_index_type(part);
    return part == Py_None ? Py_None : type ? type : peek_key(part);
}

static PyObject *
peek_rank_key(PyObject *value)
{
    if (PyObject_TypeCheck(value, Tensor__spec.owner))
        return peek(AT(value, Tensor__spec), TensorSpec_rank_key);
    return value == Py_None ? Py_None : (PyObject *)Py_TYPE(value);
}

static PyObject *
tuple_index_key(PyObject *index)
{
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(index); i++)
        if (!peek_basic_index_type(ITEMS(index)[i]))
            return map_items(peek_index_key, index, index_key);
    return map_items(peek_basic_index_type, index, index_key);
}

/* `is_plain_shape`, for a tuple. */
static int
is_plain_shape(PyObject *shape)
{
    if (!is_tuple_of_ints(shape))
        return 0;
    double count = 1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(shape); i++) {
        int overflow;
        long long size = PyLong_AsLongLongAndOverflow(ITEMS(shape)[i], &overflow);
        if (overflow || size == 0 || size < -1)
            return 0;
        count *= size < 0 ? 1.0 : (double)size;
    }
    return count <= 0x1p40;
}

static PyObject *
attribute_part(PyObject *value)
{
    if (PyBool_Check(value))
        return Py_NewRef(value == Py_True ? TRUE_KEY : FALSE_KEY);
    if (PyLong_CheckExact(value) || is_tuple_of_ints(value))
        return Py_NewRef(value);
    if (PyUnicode_CheckExact(value) || PyObject_TypeCheck(value, (PyTypeObject *)Number))
        return PyTuple_Pack(2, Py_TYPE(value), value);
    return PyObject_CallOneArg(attribute_key, value);
}

static PyObject *
key_part(PyObject *function, PyObject *value)
{
    PyObject *part = NULL, *type = (PyObject *)Py_TYPE(value);
    if (value == Py_None || function == dynamic_attribute_key)
        part = Py_None;
    else if (function == operand_key)
        part = PyFloat_CheckExact(value) || PyLong_CheckExact(value) ? type : peek_key(value);
    else if (function == attribute_key)
        return attribute_part(value);
    else if (function == sequence_key)
        return map_items(peek_key, value, function);
    else if (function == index_key && PyTuple_CheckExact(value))
        return tuple_index_key(value);
    else if (function == index_key)
        part = peek_index_key(value);
    else if (function == sequence_rank_key)
        return map_items(peek_rank_key, value, function);
    else if (function == index_rank_key && PyTuple_CheckExact(value))
        return map_items(peek_rank_key, value, function);
    else if (function == operand_rank_key || function == index_rank_key)
        part = peek_rank_key(value);
    else if (function == shape_key && is_plain_shape(value))
        return PyLong_FromSsize_t(PyTuple_GET_SIZE(value));
    return part ? Py_NewRef(part) : PyObject_CallOneArg(function, value);
}

/* What a table holds for these values. If nothing, NO_KEY where a value has no key, else None. */
static PyObject *
look_up(PyObject *table, PyObject *functions, PyObject *context_key, Values *values)
{
    if (!table || !functions || PyTuple_GET_SIZE(functions) != values->count)
        return damaged("no plans, or no key function for each parameter");
    PyObject *found = Py_NewRef(table);
    Py_INCREF(functions);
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
    Py_DECREF(functions);
    return found;
}

static PyObject *
look_up_executable(PyObject *dispatcher, PyObject *context_key, Values *values)
{
    return look_up(peek(dispatcher, OpDispatcher_executables),
                   peek_tuple(dispatcher, OpDispatcher_key_functions), context_key, values);
}

/* A hash of the call's key. It differs from Python's, which does a count no harm. */
static PyObject *
hash_of_key(PyObject *dispatcher, PyObject *context_key, Values *values)
{
    PyObject *functions = Py_XNewRef(peek_tuple(dispatcher, OpDispatcher_key_functions));
    if (!functions || PyTuple_GET_SIZE(functions) != values->count) {
        Py_XDECREF(functions);
        return damaged("no key function for each parameter");
    }
    Py_hash_t own = PyObject_Hash(context_key);
    Py_uhash_t hash = (Py_uhash_t)own;
    for (Py_ssize_t i = 0; own != -1 && i < values->count; i++) {
        PyObject *part = key_part(ITEMS(functions)[i], values->items[i]);
        own = part ? PyObject_Hash(part) : -1;
        hash = hash * 1000003 + (Py_uhash_t)own;
        Py_XDECREF(part);
    }
    Py_DECREF(functions);
    return own == -1 ? NULL : PyLong_FromLong((long)(hash % 1000000007));
}
