/* A replay through interceptors: the easy cases of context.py and of `ReplayedCall`. */

/* The interceptors that want an op: a `Chain` or None. NULL, with no error, if it is unknown. */
static PyObject *
chain_for(PyObject *context, PyObject *dispatcher)
{
    PyObject *stack = peek(context, Context_stack);
    PyObject *frames = peek_tuple(stack, InterceptorStack_frames);
    Py_ssize_t lacking = PySet_GET_SIZE(PROCESS_WIDE);
    if (!frames)
        return NULL;
    if (lacking && peek(stack, InterceptorStack_is_isolated) == Py_True)
        lacking = 0;
    for (Py_ssize_t i = 0; lacking && i < PyTuple_GET_SIZE(frames); i++)
        lacking -= PySet_Contains(PROCESS_WIDE, ITEMS(frames)[i]) == 1;
    if (lacking || !PyTuple_GET_SIZE(frames))
        return lacking ? NULL : Py_NewRef(Py_None);
    PyObject *chains = peek(stack, InterceptorStack_chains);
    PyObject *op = peek(dispatcher, OpDispatcher_op);
    if (!op || !chains || !PyDict_Check(chains))
        return NULL;
    PyObject *known = PyDict_GetItemWithError(chains, op);
    return known ? Py_NewRef(known) : PyObject_CallMethodOneArg(stack, add_chain_name, op);
}

/* `ReplayedCall.run`, for a built-in on the CPU that writes nothing. */
static PyObject *
run_call(PyObject *Py_UNUSED(module), PyObject *call)
{
    Values values;
    if (peek(call, ReplayedCall_built_info) != Py_None || !fill(&values, peek(call, Call_values)))
        return PyObject_CallOneArg(run_kernel, call);
    PyObject *executable = Py_XNewRef(peek(call, ReplayedCall_executable));
    PyObject *result = run_executable(executable, &values);
    release(&values);
    Py_XDECREF(executable);
    if (!result)
        return pass_error(call, fail_name, NULL);
    Py_XSETREF(AT(call, ReplayedCall_result), Py_NewRef(result));
    return result;
}

static PyObject *run_call_function; /* `run_call` as a Python object. */

/* `OpDispatcher.intercept`, with `Chain.run` for the newest interceptor. */
static PyObject *
intercept(PyObject *dispatcher, PyObject *context, PyObject *chain, PyObject *executable,
          Values *values, Given given)
{
    PyObject *older = peek(chain, Chain_older), *proceed = peek(chain, Chain_proceed);
    PyObject *interceptor = peek(chain, Chain_interceptor), *result = NULL;
    PyTypeObject *type = ReplayedCall_args.owner;
    PyObject *call = older && proceed && interceptor ? type->tp_alloc(type, 0) : NULL;
    if (!call)
        return PyErr_Occurred() ? NULL : damaged("something other than a chain");
    PyObject *frame = (PyObject *)PyEval_GetFrame();
    AT(call, Call_frame) = Py_NewRef(frame ? frame : Py_None);
    AT(call, Call_op) = Py_XNewRef(peek(dispatcher, OpDispatcher_op));
    AT(call, Call_plan) = Py_XNewRef(peek(executable, Executable_plan));
    AT(call, Call_context) = Py_NewRef(context);
    AT(call, ReplayedCall_executable) = Py_NewRef(executable);
    AT(call, ReplayedCall_built_info) = Py_NewRef(Py_None);
    AT(call, ReplayedCall_kwargs) = given.keywords ? keywords_of(given) : Py_NewRef(Py_None);
    int is_whole = AT(call, ReplayedCall_kwargs) &&
                   (AT(call, Call_values) = tuple_of(values->items, values->count)) &&
                   (AT(call, ReplayedCall_args) = tuple_of(given.args, given.count));
    if (proceed == run_kernel && peek(dispatcher, OpDispatcher_numpy_kernel) == Py_True &&
        peek(dispatcher, OpDispatcher_writes) == Py_False &&
        peek(executable, Executable_wrap_outputs) == wrap_plain_output)
        proceed = run_call_function;

    PyObject *inner = Py_XNewRef(peek(context, Context_cached_with_stack));
    if (is_whole && peek(inner, Context_stack) != older)
        Py_XSETREF(inner, PyObject_CallMethodOneArg(context, with_stack_name, older));
    PyObject *token = is_whole && inner ? PyContextVar_Set(CONTEXT, inner) : NULL;
    if (token) {
        PyObject *all[] = {interceptor, call, proceed};
        result = PyObject_VectorcallMethod(call_name, all, 3, NULL);
        reset(CONTEXT, token);
        if (!result)
            pass_error(call, raise_with_info_name, NULL);
    }
    Py_XDECREF(inner);
    Py_DECREF(call);
    return result;
}
