/* A float32 row times a bfloat16 matrix, summed in float32. Its reference is np.matmul.
 *
 * It takes as long as reading the matrix, so half as long as with a matrix in float32. */

#define ROW_LANES 16

INLINE float
widened(uint16_t half)
{
    return float_of_bits(from_bfloat16(half));
}

/* The matrix's columns lie in one piece each. */
KERNEL(dot_columns,
       (const float *x, const uint16_t *matrix, float *out, npy_intp rows, npy_intp columns),
       (x, matrix, out, rows, columns))
{
    const npy_intp part = (columns + STREAMS - 1) / STREAMS, whole = rows - rows % ROW_LANES;
    for (npy_intp first = 0; first < part; first++) {
        float sums[STREAMS][ROW_LANES] = {{0}};
        npy_intp column[STREAMS];
        for (int stream = 0; stream < STREAMS; stream++) /* The last column may be done twice. */
            column[stream] = Py_MIN(stream * part + first, columns - 1);
        for (npy_intp i = 0; i < whole; i += ROW_LANES) {
            for (int stream = 0; stream < STREAMS; stream++) {
                const uint16_t *w = matrix + column[stream] * rows + i;
                for (int lane = 0; lane < ROW_LANES; lane++)
                    sums[stream][lane] += x[i + lane] * widened(w[lane]);
            }
        }
        for (int stream = 0; stream < STREAMS; stream++) {
            float sum = 0;
            for (int lane = 0; lane < ROW_LANES; lane++)
                sum += sums[stream][lane];
            for (npy_intp i = whole; i < rows; i++)
                sum += x[i] * widened(matrix[column[stream] * rows + i]);
            out[column[stream]] = sum;
        }
    }
}

/* The matrix's rows lie in one piece each, and out holds zeros. */
KERNEL(add_rows,
       (const float *x, const uint16_t *matrix, float *restrict out, npy_intp rows,
        npy_intp columns),
       (x, matrix, out, rows, columns))
{
    const npy_intp part = rows / STREAMS;
    for (npy_intp first = 0; first < part; first++) {
        for (npy_intp i = 0; i < columns; i++) {
            float sum = 0;
            for (int stream = 0; stream < STREAMS; stream++) {
                npy_intp row = stream * part + first;
                sum += x[row] * widened(matrix[row * columns + i]);
            }
            out[i] += sum;
        }
    }
    for (npy_intp row = STREAMS * part; row < rows; row++) {
        for (npy_intp i = 0; i < columns; i++)
            out[i] += x[row] * widened(matrix[row * columns + i]);
    }
}

static int
is_matrix_of(PyObject *object, Format format)
{
    PyArrayObject *array = (PyArrayObject *)object;
    return format_of(object) == format && PyArray_NDIM(array) == 2 &&
           PyArray_ISALIGNED(array) && PyArray_ISONESEGMENT(array);
}

/* (x, matrix): their product. x is one row, and each lies in one piece. */
static PyObject *
row_product_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *left, *right;
    if (!PyArg_ParseTuple(args, "OO", &left, &right))
        return NULL;
    if (!is_matrix_of(left, FLOAT32) || !is_matrix_of(right, BFLOAT16))
        return PyErr_Format(PyExc_TypeError, "expected contiguous float32 and bfloat16 matrices");
    PyArrayObject *x = (PyArrayObject *)left, *matrix = (PyArrayObject *)right;
    npy_intp rows = PyArray_DIM(matrix, 0), shape[] = {1, PyArray_DIM(matrix, 1)};
    if (PyArray_DIM(x, 0) != 1 || PyArray_DIM(x, 1) != rows)
        return PyErr_Format(PyExc_ValueError, "expected one row of %zd elements", rows);
    PyObject *out = PyArray_ZEROS(2, shape, NPY_FLOAT, 0);
    if (!out)
        return NULL;
    PyThreadState *thread = release_gil(PyArray_SIZE(matrix));
    (PyArray_IS_F_CONTIGUOUS(matrix) ? dot_columns : add_rows)(
        PyArray_DATA(x), PyArray_DATA(matrix), PyArray_DATA((PyArrayObject *)out), rows, shape[1]);
    restore_gil(thread);
    return out;
}

static PyMethodDef row_product_functions[] = {
    {"row_product", row_product_function, METH_VARARGS, NULL},
    {0},
};
