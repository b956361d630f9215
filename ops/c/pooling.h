/* The twins of the NumPy kernels of max, average and adaptive pooling, and of their gradients.
 *
 * For each row of the output, a kernel first reduces the rows of its windows to one line, and then
 * reduces that line across. So a window costs its height plus its width, and not their product. */

/* Along one axis, the part of a window that is inside the image. A mean is divided by the product
 * of the divisors of its two bins. */
typedef struct {
    int64_t first, count, step, divisor;
} Bin;

typedef struct {
    float *images, *pooled; /* (planes, height, width) and (planes, rows, columns). */
    const float *x;         /* The input of max pooling, for its gradient. */
    const Bin *down, *across;
    npy_intp planes, height, width, rows, columns;
    void *line; /* Scratch memory: 8 bytes for each column of an image. */
} Pooling;

/* The offset of the first row that a bin covers in one plane of the images. */
INLINE npy_intp
first_row(const Pooling *p, npy_intp plane, const Bin *down)
{
    return (plane * p->height + down->first) * p->width;
}

/* The greater, or NaN if either is. */
INLINE float
greater_or_nan(float a, float b)
{
    float greater = b > a ? b : a;
    return b != b ? b : greater;
}

KERNEL(max_pool, (const Pooling *p), (p))
{
    float *restrict line = p->line, *out = p->pooled;
    for (npy_intp plane = 0; plane < p->planes; plane++) {
        for (const Bin *down = p->down; down < p->down + p->rows; down++) {
            const float *rows = p->images + first_row(p, plane, down);
            for (npy_intp i = 0; i < p->width; i++)
                line[i] = down->count ? rows[i] : -INFINITY;
            for (npy_intp k = 1; k < down->count; k++)
                for (npy_intp i = 0; i < p->width; i++)
                    line[i] = greater_or_nan(line[i], rows[k * down->step * p->width + i]);
            for (const Bin *across = p->across; across < p->across + p->columns; across++) {
                float greatest = -INFINITY;
                for (npy_intp k = 0; k < across->count; k++)
                    greatest = greater_or_nan(greatest, line[across->first + k * across->step]);
                *out++ = greatest;
            }
        }
    }
}

/* An integer that is ordered as the float is, with NaN above all and the two zeros equal. */
INLINE uint32_t
rank_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t size = bits & 0x7FFFFFFF, rank = bits >> 31 ? 0x80000000 - size : 0x80000000 + size;
    return size > 0x7F800000 ? UINT32_MAX : rank;
}

/* Add each pooled gradient to the first greatest element of its window. Images start as zeros. */
KERNEL(max_pool_backward, (const Pooling *p), (p))
{
    uint32_t *restrict ranks = p->line, *restrict taps = ranks + p->width;
    const float *g = p->pooled;
    for (npy_intp plane = 0; plane < p->planes; plane++) {
        for (const Bin *down = p->down; down < p->down + p->rows; down++, g += p->columns) {
            const float *rows = p->x + first_row(p, plane, down);
            float *target = p->images + first_row(p, plane, down);
            for (npy_intp i = 0; i < p->width; i++)
                ranks[i] = taps[i] = 0;
            for (npy_intp k = 0; k < down->count; k++) {
                for (npy_intp i = 0; i < p->width; i++) {
                    uint32_t rank = rank_of(rows[k * down->step * p->width + i]);
                    taps[i] = rank > ranks[i] ? (uint32_t)k : taps[i];
                    ranks[i] = rank > ranks[i] ? rank : ranks[i];
                }
            }
            for (npy_intp j = 0; down->count && j < p->columns; j++) {
                Bin across = p->across[j];
                uint64_t best = 0;
                npy_intp column = 0;
                for (npy_intp k = 0; k < across.count; k++) {
                    npy_intp i = across.first + k * across.step;
                    uint64_t key = (uint64_t)ranks[i] << 32 | ~taps[i]; /* A tie goes upwards. */
                    column = key > best ? i : column;
                    best = key > best ? key : best;
                }
                if (across.count)
                    target[taps[column] * down->step * p->width + column] += g[j];
            }
        }
    }
}

INLINE double
sum_of_image(const float *x, npy_intp size)
{
    double sums[8] = {0}, rest = 0;
    npy_intp i = 0;
    for (; i + 8 <= size; i += 8)
        for (int lane = 0; lane < 8; lane++)
            sums[lane] += x[i + lane];
    for (; i < size; i++)
        rest += x[i];
    double even = (sums[0] + sums[4]) + (sums[2] + sums[6]);
    return even + ((sums[1] + sums[5]) + (sums[3] + sums[7])) + rest;
}

/* The sums are in double precision, so they neither overflow nor lose accuracy in a long window. */
KERNEL(average_pool, (const Pooling *p), (p))
{
    double *restrict line = p->line;
    float *out = p->pooled;
    npy_intp size = p->height * p->width;
    if (p->rows * p->columns == 1 && p->down->count * p->across->count == size) { /* Global. */
        double divisor = (double)p->down->divisor * (double)p->across->divisor;
        for (npy_intp plane = 0; plane < p->planes; plane++)
            out[plane] = (float)(sum_of_image(p->images + plane * size, size) / divisor);
        return;
    }
    for (npy_intp plane = 0; plane < p->planes; plane++) {
        for (const Bin *down = p->down; down < p->down + p->rows; down++) {
            const float *rows = p->images + first_row(p, plane, down);
            for (npy_intp i = 0; i < p->width; i++)
                line[i] = down->count ? rows[i] : 0;
            for (npy_intp k = 1; k < down->count; k++)
                for (npy_intp i = 0; i < p->width; i++)
                    line[i] += rows[k * down->step * p->width + i];
            for (const Bin *across = p->across; across < p->across + p->columns; across++) {
                double sum = 0;
                for (npy_intp k = 0; k < across->count; k++)
                    sum += line[across->first + k * across->step];
                *out++ = (float)(sum / ((double)down->divisor * (double)across->divisor));
            }
        }
    }
}

/* Share each pooled gradient among the elements of its window. Images start as zeros. */
KERNEL(average_pool_backward, (const Pooling *p), (p))
{
    float *restrict line = p->line;
    const float *g = p->pooled;
    for (npy_intp plane = 0; plane < p->planes; plane++) {
        for (const Bin *down = p->down; down < p->down + p->rows; down++) {
            float *rows = p->images + first_row(p, plane, down);
            memset(line, 0, p->width * sizeof(float));
            for (const Bin *across = p->across; across < p->across + p->columns; across++) {
                float share = *g++ / ((float)down->divisor * (float)across->divisor);
                for (npy_intp k = 0; k < across->count; k++)
                    line[across->first + k * across->step] += share;
            }
            for (npy_intp k = 0; k < down->count; k++)
                for (npy_intp i = 0; i < p->width; i++)
                    rows[k * down->step * p->width + i] += line[i];
        }
    }
}

/* The array must hold a Bin for each position, all inside an axis of this length. */
static int
check_bins(PyArrayObject *array, npy_intp positions, npy_intp length)
{
    int is_valid = PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64) &&
                   PyArray_ISCARRAY_RO(array) && PyArray_SIZE(array) == 4 * positions;
    const Bin *bins = PyArray_DATA(array);
    for (npy_intp i = 0; is_valid && i < positions; i++) {
        Bin bin = bins[i];
        is_valid = bin.first >= 0 && bin.first < length && bin.count >= 0 && bin.step > 0 &&
                   bin.count <= INT32_MAX && bin.step <= INT32_MAX &&
                   (bin.count - 1) * bin.step < length - bin.first;
    }
    return require(is_valid, "the bins do not fit the arrays");
}

/* The arguments are the images (..., H, W), the pooled images, the bins down and across, and for
 * the gradient of max pooling, its input. A backward kernel writes the images. */
static PyObject *
run_pooling(PyObject *args, void (*kernel)(const Pooling *), int is_backward)
{
    PyArrayObject *images, *pooled, *down, *across, *x = NULL;
    if (!PyArg_ParseTuple(args, kernel == max_pool_backward ? "O!O!O!O!O!" : "O!O!O!O!",
                          &PyArray_Type, &images, &PyArray_Type, &pooled, &PyArray_Type, &down,
                          &PyArray_Type, &across, &PyArray_Type, &x))
        return NULL;
    int rank = Py_MAX(PyArray_NDIM(images), 2);
    if (!check_planes(images, rank, rank, is_backward) ||
        !check_planes(pooled, rank, rank, !is_backward) || (x && !check_planes(x, rank, rank, 0)) ||
        !require(PyArray_CompareLists(PyArray_DIMS(images), PyArray_DIMS(pooled), rank - 2) &&
                     (!x || PyArray_SAMESHAPE(x, images)),
                 "the arrays have different batches"))
        return NULL;
    Pooling p = {
        .images = PyArray_DATA(images),
        .pooled = PyArray_DATA(pooled),
        .x = x ? PyArray_DATA(x) : NULL,
        .down = PyArray_DATA(down),
        .across = PyArray_DATA(across),
        .planes = PyArray_MultiplyList(PyArray_DIMS(images), rank - 2),
        .height = PyArray_DIM(images, rank - 2),
        .width = PyArray_DIM(images, rank - 1),
        .rows = PyArray_DIM(pooled, rank - 2),
        .columns = PyArray_DIM(pooled, rank - 1),
    };
    if (!check_bins(down, p.rows, p.height) || !check_bins(across, p.columns, p.width))
        return NULL;
    if (!PyArray_SIZE(pooled))
        Py_RETURN_NONE;
    if (!(p.line = PyMem_Calloc(p.width, 8)))
        return PyErr_NoMemory();
    PyThreadState *thread = release_gil(PyArray_SIZE(images));
    kernel(&p);
    restore_gil(thread);
    PyMem_Free(p.line);
    Py_RETURN_NONE;
}

#define POOLING(kernel, is_backward)                                                               \
    static PyObject *kernel##_arrays(PyObject *Py_UNUSED(module), PyObject *args)                  \
    {                                                                                              \
        return run_pooling(args, kernel, is_backward);                                             \
    }

POOLING(max_pool, 0)
POOLING(max_pool_backward, 1)
POOLING(average_pool, 0)
POOLING(average_pool_backward, 1)

static PyMethodDef pooling_functions[] = {
    {"max_pool", max_pool_arrays, METH_VARARGS, NULL},
    {"max_pool_backward", max_pool_backward_arrays, METH_VARARGS, NULL},
    {"average_pool", average_pool_arrays, METH_VARARGS, NULL},
    {"average_pool_backward", average_pool_backward_arrays, METH_VARARGS, NULL},
    {0},
};
