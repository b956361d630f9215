/* A checksum that reads memory as fast as it comes, to notice that a weight has changed. */

#define SUMS 8    /* Independent pairs of sums, so that the loop is vectorised. */
#define STREAMS 4 /* One core reads several distant parts of memory faster than it reads one. */
#define ROW (SUMS * sizeof(uint64_t))

/* Fletcher's two sums, of which the second depends on the order of the words. Each 64-bit word is
 * first folded onto itself, since sums alone would lose changes of its top bits. A fold by 32
 * would make the signs of two floats cancel. */
KERNEL(add_words, (const char *data, npy_intp rows, uint64_t *out), (data, rows, out))
{
    uint64_t plain[SUMS] = {0}, ordered[SUMS] = {0};
    for (npy_intp row = 0; row < rows; row++) {
        for (int stream = 0; stream < STREAMS; stream++) {
            for (int i = 0; i < SUMS; i++) {
                uint64_t word;
                memcpy(&word, data + (stream * rows + row) * ROW + i * sizeof word, sizeof word);
                plain[i] += word ^ (word >> 29);
                ordered[i] += plain[i];
            }
        }
    }
    memcpy(out, plain, sizeof plain);
    memcpy(out + SUMS, ordered, sizeof ordered);
}

/* (buffer): bytes that hold the sums, and then the tail that fills no whole row of each stream. */
static PyObject *
checksum_function(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, "y*", &buffer))
        return NULL;
    struct {
        uint64_t sums[2 * SUMS];
        char tail[STREAMS * ROW];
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
