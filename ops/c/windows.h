/* The twins of gather and scatter in windows.py, which are also known as im2col and col2im. */

/* Sliding windows along one axis. Element `tap` of the window at `position` lies at the index
 * position * stride + tap * dilation - before. An index outside the image is padding. */
typedef struct {
    Py_ssize_t size, stride, dilation, before;
    npy_intp length, positions; /* Of the image, and of the windows on it. */
} Sliding;

/* The positions at which one tap is inside the image, and its index at the first of them. */
typedef struct {
    npy_intp start, count, index;
} Overlap;

INLINE Overlap
overlap_of(const Sliding *axis, npy_intp tap)
{
    npy_intp index = tap * axis->dilation - axis->before, stride = axis->stride;
    npy_intp start = index >= 0 ? 0 : (stride - 1 - index) / stride;
    npy_intp stop = index >= axis->length ? 0 : (axis->length - index + stride - 1) / stride;
    return (Overlap){start, Py_MIN(stop, axis->positions) - start, index + start * stride};
}

/* Copy what one tap covers at every position, from an image to a plane. Padding gives zeros. */
INLINE void
gather_tap(float *restrict plane, const float *restrict image, const Sliding *axes, Overlap down,
           Overlap across)
{
    npy_intp width = axes[1].positions, stride = axes[1].stride, size = axes[0].positions * width;
    if (down.count <= 0 || across.count <= 0) {
        memset(plane, 0, size * sizeof(float));
        return;
    }
    npy_intp first = down.start * width + across.start;
    npy_intp span = (down.count - 1) * width + across.count;
    npy_intp row_step = axes[0].stride * axes[1].length;
    image += down.index * axes[1].length + across.index;
    for (npy_intp i = 0; i < first; i++)
        plane[i] = 0;
    for (npy_intp i = first + span; i < size; i++)
        plane[i] = 0;
    plane += first;
    if (stride == 1 && row_step == width) /* The rows are as far apart in both: one copy will do. */
        memcpy(plane, image, span * sizeof(float));
    else {
        for (npy_intp row = 0; row < down.count; row++) {
            float *target = plane + row * width;
            const float *source = image + row * row_step;
            /* The compiler vectorises a loop only if it knows the stride. */
            if (stride == 1)
                for (npy_intp i = 0; i < across.count; i++)
                    target[i] = source[i];
            else if (stride == 2)
                for (npy_intp i = 0; i < across.count; i++)
                    target[i] = source[2 * i];
            else
                for (npy_intp i = 0; i < across.count; i++)
                    target[i] = source[i * stride];
        }
    }
    /* The padding between the end of each row and the start of the next. */
    for (npy_intp column = across.count; column < width; column++)
        for (npy_intp i = column; i < span; i += width)
            plane[i] = 0;
}

/* The reverse of gather_tap: add each element of a plane to its place in the image. */
INLINE void
scatter_tap(const float *restrict plane, float *restrict image, const Sliding *axes, Overlap down,
            Overlap across)
{
    npy_intp stride = axes[1].stride;
    for (npy_intp row = 0; across.count > 0 && row < down.count; row++) {
        const float *source = plane + (down.start + row) * axes[1].positions + across.start;
        float *target = image + (down.index + row * axes[0].stride) * axes[1].length + across.index;
        if (stride == 1)
            for (npy_intp i = 0; i < across.count; i++)
                target[i] += source[i];
        else
            for (npy_intp i = 0; i < across.count; i++)
                target[i * stride] += source[i];
    }
}

/* A batch of channels, each of which is one contiguous plane, or one plane for each tap. */
typedef struct {
    float *data;
    npy_intp sizes[3], steps[3]; /* Of the batch, the channels and the taps, in floats. */
} Planes;

KERNEL(move_windows, (Planes images, Planes columns, const Sliding *axes, int scatters),
       (images, columns, axes, scatters))
{
    for (npy_intp tap = 0; tap < columns.sizes[2]; tap++) {
        Overlap down = overlap_of(&axes[0], tap / axes[1].size);
        Overlap across = overlap_of(&axes[1], tap % axes[1].size);
        for (npy_intp n = 0; n < images.sizes[0]; n++) {
            for (npy_intp c = 0; c < images.sizes[1]; c++) {
                float *image = images.data + n * images.steps[0] + c * images.steps[1];
                float *plane = columns.data + n * columns.steps[0] + c * columns.steps[1] +
                               tap * columns.steps[2];
                if (scatters)
                    scatter_tap(plane, image, axes, down, across);
                else
                    gather_tap(plane, image, axes, down, across);
            }
        }
    }
}

/* Checking the arguments. Each function returns 0 with an error set if they are wrong. */

static int
require(int condition, const char *message)
{
    if (!condition)
        PyErr_SetString(PyExc_ValueError, message);
    return condition;
}

/* The array must be float32, of this rank, and contiguous along its last `packed` axes. */
static int
check_planes(PyArrayObject *array, int rank, int packed, int is_written)
{
    int is_valid = PyArray_TYPE(array) == NPY_FLOAT32 && PyArray_NDIM(array) == rank &&
                   (is_written ? PyArray_ISBEHAVED(array) : PyArray_ISBEHAVED_RO(array));
    npy_intp stride = sizeof(float);
    for (int i = rank - 1; is_valid && i >= rank - packed && PyArray_SIZE(array); i--) {
        is_valid = PyArray_DIM(array, i) == 1 || PyArray_STRIDE(array, i) == stride;
        stride *= PyArray_DIM(array, i);
    }
    return require(is_valid, "an array has the wrong dtype, rank, layout or flags");
}

static Planes
planes_of(PyArrayObject *array)
{
    Planes planes = {PyArray_DATA(array), {1, 1, 1}, {0, 0, 0}};
    for (int i = 0; i < PyArray_NDIM(array) - 2; i++) {
        planes.sizes[i] = PyArray_DIM(array, i);
        planes.steps[i] = PyArray_STRIDE(array, i) / (npy_intp)sizeof(float);
    }
    return planes;
}

/* Read two Windows. The last two axes of the arrays give the lengths and the positions. */
static int
read_windows(PyObject *windows, PyArrayObject *images, PyArrayObject *outputs, Sliding *axes)
{
    if (!require(PyTuple_Check(windows) && PyTuple_GET_SIZE(windows) == 2, "give two windows"))
        return 0;
    for (int i = 0; i < 2; i++) {
        Sliding *axis = &axes[i];
        PyObject *window = PyTuple_GET_ITEM(windows, i), *after, *ceil_mode;
        if (!require(PyTuple_Check(window), "a window is a tuple") ||
            !PyArg_ParseTuple(window, "nnnnOO", &axis->size, &axis->stride, &axis->dilation,
                              &axis->before, &after, &ceil_mode))
            return 0;
        axis->length = PyArray_DIM(images, PyArray_NDIM(images) - 2 + i);
        axis->positions = PyArray_DIM(outputs, PyArray_NDIM(outputs) - 2 + i);
        double reach = (axis->positions + 1.0) * axis->stride + fabs((double)axis->before) +
                       (double)axis->size * axis->dilation + axis->length;
        int is_valid = axis->size > 0 && axis->stride > 0 && axis->dilation > 0;
        if (!require(is_valid && reach < NPY_MAX_INTP / 4, "a window is out of range"))
            return 0;
    }
    return require((double)axes[0].stride * axes[1].length < NPY_MAX_INTP / 4 &&
                       (double)axes[0].size * axes[1].size < NPY_MAX_INTP / 4,
                   "a window is out of range");
}

/* The arguments are images (N, C, H, W), columns (N, C, taps, down, across), and the windows. */
static PyObject *
run_move_windows(PyObject *args, int scatters)
{
    PyArrayObject *images, *columns;
    PyObject *windows;
    Sliding axes[2];
    if (!PyArg_ParseTuple(args, "O!O!O", &PyArray_Type, &images, &PyArray_Type, &columns,
                          &windows) ||
        !check_planes(images, 4, 2, scatters) || !check_planes(columns, 5, 2, !scatters) ||
        !read_windows(windows, images, columns, axes) ||
        !require(PyArray_CompareLists(PyArray_DIMS(images), PyArray_DIMS(columns), 2) &&
                     PyArray_DIM(columns, 2) == axes[0].size * axes[1].size,
                 "the columns do not fit the images and the windows"))
        return NULL;
    PyThreadState *thread = release_gil(PyArray_SIZE(columns));
    if (PyArray_SIZE(columns))
        move_windows(planes_of(images), planes_of(columns), axes, scatters);
    restore_gil(thread);
    Py_RETURN_NONE;
}

static PyObject *
gather_windows(PyObject *Py_UNUSED(module), PyObject *args)
{
    return run_move_windows(args, 0);
}

static PyObject *
scatter_windows(PyObject *Py_UNUSED(module), PyObject *args)
{
    return run_move_windows(args, 1);
}

static PyMethodDef windows_functions[] = {
    {"gather_windows", gather_windows, METH_VARARGS, NULL},
    {"scatter_windows", scatter_windows, METH_VARARGS, NULL},
    {0},
};
