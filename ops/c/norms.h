/* layer_norm, rms_norm and their gradient, var and std: the twins of library/normalization.py and
 * library/reductions.py. */

#define LARGE_MEAN 4  /* In standard deviations. A larger mean's rounding error shows. */
#define HUGE_MEAN 512 /* The same, for the rounding error that shows in a variance. */

/* Whether a mean of squares has not overflowed, lost digits to underflow or become NaN. */
INLINE int
is_in_range(double mean_square)
{
    return mean_square >= FLT_MIN / FLT_EPSILON && mean_square <= FLT_MAX;
}

/* Write x less its mean, and return the mean square of that. */
INLINE double
centre_row(const float *x, float *restrict out, npy_intp length)
{
    float mean = (float)(sum_of_floats(x, length) / length);
    for (npy_intp i = 0; i < length; i++)
        out[i] = x[i] - mean;
    double variance = sum_of_products(out, out, NULL, length) / length;
    if ((double)mean * mean <= LARGE_MEAN * LARGE_MEAN * variance)
        return variance;
    float error = (float)(sum_of_floats(out, length) / length);
    for (npy_intp i = 0; i < length; i++)
        out[i] -= error;
    return sum_of_products(out, out, NULL, length) / length;
}

/* The factor that standardises a row. `values` is set to the row that it multiplies, which is the
 * row of `out` if it was centred. The row is marked if its squares overflow or lose digits. */
INLINE float
scale_of_row(const Rows *rows, npy_intp row, const float **values)
{
    npy_intp length = rows->length;
    const float *x = (const float *)rows->x + row * length;
    float *out = rows->out + row * length;
    *values = rows->is_centred ? out : x;
    double mean_square = rows->is_centred ? centre_row(x, out, length)
                                          : sum_of_products(x, x, NULL, length) / length;
    double squared_divisor = mean_square + rows->eps;
    rows->redo[row] = !(is_in_range(mean_square) && is_in_range(squared_divisor));
    return (float)(1 / sqrt(squared_divisor));
}

KERNEL(norm_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    const float *weight = rows->weight, *bias = rows->bias, *values;
    /* A huge bias may bring back a product that overflows, which the reference sees to. */
    if (!(sum_of_products(bias, bias, NULL, length) <= FLT_MAX)) {
        memset(rows->redo, 1, rows->count);
        return;
    }
    for (npy_intp row = 0; row < rows->count; row++) {
        float scale = scale_of_row(rows, row, &values), *out = rows->out + row * length;
        for (npy_intp i = 0; i < length; i++)
            out[i] = values[i] * scale * weight[i] + bias[i];
    }
}

KERNEL(norm_backward_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    const float *weight = rows->weight, *values;
    for (npy_intp row = 0; row < rows->count; row++) {
        const float *g = rows->g + row * length;
        float scale = scale_of_row(rows, row, &values), *out = rows->out + row * length;
        for (npy_intp i = 0; i < length; i++)
            out[i] = values[i] * scale;
        /* Neither scaling x nor, if it is centred, shifting x changes the result. */
        float along = (float)(sum_of_products(g, weight, out, length) / length), mean = 0;
        if (rows->is_centred)
            mean = (float)(sum_of_products(g, weight, NULL, length) / length);
        if (!isfinite(along) || !isfinite(mean))
            rows->redo[row] = 1;
        for (npy_intp i = 0; i < length; i++)
            out[i] = (g[i] * weight[i] - mean - out[i] * along) * scale;
    }
}

KERNEL(variance_rows, (const Rows *rows), (rows))
{
    npy_intp length = rows->length;
    double degrees_of_freedom = length > rows->correction ? length - rows->correction : NAN;
    float buffer[CHUNK], deviations[CHUNK];
    for (npy_intp row = 0; row < rows->count; row++) {
        float mean = (float)(sum_of_row(rows->x, rows->format, row, length) / length);
        double squares = 0;
        for (npy_intp start = 0; start < length; start += CHUNK) {
            npy_intp count = Py_MIN(CHUNK, length - start), at = row * length + start;
            const float *x = read_floats(rows->x, rows->format, at, count, buffer);
            for (npy_intp i = 0; i < count; i++)
                deviations[i] = x[i] - mean;
            squares += sum_of_chunk(deviations, deviations, NULL, 0, count);
        }
        double mean_square = squares / length, variance = squares / degrees_of_freedom;
        int has_huge_mean = (double)mean * mean > HUGE_MEAN * HUGE_MEAN * mean_square;
        rows->redo[row] = !is_in_range(mean_square) || has_huge_mean;
        rows->out[row] = (float)(rows->takes_root ? sqrt(variance) : variance);
    }
}

ROW_FUNCTION(variance, variance_rows, .reduces = 1, "OOdpp", &call.x, &call.axis, &call.correction,
             &call.keepdims, &call.takes_root)
ROW_FUNCTION(norm, norm_rows, 0, "OOOdp", &call.x, &call.weight, &call.bias, &call.eps,
             &call.is_centred)
ROW_FUNCTION(norm_backward, norm_backward_rows, 0, "OOOdp", &call.g, &call.x, &call.weight,
             &call.eps, &call.is_centred)

static PyMethodDef norms_functions[] = {
    {"norm", norm_function, METH_VARARGS, NULL},
    {"norm_backward", norm_backward_function, METH_VARARGS, NULL},
    {"variance", variance_function, METH_VARARGS, NULL},
    {0},
};
