/* The two passes of a recipe over its blocks. ops/recipes.py has their references.
 *
 * x has the shape (outer, height, across, width), and a block spans its axes 1 and 3. An array with
 * one value for each block has the shape (outer, 1, across, 1). */

typedef struct {
    const float *x, *to_elements, *to_values;
    float *out;
    npy_intp outer, height, across, width;
    float max, smallest_normal, shift;
} ScaledBlocks;

/* Magnitudes are in the order of their bits, and a NaN's come last. */
INLINE float
largest_magnitude(float largest, const float *x, npy_intp count)
{
    int32_t a, b;
    memcpy(&a, &largest, sizeof a);
    for (npy_intp i = 0; i < count; i++) {
        memcpy(&b, x + i, sizeof b);
        a = Py_MAX(a, b & 0x7fffffff);
    }
    memcpy(&largest, &a, sizeof a);
    return largest;
}

KERNEL(find_amax, (const ScaledBlocks *job), (job))
{
    const npy_intp across = job->across, width = job->width;
    for (npy_intp row = 0; row < job->outer * job->height; row++) {
        const float *x = job->x + row * across * width;
        float *amax = job->out + row / job->height * across;
        if (width == 1) {
            for (npy_intp i = 0; i < across; i++)
                amax[i] = largest_magnitude(amax[i], x + i, 1);
        } else {
            for (npy_intp i = 0; i < across; i++)
                amax[i] = largest_magnitude(amax[i], x + i * width, width);
        }
    }
}

INLINE float
round_element(float x, float max, float smallest_normal, float shift)
{
    x = x > max ? max : x;
    x = x < -max ? -max : x;
    uint32_t bits;
    float power;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7f800000;
    memcpy(&power, &bits, sizeof power);
    float shifter = (power > smallest_normal ? power : smallest_normal) * shift;
    return (x + shifter) - shifter;
}

KERNEL(round_scaled, (const ScaledBlocks *job), (job))
{
    const npy_intp across = job->across, width = job->width;
    const float max = job->max, least = job->smallest_normal, shift = job->shift;
    for (npy_intp row = 0; row < job->outer * job->height; row++) {
        const float *x = job->x + row * across * width;
        float *out = job->out + row * across * width;
        const float *down = job->to_elements + row / job->height * across;
        const float *up = job->to_values + row / job->height * across;
        if (width == 1) {
            for (npy_intp i = 0; i < across; i++)
                out[i] = round_element(x[i] * down[i], max, least, shift) * up[i];
            continue;
        }
        for (npy_intp block = 0; block < across; block++, x += width, out += width) {
            const float to_elements = down[block], to_values = up[block];
            for (npy_intp i = 0; i < width; i++)
                out[i] = round_element(x[i] * to_elements, max, least, shift) * to_values;
        }
    }
}

static int
is_plain_float32(PyObject *object)
{
    return format_of(object) == FLOAT32 && PyArray_ISCARRAY_RO((PyArrayObject *)object) &&
           PyArray_NDIM((PyArrayObject *)object) == 4;
}

/* Read the shape of x. Blocks that lie in one piece each are walked as one long row of blocks. */
static ScaledBlocks
blocks_of(PyArrayObject *x)
{
    const npy_intp *shape = PyArray_DIMS(x);
    if (shape[2] == 1)
        return (ScaledBlocks){.x = PyArray_DATA(x), .outer = 1, .height = 1, .across = shape[0],
                              .width = shape[1] * shape[3]};
    return (ScaledBlocks){.x = PyArray_DATA(x), .outer = shape[0], .height = shape[1],
                          .across = shape[2], .width = shape[3]};
}

/* (x): the largest magnitude in each block. */
static PyObject *
block_amax_function(PyObject *Py_UNUSED(module), PyObject *given)
{
    if (!is_plain_float32(given))
        Py_RETURN_NONE;
    PyArrayObject *x = (PyArrayObject *)given;
    npy_intp shape[] = {PyArray_DIM(x, 0), 1, PyArray_DIM(x, 2), 1};
    PyObject *out = PyArray_ZEROS(4, shape, NPY_FLOAT, 0);
    if (!out)
        return NULL;
    ScaledBlocks job = blocks_of(x);
    job.out = PyArray_DATA((PyArrayObject *)out);
    PyThreadState *thread = release_gil(PyArray_SIZE(x));
    find_amax(&job);
    restore_gil(thread);
    return out;
}

/* (x, to_elements, to_values, max, smallest_normal, shift): x scaled, rounded and scaled back. */
static PyObject *
round_blocks_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *given, *down, *up;
    float max, smallest_normal, shift;
    if (!PyArg_ParseTuple(args, "OOOfff", &given, &down, &up, &max, &smallest_normal, &shift))
        return NULL;
    if (!is_plain_float32(given) || !is_plain_float32(down) || !is_plain_float32(up))
        Py_RETURN_NONE;
    PyArrayObject *x = (PyArrayObject *)given;
    npy_intp count = PyArray_DIM(x, 0) * PyArray_DIM(x, 2);
    if (PyArray_SIZE((PyArrayObject *)down) != count || PyArray_SIZE((PyArrayObject *)up) != count)
        Py_RETURN_NONE;
    PyObject *out = PyArray_SimpleNew(4, PyArray_DIMS(x), NPY_FLOAT);
    if (!out)
        return NULL;
    ScaledBlocks job = blocks_of(x);
    job.to_elements = PyArray_DATA((PyArrayObject *)down);
    job.to_values = PyArray_DATA((PyArrayObject *)up);
    job.out = PyArray_DATA((PyArrayObject *)out);
    job.max = max, job.smallest_normal = smallest_normal, job.shift = shift;
    PyThreadState *thread = release_gil(PyArray_SIZE(x));
    round_scaled(&job);
    restore_gil(thread);
    return out;
}

static PyMethodDef scaled_blocks_functions[] = {
    {"block_amax", block_amax_function, METH_O, NULL},
    {"round_blocks", round_blocks_function, METH_VARARGS, NULL},
    {0},
};
