/* Adding, subtracting, multiplying and dividing 16-bit floats, by way of float32 in registers.
 *
 * It gives the bits of converting the arrays to float32 and the result back, which the caller does
 * for any call that this refuses: without AVX2, for short or strided rows, or if there is a NaN. */

#ifdef HAS_AVX2_BUILD

#define SHORT_LANE 32 /* Elements. For fewer, converting whole blocks is quicker. */

/* One operand along a lane: contiguous 16-bit floats, or one float32 for the whole lane. */
typedef struct {
    const char *halves;
    float constant;
} LaneOperand;

VECTOR __m256
load_operand(LaneOperand operand, npy_intp i, int is_float16)
{
    if (!operand.halves)
        return _mm256_set1_ps(operand.constant);
    const char *source = operand.halves + 2 * i;
    return is_float16 ? load_float16(source) : load_bfloat16(source);
}

/* The last eight elements may overlap those before. It says whether a result is NaN. */
#define ARITHMETIC_LANE(name, intrinsic)                                                           \
    static WITH_AVX2 int name(LaneOperand x1, LaneOperand x2, char *out, npy_intp count,           \
                              int is_float16)                                                      \
    {                                                                                              \
        __m256 nans = _mm256_setzero_ps();                                                         \
        for (npy_intp start = 0; start < count; start += 8) {                                      \
            npy_intp i = Py_MIN(start, count - 8);                                                 \
            __m256 floats =                                                                        \
                intrinsic(load_operand(x1, i, is_float16), load_operand(x2, i, is_float16));       \
            nans = _mm256_or_ps(nans, _mm256_cmp_ps(floats, floats, _CMP_UNORD_Q));                \
            if (is_float16)                                                                        \
                store_float16(out + 2 * i, floats);                                                \
            else                                                                                   \
                store_bfloat16(out + 2 * i, floats);                                               \
        }                                                                                          \
        return _mm256_movemask_ps(nans) != 0;                                                      \
    }

typedef int ArithmeticLane(LaneOperand x1, LaneOperand x2, char *out, npy_intp count,
                           int is_float16);

ARITHMETIC_LANE(add_lane, _mm256_add_ps)
ARITHMETIC_LANE(subtract_lane, _mm256_sub_ps)
ARITHMETIC_LANE(multiply_lane, _mm256_mul_ps)
ARITHMETIC_LANE(divide_lane, _mm256_div_ps)

static LaneOperand
lane_operand(const char *data, npy_intp stride, Format format)
{
    if (stride != 0)
        return (LaneOperand){.halves = data};
    LaneOperand operand = {NULL, 0};
    if (format == FLOAT32)
        memcpy(&operand.constant, data, sizeof operand.constant);
    else
        read_floats(data, format, 0, 1, &operand.constant);
    return operand;
}

/* Whether every lane was computed, and none has a NaN. */
static int
run_arithmetic(ArithmeticLane *lane, NpyIter *lanes, NpyIter_IterNextFunc *next,
               const Format *formats, int is_float16)
{
    char **data = NpyIter_GetDataPtrArray(lanes);
    npy_intp *strides = NpyIter_GetInnerStrideArray(lanes);
    npy_intp count = *NpyIter_GetInnerLoopSizePtr(lanes), size = NpyIter_GetIterSize(lanes);
    int is_good = size > 0 && count >= SHORT_LANE && strides[2] == 2;
    for (int i = 0; i < 2; i++)
        is_good &= strides[i] == 0 || (strides[i] == 2 && formats[i] != FLOAT32);
    if (!is_good)
        return 0;
    PyThreadState *thread = release_gil(size);
    do {
        LaneOperand x1 = lane_operand(data[0], strides[0], formats[0]);
        LaneOperand x2 = lane_operand(data[1], strides[1], formats[1]);
        is_good = !lane(x1, x2, data[2], count, is_float16);
    } while (is_good && next(lanes));
    restore_gil(thread);
    return is_good;
}

/* (symbol, x1, x2). One operand is of 16 bits. The other has the same dtype, or is a float32 that
 * is repeated along each lane. */
static PyObject *
half_arithmetic_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    int symbol;
    PyObject *x1, *x2;
    if (!PyArg_ParseTuple(args, "COO", &symbol, &x1, &x2))
        return NULL;
    ArithmeticLane *lane = symbol == '+'   ? add_lane
                           : symbol == '-' ? subtract_lane
                           : symbol == '*' ? multiply_lane
                           : symbol == '/' ? divide_lane
                                           : NULL;
    Format formats[2] = {format_of(x1), format_of(x2)};
    int half = formats[0] == FLOAT32; /* The position of an operand that must be of 16 bits. */
    Format format = formats[half], other = formats[!half];
    if (!uses_avx2 || !lane || format < FLOAT16 || (other != format && other != FLOAT32))
        Py_RETURN_NONE;
    PyArrayObject *arrays[3] = {(PyArrayObject *)x1, (PyArrayObject *)x2, NULL};
    PyArray_Descr *dtypes[3] = {NULL, NULL, PyArray_DESCR(arrays[half])};
    npy_uint32 uses[3] = {NPY_ITER_READONLY, NPY_ITER_READONLY,
                          NPY_ITER_WRITEONLY | NPY_ITER_ALLOCATE};
    NpyIter *lanes = NpyIter_MultiNew(3, arrays, NPY_ITER_EXTERNAL_LOOP | NPY_ITER_ZEROSIZE_OK,
                                      NPY_KEEPORDER, NPY_NO_CASTING, uses, dtypes);
    if (!lanes)
        return NULL;
    NpyIter_IterNextFunc *next = NpyIter_GetIterNext(lanes, NULL);
    PyObject *result = NULL;
    if (next) {
        int is_done = run_arithmetic(lane, lanes, next, formats, format == FLOAT16);
        result = Py_NewRef(is_done ? (PyObject *)NpyIter_GetOperandArray(lanes)[2] : Py_None);
    }
    if (!NpyIter_Deallocate(lanes))
        Py_CLEAR(result);
    return result;
}
#else
static PyObject *
half_arithmetic_function(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Py_RETURN_NONE;
}
#endif

static PyMethodDef half_arithmetic_functions[] = {
    {"half_arithmetic", half_arithmetic_function, METH_VARARGS, NULL},
    {0},
};
