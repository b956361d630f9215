/* Direct loops for a convolution whose groups have few channels, such as a depthwise one, and for
 * its two gradients. The reference is the matrix product in _convolution_kernels.py.
 *
 * Each padded channel is first split into phases: with strides (s, t), phase (i, j) holds the rows
 * i, i + s, ... and the columns j, j + t, ... A tap then reads one phase at a constant offset from
 * the output's index, so a whole plane is one long loop with a stride of 1. That loop also runs
 * over the gap between the rows of the output, and those results are dropped. */

#define STRIP 32 /* Outputs that are computed at once, in four sets of Lanes. */

typedef struct {
    float *x, *weight, *y; /* (N, C, H, W), (out, C / groups, h, w) and (N, out, down, across). */
    npy_intp batch, groups, inputs, outputs, taps; /* Inputs and outputs are those of a group. */
    Sliding axes[2], split[2]; /* The taps of `split` are the phases. */
    npy_intp phases, pitch;    /* The pitch is the length of a row of a phase. */
    npy_intp plane;            /* The size of a phase, with room for a last strip. */
    npy_intp used;             /* The index in a plane that follows the last output. */
    /* Scratch memory. */
    float *phased;     /* For each input of a group, its phases. */
    float *pitched;    /* A plane of zeros, and then a plane for each output of a group. */
    npy_intp *offsets; /* For each input and tap, its offset in `phased`. */
    npy_intp *chosen_offsets;
    float *chosen_weights;
    double *sums;
} Direct;

INLINE void
add_scaled(Lanes *sums, const float *x, float factor)
{
#ifdef __GNUC__
    *sums += *(const Lanes *)x * factor;
#else
    for (int lane = 0; lane < 8; lane++)
        (*sums)[lane] += x[lane] * factor;
#endif
}

/* target[i] is the sum of weights[k] * source[i + offsets[k]]. It writes whole strips. */
INLINE void
weighted_sum(float *restrict target, npy_intp size, const float *restrict source,
             const npy_intp *offsets, const float *weights, npy_intp terms)
{
    for (npy_intp i = 0; i < size; i += STRIP) {
        Lanes *totals = (Lanes *)(target + i);
        memset(totals, 0, STRIP * sizeof(float));
        for (npy_intp start = 0; start < terms; start += CHAIN) {
            Lanes first = {0}, second = {0}, third = {0}, fourth = {0};
            for (npy_intp k = start, end = Py_MIN(start + CHAIN, terms); k < end; k++) {
                const float *strip = source + i + offsets[k];
                add_scaled(&first, strip, weights[k]);
                add_scaled(&second, strip + 8, weights[k]);
                add_scaled(&third, strip + 16, weights[k]);
                add_scaled(&fourth, strip + 24, weights[k]);
            }
            ADD_LANES(totals[0], first);
            ADD_LANES(totals[1], second);
            ADD_LANES(totals[2], third);
            ADD_LANES(totals[3], fourth);
        }
    }
}

/* Copy the inputs of a group to their phases, or add the phases to the inputs. Groups are counted
 * through the whole batch. */
static void
move_phases(const Direct *d, npy_intp group, int scatters)
{
    npy_intp size = d->axes[0].length * d->axes[1].length;
    Planes images = {d->x + group * d->inputs * size, {1, d->inputs, 1}, {0, size, 0}};
    Planes phases = {d->phased, {1, d->inputs, d->phases}, {0, d->phases * d->plane, d->plane}};
    move_windows(images, phases, d->split, scatters);
}

/* Copy the rows of the outputs of a group to their planes in `pitched`, or back. */
INLINE void
move_outputs(const Direct *d, npy_intp group, int is_back)
{
    npy_intp height = d->axes[0].positions, width = d->axes[1].positions;
    for (npy_intp o = 0; o < d->outputs; o++) {
        for (npy_intp row = 0; row < height; row++) {
            float *packed = d->y + ((group * d->outputs + o) * height + row) * width;
            float *pitched = d->pitched + (1 + o) * d->plane + row * d->pitch;
            memcpy(is_back ? packed : pitched, is_back ? pitched : packed, width * sizeof(float));
        }
    }
}

KERNEL(direct_output, (const Direct *d), (d))
{
    npy_intp terms = d->inputs * d->taps;
    for (npy_intp group = 0; group < d->batch * d->groups; group++) {
        const float *weights = d->weight + group % d->groups * d->outputs * terms;
        move_phases(d, group, 0);
        for (npy_intp o = 0; o < d->outputs; o++)
            weighted_sum(d->pitched + (1 + o) * d->plane, d->used, d->phased, d->offsets,
                         weights + o * terms, terms);
        move_outputs(d, group, 1);
    }
}

/* Each phase of x sums the taps that read it, with their offsets reversed. x starts as zeros. */
KERNEL(direct_input, (const Direct *d), (d))
{
    npy_intp terms = d->inputs * d->taps;
    for (npy_intp group = 0; group < d->batch * d->groups; group++) {
        const float *weights = d->weight + group % d->groups * d->outputs * terms;
        move_outputs(d, group, 0);
        for (npy_intp phase = 0; phase < d->inputs * d->phases; phase++) {
            npy_intp count = 0, first = phase / d->phases * d->taps;
            for (npy_intp k = first; k < first + d->taps; k++) {
                npy_intp offset = d->offsets[k] - phase * d->plane;
                for (npy_intp o = 0; offset >= 0 && offset < d->plane && o < d->outputs; o++) {
                    d->chosen_offsets[count] = (1 + o) * d->plane - offset;
                    d->chosen_weights[count++] = weights[o * terms + k];
                }
            }
            weighted_sum(d->phased + phase * d->plane, d->plane - STRIP, d->pitched,
                         d->chosen_offsets, d->chosen_weights, count);
        }
        move_phases(d, group, 1);
    }
}

KERNEL(direct_weight, (const Direct *d), (d))
{
    npy_intp terms = d->inputs * d->taps, size = d->outputs * terms;
    npy_intp count = (d->used + 7) / 8 * 8; /* Whole vectors are quicker, and zeros follow y. */
    for (npy_intp group = 0; group < d->groups; group++) {
        memset(d->sums, 0, size * sizeof(double));
        for (npy_intp n = 0; n < d->batch; n++) {
            move_phases(d, n * d->groups + group, 0);
            move_outputs(d, n * d->groups + group, 0);
            for (npy_intp o = 0; o < d->outputs; o++)
                for (npy_intp k = 0; k < terms; k++)
                    d->sums[o * terms + k] += sum_of_products(
                        d->pitched + (1 + o) * d->plane, d->phased + d->offsets[k], NULL, count);
        }
        for (npy_intp k = 0; k < size; k++)
            d->weight[group * size + k] = (float)d->sums[k];
    }
}

/* Lay out the phases, and allocate the scratch memory. Returns 0 if there is too little. */
static int
prepare_direct(Direct *d)
{
    const Sliding *down = &d->axes[0], *across = &d->axes[1];
    double floats = (double)d->inputs + d->outputs + 1;
    for (int i = 0; i < 2; i++) {
        Sliding axis = d->axes[i];
        npy_intp length = axis.positions + (axis.size - 1) * axis.dilation / axis.stride;
        d->split[i] = (Sliding){axis.stride, axis.stride, 1, axis.before, axis.length, length};
        floats *= (double)axis.stride * length;
    }
    if (floats > NPY_MAX_INTP / (8 * STRIP))
        return 0;
    d->phases = down->stride * across->stride;
    d->pitch = d->split[1].positions;
    d->plane = d->split[0].positions * d->pitch + STRIP;
    d->used = (down->positions - 1) * d->pitch + across->positions;
    d->phased = PyMem_Calloc(d->inputs * d->phases * d->plane, sizeof(float));
    d->pitched = PyMem_Calloc((1 + d->outputs) * d->plane, sizeof(float));
    d->offsets = PyMem_Calloc(d->inputs * d->taps, sizeof(npy_intp));
    d->chosen_offsets = PyMem_Calloc(d->outputs * d->taps, sizeof(npy_intp));
    d->chosen_weights = PyMem_Calloc(d->outputs * d->taps, sizeof(float));
    d->sums = PyMem_Calloc(d->outputs * d->inputs * d->taps, sizeof(double));
    if (!(d->phased && d->pitched && d->offsets && d->chosen_offsets && d->chosen_weights &&
          d->sums))
        return 0;
    for (npy_intp k = 0; k < d->inputs * d->taps; k++) {
        npy_intp row = k % d->taps / across->size * down->dilation;
        npy_intp column = k % across->size * across->dilation;
        npy_intp phase = row % down->stride * across->stride + column % across->stride;
        d->offsets[k] = (k / d->taps * d->phases + phase) * d->plane +
                        row / down->stride * d->pitch + column / across->stride;
    }
    return 1;
}

/* The arguments are x, weight, y, the windows, and the index of the array to compute from the other
 * two. Returns whether the weight is finite. If it is not, the zeros in the gaps may have put NaN
 * into a gradient. */
static PyObject *
convolve_directly(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *x, *weight, *y;
    PyObject *windows;
    int written;
    Direct d = {0};
    if (!PyArg_ParseTuple(args, "O!O!O!Oi", &PyArray_Type, &x, &PyArray_Type, &weight,
                          &PyArray_Type, &y, &windows, &written) ||
        !check_planes(x, 4, 4, written == 0) || !check_planes(weight, 4, 4, written == 1) ||
        !check_planes(y, 4, 4, written == 2) || !read_windows(windows, x, y, d.axes) ||
        !require(written >= 0 && written <= 2, "the index of the result is 0, 1 or 2") ||
        !require(PyArray_SIZE(x) && PyArray_SIZE(weight) && PyArray_SIZE(y), "an array is empty"))
        return NULL;
    const npy_intp *filters = PyArray_DIMS(weight);
    d.x = PyArray_DATA(x), d.weight = PyArray_DATA(weight), d.y = PyArray_DATA(y);
    d.batch = PyArray_DIM(x, 0);
    d.inputs = filters[1];
    d.groups = Py_MAX(PyArray_DIM(x, 1) / d.inputs, 1);
    d.outputs = filters[0] / d.groups;
    d.taps = filters[2] * filters[3];
    if (!require(PyArray_DIM(y, 0) == d.batch && PyArray_DIM(x, 1) == d.groups * d.inputs &&
                     PyArray_DIM(y, 1) == filters[0] && filters[0] == d.groups * d.outputs &&
                     filters[2] == d.axes[0].size && filters[3] == d.axes[1].size,
                 "the shapes are not those of a convolution"))
        return NULL;
    int is_ready = prepare_direct(&d), is_finite = 1;
    if (is_ready) {
        PyThreadState *thread = release_gil(PyArray_SIZE(x));
        (written == 0 ? direct_input : written == 1 ? direct_weight : direct_output)(&d);
        restore_gil(thread);
        for (npy_intp k = 0, size = PyArray_SIZE(weight); k < size; k++)
            is_finite &= fabsf(d.weight[k]) <= FLT_MAX;
    }
    void *scratch[] = {d.phased, d.pitched, d.offsets, d.chosen_offsets, d.chosen_weights, d.sums};
    for (size_t i = 0; i < sizeof scratch / sizeof *scratch; i++)
        PyMem_Free(scratch[i]);
    return is_ready ? PyBool_FromLong(is_finite) : PyErr_NoMemory();
}

static PyMethodDef depthwise_functions[] = {
    {"convolve_directly", convolve_directly, METH_VARARGS, NULL},
    {0},
};
