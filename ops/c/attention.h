/* The row loops of attention: the twins of _exponentiate and _differentiate_softmax in
 * library/_attention_kernel.py. They work in place, on a tile that BLAS has just written. */

typedef struct {
    float *weights, *sums, *g;
    npy_intp rows, queries, keys; /* The rows are those of all the matrices. */
    npy_intp diagonal;            /* The last key that the first query of a matrix sees. */
} Scores;

KERNEL(exponentiate_rows, (const Scores *s), (s))
{
    for (npy_intp row = 0; row < s->rows; row++) {
        float *restrict x = s->weights + row * s->keys;
        npy_intp visible = Py_MIN(s->diagonal + row % s->queries + 1, s->keys);
        npy_intp count = Py_MIN((visible + 7) / 8 * 8, s->keys); /* Whole vectors are quicker. */
        for (npy_intp i = visible; i < count; i++)
            x[i] = -INFINITY;
        float peak = max_of_floats(x, count, -FLT_MAX);
        for (npy_intp i = 0; i < count; i++)
            x[i] = exp_of_negative(x[i] - peak);
        memset(x + count, 0, (s->keys - count) * sizeof(float));
        float sum = (float)sum_of_floats(x, count);
        s->sums[row] = sum < 1 ? 1 : sum;
    }
}

KERNEL(differentiate_rows, (const Scores *s), (s))
{
    for (npy_intp row = 0; row < s->rows; row++) {
        float *restrict p = s->weights + row * s->keys, *restrict g = s->g + row * s->keys;
        float sum = s->sums[row];
        for (npy_intp i = 0; i < s->keys; i++) {
            float weight = p[i] / sum, gradient = g[i];
            p[i] = weight;
            g[i] = weight == 0 ? 0 : gradient; /* A hidden value may be inf or NaN. */
        }
        float mean = (float)sum_of_products(g, p, NULL, s->keys);
        for (npy_intp i = 0; i < s->keys; i++)
            g[i] = (g[i] - mean) * p[i];
    }
}

static int
read_scores(PyArrayObject *weights, Scores *s)
{
    int rank = Py_MAX(PyArray_NDIM(weights), 2);
    if (!check_planes(weights, rank, rank, 1))
        return 0;
    s->weights = PyArray_DATA(weights);
    s->rows = size_of_axes(weights, 0, rank - 1);
    s->queries = PyArray_DIM(weights, rank - 2);
    s->diagonal = s->keys = PyArray_DIM(weights, rank - 1);
    return 1;
}

/* The arguments are the scores, and the diagonal or None. Returns the sums. */
static PyObject *
exponentiate_scores(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *scores;
    PyObject *diagonal;
    Scores s = {0};
    if (!PyArg_ParseTuple(args, "O!O", &PyArray_Type, &scores, &diagonal) ||
        !read_scores(scores, &s))
        return NULL;
    if (diagonal != Py_None) {
        Py_ssize_t given = PyLong_AsSsize_t(diagonal);
        if (PyErr_Occurred() || !require(given >= 0, "the diagonal is negative"))
            return NULL;
        s.diagonal = Py_MIN(given, s.keys);
    }
    int rank = PyArray_NDIM(scores);
    PyArrayObject *sums = new_reduced(scores, (AxisRange){rank - 1, rank}, 1);
    if (sums) {
        s.sums = PyArray_DATA(sums);
        PyThreadState *thread = release_gil(s.rows * s.keys);
        exponentiate_rows(&s);
        restore_gil(thread);
    }
    return (PyObject *)sums;
}

/* The arguments are the weights, their sums, and their gradient. */
static PyObject *
differentiate_softmax(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *weights, *sums, *g;
    Scores s = {0};
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyArray_Type, &weights, &PyArray_Type, &sums,
                          &PyArray_Type, &g) ||
        !read_scores(weights, &s))
        return NULL;
    int rank = PyArray_NDIM(weights);
    if (!check_planes(sums, rank, rank, 0) || !check_planes(g, rank, rank, 1) ||
        !require(PyArray_SIZE(sums) == s.rows && PyArray_SAMESHAPE(g, weights),
                 "the sums and the gradient do not fit the weights"))
        return NULL;
    s.sums = PyArray_DATA(sums);
    s.g = PyArray_DATA(g);
    PyThreadState *thread = release_gil(s.rows * s.keys);
    differentiate_rows(&s);
    restore_gil(thread);
    Py_RETURN_NONE;
}

static PyMethodDef attention_functions[] = {
    {"exponentiate_scores", exponentiate_scores, METH_VARARGS, NULL},
    {"differentiate_softmax", differentiate_softmax, METH_VARARGS, NULL},
    {0},
};
