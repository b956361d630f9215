/* A call with new sizes: the easy case of `PlanCache.find`, which needs no inference. */

/* False for a tensor that is empty, or has more than `largest` elements. */
static int
is_small(PyObject *value, Py_ssize_t largest)
{
    PyObject *spec = peek(value, Tensor__spec);
    return !spec || as_position(peek(spec, TensorSpec_size), largest + 1) > 0;
}

static int
are_small(Values *values, Py_ssize_t largest)
{
    for (Py_ssize_t i = 0; i < values->count; i++) {
        PyObject *value = values->items[i];
        int is_sequence = PyTuple_CheckExact(value) || PyList_CheckExact(value);
        for (Py_ssize_t k = 0; k < (is_sequence ? Py_SIZE(value) : 1); k++)
            if (!is_small(is_sequence ? PySequence_Fast_ITEMS(value)[k] : value, largest))
                return 0;
    }
    return 1;
}

/* `PlanCache._is_frequent`. -1 if an error is set. */
static int
is_frequent(PyObject *calls, PyObject *key_hash)
{
    PyObject *before = PyDict_GetItemWithError(calls, key_hash);
    Py_ssize_t count = before ? as_position(before, PY_SSIZE_T_MAX) + 1 : 1;
    if (count >= constant_of(cache_module, CALLS_BEFORE_SPECIALIZING_name))
        return PyErr_Occurred() || (before && PyDict_DelItem(calls, key_hash) < 0) ? -1 : 1;
    if (!before && PyDict_GET_SIZE(calls) >= constant_of(cache_module, PLANS_PER_OP_name))
        PyDict_Clear(calls);
    PyObject *after = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(count);
    int status = after ? PyDict_SetItem(calls, key_hash, after) : -1;
    Py_XDECREF(after);
    return status;
}

/* The executable for any sizes, if it should serve this call. Else None. */
static PyObject *
find_for_any_sizes(PyObject *dispatcher, PyObject *context_key, Values *values)
{
    PyObject *cache = peek(dispatcher, OpDispatcher_cache);
    PyObject *calls = Py_XNewRef(peek(cache, PlanCache_calls));
    PyObject *plan = look_up(peek(cache, PlanCache_plans),
                             peek_tuple(cache, PlanCache_rank_key_functions), context_key, values);
    PyObject *executable = Py_XNewRef(peek(plan, ShapeGenericPlan_for_any_sizes));
    Py_ssize_t largest = as_position(peek(plan, ShapeGenericPlan_largest_input), PY_SSIZE_T_MAX);
    int needs_sizes = plan ? 1 : -1;
    if (executable && executable != Py_None && calls && PyDict_Check(calls) &&
        are_small(values, largest)) {
        PyObject *key_hash = hash_of_key(dispatcher, context_key, values);
        needs_sizes = key_hash ? is_frequent(calls, key_hash) : -1;
        Py_XDECREF(key_hash);
    }
    if (needs_sizes)
        Py_XSETREF(executable, needs_sizes < 0 ? NULL : Py_NewRef(Py_None));
    Py_XDECREF(plan);
    Py_XDECREF(calls);
    return executable;
}
