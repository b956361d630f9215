/* Sums and means: the twin of accurate_sum in library/_summation.py.
 *
 * No float32 sum has more than 64 terms in a chain. Such partial sums are added up in float64. The
 * order of the additions depends only on the shape. */

#define CHAIN 64

/* a[i], times b[i] and c[i] unless those are NULL. */
INLINE float
term_at(const float *a, const float *b, const float *c, npy_intp i)
{
    return c ? a[i] * b[i] * c[i] : b ? a[i] * b[i] : a[i];
}

/* Eight running sums. GCC and Clang keep a vector type in registers, but not an array. */
#ifdef __GNUC__
typedef float Lanes __attribute__((vector_size(32), aligned(4), may_alias));

INLINE void
add_terms(Lanes *sums, const float *a, const float *b, const float *c, npy_intp i)
{
    Lanes terms = *(const Lanes *)(a + i);
    if (b)
        terms *= *(const Lanes *)(b + i);
    if (c)
        terms *= *(const Lanes *)(c + i);
    *sums += terms;
}

#define ADD_LANES(sums, others) ((sums) += (others))
#else
typedef float Lanes[8];

INLINE void
add_terms(Lanes *sums, const float *a, const float *b, const float *c, npy_intp i)
{
    for (int lane = 0; lane < 8; lane++)
        (*sums)[lane] += term_at(a, b, c, i + lane);
}

#define ADD_LANES(sums, others) add_terms(&(sums), others, NULL, NULL, 0)
#endif

/* The sum of up to CHUNK terms. Four sets of lanes let the additions overlap in time. */
INLINE float
sum_of_chunk(const float *a, const float *b, const float *c, npy_intp start, npy_intp count)
{
    Lanes sums = {0}, second = {0}, third = {0}, fourth = {0};
    npy_intp i = start;
    for (npy_intp left = count / 32; left > 0; left--, i += 32) {
        add_terms(&sums, a, b, c, i);
        add_terms(&second, a, b, c, i + 8);
        add_terms(&third, a, b, c, i + 16);
        add_terms(&fourth, a, b, c, i + 24);
    }
    ADD_LANES(sums, second);
    ADD_LANES(third, fourth);
    ADD_LANES(sums, third);
    for (npy_intp left = count % 32 / 8; left > 0; left--, i += 8)
        add_terms(&sums, a, b, c, i);
    float total = ((sums[0] + sums[1]) + (sums[2] + sums[3])) +
                  ((sums[4] + sums[5]) + (sums[6] + sums[7]));
    for (npy_intp left = count & 7; left > 0; left--, i++)
        total += term_at(a, b, c, i);
    return total;
}

INLINE double
sum_of_products(const float *a, const float *b, const float *c, npy_intp count)
{
    double total = 0;
    for (npy_intp start = 0; start < count; start += CHUNK)
        total += sum_of_chunk(a, b, c, start, Py_MIN(CHUNK, count - start));
    return total;
}

INLINE double
sum_of_floats(const float *x, npy_intp count)
{
    return sum_of_products(x, NULL, NULL, count);
}

/* An array of shape (outer, length, inner), to be summed along its middle axis. */
typedef struct {
    const void *x;
    Format format;
    npy_intp outer, length, inner;
    float *out;
} Summation;

INLINE double
sum_of_row(const void *x, Format format, npy_intp row, npy_intp length)
{
    float buffer[CHUNK];
    double total = 0;
    for (npy_intp start = 0; start < length; start += CHUNK) {
        npy_intp count = Py_MIN(CHUNK, length - start);
        const float *terms = read_floats(x, format, row * length + start, count, buffer);
        total += sum_of_chunk(terms, NULL, NULL, 0, count);
    }
    return total;
}

KERNEL(sum_rows, (const Summation *job), (job))
{
    for (npy_intp row = 0; row < job->outer; row++)
        job->out[row] = (float)sum_of_row(job->x, job->format, row, job->length);
}

/* Sum `width` adjacent columns, at most CHUNK, whose first element has the index `start`. */
INLINE void
sum_strip(const Summation *job, npy_intp start, npy_intp width, float *out)
{
    float buffer[CHUNK], partial[CHUNK];
    double totals[CHUNK];
    memset(totals, 0, width * sizeof *totals);
    for (npy_intp first = 0; first < job->length; first += CHAIN) {
        memset(partial, 0, width * sizeof *partial);
        for (npy_intp row = first; row < Py_MIN(first + CHAIN, job->length); row++) {
            npy_intp at = start + row * job->inner;
            const float *terms = read_floats(job->x, job->format, at, width, buffer);
            for (npy_intp i = 0; i < width; i++)
                partial[i] += terms[i];
        }
        for (npy_intp i = 0; i < width; i++)
            totals[i] += partial[i];
    }
    for (npy_intp i = 0; i < width; i++)
        out[i] = (float)totals[i];
}

KERNEL(sum_columns, (const Summation *job), (job))
{
    for (npy_intp matrix = 0; matrix < job->outer; matrix++) {
        for (npy_intp column = 0; column < job->inner; column += CHUNK) {
            npy_intp start = matrix * job->length * job->inner + column;
            float *out = job->out + matrix * job->inner + column;
            sum_strip(job, start, Py_MIN(CHUNK, job->inner - column), out);
        }
    }
}

/* Turn sums into means. False if one is not finite, since its sum may have overflowed. */
static int
divide_sums(float *sums, npy_intp count, float divisor)
{
    int is_finite = 1;
    for (npy_intp i = 0; i < count; i++) {
        sums[i] /= divisor;
        is_finite &= fabsf(sums[i]) <= FLT_MAX;
    }
    return is_finite;
}

/* (x, axis, keepdims), for adjacent axes of a C-contiguous x. The result is float32. */
static PyObject *
sum_or_mean(PyObject *args, int is_mean)
{
    PyObject *given, *axis;
    int keepdims;
    if (!PyArg_ParseTuple(args, "OOp", &given, &axis, &keepdims))
        return NULL;
    Format format = format_of(given);
    PyArrayObject *x = (PyArrayObject *)given;
    AxisRange axes;
    if (!format || !PyArray_IS_C_CONTIGUOUS(x) || !PyArray_SIZE(x) ||
        !read_axis_range(axis, PyArray_NDIM(x), &axes))
        Py_RETURN_NONE;
    PyArrayObject *out = new_reduced(x, axes, keepdims);
    if (!out || !(x = contiguous_array(given))) {
        Py_XDECREF(out);
        return NULL;
    }
    Summation job = {
        .x = PyArray_DATA(x),
        .format = format,
        .outer = size_of_axes(x, 0, axes.first),
        .length = size_of_axes(x, axes.first, axes.end),
        .inner = size_of_axes(x, axes.end, PyArray_NDIM(x)),
        .out = PyArray_DATA(out),
    };
    if (job.length == 1) { /* Each sum has one term, and one wide row is quicker than many. */
        job.inner *= job.outer;
        job.outer = 1;
    }
    PyThreadState *thread = release_gil(PyArray_SIZE(x));
    (job.inner == 1 ? sum_rows : sum_columns)(&job);
    restore_gil(thread);
    Py_DECREF(x);
    if (!is_mean || divide_sums(job.out, job.outer * job.inner, (float)job.length))
        return (PyObject *)out;
    Py_DECREF(out);
    Py_RETURN_NONE;
}

static PyObject *
sum_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    return sum_or_mean(args, 0);
}

static PyObject *
mean_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    return sum_or_mean(args, 1);
}

static PyMethodDef sums_functions[] = {
    {"sum", sum_function, METH_VARARGS, NULL},
    {"mean", mean_function, METH_VARARGS, NULL},
    {0},
};
