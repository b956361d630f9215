/* Reading the arguments of the kernels that compute in float32.
 *
 * Such a kernel takes the arguments of its NumPy reference. It returns None for a call that it
 * leaves to the reference, such as one in float64, or one whose shapes do not fit. */

typedef enum { NO_FLOATS, FLOAT32, FLOAT16, BFLOAT16 } Format;

/* The format of an ndarray's elements. Any other object has NO_FLOATS. */
static Format
format_of(PyObject *object)
{
    if (!PyArray_CheckExact(object) || PyArray_ISBYTESWAPPED((PyArrayObject *)object))
        return NO_FLOATS;
    PyArray_Descr *dtype = PyArray_DESCR((PyArrayObject *)object);
    if (dtype->type_num == NPY_FLOAT)
        return FLOAT32;
    if (dtype->type_num == NPY_HALF)
        return FLOAT16;
    return strcmp(dtype->typeobj->tp_name, "ml_dtypes.bfloat16") == 0 ? BFLOAT16 : NO_FLOATS;
}

static int
is_float32_like(PyObject *object, PyArrayObject *other)
{
    return format_of(object) == FLOAT32 && PyArray_SAMESHAPE((PyArrayObject *)object, other);
}

/* An array in aligned, C-ordered memory. It is copied only if it is not there already. */
static PyArrayObject *
contiguous_array(PyObject *array)
{
    if (PyArray_ISCARRAY_RO((PyArrayObject *)array))
        return (PyArrayObject *)Py_NewRef(array);
    return (PyArrayObject *)PyArray_NewCopy((PyArrayObject *)array, NPY_CORDER);
}

/* Up to CHUNK elements from index `start` on, as float32. 16-bit floats go through `buffer`. */
INLINE const float *
read_floats(const void *data, Format format, npy_intp start, npy_intp count, float *buffer)
{
    if (format == FLOAT32)
        return (const float *)data + start;
    Loop *plain = format == FLOAT16 ? widen_float16 : widen_bfloat16;
    Loop *vector = format == FLOAT16 ? VECTOR_OF(widen_float16) : VECTOR_OF(widen_bfloat16);
    (uses_avx2 ? vector : plain)((const char *)data + 2 * start, (char *)buffer, count, NULL);
    return buffer;
}

/* The axes from `first` up to `end`, which is left out. */
typedef struct {
    int first, end;
} AxisRange;

/* Read None, an int or a tuple of ints. False unless it names one or more adjacent axes. */
static int
read_axis_range(PyObject *axis, int rank, AxisRange *range)
{
    if (axis == Py_None) {
        *range = (AxisRange){0, rank};
        return rank > 0;
    }
    Py_ssize_t count = PyTuple_Check(axis) ? PyTuple_GET_SIZE(axis) : 1;
    char is_named[NPY_MAXDIMS] = {0};
    *range = (AxisRange){rank, 0};
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *item = PyTuple_Check(axis) ? PyTuple_GET_ITEM(axis, i) : axis;
        int overflows = 0;
        long each = PyLong_Check(item) ? PyLong_AsLongAndOverflow(item, &overflows) : rank;
        if (overflows || each < -rank || each >= rank)
            return 0;
        int index = (int)(each < 0 ? each + rank : each);
        if (is_named[index]++)
            return 0;
        range->first = Py_MIN(range->first, index);
        range->end = Py_MAX(range->end, index + 1);
    }
    return range->end - range->first == count;
}

static npy_intp
size_of_axes(PyArrayObject *x, int first, int end)
{
    npy_intp size = 1;
    for (int axis = first; axis < end; axis++)
        size *= PyArray_DIM(x, axis);
    return size;
}

/* An uninitialised float32 array for the result of reducing x. */
static PyArrayObject *
new_reduced(PyArrayObject *x, AxisRange reduced, int keepdims)
{
    npy_intp shape[NPY_MAXDIMS];
    int rank = 0;
    for (int axis = 0; axis < PyArray_NDIM(x); axis++) {
        if (axis < reduced.first || axis >= reduced.end)
            shape[rank++] = PyArray_DIM(x, axis);
        else if (keepdims)
            shape[rank++] = 1;
    }
    return (PyArrayObject *)PyArray_SimpleNew(rank, shape, NPY_FLOAT);
}
