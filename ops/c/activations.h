/* Activations and their gradients: the twins of library/activations.py and library/_erf.py.
 *
 * Each formula holds for every float32, so no element is left to the reference. Both sides of a
 * choice are computed, and then one is selected, which lets the loops be vectorised. */

/* These keep a NaN in x. */
INLINE float
at_least(float x, float low)
{
    return x < low ? low : x;
}

INLINE float
at_most(float x, float high)
{
    return x > high ? high : x;
}

INLINE float
relu_of(float x)
{
    return x <= 0 ? 0 : x;
}

/* factor * sigmoid(z). Where z is negative, the factor must be of moderate size. */
INLINE float
times_sigmoid(float factor, float z)
{
    float scaled = scaled_exp(-fabsf(z)), for_negative = factor * scaled * EXP_UNSCALE;
    return (z < 0 ? for_negative : factor) / (1 + scaled * EXP_UNSCALE);
}

INLINE float
sigmoid_of(float x)
{
    return times_sigmoid(1, x);
}

INLINE float
silu_of(float x)
{
    return times_sigmoid(at_least(x, -128), x); /* -inf times 0 must be 0. */
}

/* (1 + tanh(u)) / 2 is sigmoid(z), where z = 2 * u = x * (GELU_LINEAR + GELU_CUBIC * x * x). */
#define GELU_LINEAR 1.5957691216f
#define GELU_CUBIC 0.0713548163f

INLINE float
tanh_gelu_of(float x)
{
    return times_sigmoid(at_least(x, -128), x * (GELU_LINEAR + GELU_CUBIC * (x * x)));
}

/* The normal distribution's probability above a, over exp(-a * a / 2), for a from 0 to 15. It is a
 * minimax fit, with a relative error of 7e-9. */
INLINE float
normal_tail_ratio(float a)
{
    float p = 0.5f + a * (0.43779698f + a * (0.18283965f + a * (0.040492166f + a * 0.0040930607f)));
    float q = 1.2009182f + a * (0.46841958f + a * (0.10150532f + a * 0.010259661f));
    return p / (1 + a * (1.6734788f + a * q));
}

/* scaled_exp(-a * a / 2). The square's rounding error would grow in exp, so it is put back. */
INLINE float
scaled_gaussian(float a)
{
    float square = a * a;
    float head = float_of_bits(bits_of_float(a) & 0xFFFFF000); /* The square of 12 bits is exact. */
    float error = (head * head - square) + (a - head) * (a + head);
    return scaled_exp_of_sum(-0.5f * square, -0.5f * error);
}

INLINE float
gelu_of(float x)
{
    float a = at_most(fabsf(x), 15); /* From there on, the tail is 0. */
    float tail = scaled_gaussian(a) * normal_tail_ratio(a);
    float for_negative = -a * tail * EXP_UNSCALE, for_positive = x * (1 - tail * EXP_UNSCALE);
    return x < 0 ? for_negative : for_positive;
}

/* The polynomials are minimax fits: to erf(a) / a - 1 below 1, and to log(erfc(a)) from 1 to 4. */
INLINE float
erf_of(float x)
{
    float a = at_most(fabsf(x), 4), s = a * a, t = a - 1;
    float near = -0.026853813f + s * (0.005188329f + s * (-0.00080102036f + s * 7.853892e-5f));
    near = a + a * (0.12837917f + s * (-0.37612626f + s * (0.112835854f + s * near)));
    float far = -0.04102591f + t * (0.009026002f + t * -0.0011504192f);
    far = 1 - exp_of_negative(-1.8496056f + t * (-2.6389585f + t * (-0.84322697f + t * far)));
    return copysignf(a < 1 ? near : far, x);
}

/* The gradients, from the result's gradient g and either the input or the result. */

INLINE float
relu_backward_of(float g, float out)
{
    return out <= 0 ? 0 : g;
}

INLINE float
sigmoid_backward_of(float g, float out)
{
    return g * (out * (1 - out));
}

INLINE float
silu_backward_of(float g, float x)
{
    float gate = sigmoid_of(x);
    return g * (gate * (1 + at_most(at_least(x, -128), 128) * (1 - gate)));
}

INLINE float
tanh_gelu_backward_of(float g, float x)
{
    x = at_most(at_least(x, -40), 40);
    float square = x * x, gate = sigmoid_of(x * (GELU_LINEAR + GELU_CUBIC * square));
    return g * gate * (1 + x * (1 - gate) * (GELU_LINEAR + 3 * GELU_CUBIC * square));
}

INLINE float
gelu_backward_of(float g, float x)
{
    float a = at_most(fabsf(x), 15);
    float over_exp = normal_tail_ratio(a) - a * 0.39894228f; /* That is 1 / sqrt(2 * pi). */
    float slope_at_minus_a = scaled_exp(-0.5f * (a * a)) * over_exp * EXP_UNSCALE;
    float slope_at_a = 1 - slope_at_minus_a;
    return g * (x < 0 ? slope_at_minus_a : slope_at_a);
}

/* Running a formula over arrays. A formula of one input gets it as both g and x. */

typedef void ElementLoop(const float *g, const float *x, float *restrict out, npy_intp count);

#define ELEMENT_LOOP(name, formula)                                                                \
    KERNEL(name##_loop, (const float *g, const float *x, float *restrict out, npy_intp count),     \
           (g, x, out, count))                                                                     \
    {                                                                                              \
        (void)g;                                                                                   \
        for (npy_intp i = 0; i < count; i++)                                                       \
            out[i] = formula;                                                                      \
    }

ELEMENT_LOOP(relu, relu_of(x[i]))
ELEMENT_LOOP(sigmoid, sigmoid_of(x[i]))
ELEMENT_LOOP(silu, silu_of(x[i]))
ELEMENT_LOOP(gelu, gelu_of(x[i]))
ELEMENT_LOOP(tanh_gelu, tanh_gelu_of(x[i]))
ELEMENT_LOOP(erf, erf_of(x[i]))
ELEMENT_LOOP(relu_backward, relu_backward_of(g[i], x[i]))
ELEMENT_LOOP(sigmoid_backward, sigmoid_backward_of(g[i], x[i]))
ELEMENT_LOOP(silu_backward, silu_backward_of(g[i], x[i]))
ELEMENT_LOOP(gelu_backward, gelu_backward_of(g[i], x[i]))
ELEMENT_LOOP(tanh_gelu_backward, tanh_gelu_backward_of(g[i], x[i]))

/* An array with the shape and the strides of `model`, in aligned memory. */
static PyArrayObject *
laid_out_like(PyArrayObject *array, PyArrayObject *model)
{
    int is_alike = PyArray_ISALIGNED(array) && PyArray_SAMESHAPE(array, model);
    for (int axis = 0; is_alike && axis < PyArray_NDIM(array); axis++) {
        if (PyArray_DIM(array, axis) > 1)
            is_alike = PyArray_STRIDE(array, axis) == PyArray_STRIDE(model, axis);
    }
    if (is_alike)
        return (PyArrayObject *)Py_NewRef(array);
    PyArrayObject *copy = (PyArrayObject *)PyArray_NewLikeArray(model, NPY_KEEPORDER, NULL, 0);
    if (copy && PyArray_CopyInto(copy, array) < 0)
        Py_CLEAR(copy);
    return copy;
}

/* An array for the result. As with a ufunc, its axes are ordered in memory like those of x. */
static PyArrayObject *
new_elementwise(PyArrayObject *g, PyArrayObject *x)
{
    if (!PyArray_SAMESHAPE(g, x)) {
        PyArrayMultiIterObject *both = (PyArrayMultiIterObject *)PyArray_MultiIterNew(2, g, x);
        if (!both)
            return NULL;
        int rank = PyArray_MultiIter_NDIM(both);
        PyObject *out = PyArray_SimpleNew(rank, PyArray_MultiIter_DIMS(both), NPY_FLOAT);
        Py_DECREF(both);
        return (PyArrayObject *)out;
    }
    NPY_ORDER order = NPY_KEEPORDER;
    for (int axis = 0; axis < PyArray_NDIM(x); axis++) {
        if (PyArray_STRIDE(x, axis) == 0 && PyArray_DIM(x, axis) > 1) /* x is broadcast. */
            order = NPY_CORDER;
    }
    return (PyArrayObject *)PyArray_NewLikeArray(x, order, NULL, 0);
}

static PyObject *
run_elements(ElementLoop *loop, PyObject *given_g, PyObject *given_x)
{
    PyArrayObject *x = (PyArrayObject *)given_x, *g = NULL;
    if (format_of(given_x) != FLOAT32 || format_of(given_g) != FLOAT32)
        Py_RETURN_NONE;
    int rank = Py_MAX(PyArray_NDIM(x), PyArray_NDIM((PyArrayObject *)given_g));
    if (rank > 32 && !PyArray_SAMESHAPE((PyArrayObject *)given_g, x))
        Py_RETURN_NONE; /* NumPy's iterator for broadcasting takes no more axes. */
    PyArrayObject *out = new_elementwise((PyArrayObject *)given_g, x);
    if (!out)
        return NULL;
    if ((x = laid_out_like(x, out)))
        g = laid_out_like(given_g == given_x ? x : (PyArrayObject *)given_g, out);
    if (g) {
        npy_intp count = PyArray_SIZE(out);
        PyThreadState *thread = release_gil(count);
        loop(PyArray_DATA(g), PyArray_DATA(x), PyArray_DATA(out), count);
        restore_gil(thread);
    }
    else
        Py_CLEAR(out);
    Py_XDECREF(g);
    Py_XDECREF(x);
    return (PyObject *)out;
}

#define ACTIVATION(name)                                                                           \
    static PyObject *name##_function(PyObject *Py_UNUSED(module), PyObject *x)                     \
    {                                                                                              \
        return run_elements(name##_loop, x, x);                                                    \
    }

#define ACTIVATION_BACKWARD(name)                                                                  \
    static PyObject *name##_function(PyObject *Py_UNUSED(module), PyObject *args)                  \
    {                                                                                              \
        PyObject *g, *x;                                                                           \
        return PyArg_ParseTuple(args, "OO", &g, &x) ? run_elements(name##_loop, g, x) : NULL;      \
    }

ACTIVATION(relu)
ACTIVATION(sigmoid)
ACTIVATION(silu)
ACTIVATION(erf)
ACTIVATION_BACKWARD(relu_backward)
ACTIVATION_BACKWARD(sigmoid_backward)
ACTIVATION_BACKWARD(silu_backward)

static PyObject *
gelu_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *x;
    const char *approximate;
    if (!PyArg_ParseTuple(args, "Os", &x, &approximate))
        return NULL;
    return run_elements(strcmp(approximate, "none") ? tanh_gelu_loop : gelu_loop, x, x);
}

static PyObject *
gelu_backward_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *g, *x;
    const char *approximate;
    if (!PyArg_ParseTuple(args, "OOs", &g, &x, &approximate))
        return NULL;
    ElementLoop *loop = strcmp(approximate, "none") ? tanh_gelu_backward_loop : gelu_backward_loop;
    return run_elements(loop, g, x);
}

static PyMethodDef activations_functions[] = {
    {"relu", relu_function, METH_O, NULL},
    {"sigmoid", sigmoid_function, METH_O, NULL},
    {"silu", silu_function, METH_O, NULL},
    {"erf", erf_function, METH_O, NULL},
    {"gelu", gelu_function, METH_VARARGS, NULL},
    {"relu_backward", relu_backward_function, METH_VARARGS, NULL},
    {"sigmoid_backward", sigmoid_backward_function, METH_VARARGS, NULL},
    {"silu_backward", silu_backward_function, METH_VARARGS, NULL},
    {"gelu_backward", gelu_backward_function, METH_VARARGS, NULL},
    {0},
};
