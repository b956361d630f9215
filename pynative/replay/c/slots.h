/* What accelerator.py hands over, and how to read it safely. */

#define SLOTS(X)                                                                                   \
    X(Tensor__data) X(Tensor__spec) X(Tensor__storage) X(TensorSpec_key) X(TensorSpec_shape)       \
    X(TensorSpec_dtype) X(TensorCast_astype) X(Context_key) X(Context_stack)                       \
    X(Context_cached_with_stack) X(InterceptorStack_frames) X(InterceptorStack_chains)             \
    X(InterceptorStack_is_isolated) X(OpFunction_dispatcher) X(OpDispatcher_op)                    \
    X(OpDispatcher_executables) X(OpDispatcher_key_functions) X(OpDispatcher_positional)           \
    X(OpDispatcher_defaults) X(OpDispatcher_keyword_positions) X(OpDispatcher_numpy_kernel)        \
    X(OpDispatcher_writes) X(Executable_arguments) X(Executable_unwrap_inputs)                     \
    X(Executable_keywords) X(Executable_kernel) X(Executable_wrap_outputs) X(Executable_out_spec)  \
    X(Executable_out_dtype) X(Executable_ignores_fp_errors) X(Executable_is_view)                  \
    X(Executable_plan) X(Chain_interceptor) X(Chain_older) X(Chain_proceed) X(Chain_needs_stages)  \
    X(Call_op) X(Call_plan) X(Call_values) X(Call_context) X(Call_frame)                           \
    X(ReplayedCall_executable) X(ReplayedCall_args) X(ReplayedCall_kwargs)                         \
    X(ReplayedCall_built_info) X(ReplayedCall_result) X(NumberCast_constants)                      \
    X(NumberCast_number_type) X(TensorSpec_layout) X(TensorSpec_rank_key) X(TensorSpec_ndim)       \
    X(TensorSpec_size) X(TensorSpec_device) X(OpDispatcher_cache) X(PlanCache_plans)               \
    X(PlanCache_calls) X(PlanCache_rank_key_functions) X(ShapeGenericPlan_for_any_sizes)           \
    X(ShapeGenericPlan_largest_input) X(WrittenTensor_name) X(Executable_out_parts)                \
    X(Executable_out_container)
#define OBJECTS(X)                                                                                 \
    X(run_kernel) X(CONTEXT) X(PROCESS_WIDE) X(RUNNING) X(FP_ERRORS_IGNORED) X(REQUIRED) X(NO_KEY) \
    X(TRUE_KEY) X(FALSE_KEY) X(operand_key) X(sequence_key) X(index_key) X(attribute_key)          \
    X(dynamic_attribute_key) X(unwrap_data) X(unwrap_each_data) X(index_parts)                     \
    X(operand_rank_key) X(sequence_rank_key) X(index_rank_key) X(shape_key) X(Number) X(COPIES)    \
    X(cache_module) X(INTERNED) X(unchanged) X(unwrap_index) X(wrap_plain_output)
#define METHODS(X)                                                                                 \
    X(convert_host_arrays) X(find) X(miss) X(run) X(run_info_getter) X(fail) X(add_chain)          \
    X(with_stack) X(call) X(raise_with_info) X(name) X(PLANS_PER_OP) X(CALLS_BEFORE_SPECIALIZING)

typedef struct {
    PyTypeObject *owner;
    Py_ssize_t offset;
} Slot;

#define DECLARE_SLOT(name) static Slot name;
#define DECLARE_OBJECT(name) static PyObject *name;
#define DECLARE_METHOD(name) static PyObject *name##_name;
SLOTS(DECLARE_SLOT)
OBJECTS(DECLARE_OBJECT)
METHODS(DECLARE_METHOD)

#define AT(object, slot) (*(PyObject **)((char *)(object) + (slot).offset))
#define ITEMS(tuple) (((PyTupleObject *)(tuple))->ob_item)
#define MOST 16 /* Parameters. An op with more replays in Python. */

/* A slot's value, borrowed. NULL, with no error, if the object is NULL or has no such value. */
static inline PyObject *
peek(PyObject *object, Slot slot)
{
    return object && PyObject_TypeCheck(object, slot.owner) ? AT(object, slot) : NULL;
}

static inline PyObject *
peek_tuple(PyObject *object, Slot slot)
{
    PyObject *value = peek(object, slot);
    return value && PyTuple_Check(value) ? value : NULL;
}

static PyObject *
damaged(const char *what)
{
    return PyErr_Format(PyExc_TypeError, "the compiled replay was given %s", what);
}

/* An int from 0 to below `end`. -1, with no error, for any other object and for NULL. */
static Py_ssize_t
as_position(PyObject *number, Py_ssize_t end)
{
    if (!number || !PyLong_CheckExact(number))
        return -1;
    int overflow;
    long long value = PyLong_AsLongLongAndOverflow(number, &overflow);
    return value >= 0 && value < end ? (Py_ssize_t)value : -1;
}

/* A module's constant, which is an int from 0 up. -1, maybe with an error, if it is not. */
static Py_ssize_t
constant_of(PyObject *module, PyObject *name)
{
    return as_position(PyDict_GetItemWithError(PyModule_GetDict(module), name), PY_SSIZE_T_MAX);
}

/* A few references that we own. On the stack, they cost less than a tuple. */
typedef struct {
    PyObject *items[MOST];
    Py_ssize_t count;
} Values;

/* From a tuple or a list. False, and empty, for any other object, and for one that is too long. */
static int
fill(Values *values, PyObject *items)
{
    int fits = items && (PyTuple_Check(items) || PyList_Check(items)) && Py_SIZE(items) <= MOST;
    values->count = fits ? Py_SIZE(items) : 0;
    for (Py_ssize_t i = 0; i < values->count; i++)
        values->items[i] = Py_NewRef(PySequence_Fast_ITEMS(items)[i]);
    return fits;
}

static void
release(Values *values)
{
    while (values->count > 0)
        Py_DECREF(values->items[--values->count]);
}

static PyObject *
tuple_of(PyObject *const *items, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

static PyObject *
peek_data(PyObject *tensor) { return peek(tensor, Tensor__data); }

static PyObject *
peek_key(PyObject *tensor) { return peek(peek(tensor, Tensor__spec), TensorSpec_key); }

/* A tuple of `peek_at` each item of a list or a tuple. If one gives NULL, `otherwise(values)`. */
static PyObject *
map_items(PyObject *(*peek_at)(PyObject *), PyObject *values, PyObject *otherwise)
{
    if (!PyList_CheckExact(values) && !PyTuple_CheckExact(values))
        return PyObject_CallOneArg(otherwise, values);
    Py_ssize_t count = Py_SIZE(values);
    PyObject *found = PyTuple_New(count); /* It may collect garbage, which may change a list. */
    for (Py_ssize_t i = 0; found && i < count; i++) {
        PyObject *item = i < Py_SIZE(values) ? peek_at(PySequence_Fast_ITEMS(values)[i]) : NULL;
        if (!item) {
            Py_DECREF(found);
            return PyObject_CallOneArg(otherwise, values);
        }
        PyTuple_SET_ITEM(found, i, Py_NewRef(item));
    }
    return found;
}
