/* The compiled replay: `python_replay` of entry.py and `run_plan` of plan/running.py, in C.
 *
 * It holds no rule. It knows the easiest case of a few Python functions, and calls them for every
 * other. It reads the slots of our classes by offset, and checks the type of all that it reads.
 * A function here returns a new reference, or NULL with an error set, unless it says otherwise.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#ifdef Py_GIL_DISABLED
#error "The compiled replay relies on the GIL. Without it, the Python replay serves."
#endif

/* ---- What accelerator.py hands over ---------------------------------------------------------- */

#define SLOTS(X)                                                                                   \
    X(Tensor__data) X(Tensor__spec) X(Tensor__master) X(Mode_key) X(Entry_calls)                   \
    X(TensorSpec_key) X(TensorSpec_shape) X(TensorSpec_dtype)                                      \
    X(Calls_plans) X(Calls_key_functions) X(Calls_positional) X(Calls_defaults)                    \
    X(Calls_keyword_positions) X(Calls_trusted) X(Calls_writes)                      \
    X(Plan_arguments) X(Plan_loaders) X(Plan_keywords) X(Plan_kernel) X(Plan_finish)               \
    X(CastLoader_astype) X(Plan_out_spec) X(Plan_out_dtype) X(Plan_needs_quiet) X(Plan_is_view)
#define OBJECTS(X)                                                                                 \
    X(MODE) X(RUNNING) X(QUIET_CONTEXT) X(REQUIRED) X(NO_KEY) X(TRUE_KEY) X(FALSE_KEY)                        \
    X(operand_key) X(sequence_key) X(index_key) X(attribute_key) X(unplanned_key)                  \
    X(load_data) X(load_each_data) X(index_parts) X(spec_of) X(finish_plain)
#define METHODS(X) X(read) X(find) X(miss) X(run) X(run_info_getter) X(fail) /* Of `Calls`. */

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

/* ---- Keys and loaders: the easy cases of keys.py and loading.py ------------------------------ */

static PyObject *
peek_data(PyObject *tensor) { return peek(tensor, Tensor__data); }

static PyObject *
peek_key(PyObject *tensor) { return peek(peek(tensor, Tensor__spec), TensorSpec_key); }

/* A tuple of `peek_at` each tensor in a list or a tuple. For anything else, `otherwise(values)`. */
static PyObject *
map_tensors(PyObject *(*peek_at)(PyObject *), PyObject *values, PyObject *otherwise)
{
    if (!PyList_CheckExact(values) && !PyTuple_CheckExact(values))
        return PyObject_CallOneArg(otherwise, values);
    Py_ssize_t count = Py_SIZE(values);
    PyObject *found = PyTuple_New(count); /* It may collect garbage, which may change a list. */
    for (Py_ssize_t i = 0; found && i < count; i++) {
        PyObject *item = Py_SIZE(values) == count ? peek_at(PySequence_Fast_ITEMS(values)[i]) : NULL;
        if (!item) {
            Py_DECREF(found);
            return PyObject_CallOneArg(otherwise, values);
        }
        PyTuple_SET_ITEM(found, i, Py_NewRef(item));
    }
    return found;
}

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
    if (value == Py_None || key_function == unplanned_key)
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
look_up(PyObject *calls, PyObject *mode_key, Values *values)
{
    PyObject *functions = Py_XNewRef(peek_tuple(calls, Calls_key_functions));
    PyObject *found = Py_XNewRef(peek(calls, Calls_plans));
    int is_whole = functions && found && PyTuple_GET_SIZE(functions) == values->count;
    if (!is_whole)
        Py_XSETREF(found, damaged("no plans, or no key function for each parameter"));
    /* One level of dicts for the mode, then one for each value. */
    for (Py_ssize_t i = -1; found && PyDict_CheckExact(found) && i < values->count; i++) {
        PyObject *part = i < 0 ? Py_NewRef(mode_key) : key_part(ITEMS(functions)[i], values->items[i]);
        PyObject *next = part ? PyDict_GetItemWithError(found, part) : NULL;
        if (!next && !PyErr_Occurred())
            next = part == NO_KEY ? NO_KEY : Py_None;
        Py_SETREF(found, Py_XNewRef(next));
        Py_XDECREF(part);
    }
    Py_XDECREF(functions);
    return found;
}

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
        PyObject *dtype = peek(PyMethod_GET_SELF(loader), CastLoader_astype), *data = peek_data(value);
        if (dtype && PyArray_DescrCheck(dtype) && data && PyArray_CheckExact(data))
            return astype(data, dtype);
    }
    return PyObject_CallOneArg(loader, value);
}

/* ---- Kernels --------------------------------------------------------------------------------- */

#define SMALL 8192 /* Elements. Above this, NumPy's own set-up costs little and frees the GIL. */

/* The position of a ufunc's inner loop for just these arrays, if one call of it will do. Else -1.
 * That takes small, contiguous arrays of numbers, each 0-d or of the shape of `*like`. */
static int
find_inner_loop(PyUFuncObject *ufunc, Values *arguments, PyArrayObject **like)
{
    int count = ufunc->nin;
    if (ufunc->core_enabled || ufunc->nout != 1 || count < 1 || count > 2)
        return -1;
    if (count != arguments->count)
        return -1;
    char types[2];
    *like = NULL;
    for (int i = 0; i < count; i++) {
        PyArrayObject *array = (PyArrayObject *)arguments->items[i];
        if (!PyArray_CheckExact(array) || !PyArray_ISCARRAY_RO(array) || !PyArray_ISNUMBER(array))
            return -1;
        if (!*like || PyArray_NDIM(*like) == 0)
            *like = array;
        else if (PyArray_NDIM(array) != 0 && !PyArray_SAMESHAPE(array, *like))
            return -1;
        types[i] = (char)PyArray_TYPE(array);
    }
    npy_intp size = PyArray_SIZE(*like);
    if (size == 0 || size > SMALL || (size == 1 && PyArray_NDIM(*like) != 0))
        return -1; /* For one element NumPy chooses other strides, and loops go by strides. */
    for (int k = 0; k < ufunc->ntypes; k++) {
        const char *listed = ufunc->types + k * (count + 1);
        if (listed[0] == types[0] && listed[count - 1] == types[count - 1])
            return ufunc->functions[k] ? k : -1; /* NumPy keeps some loops elsewhere. */
    }
    return -1;
}

static PyObject *
call_inner_loop(PyUFuncObject *ufunc, int loop, Values *arguments, PyArrayObject *like)
{
    int count = ufunc->nin, type = ufunc->types[loop * (count + 1) + count];
    PyObject *result = PyArray_SimpleNew(PyArray_NDIM(like), PyArray_DIMS(like), type);
    if (!result)
        return NULL;
    char *data[3];
    npy_intp strides[3], size = PyArray_SIZE(like);
    for (int i = 0; i <= count; i++) {
        PyArrayObject *array = (PyArrayObject *)(i < count ? arguments->items[i] : result);
        data[i] = PyArray_BYTES(array);
        strides[i] = i < count && PyArray_NDIM(array) == 0 ? 0 : PyArray_ITEMSIZE(array);
    }
    ufunc->functions[loop](data, &size, strides, ufunc->data ? ufunc->data[loop] : NULL);
    if (PyErr_Occurred())
        Py_CLEAR(result);
    return result;
}

/* The last of `arguments` go by the names in `keywords`. */
static PyObject *
call_kernel(PyObject *kernel, Values *arguments, PyObject *keywords, int needs_quiet)
{
    Py_ssize_t named = PyTuple_GET_SIZE(keywords), positional = arguments->count - named;
    if (Py_IS_TYPE(kernel, &PyUFunc_Type) && named == 0 && needs_quiet) {
        PyArrayObject *like;
        int loop = find_inner_loop((PyUFuncObject *)kernel, arguments, &like);
        if (loop >= 0)
            return call_inner_loop((PyUFuncObject *)kernel, loop, arguments, like);
    }
    for (Py_ssize_t i = 0; i < named; i++)
        if (positional < 0 || !PyUnicode_Check(ITEMS(keywords)[i]))
            return damaged("a plan whose keywords do not name its last arguments");
    if (!needs_quiet)
        return PyObject_Vectorcall(kernel, arguments->items, positional, named ? keywords : NULL);
    PyObject *result = NULL, *context = PyContext_Copy(QUIET_CONTEXT);
    if (context && PyContext_Enter(context) == 0) {
        result = PyObject_Vectorcall(kernel, arguments->items, positional, named ? keywords : NULL);
        if (PyContext_Exit(context) < 0)
            Py_CLEAR(result);
    }
    Py_XDECREF(context);
    return result;
}

/* ---- Running a plan -------------------------------------------------------------------------- */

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
    Values arguments;
    if (!fill(&arguments, peek(plan, Plan_arguments)) || !(loaders && keywords && kernel && finish))
        damaged("something other than a prepared plan");
    else if (load_arguments(loaders, values, &arguments))
        result = call_kernel(kernel, &arguments, keywords, peek(plan, Plan_needs_quiet) != Py_False);
    release(&arguments);

    int is_view = peek(plan, Plan_is_view) != Py_False;
    if (result && finish == finish_plain)
        output = finish_easily(plan, result, is_view && values->count ? values->items[0] : NULL);
    if (result && !output && !PyErr_Occurred()) {
        PyObject *tuple = tuple_of(values->items, values->count);
        output = tuple ? PyObject_Vectorcall(finish, (PyObject *[]){plan, result, tuple}, 3, NULL) : NULL;
        Py_XDECREF(tuple);
    }
    Py_XDECREF(loaders);
    Py_XDECREF(keywords);
    Py_XDECREF(kernel);
    Py_XDECREF(finish);
    Py_XDECREF(result);
    return output;
}

/* ---- A call ---------------------------------------------------------------------------------- */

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
    PyObject *getter = call_back(calls, run_info_getter_name, NULL, NULL, given);
    PyObject *token = getter ? PyContextVar_Set(RUNNING, getter) : NULL;
    PyObject *result = token ? run_plan(plan, values) : NULL, *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (token && PyContextVar_Reset(RUNNING, token) < 0)
        PyErr_WriteUnraisable(token);
    PyErr_Restore(type, error, traceback);
    Py_XDECREF(getter);
    Py_XDECREF(token);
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

/* ---- The callable ---------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *entry, *python_replay, *dict, *weak_references;
} Replay;

static PyObject *
Replay_call(PyObject *object, PyObject *const *args, size_t nargsf, PyObject *keywords)
{
    Replay *self = (Replay *)object;
    Given given = {args, PyVectorcall_NARGS(nargsf), keywords};
    PyObject *mode, *result = NULL;
    if (PyContextVar_Get(MODE, NULL, &mode) < 0)
        return NULL;
    PyObject *mode_key = Py_XNewRef(peek(mode, Mode_key));
    PyObject *calls = Py_XNewRef(peek(self->entry, Entry_calls));
    Values values;
    values.count = 0;
    int may_replay = mode_key && mode_key != Py_None; /* It is None under an observer. */
    if (may_replay && bind(calls, given, &values))
        result = replay(calls, mode_key, &values, given);
    else if (!PyErr_Occurred())
        result = PyObject_Vectorcall(self->python_replay, args, nargsf, keywords);
    release(&values);
    Py_XDECREF(calls);
    Py_XDECREF(mode_key);
    Py_XDECREF(mode);
    return result;
}

static PyObject *
Replay_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *entry, *python_replay;
    if (!PyArg_ParseTuple(args, "OO:Replay", &entry, &python_replay))
        return NULL;
    if (!finish_plain)
        return PyErr_Format(PyExc_RuntimeError, "Replay needs connect() first");
    Replay *self = (Replay *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = Replay_call;
        self->entry = Py_NewRef(entry);
        self->python_replay = Py_NewRef(python_replay);
    }
    return (PyObject *)self;
}

/* There is no tp_clear: the entry and the dict break any cycle, so the fields are never NULL. */
static int
Replay_traverse(PyObject *object, visitproc visit, void *arg)
{
    Replay *self = (Replay *)object;
    Py_VISIT(self->entry);
    Py_VISIT(self->python_replay);
    Py_VISIT(self->dict);
    return 0;
}

static void
Replay_dealloc(PyObject *object)
{
    Replay *self = (Replay *)object;
    PyObject_GC_UnTrack(object);
    if (self->weak_references)
        PyObject_ClearWeakRefs(object);
    Py_DECREF(self->entry);
    Py_DECREF(self->python_replay);
    Py_XDECREF(self->dict);
    Py_TYPE(object)->tp_free(object);
}

/* Like a function, it binds as a method, and is pickled and printed by its name. */

static PyObject *
Replay_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *
Replay_reduce(PyObject *self, PyObject *Py_UNUSED(arguments))
{
    return PyObject_GetAttrString(self, "__qualname__");
}

static PyObject *
Replay_repr(PyObject *self)
{
    PyObject *name = Replay_reduce(self, NULL);
    PyObject *text = name ? PyUnicode_FromFormat("<function %S at %p>", name, self) : NULL;
    Py_XDECREF(name);
    return text;
}

static PyTypeObject Replay_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pynative.replay._compiled.Replay",
    .tp_basicsize = sizeof(Replay),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = Replay_new,
    .tp_dealloc = Replay_dealloc,
    .tp_traverse = Replay_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = Replay_get,
    .tp_repr = Replay_repr,
    .tp_vectorcall_offset = offsetof(Replay, vectorcall),
    .tp_dictoffset = offsetof(Replay, dict),
    .tp_weaklistoffset = offsetof(Replay, weak_references),
    .tp_methods = (PyMethodDef[]){{"__reduce__", Replay_reduce, METH_NOARGS, NULL}, {0}},
    .tp_members = (PyMemberDef[]){
        {"python_replay", T_OBJECT, offsetof(Replay, python_replay), READONLY, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL}, {0}},
};

/* ---- The module ------------------------------------------------------------------------------ */

static int
take_slot(PyObject *names, const char *name, Slot *slot)
{
    PyObject *descriptor = PyMapping_GetItemString(names, name);
    if (!descriptor)
        return 0;
    int is_slot = Py_IS_TYPE(descriptor, &PyMemberDescr_Type) &&
                  ((PyMemberDescrObject *)descriptor)->d_member->type == T_OBJECT_EX;
    if (is_slot) {
        slot->owner = (PyTypeObject *)Py_NewRef(PyDescr_TYPE(descriptor));
        slot->offset = ((PyMemberDescrObject *)descriptor)->d_member->offset;
    }
    else
        PyErr_Format(PyExc_TypeError, "%s must be a slot", name);
    Py_DECREF(descriptor);
    return is_slot;
}

/* What it takes is kept for good, so it can be done once in a process. */
static PyObject *
connect_names(PyObject *Py_UNUSED(module), PyObject *names)
{
    if (finish_plain)
        Py_RETURN_FALSE;
#define TAKE_SLOT(name) if (!take_slot(names, #name, &name)) return NULL;
#define TAKE_OBJECT(name) if (!(name = PyMapping_GetItemString(names, #name))) return NULL;
    SLOTS(TAKE_SLOT)
    OBJECTS(TAKE_OBJECT)
    Py_RETURN_TRUE;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pynative.replay._compiled",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"connect", connect_names, METH_O, NULL}, {0}},
};

PyMODINIT_FUNC
PyInit__compiled(void)
{
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0)
        return NULL;
#define INTERN(name) if (!(name##_name = PyUnicode_InternFromString(#name))) return NULL;
    METHODS(INTERN)
    PyObject *module = PyModule_Create(&module_definition);
    if (module && PyModule_AddType(module, &Replay_type) < 0)
        Py_CLEAR(module);
    return module;
}
