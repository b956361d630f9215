/* The compiled kernels, as the module ops._kernels. Each has a reference in NumPy.
 *
 * Each header holds one job, and ends with the table of its functions for Python. A function checks
 * all that it is given, and returns a new reference, or NULL with an error set.
 */

#define PY_SSIZE_T_CLEAN
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef Py_GIL_DISABLED
#error "This module is untried without the GIL. There, the NumPy kernels serve."
#endif
#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 2
#error "The kernels need IEEE rounding after each operation. Without it, the NumPy kernels serve."
#endif

/* One translation unit, so that the compiler can inline it all. */
#include "support.h"

#include "checksum.h"
#include "halves.h"
#include "operands.h"
#include "half_arithmetic.h"
#include "exponential.h"
#include "sums.h"
#include "activations.h"
#include "rows.h"
#include "softmax.h"
#include "norms.h"
#include "row_product.h"
#include "scaled_blocks.h"

#include "windows.h" /* The next three use its checks. */

#include "attention.h"
#include "depthwise.h"
#include "pooling.h"

static PyMethodDef *const tables[] = {
    activations_functions,
    attention_functions,
    checksum_functions,
    depthwise_functions,
    half_arithmetic_functions,
    halves_functions,
    norms_functions,
    pooling_functions,
    row_product_functions,
    scaled_blocks_functions,
    softmax_functions,
    sums_functions,
    windows_functions,
};

/* Turn AVX2 on or off, and say whether it is now in use. */
static PyObject *
use_avx2(PyObject *Py_UNUSED(module), PyObject *is_wanted)
{
    uses_avx2 = is_wanted == Py_True && has_avx2();
    return PyBool_FromLong(uses_avx2);
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "ops._kernels",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"use_avx2", use_avx2, METH_O, NULL}, {0}},
};

PyMODINIT_FUNC
PyInit__kernels(void)
{
    if (PyArray_ImportNumPyAPI() < 0)
        return NULL;
    PyObject *module = PyModule_Create(&module_definition);
    if (module && PyModule_AddIntConstant(module, "checksum", SOURCE_CHECKSUM) < 0)
        Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof tables / sizeof *tables; i++) {
        if (PyModule_AddFunctions(module, tables[i]) < 0)
            Py_CLEAR(module);
    }
    return module;
}
