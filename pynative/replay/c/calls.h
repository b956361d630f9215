/* `python_replay` of replay/entry.py. What is not a plain replay goes back to its `Calls`. */

typedef struct {
    PyObject *const *args; /* The values of the keywords follow the positional ones. */
    Py_ssize_t count;
    PyObject *keywords;    /* Their names, or NULL. */
} Given;

/* One value for each parameter. False, maybe with no error, for *args and for a misfit. */
static int
bind(PyObject *calls, Given given, Values *values)
{
    int fits = fill(values, peek(calls, Calls_defaults)) &&
               given.count <= as_position(peek(calls, Calls_positional), values->count + 1);
    for (Py_ssize_t i = 0; fits && i < given.count; i++)
        Py_SETREF(values->items[i], Py_NewRef(given.args[i]));
    PyObject *positions = Py_XNewRef(peek(calls, Calls_keyword_positions));
    for (Py_ssize_t i = 0; fits && given.keywords && i < PyTuple_GET_SIZE(given.keywords); i++) {
        PyObject *found = NULL;
        if (positions && PyDict_Check(positions))
            found = PyDict_GetItemWithError(positions, ITEMS(given.keywords)[i]);
        Py_ssize_t position = as_position(found, values->count);
        if ((fits = position >= given.count))
            Py_SETREF(values->items[position], Py_NewRef(given.args[given.count + i]));
    }
    Py_XDECREF(positions);
    for (Py_ssize_t i = 0; fits && i < values->count; i++)
        fits = values->items[i] != REQUIRED;
    return fits;
}

/* calls.<method>(first, values, args, kwargs), without whichever of the first two is NULL. */
static PyObject *
call_back(PyObject *calls, PyObject *method, PyObject *first, Values *values, Given given)
{
    PyObject *tuple = values ? tuple_of(values->items, values->count) : NULL, *result = NULL;
    PyObject *args = tuple_of(given.args, given.count), *kwargs = PyDict_New();
    for (Py_ssize_t i = 0; kwargs && given.keywords && i < PyTuple_GET_SIZE(given.keywords); i++)
        if (PyDict_SetItem(kwargs, ITEMS(given.keywords)[i], given.args[given.count + i]) < 0)
            Py_CLEAR(kwargs);
    if (args && kwargs && (tuple || !values)) {
        PyObject *all[] = {calls, first, tuple, args, kwargs}, *present[5];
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

/* Let `calls.fail` raise the error that is set, as a first call would have. */
static PyObject *
fail(PyObject *calls, Given given)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return NULL;
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    PyObject *never = call_back(calls, fail_name, error, NULL, given);
    Py_XDECREF(type);
    Py_XDECREF(error);
    Py_XDECREF(traceback);
    return never;
}

/* calls.<method>(values) */
static PyObject *
call_with_values(PyObject *calls, PyObject *method, Values *values)
{
    PyObject *tuple = tuple_of(values->items, values->count);
    PyObject *result = tuple ? PyObject_CallMethodOneArg(calls, method, tuple) : NULL;
    Py_XDECREF(tuple);
    return result;
}

/* Replace the values by `calls.read(values)`. False, with an error set, if that fails. */
static int
read_arrays(PyObject *calls, Values *values)
{
    PyObject *read = call_with_values(calls, read_name, values);
    if (!read)
        return 0;
    release(values);
    fill(values, read);
    Py_DECREF(read);
    return 1;
}

/* `run_plan`, where `current_run_info` finds the call. */
static PyObject *
run_users_plan(PyObject *calls, PyObject *plan, Values *values, Given given)
{
    if (Py_EnterRecursiveCall(" in a user's kernel"))
        return NULL;
    PyObject *getter = call_back(calls, run_info_getter_name, NULL, NULL, given);
    PyObject *token = getter ? PyContextVar_Set(RUNNING, getter) : NULL;
    PyObject *result = token ? run_plan(plan, values) : NULL, *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (token && PyContextVar_Reset(RUNNING, token) < 0)
        PyErr_WriteUnraisable(token);
    PyErr_Restore(type, error, traceback);
    Py_XDECREF(getter);
    Py_XDECREF(token);
    Py_LeaveRecursiveCall();
    return result;
}

static PyObject *
replay(PyObject *calls, PyObject *mode_key, Values *values, Given given)
{
    PyObject *result = NULL, *plan = look_up(calls, mode_key, values);
    if (plan == NO_KEY)
        Py_SETREF(plan, read_arrays(calls, values) ? look_up(calls, mode_key, values) : NULL);
    if (plan == Py_None)
        Py_SETREF(plan, call_with_values(calls, find_name, values));
    if (plan == Py_None || plan == NO_KEY) {
        Py_DECREF(plan);
        return call_back(calls, miss_name, NULL, values, given);
    }
    /* Python makes the writes that may have to drop a Parameter's kept casts. */
    int is_trusted = peek(calls, Calls_trusted) == Py_True;
    int is_plain = values->count && peek(values->items[0], Tensor__master) == Py_None;
    if (plan && peek(calls, Calls_writes) != Py_False && !(is_trusted && is_plain))
        result = call_back(calls, run_name, plan, values, given);
    else if (plan)
        result = is_trusted ? run_plan(plan, values) : run_users_plan(calls, plan, values, given);
    Py_XDECREF(plan);
    return result ? result : fail(calls, given);
}
