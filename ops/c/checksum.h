/* A checksum that reads memory as fast as it comes, to notice that a weight has changed. */

#define SUMS 16 /* Independent pairs of sums, so that the loop is vectorised. */

/* Fletcher's two sums over 32-bit words. The second depends on the order of the words. */
KERNEL(add_words, (const char *data, npy_intp rows, uint64_t *out), (data, rows, out))
{
    uint64_t plain[SUMS] = {0}, ordered[SUMS] = {0};
    for (npy_intp row = 0; row < rows; row++, data += SUMS * sizeof(uint32_t)) {
        for (int i = 0; i < SUMS; i++) {
            uint32_t word;
            memcpy(&word, data + i * sizeof word, sizeof word);
            plain[i] += word;
            ordered[i] += plain[i];
        }
    }
    memcpy(out, plain, sizeof plain);
    memcpy(out + SUMS, ordered, sizeof ordered);
}

/* (buffer): bytes that hold the sums, and then the tail that fills no whole row of words. */
static PyObject *
checksum_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;
    struct {
        uint64_t sums[2 * SUMS];
        char tail[SUMS * sizeof(uint32_t)];
    } out = {{0}, {0}};
    npy_intp rows = buffer.len / sizeof out.tail, rest = buffer.len % sizeof out.tail;
    PyThreadState *thread = release_gil(buffer.len);
    add_words(buffer.buf, rows, out.sums);
    restore_gil(thread);
    if (rest)
        memcpy(out.tail, (char *)buffer.buf + buffer.len - rest, rest);
    PyBuffer_Release(&buffer);
    return PyBytes_FromStringAndSize((char *)&out, sizeof out);
}

static PyMethodDef checksum_functions[] = {
    {"checksum_of", checksum_function, METH_VARARGS, NULL},
    {0},
};
