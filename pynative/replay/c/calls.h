/* `python_replay` of replay/function.py. Other calls go back to its `OpDispatcher`. */

/* One value for each parameter. False, maybe with no error, for *args and for a misfit. */
static int
bind(PyObject *dispatcher, Given given, Values *values)
{
    PyObject *positional = peek(dispatcher, OpDispatcher_positional);
    int fits = fill(values, peek(dispatcher, OpDispatcher_defaults)) &&
               given.count <= as_position(positional, values->count + 1);
    for (Py_ssize_t i = 0; fits && i < given.count; i++)
        Py_SETREF(values->items[i], Py_NewRef(given.args[i]));
    PyObject *positions = Py_XNewRef(peek(dispatcher, OpDispatcher_keyword_positions));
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

/* dispatcher.<method>(values) */
static PyObject *
call_with_values(PyObject *dispatcher, PyObject *method, Values *values)
{
    PyObject *tuple = tuple_of(values->items, values->count);
    PyObject *result = tuple ? PyObject_CallMethodOneArg(dispatcher, method, tuple) : NULL;
    Py_XDECREF(tuple);
    return result;
}

/* Replace the values by `dispatcher.convert_host_arrays(values)`. False if that raises. */
static int
read_arrays(PyObject *dispatcher, Values *values)
{
    PyObject *read = call_with_values(dispatcher, convert_host_arrays_name, values);
    if (!read)
        return 0;
    release(values);
    fill(values, read);
    Py_DECREF(read);
    return 1;
}

/* `run_executable`, where `current_run_info` finds the call. */
static PyObject *
run_users_kernel(PyObject *dispatcher, PyObject *executable, Values *values, Given given)
{
    if (Py_EnterRecursiveCall(" in a user's kernel"))
        return NULL;
    PyObject *getter = call_back(dispatcher, run_info_getter_name, NULL, NULL, given);
    PyObject *token = getter ? PyContextVar_Set(RUNNING, getter) : NULL;
    PyObject *result = token ? run_executable(executable, values) : NULL;
    if (token)
        reset(RUNNING, token);
    Py_XDECREF(getter);
    Py_LeaveRecursiveCall();
    return result;
}

/* Whether a write into a tensor needs only its kernel. Otherwise `_call_writing_kernel` runs. */
static int
is_plain(PyObject *tensor)
{
    return peek(tensor, Tensor__storage) == Py_None && PyDict_Size(COPIES) == 0 &&
           peek(peek(tensor, Tensor__spec), TensorSpec_layout) == Py_None && peek_data(tensor) &&
           PyArray_CheckExact(peek_data(tensor));
}

static PyObject *
replay(PyObject *dispatcher, PyObject *context, PyObject *key, PyObject *chain, Values *values,
       Given given)
{
    PyObject *result = NULL, *executable = look_up_executable(dispatcher, key, values);
    if (executable == NO_KEY) {
        int is_read = read_arrays(dispatcher, values);
        Py_SETREF(executable, is_read ? look_up_executable(dispatcher, key, values) : NULL);
    }
    if (executable == Py_None && chain == Py_None) /* Interceptors need a plan with sizes. */
        Py_SETREF(executable, find_for_any_sizes(dispatcher, key, values));
    if (executable == Py_None)
        Py_SETREF(executable, call_with_values(dispatcher, find_name, values));
    if (executable == Py_None || executable == NO_KEY) {
        Py_DECREF(executable);
        return call_back(dispatcher, miss_name, chain, values, given);
    }
    if (executable && chain != Py_None) {
        result = intercept(dispatcher, context, chain, executable, values, given);
        Py_DECREF(executable);
        return result;
    }
    int is_builtin = peek(dispatcher, OpDispatcher_numpy_kernel) == Py_True;
    int writes = peek(dispatcher, OpDispatcher_writes) != Py_False;
    if (executable && writes && !(is_builtin && values->count && is_plain(values->items[0])))
        result = call_back(dispatcher, run_name, executable, values, given);
    else if (executable)
        result = is_builtin ? run_executable(executable, values)
                            : run_users_kernel(dispatcher, executable, values, given);
    Py_XDECREF(executable);
    return result ? result : pass_error(dispatcher, fail_name, &given);
}
