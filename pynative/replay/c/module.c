/* The compiled replay: the type of an op's callable, and the module.
 *
 * It holds no rule. It knows the easiest case of a few Python functions, and calls them for every
 * other. It reads the slots of our classes by offset, and checks the type of all that it reads.
 * A function returns a new reference, or NULL with an error set, unless it says otherwise.
 */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/ufuncobject.h>

#ifdef Py_GIL_DISABLED
#error "The compiled replay relies on the GIL. Without it, the Python replay serves."
#endif

/* One translation unit, so that the compiler can inline it all. */
#include "slots.h"
#include "keys.h"
#include "new_shapes.h"
#include "specs.h"
#include "kernels.h"
#include "running.h"
#include "callbacks.h"
#include "intercepting.h"
#include "calls.h"

/* ---- The callable ---------------------------------------------------------------------------- */

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *op_function, *python_replay, *dict, *weak_references;
} Replay;

static PyObject *
Replay_call(PyObject *object, PyObject *const *args, size_t nargsf, PyObject *keywords)
{
    Replay *self = (Replay *)object;
    Given given = {args, PyVectorcall_NARGS(nargsf), keywords};
    PyObject *context, *result = NULL;
    if (PyContextVar_Get(CONTEXT, NULL, &context) < 0)
        return NULL;
    PyObject *context_key = Py_XNewRef(peek(context, Context_key));
    PyObject *dispatcher = Py_XNewRef(peek(self->op_function, OpFunction_dispatcher));
    Values values;
    values.count = 0;
    PyObject *chain = context_key && context_key != Py_None ? chain_for(context, dispatcher) : NULL;
    int may_replay = chain == Py_None || peek(chain, Chain_needs_stages) == Py_False;
    if (may_replay && bind(dispatcher, given, &values))
        result = replay(dispatcher, context, context_key, chain, &values, given);
    else if (!PyErr_Occurred())
        result = PyObject_Vectorcall(self->python_replay, args, nargsf, keywords);
    release(&values);
    Py_XDECREF(chain);
    Py_XDECREF(dispatcher);
    Py_XDECREF(context_key);
    Py_XDECREF(context);
    return result;
}

static PyObject *
Replay_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *op_function, *python_replay;
    if (!PyArg_ParseTuple(args, "OO:Replay", &op_function, &python_replay))
        return NULL;
    if (!wrap_plain_output)
        return PyErr_Format(PyExc_RuntimeError, "Replay needs connect() first");
    Replay *self = (Replay *)type->tp_alloc(type, 0);
    if (self) {
        self->vectorcall = Replay_call;
        self->op_function = Py_NewRef(op_function);
        self->python_replay = Py_NewRef(python_replay);
    }
    return (PyObject *)self;
}

/* There is no tp_clear: other objects break any cycle, so the fields are never NULL. */
static int
Replay_traverse(PyObject *object, visitproc visit, void *arg)
{
    Replay *self = (Replay *)object;
    Py_VISIT(self->op_function);
    Py_VISIT(self->python_replay);
    Py_VISIT(self->dict);
    return 0;
}

static void
Replay_dealloc(PyObject *object)
{
    Replay *self = (Replay *)object;
    PyObject_GC_UnTrack(object);
    if (self->weak_references)
        PyObject_ClearWeakRefs(object);
    Py_DECREF(self->op_function);
    Py_DECREF(self->python_replay);
    Py_XDECREF(self->dict);
    Py_TYPE(object)->tp_free(object);
}

/* Like a function, it binds as a method and has a signature. function.py says how it pickles. */

static PyObject *
Replay_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *
Replay_repr(PyObject *self)
{
    PyObject *name = PyObject_GetAttrString(self, "__qualname__");
    PyObject *text = name ? PyUnicode_FromFormat("<function %S at %p>", name, self) : NULL;
    Py_XDECREF(name);
    return text;
}

static PyObject *
Replay_signature(PyObject *self, void *Py_UNUSED(closure))
{
    PyObject *op_def = PyObject_GetAttrString(self, "op_def");
    PyObject *signature = op_def ? PyObject_GetAttrString(op_def, "signature") : NULL;
    Py_XDECREF(op_def);
    return signature;
}

static PyTypeObject Replay_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "pynative.replay._compiled.Replay",
    .tp_basicsize = sizeof(Replay),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_new = Replay_new,
    .tp_dealloc = Replay_dealloc,
    .tp_traverse = Replay_traverse,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = Replay_get,
    .tp_repr = Replay_repr,
    .tp_vectorcall_offset = offsetof(Replay, vectorcall),
    .tp_dictoffset = offsetof(Replay, dict),
    .tp_weaklistoffset = offsetof(Replay, weak_references),
    .tp_members = (PyMemberDef[]){
        {"python_replay", T_OBJECT, offsetof(Replay, python_replay), READONLY, NULL}, {0}},
    .tp_getset = (PyGetSetDef[]){
        {"__signature__", Replay_signature, NULL, NULL, NULL},
        {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL}, {0}},
};

/* ---- The module ------------------------------------------------------------------------------ */

static int
take_slot(PyObject *names, const char *name, Slot *slot)
{
    PyObject *descriptor = PyMapping_GetItemString(names, name);
    if (!descriptor)
        return 0;
    int is_slot = Py_IS_TYPE(descriptor, &PyMemberDescr_Type) &&
                  ((PyMemberDescrObject *)descriptor)->d_member->type == T_OBJECT_EX;
    if (is_slot) {
        slot->owner = (PyTypeObject *)Py_NewRef(PyDescr_TYPE(descriptor));
        slot->offset = ((PyMemberDescrObject *)descriptor)->d_member->offset;
    }
    else
        PyErr_Format(PyExc_TypeError, "%s must be a slot", name);
    Py_DECREF(descriptor);
    return is_slot;
}

/* What it takes is kept for good, so it can be done once in a process. */
static PyObject *
connect_names(PyObject *Py_UNUSED(module), PyObject *names)
{
    if (wrap_plain_output)
        Py_RETURN_FALSE;
#define TAKE_SLOT(name) if (!take_slot(names, #name, &name)) return NULL;
#define TAKE_OBJECT(name) if (!(name = PyMapping_GetItemString(names, #name))) return NULL;
    SLOTS(TAKE_SLOT)
    OBJECTS(TAKE_OBJECT)
    Py_RETURN_TRUE;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "pynative.replay._compiled",
    .m_size = -1,
    .m_methods = (PyMethodDef[]){{"connect", connect_names, METH_O, NULL}, {0}},
};

PyMODINIT_FUNC
PyInit__compiled(void)
{
    if (PyArray_ImportNumPyAPI() < 0 || PyUFunc_ImportUFuncAPI() < 0)
        return NULL;
#define INTERN(name) if (!(name##_name = PyUnicode_InternFromString(#name))) return NULL;
    METHODS(INTERN)
    static PyMethodDef run_call_definition = {"run_call", run_call, METH_O, NULL};
    if (!(run_call_function = PyCFunction_New(&run_call_definition, NULL)))
        return NULL;
    PyObject *module = PyModule_Create(&module_definition);
    if (module && (PyModule_AddType(module, &Replay_type) < 0 ||
                   PyModule_AddIntConstant(module, "checksum", SOURCE_CHECKSUM) < 0))
        Py_CLEAR(module);
    return module;
}
