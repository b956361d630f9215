/* Running a kernel over the rows of an array. A row is the last axis, or the last few.
 *
 * A kernel marks each row that is not finite, or is out of its range, for the reference to redo.
 * The function then returns a pair: the result, and a bool array with an element for each row. If
 * that is every row, the function returns None. */

/* The arguments of a call from Python. Those that a kernel does not take are NULL. */
typedef struct {
    PyObject *x, *axis;
    PyObject *g;             /* Of the shape of x. */
    PyObject *weight, *bias; /* None, one number, or one for each column. */
    PyObject *labels;        /* An int for each row. */
    double eps, correction;
    int is_centred, takes_root;
    int reduces; /* The result has an element for each row. Such a kernel also reads 16 bits. */
    int keepdims;
} RowCall;

/* The same call as a kernel sees it, in contiguous memory. */
typedef struct {
    npy_intp count, length;
    const void *x;
    Format format;
    const float *g, *weight, *bias;
    const int64_t *labels;
    double eps, correction;
    int is_centred, takes_root;
    float *out;
    npy_bool *redo; /* All false at first. */
} Rows;

typedef void RowKernel(const Rows *rows);

static int
is_row_vector(PyObject *given, npy_intp length)
{
    if (!given || given == Py_None)
        return 1;
    PyArrayObject *vector = (PyArrayObject *)given;
    return format_of(given) == FLOAT32 &&
           (PyArray_NDIM(vector) == 0 ||
            (PyArray_NDIM(vector) == 1 && PyArray_DIM(vector, 0) == length));
}

static int
are_labels(PyObject *given, npy_intp count)
{
    PyArrayObject *labels = (PyArrayObject *)given;
    return PyArray_CheckExact(given) && PyArray_ISSIGNED(labels) && PyArray_NDIM(labels) == 1 &&
           PyArray_DIM(labels, 0) == count;
}

/* Whether the kernels take this call. If so, `axes` are those of a row. */
static int
is_supported(const RowCall *call, AxisRange *axes)
{
    Format format = format_of(call->x);
    PyArrayObject *x = (PyArrayObject *)call->x;
    if (!(format == FLOAT32 || (format && call->reduces)) || !PyArray_NDIM(x) || !PyArray_SIZE(x))
        return 0;
    int rank = PyArray_NDIM(x);
    *axes = (AxisRange){rank - 1, rank};
    if (call->axis && !(read_axis_range(call->axis, rank, axes) && axes->end == rank))
        return 0;
    npy_intp length = size_of_axes(x, axes->first, rank);
    return (!call->g || is_float32_like(call->g, x)) && is_row_vector(call->weight, length) &&
           is_row_vector(call->bias, length) &&
           (!call->labels || (rank == 2 && are_labels(call->labels, PyArray_DIM(x, 0))));
}

/* A weight or a bias with an element for each column. None stands for `neutral`. */
static PyArrayObject *
full_vector(PyObject *given, npy_intp length, float neutral)
{
    if (given != Py_None && PyArray_NDIM((PyArrayObject *)given) == 1)
        return contiguous_array(given);
    float value = neutral;
    if (given != Py_None)
        memcpy(&value, PyArray_DATA((PyArrayObject *)given), sizeof value);
    PyArrayObject *vector = (PyArrayObject *)PyArray_SimpleNew(1, &length, NPY_FLOAT);
    for (npy_intp i = 0; vector && i < length; i++)
        ((float *)PyArray_DATA(vector))[i] = value;
    return vector;
}

static void *
data_or_null(PyArrayObject *array)
{
    return array ? PyArray_DATA(array) : NULL;
}

static PyObject *
result_of_rows(PyArrayObject *out, const Rows *rows, int batch_rank, const npy_intp *batch_shape)
{
    if (!memchr(rows->redo, 1, rows->count))
        return Py_NewRef(out);
    if (!memchr(rows->redo, 0, rows->count))
        Py_RETURN_NONE;
    PyObject *mask = PyArray_SimpleNew(batch_rank, batch_shape, NPY_BOOL);
    if (!mask)
        return NULL;
    memcpy(PyArray_DATA((PyArrayObject *)mask), rows->redo, rows->count);
    return Py_BuildValue("ON", out, mask);
}

static PyObject *
run_rows(RowKernel *kernel, const RowCall *call)
{
    AxisRange axes;
    if (!is_supported(call, &axes))
        Py_RETURN_NONE;
    PyArrayObject *x, *g = NULL, *weight = NULL, *bias = NULL, *labels = NULL, *out = NULL;
    npy_bool *redo = NULL;
    PyObject *result = NULL;
    if (!(x = contiguous_array(call->x)))
        return NULL;
    npy_intp count = size_of_axes(x, 0, axes.first), length = size_of_axes(x, axes.first, axes.end);
    if (call->g && !(g = contiguous_array(call->g)))
        goto done;
    if (call->weight && !(weight = full_vector(call->weight, length, 1)))
        goto done;
    if (call->bias && !(bias = full_vector(call->bias, length, -0.0f))) /* It changes no sign. */
        goto done;
    if (call->labels &&
        !(labels = (PyArrayObject *)PyArray_FROM_OTF(call->labels, NPY_INT64, NPY_ARRAY_IN_ARRAY)))
        goto done;
    if (!(out = new_reduced(x, call->reduces ? axes : (AxisRange){0, 0}, call->keepdims)))
        goto done;
    if (!(redo = PyMem_Calloc(count, sizeof *redo))) {
        PyErr_NoMemory();
        goto done;
    }
    Rows rows = {
        .count = count,
        .length = length,
        .x = PyArray_DATA(x),
        .format = format_of(call->x),
        .g = data_or_null(g),
        .weight = data_or_null(weight),
        .bias = data_or_null(bias),
        .labels = data_or_null(labels),
        .eps = call->eps,
        .correction = call->correction,
        .is_centred = call->is_centred,
        .takes_root = call->takes_root,
        .out = PyArray_DATA(out),
        .redo = redo,
    };
    PyThreadState *thread = release_gil(count * length);
    kernel(&rows);
    restore_gil(thread);
    result = result_of_rows(out, &rows, axes.first, PyArray_DIMS(x));
done:
    Py_DECREF(x);
    Py_XDECREF(g);
    Py_XDECREF(weight);
    Py_XDECREF(bias);
    Py_XDECREF(labels);
    Py_XDECREF(out);
    PyMem_Free(redo);
    return result;
}

/* Define name_function, which parses its arguments into the RowCall `call` and runs the kernel. */
#define ROW_FUNCTION(name, kernel, initial, ...)                                                   \
    static PyObject *name##_function(PyObject *Py_UNUSED(module), PyObject *args)                  \
    {                                                                                              \
        RowCall call = {initial};                                                                  \
        return PyArg_ParseTuple(args, __VA_ARGS__) ? run_rows(kernel, &call) : NULL;               \
    }
