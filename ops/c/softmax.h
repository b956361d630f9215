/* softmax and its relatives: the twins of library/activations.py and library/classification.py.
 *
 * A row that holds NaN or inf, or nothing but -inf, has NaN among its x - max(x), and so in the sum
 * of their exponentials. That marks the row for the reference. */

/* Map floats to ints of the same order, or back. Unlike floats, ints have a maximum that does not
 * depend on the order of the comparisons, so the compiler may vectorise it. */
INLINE uint32_t
flip_if_negative(uint32_t bits)
{
    return bits ^ ((0u - (bits >> 31)) >> 1);
}

/* The greatest of x and `initial`. A NaN may be passed over. */
INLINE float
max_of_floats(const float *x, npy_intp count, float initial)
{
    int32_t greatest = (int32_t)flip_if_negative(bits_of_float(initial));
    for (npy_intp i = 0; i < count; i++) {
        int32_t each = (int32_t)flip_if_negative(bits_of_float(x[i]));
        greatest = each > greatest ? each : greatest;
    }
    return float_of_bits(flip_if_negative((uint32_t)greatest));
}

/* log(sum(exp(x - max(x)))) for one row, whose maximum is put in `peak`. The terms that are 1 are
 * counted apart, since they would round the small ones away. */
INLINE double
log_sum_of_row(const Rows *rows, npy_intp row, float *peak)
{
    float buffer[CHUNK], terms[CHUNK], greatest = -INFINITY;
    npy_intp first = row * rows->length, end = first + rows->length;
    for (npy_intp start = first; start < end; start += CHUNK) {
        npy_intp count = Py_MIN(CHUNK, end - start);
        const float *x = read_floats(rows->x, rows->format, start, count, buffer);
        greatest = max_of_floats(x, count, greatest);
    }
    double scaled_sum = 0, ones = 0;
    for (npy_intp start = first; start < end; start += CHUNK) {
        npy_intp count = Py_MIN(CHUNK, end - start);
        const float *x = read_floats(rows->x, rows->format, start, count, buffer);
        int maxima = 0;
        for (npy_intp i = 0; i < count; i++) {
            float shifted = x[i] - greatest, term = scaled_exp(shifted);
            terms[i] = shifted == 0 ? 0 : term;
            maxima += shifted == 0;
        }
        scaled_sum += sum_of_chunk(terms, NULL, NULL, 0, count);
        ones += maxima;
    }
    *peak = greatest;
    rows->redo[row] = isnan(scaled_sum) != 0;
    double others = scaled_sum * EXP_UNSCALE + (ones - 1);
    return others < 1e-8 ? others : log(1 + others); /* As good as log1p for float32, and faster. */
}

KERNEL(softmax_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    for (npy_intp row = 0; row < rows->count; row++) {
        const float *x = (const float *)rows->x + row * length;
        float *restrict out = rows->out + row * length;
        float peak = max_of_floats(x, length, -INFINITY);
        for (npy_intp i = 0; i < length; i++)
            out[i] = scaled_exp(x[i] - peak);
        float total = (float)sum_of_floats(out, length); /* It has the same scale. */
        rows->redo[row] = isnan(total) != 0;
        for (npy_intp i = 0; i < length; i++)
            out[i] /= total;
    }
}

KERNEL(log_softmax_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    for (npy_intp row = 0; row < rows->count; row++) {
        const float *x = (const float *)rows->x + row * length;
        float *restrict out = rows->out + row * length;
        float peak, log_sum = (float)log_sum_of_row(rows, row, &peak);
        for (npy_intp i = 0; i < length; i++)
            out[i] = (x[i] - peak) - log_sum;
    }
}

KERNEL(logsumexp_rows, (const Rows *rows), (rows))
{
    for (npy_intp row = 0; row < rows->count; row++) {
        float peak;
        double log_sum = log_sum_of_row(rows, row, &peak);
        rows->out[row] = (float)(peak + log_sum);
    }
}

KERNEL(cross_entropy_rows, (const Rows *rows), (rows))
{
    for (npy_intp row = 0; row < rows->count; row++) {
        int64_t label = rows->labels[row];
        if (label < 0 || label >= rows->length) {
            rows->redo[row] = 1;
            continue;
        }
        float peak, buffer[1];
        double log_sum = log_sum_of_row(rows, row, &peak);
        float picked = *read_floats(rows->x, rows->format, row * rows->length + label, 1, buffer);
        rows->out[row] = (float)(log_sum + ((double)peak - picked));
    }
}

/* In the two gradients, x is the result of the forward kernel. */

KERNEL(softmax_backward_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    for (npy_intp row = 0; row < rows->count; row++) {
        const float *x = (const float *)rows->x + row * length, *g = rows->g + row * length;
        float *restrict out = rows->out + row * length;
        float mean = (float)sum_of_products(g, x, NULL, length);
        for (npy_intp i = 0; i < length; i++)
            out[i] = x[i] * (g[i] - mean);
    }
}

KERNEL(log_softmax_backward_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    for (npy_intp row = 0; row < rows->count; row++) {
        const float *x = (const float *)rows->x + row * length, *g = rows->g + row * length;
        float *restrict out = rows->out + row * length;
        float total = (float)sum_of_floats(g, length);
        int has_positive = 0;
        for (npy_intp i = 0; i < length; i++) {
            out[i] = g[i] - exp_of_negative(x[i]) * total;
            has_positive |= x[i] > 0;
        }
        rows->redo[row] = (npy_bool)has_positive;
    }
}

/* (labels, classes, ignore_index): whether each label is a class, and no class is ignored. */
static PyObject *
are_all_counted_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *labels;
    Py_ssize_t classes;
    PyObject *ignore_index;
    if (!PyArg_ParseTuple(args, "O!nO", &PyArray_Type, &labels, &classes, &ignore_index))
        return NULL;
    if (PyArray_TYPE(labels) != NPY_INT64 || !PyArray_ISCARRAY_RO(labels))
        Py_RETURN_NONE;
    Py_ssize_t ignored = PyNumber_AsSsize_t(ignore_index, NULL); /* A huge int is clipped. */
    if (ignored == -1 && PyErr_Occurred())
        return NULL;
    const int64_t *each = PyArray_DATA(labels), *end = each + PyArray_SIZE(labels);
    while (each < end && *each >= 0 && *each < classes)
        each++;
    return PyBool_FromLong(each == end && (ignored < 0 || ignored >= classes));
}

ROW_FUNCTION(softmax, softmax_rows, 0, "OO", &call.x, &call.axis)
ROW_FUNCTION(log_softmax, log_softmax_rows, 0, "OO", &call.x, &call.axis)
ROW_FUNCTION(logsumexp, logsumexp_rows, .reduces = 1, "OOp", &call.x, &call.axis, &call.keepdims)
ROW_FUNCTION(cross_entropy, cross_entropy_rows, .reduces = 1, "OO", &call.x, &call.labels)
ROW_FUNCTION(softmax_backward, softmax_backward_rows, 0, "OOO", &call.g, &call.x, &call.axis)
ROW_FUNCTION(log_softmax_backward, log_softmax_backward_rows, 0, "OOO", &call.g, &call.x,
             &call.axis)

static PyMethodDef softmax_functions[] = {
    {"softmax", softmax_function, METH_VARARGS, NULL},
    {"log_softmax", log_softmax_function, METH_VARARGS, NULL},
    {"logsumexp", logsumexp_function, METH_VARARGS, NULL},
    {"cross_entropy", cross_entropy_function, METH_VARARGS, NULL},
    {"softmax_backward", softmax_backward_function, METH_VARARGS, NULL},
    {"log_softmax_backward", log_softmax_backward_function, METH_VARARGS, NULL},
    {"are_all_counted", are_all_counted_function, METH_VARARGS, NULL},
    {0},
};
