/* What all the kernels share: the choice of instruction set, and the release of the GIL. */

/* A helper of a kernel. It is compiled anew inside each kernel, for that one's instruction set. */
#ifdef __GNUC__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline
#endif

static int uses_avx2;

/* KERNEL(name, (parameters), (arguments)) { body } defines a function that returns nothing.
 *
 * The body is plain C, which is compiled twice: for any processor, and for AVX2. Each call chooses
 * between the two. They give the same bits, because the compiler may neither reorder floating-point
 * operations nor fuse a multiplication with an addition. */
#if defined(__x86_64__) && defined(__GNUC__)
#include <cpuid.h>
#define HAS_AVX2_BUILD
#define WITH_AVX2 __attribute__((target("avx2,f16c")))

#define KERNEL(name, parameters, arguments)                                                        \
    INLINE void name##_body parameters;                                                            \
    static WITH_AVX2 void name##_avx2 parameters { name##_body arguments; }                        \
    static void name##_plain parameters { name##_body arguments; }                                 \
    static void name parameters { (uses_avx2 ? name##_avx2 : name##_plain) arguments; }            \
    INLINE void name##_body parameters

static int
has_avx2(void)
{
    unsigned int a, b, c, d;
    return __builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#else
#define KERNEL(name, parameters, arguments) static void name parameters
#define has_avx2() 0
#endif

#define STREAMS 4 /* One core reads several distant parts of memory faster than it reads one. */

#define LARGE 16384 /* Elements, from which other threads may run during a kernel. */

static inline PyThreadState *
release_gil(npy_intp elements)
{
    return elements >= LARGE ? PyEval_SaveThread() : NULL;
}

static inline void
restore_gil(PyThreadState *thread)
{
    if (thread)
        PyEval_RestoreThread(thread);
}
