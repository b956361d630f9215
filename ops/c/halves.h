/* The twin of the NumPy calls in halves.py: 16-bit floats to and from float32, and table look-ups.
 *
 * Each loop takes contiguous elements at any alignment, and says whether it saw a NaN. What it
 * makes of one is left open, since platforms differ on that: the caller has NumPy redo those. */

#define CHUNK 512      /* Elements, of a strided array, that are gathered at once. */
#define PATTERNS 65536 /* Of 16 bits. */

typedef int Loop(const char *source, char *target, npy_intp count, const char *table);

/* One element, as bits. */

static inline int
is_nan(uint32_t bits)
{
    return (bits & 0x7FFFFFFF) > 0x7F800000;
}

static inline uint32_t
from_float16(uint16_t half)
{
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7FFF, bits;
    if (size >= 0x7C00) /* inf or NaN. */
        return sign | 0x7F800000 | size << 13;
    if (size >= 0x0400) /* Normal: the exponent's bias goes from 15 to 127. */
        return sign | ((size << 13) + (112u << 23));
    float subnormal = (float)size / (1 << 24);
    memcpy(&bits, &subnormal, 4);
    return sign | bits;
}

/* bits / 2**shift, to the nearest integer, with ties to even. */
static inline uint32_t
shift_rounding(uint32_t bits, int shift)
{
    return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint16_t
to_float16(uint32_t bits)
{
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    int exponent = (int)(size >> 23) - 127;
    if (exponent > 15)
        size = 0x7C00;
    else if (exponent >= -14) /* A carry out of the mantissa raises the exponent, up to inf. */
        size = shift_rounding(size - (112u << 23), 13);
    else if (exponent >= -25)
        size = shift_rounding((size & 0x7FFFFF) | 0x800000, -1 - exponent);
    else
        size = 0;
    return (uint16_t)(sign | size);
}

static inline uint32_t
from_bfloat16(uint16_t half)
{
    return (uint32_t)half << 16;
}

static inline uint16_t
to_bfloat16(uint32_t bits)
{
    return (uint16_t)shift_rounding(bits, 16);
}

/* The plain loops. `wide` is whichever of `in` and `out` is a float32. */

#define PLAIN_LOOP(name, In, Out, expression, wide)                                                \
    static int name(const char *source, char *target, npy_intp count, const char *table)           \
    {                                                                                              \
        (void)table;                                                                               \
        int has_nan = 0;                                                                           \
        for (npy_intp i = 0; i < count; i++) {                                                     \
            In in;                                                                                 \
            Out out;                                                                               \
            memcpy(&in, source + i * sizeof in, sizeof in);                                        \
            expression;                                                                            \
            memcpy(target + i * sizeof out, &out, sizeof out);                                     \
            has_nan |= is_nan(wide);                                                               \
        }                                                                                          \
        return has_nan;                                                                            \
    }

PLAIN_LOOP(widen_float16, uint16_t, uint32_t, out = from_float16(in), out)
PLAIN_LOOP(widen_bfloat16, uint16_t, uint32_t, out = from_bfloat16(in), out)
PLAIN_LOOP(narrow_float16, uint32_t, uint16_t, out = to_float16(in), in)
PLAIN_LOOP(narrow_bfloat16, uint32_t, uint16_t, out = to_bfloat16(in), in)
PLAIN_LOOP(round_float16, uint32_t, uint32_t, out = from_float16(to_float16(in)), in)
PLAIN_LOOP(round_bfloat16, uint32_t, uint32_t, out = from_bfloat16(to_bfloat16(in)), in)
PLAIN_LOOP(look_up_2, uint16_t, uint16_t, memcpy(&out, table + in * sizeof out, sizeof out), 0)
PLAIN_LOOP(look_up_4, uint16_t, uint32_t, memcpy(&out, table + in * sizeof out, sizeof out), 0)

/* The vector loops, on eight elements at a time. */

#ifdef HAS_AVX2_BUILD
#include <immintrin.h>
#define VECTOR static inline WITH_AVX2

VECTOR __m256
load_float32(const char *source)
{
    return _mm256_castsi256_ps(_mm256_loadu_si256((const void *)source));
}

VECTOR __m256
load_float16(const char *source)
{
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)source));
}

VECTOR __m256
load_bfloat16(const char *source)
{
    __m256i halves = _mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)source));
    return _mm256_castsi256_ps(_mm256_slli_epi32(halves, 16));
}

VECTOR void
store_float32(char *target, __m256 floats)
{
    _mm256_storeu_si256((void *)target, _mm256_castps_si256(floats));
}

VECTOR void
store_float16(char *target, __m256 floats)
{
    _mm_storeu_si128((void *)target, _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT));
}

VECTOR void
store_as_float16(char *target, __m256 floats)
{
    store_float32(target, _mm256_cvtph_ps(_mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)));
}

VECTOR __m256i
bfloat16_bits(__m256 floats)
{
    __m256i bits = _mm256_castps_si256(floats);
    __m256i is_odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    __m256i half_unit = _mm256_add_epi32(is_odd, _mm256_set1_epi32(0x7FFF));
    return _mm256_srli_epi32(_mm256_add_epi32(bits, half_unit), 16);
}

VECTOR void
store_bfloat16(char *target, __m256 floats)
{
    __m256i bits = bfloat16_bits(floats);
    __m128i low = _mm256_castsi256_si128(bits), high = _mm256_extracti128_si256(bits, 1);
    _mm_storeu_si128((void *)target, _mm_packus_epi32(low, high));
}

VECTOR void
store_as_bfloat16(char *target, __m256 floats)
{
    store_float32(target, _mm256_castsi256_ps(_mm256_slli_epi32(bfloat16_bits(floats), 16)));
}

#define VECTOR_LOOP(plain, load, in_size, store, out_size)                                         \
    VECTOR int plain##_vector(const char *source, char *target, npy_intp count, const char *table) \
    {                                                                                              \
        __m256 nans = _mm256_setzero_ps();                                                         \
        for (; count >= 8; count -= 8, source += 8 * in_size, target += 8 * out_size) {            \
            __m256 floats = load(source);                                                          \
            nans = _mm256_or_ps(nans, _mm256_cmp_ps(floats, floats, _CMP_UNORD_Q));                \
            store(target, floats);                                                                 \
        }                                                                                          \
        int has_nan = _mm256_movemask_ps(nans) != 0;                                               \
        return has_nan | plain(source, target, count, table);                                      \
    }

VECTOR_LOOP(widen_float16, load_float16, 2, store_float32, 4)
VECTOR_LOOP(widen_bfloat16, load_bfloat16, 2, store_float32, 4)
VECTOR_LOOP(narrow_float16, load_float32, 4, store_float16, 2)
VECTOR_LOOP(narrow_bfloat16, load_float32, 4, store_bfloat16, 2)
VECTOR_LOOP(round_float16, load_float32, 4, store_as_float16, 4)
VECTOR_LOOP(round_bfloat16, load_float32, 4, store_as_bfloat16, 4)
#define VECTOR_OF(plain) plain##_vector
#else
#define VECTOR_OF(plain) plain
#endif

/* Running a loop over arrays of any strides. */

static inline void
copy_strided(char *target, npy_intp step, const char *source, npy_intp source_step, npy_intp count,
             npy_intp size)
{
    for (npy_intp i = 0; i < count; i++) {
        if (size == 2)
            memcpy(target + i * step, source + i * source_step, 2);
        else
            memcpy(target + i * step, source + i * source_step, 4);
    }
}

static int
run_lane(Loop *loop, char **data, npy_intp *strides, npy_intp count, const npy_intp *sizes,
         const char *table)
{
    if (strides[0] == sizes[0] && strides[1] == sizes[1])
        return loop(data[0], data[1], count, table);
    int has_nan = 0;
    char source[4 * CHUNK], target[4 * CHUNK];
    for (npy_intp start = 0; start < count; start += CHUNK) {
        npy_intp part = Py_MIN(CHUNK, count - start);
        copy_strided(source, sizes[0], data[0] + start * strides[0], strides[0], part, sizes[0]);
        has_nan |= loop(source, target, part, table);
        copy_strided(data[1] + start * strides[1], strides[1], target, sizes[1], part, sizes[1]);
    }
    return has_nan;
}

/* `arrays` are the source and the target, which must not overlap. */
static PyObject *
run_conversion(Loop *loop, PyArrayObject **arrays, const npy_intp *sizes, const char *table)
{
    if (PyArray_ITEMSIZE(arrays[0]) != sizes[0] || PyArray_ITEMSIZE(arrays[1]) != sizes[1])
        return PyErr_Format(PyExc_TypeError, "the items must have %zd and %zd bytes",
                            (Py_ssize_t)sizes[0], (Py_ssize_t)sizes[1]);
    npy_uint32 uses[2] = {NPY_ITER_READONLY, NPY_ITER_WRITEONLY};
    NpyIter *lanes = NpyIter_MultiNew(2, arrays, NPY_ITER_EXTERNAL_LOOP | NPY_ITER_ZEROSIZE_OK,
                                      NPY_KEEPORDER, NPY_NO_CASTING, uses, NULL);
    if (!lanes)
        return NULL;
    int has_nan = 0;
    npy_intp size = NpyIter_GetIterSize(lanes);
    NpyIter_IterNextFunc *next = NpyIter_GetIterNext(lanes, NULL);
    if (next && size > 0) {
        char **data = NpyIter_GetDataPtrArray(lanes);
        npy_intp *strides = NpyIter_GetInnerStrideArray(lanes);
        npy_intp *count = NpyIter_GetInnerLoopSizePtr(lanes);
        PyThreadState *thread = release_gil(size);
        do
            has_nan |= run_lane(loop, data, strides, *count, sizes, table);
        while (next(lanes));
        restore_gil(thread);
    }
    return NpyIter_Deallocate(lanes) && next ? PyBool_FromLong(has_nan) : NULL;
}

#define CONVERSION(name, in_size, out_size)                                                        \
    static PyObject *name##_arrays(PyObject *Py_UNUSED(module), PyObject *args)                    \
    {                                                                                              \
        PyArrayObject *arrays[2];                                                                  \
        int is_float16;                                                                            \
        if (!PyArg_ParseTuple(args, "O!O!p", &PyArray_Type, &arrays[0], &PyArray_Type, &arrays[1], \
                              &is_float16))                                                        \
            return NULL;                                                                           \
        Loop *plain = is_float16 ? name##_float16 : name##_bfloat16;                               \
        Loop *vector = is_float16 ? VECTOR_OF(name##_float16) : VECTOR_OF(name##_bfloat16);        \
        Loop *loop = uses_avx2 ? vector : plain;                                                   \
        return run_conversion(loop, arrays, (npy_intp[]){in_size, out_size}, NULL);                \
    }

CONVERSION(widen, 2, 4)
CONVERSION(narrow, 4, 2)
CONVERSION(round, 4, 4)

static PyObject *
look_up_arrays(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyArrayObject *arrays[2], *table;
    if (!PyArg_ParseTuple(args, "O!O!O!", &PyArray_Type, &arrays[0], &PyArray_Type, &arrays[1],
                          &PyArray_Type, &table))
        return NULL;
    npy_intp size = PyArray_ITEMSIZE(table);
    int is_table = PyArray_SIZE(table) == PATTERNS && PyArray_IS_C_CONTIGUOUS(table);
    if (!is_table || (size != 2 && size != 4))
        return PyErr_Format(PyExc_ValueError, "a table has %d items of 2 or 4 bytes", PATTERNS);
    Loop *loop = size == 2 ? look_up_2 : look_up_4;
    return run_conversion(loop, arrays, (npy_intp[]){2, size}, PyArray_BYTES(table));
}

static PyMethodDef halves_functions[] = {
    {"widen", widen_arrays, METH_VARARGS, NULL},
    {"narrow", narrow_arrays, METH_VARARGS, NULL},
    {"round", round_arrays, METH_VARARGS, NULL},
    {"look_up", look_up_arrays, METH_VARARGS, NULL},
    {0},
};
