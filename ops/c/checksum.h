/* A checksum that reads memory as fast as it comes, to notice that a weight has changed. */

#ifdef HAS_AVX2_BUILD
#include <immintrin.h>

/* The processor's CRC-32C of each of a few equal parts. The last part also takes the rest. */
static WITH_AVX2 void
crc_of_parts(const unsigned char *data, npy_intp size, uint64_t *out)
{
    uint64_t word, crcs[STREAMS] = {0};
    npy_intp part = size / (STREAMS * sizeof word) * sizeof word;
    for (npy_intp at = 0; at < part; at += sizeof word) {
        for (int stream = 0; stream < STREAMS; stream++) {
            memcpy(&word, data + stream * part + at, sizeof word);
            crcs[stream] = _mm_crc32_u64(crcs[stream], word);
        }
    }
    for (npy_intp at = STREAMS * part; at < size; at++)
        crcs[STREAMS - 1] = _mm_crc32_u8((uint32_t)crcs[STREAMS - 1], data[at]);
    memcpy(out, crcs, sizeof crcs);
}
#endif

/* (buffer): the checksums as bytes, or None if the processor has no instruction for them. */
static PyObject *
checksum_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;
#ifdef HAS_AVX2_BUILD
    if (uses_avx2) {
        uint64_t crcs[STREAMS];
        PyThreadState *thread = release_gil(buffer.len);
        crc_of_parts(buffer.buf, buffer.len, crcs);
        restore_gil(thread);
        PyBuffer_Release(&buffer);
        return PyBytes_FromStringAndSize((char *)crcs, sizeof crcs);
    }
#endif
    PyBuffer_Release(&buffer);
    Py_RETURN_NONE;
}

static PyMethodDef checksum_functions[] = {
    {"checksum_of", checksum_function, METH_VARARGS, NULL},
    {0},
};
