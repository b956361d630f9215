/* exp in float32, with no branch and no table, so that a loop over it is vectorised. */

INLINE uint32_t
bits_of_float(float x)
{
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float
float_of_bits(uint32_t bits)
{
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

#define EXP_UNSCALE 0x1p-64f

/* exp(x + tiny) * 2**64 for x <= 0, within about one ulp. It is 0 below -110, and NaN stays.
 *
 * The scale keeps the result from being subnormal, so a caller can multiply it with no loss of
 * digits, and then by EXP_UNSCALE. With n = round(x / log(2)) and r = x - n * log(2), exp(x) is
 * 2**n * exp(r). The polynomial is a minimax fit to exp(r), with a relative error of 3e-9. */
INLINE float
scaled_exp_of_sum(float x, float tiny)
{
    /* Adding this rounds to an integer, and leaves the exponent of 2**(n + 64) in the low bits. */
    const float rounder = 0x1.8p23f + 127 + 64;
    float rounded = x * 1.44269504f + rounder, n = rounded - rounder;
    float r = (x - n * 0.693359375f) + (tiny + n * 2.12194440e-4f); /* The first part is exact. */
    float square = r * r;
    float high = 0.04166839f + r * 0.008368735f + square * 0.0013814559f;
    float exp_r = 1 + (r + square * (0.49999994f + r * 0.16666521f + square * high));
    float result = exp_r * float_of_bits(bits_of_float(rounded) << 23);
    return x < -110 ? 0 : result;
}

INLINE float
scaled_exp(float x)
{
    return scaled_exp_of_sum(x, -0.0f);
}

INLINE float
exp_of_negative(float x)
{
    return scaled_exp(x) * EXP_UNSCALE;
}
