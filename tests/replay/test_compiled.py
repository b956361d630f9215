"""An op's callable is like a function, and its compiled form neither leaks nor crashes."""

import copy
import gc
import inspect
import math
import os
import pydoc
import sys
import weakref

import attrs
import numpy as np
import pytest
from helpers import check, f32, full_pipeline, ones
from subprocesses import run_python
from users_ops import decay, lerp

import pynative as pn
from ops import get_op_def, list_ops
from pynative.backend.executable import Executable
from pynative.replay.cache import PlanCache
from pynative.replay.dispatcher import OpDispatcher
from pynative.replay.function import OpFunction, function_by_name
from pynative.replay.shape_generic import ShapeGenericPlan

needs_compiled = pytest.mark.skipif(not pn.accelerated, reason="the accelerator is off")
ORDINARY_ERRORS = (TypeError, AttributeError, ValueError, LookupError, pn.DispatchError)


def test_pure_turns_the_accelerator_off_and_the_version_says_which(tmp_path, monkeypatch):
    def version():
        return run_python("-m", "pynative", "--version", cwd=tmp_path).stdout

    assert ("compiled replay" in version()) == pn.accelerated
    monkeypatch.setenv("PYNATIVE_PURE", "1")
    assert version() == f"pynative {pn.__version__} (pure Python)\n"


def test_an_ops_callable_is_like_a_function():
    class Holder(pn.Tensor):
        twice = pn.add

    assert "x times the normal" in pydoc.render_doc(pn.gelu, renderer=pydoc.plaintext)
    assert "gelu(x: Tensor, approximate" in pydoc.render_doc(pn.gelu, renderer=pydoc.plaintext)
    assert "def gelu(" in inspect.getsource(pn.gelu)
    assert inspect.isroutine(pn.gelu)
    assert inspect.getfullargspec(pn.gelu)
    assert repr(pn.gelu).startswith("<function gelu at ")
    assert copy.deepcopy(pn.gelu) is weakref.ref(pn.gelu)() is pn.gelu
    bound = Holder([1.0]).twice
    check(bound(2), "float32", [3])
    assert Holder.twice is pn.add


def test_a_second_import_in_one_process_works(tmp_path):
    code = """
import sys, pynative as first
for name in [name for name in sys.modules if name.split(".")[0] in ("pynative", "ops")]:
    del sys.modules[name]
import pynative as second
print([(pn.ones(1) + 1).item() for pn in (first, second) for _ in range(3)])
"""
    result = run_python("-c", code, cwd=tmp_path)
    assert result.stdout == f"{[2.0] * 6}\n", result.stderr


UFUNC_OPS = [name for name in list_ops() if isinstance(get_op_def(name).kernel, np.ufunc)]


@needs_compiled
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "complex64"])
def test_an_inner_loop_gives_the_bits_of_its_ufunc(dtype):
    """Any bits at all, at the lengths and offsets where vector code changes its path."""
    noise = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=160_000)
    values = noise.astype(np.uint8).view(dtype)
    for name in UFUNC_OPS:
        call = getattr(pn, name)
        for size in (1, 2, 7, 33, 8192, 8193):
            a, b = pn.asarray(values[1 : 1 + size]), pn.asarray(values[-size:])
            for pair in ((a, b), (a, b[0]), (a[0], b), (a[0], b[0]), (a[::-1], b)):
                args = pair[: len(call.op_def.args)]
                try:
                    expected = call.python_replay(*args).numpy()
                except TypeError:
                    continue
                found = call(*args).numpy()
                assert (found.tobytes(), found.strides) == (expected.tobytes(), expected.strides), (
                    name
                )


BROADCASTS = [
    *[((2, 3), (3,)), ((5, 7), (5, 1)), ((1, 9), (9,)), ((9,), (1, 1)), ((4, 1), (1, 5))],
    *[((2, 3, 5), (3, 1)), ((3, 2, 11), (3, 1, 11)), ((2, 1, 3, 2), (2, 1, 1, 1)), ((0, 3), (3,))],
    *[((16, 64), (64,)), ((17, 64), (64,)), ((2, 128), (2, 1)), ((33,), (33,)), ((), ())],
    *[((1, 6, 3), (5, 1, 3)), ((9, 9, 3), (9, 9, 1)), ((32, 1), (32,)), ((33, 1), (32,))],
    *[((3, 1, 1), (1, 4, 17)), ((3,), (1, 3)), ((2, 3), (3, 2)), ((100, 1), (100,))],
]


@needs_compiled
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "complex64"])
def test_an_inner_loop_broadcasts_and_writes_as_its_ufunc_does(dtype):
    noise = np.random.default_rng(0).integers(256, size=20_000).astype(np.uint8)
    noise[::3] = 255  # Many of the floats are then NaNs, each with its own bits.
    values = noise.view(dtype)
    names = ["add", "subtract", "multiply", "maximum", "less"]
    names += ["assign_add", "assign_subtract", "assign_multiply"]

    def outcome(call, shapes, starts):
        memory = values.copy()
        args = [memory[i:][: math.prod(n)].reshape(n) for i, n in zip(starts, shapes, strict=True)]
        try:
            result = call(*map(pn.asarray, args)).numpy()
        except pn.DispatchError as error:
            return type(error)
        return result.tobytes(), result.shape, memory.tobytes()

    for call in (function_by_name(get_op_def(name)) for name in names):
        for shapes in (*BROADCASTS, *(pair[::-1] for pair in BROADCASTS[:3])):
            for starts in ((1, 1200), (1, 0)):  # The second pair of operands overlaps.
                expected = outcome(call.python_replay, shapes, starts)
                assert outcome(call, shapes, starts) == expected, (call, shapes, starts)


def test_a_replay_does_not_write_read_only_memory():
    x, array = ones(4), np.ones(4, np.float32)
    x += ones(4)
    array.flags.writeable = False
    with pytest.raises(pn.DispatchError, match="read-only"):
        pn.asarray(array).__iadd__(x)
    assert array.tolist() == [1] * 4


def calls_of_every_kind(x, i, w, index, alpha):
    """22 calls: each way through the C code, and each way out of it."""
    x + x, x * alpha, x + i, pn.sum(x), x[index], x[:index], w[index], x @ w, pn.concat([x, x])
    pn.reshape(x, (2, 2)), pn.std(x, correction=alpha), pn.asarray([alpha]), pn.asarray(x)
    lerp(x, x, weight=alpha), decay(w, rate=1.0), x.__iadd__(0), w.__iadd__(0), x == alpha
    for refused in (lambda: x[index + 9], lambda: i + 2**40, lambda: pn.sum(x, axes=index)):
        with pytest.raises(pn.DispatchError):
            refused()
    with pytest.raises(pn.DispatchError):
        lerp(x, x, weight=x)


def calls_on_new_shapes(x):
    """10 calls, most of which run an executable for any sizes."""
    x - x, x[None, 1:], x[[1, 0]], x[x > 0], pn.stack([x] * 3), pn.zeros((len(x), 3), dtype="int8")
    pn.split(x, 2), pn.top_k(x, 2)
    with pytest.raises(pn.DispatchError):
        x - x[1:]


@pytest.mark.slow
def test_calls_leak_no_reference(monkeypatch):
    """.ci/sanitize makes this a million calls."""
    x, i, w = ones(4), ones(4, "int32"), pn.Parameter(ones(4))
    monkeypatch.setattr("pynative.replay.cache.CALLS_BEFORE_SPECIALIZING", 2**40)
    calls_on_new_shapes(ones(6)), calls_on_new_shapes(ones(8))
    given = (x, i, w, 2, 1.5 + len(sys.argv))
    watched = [*given, x._data, x.spec, x.spec.key, x._data.dtype, pn.float32, pn.Tensor, np.add]
    watched += [None, pn.sum, get_op_def("add"), w._data, i._data.dtype]

    def counts(rounds):
        for _ in range(rounds):
            calls_of_every_kind(*given), calls_on_new_shapes(x)
        gc.collect()
        return [sys.getallocatedblocks(), *map(sys.getrefcount, watched)]

    counts(50)
    before = counts(50)
    after = counts(int(os.environ.get("LEAK_TEST_CALLS", 10_000)) // 32)
    assert max(np.abs(np.subtract(after, before))) < 250  # A leak in any call would give 312.


class Subclass(pn.Tensor):
    pass


def without(slot):
    x = ones(2)
    delattr(x, slot)
    return x


def holding(slot, value):
    x = ones(2)
    setattr(x, slot, value)
    return x


WRONG = [None, 1, "text", (), (1,), ((1, 2),), [[]], {}, np.zeros((3, 3)), object(), len]
CALLS = [
    *(lambda x: x + x, lambda x: x + ones(2, "float64"), lambda x: pn.concat([x, x])),
    *(lambda x: x[0], lambda x: x[:1], lambda x: x.__iadd__(1), lambda x: lerp(x, x), pn.sum),
]


def test_a_subclass_is_a_tensor(twice):
    check(Subclass([1.0]) + Subclass([2], pn.int8), "float32", [3])


@pytest.mark.parametrize("call", CALLS)
def test_a_damaged_tensor_gives_an_error(call):
    for _ in range(2):
        call(ones(2))
    damaged = [pn.Tensor.__new__(pn.Tensor), Subclass.__new__(Subclass)]
    damaged += [without("_data"), without("_spec"), holding("_data", {})]
    damaged += [holding("_spec", each) for each in [*WRONG, object.__new__(pn.TensorSpec)]]
    for x in damaged:
        with pytest.raises(ORDINARY_ERRORS):
            call(x)
    check(f32([1, 2]) + 1, "float32", [2, 3])


def damage_each_slot(target, names, call):
    """Call with each slot deleted, and with each wrong value in it. Give how many calls failed."""
    errors = 0
    for name in filter(lambda name: hasattr(target, name), names):
        kept = getattr(target, name)
        for wrong in [..., *WRONG]:
            setattr(target, name, wrong)
            if wrong is ...:
                delattr(target, name)
            try:
                call()
            except ORDINARY_ERRORS:
                errors += 1
            setattr(target, name, kept)
    return errors


@needs_compiled
@pytest.mark.parametrize(
    ("name", "args"),
    [("add", (ones(2), ones(2, "int8"))), ("getitem", (ones(2), slice(1))), ("std", (ones(2),))],
)
def test_a_damaged_plan_gives_an_error_and_never_a_crash(name, args):
    entry = OpFunction(get_op_def(name), None)
    with full_pipeline():
        expected = entry.callable(*args).tolist()

    def call():
        return entry.callable(*args)

    call()
    calls, values = entry.dispatcher, entry.dispatcher.bind(args, {})
    plan = calls.find(values)
    assert damage_each_slot(plan, attrs.fields_dict(Executable), call) > len(WRONG)
    assert damage_each_slot(calls, attrs.fields_dict(OpDispatcher), call) > len(WRONG)
    assert damage_each_slot(entry, ["dispatcher"], call) > 0
    assert damage_each_slot(args[0], ["_data", "_spec", "_storage"], call) > len(WRONG)

    level = calls.executables
    while (inner := next(iter(level.values()))) is not plan:
        level = inner
    (part,) = level
    for wrong in [Executable.__new__(Executable), *WRONG[1:]]:
        level[part] = wrong
        with pytest.raises(ORDINARY_ERRORS):
            call()
    level[part] = plan
    assert call().tolist() == expected


@needs_compiled
def test_damage_on_the_way_to_new_shapes_gives_an_error_and_never_a_crash(monkeypatch):
    monkeypatch.setattr("pynative.replay.cache.CALLS_BEFORE_SPECIALIZING", 2**40)
    entry, x = OpFunction(get_op_def("negative"), None), ones(5)
    entry.callable(ones(2)), entry.callable(ones(3))
    cache = entry.dispatcher.cache
    ((plan,),) = (level.values() for level in cache.plans.values())

    def call():
        cache.executables = entry.dispatcher.executables
        cache.executables.clear()
        return entry.callable(x)

    assert damage_each_slot(plan, attrs.fields_dict(ShapeGenericPlan), call) > 0
    assert damage_each_slot(plan.for_any_sizes, attrs.fields_dict(Executable), call) > len(WRONG)
    assert damage_each_slot(cache, PlanCache.__slots__, call) > 0
    check(call(), "float32", [-1] * 5)


@needs_compiled
def test_a_damaged_plan_of_several_outputs_never_crashes():
    entry, args = OpFunction(get_op_def("top_k"), None), (ones(3), 2)
    entry.callable(*args)
    executable = entry.dispatcher.find(entry.dispatcher.bind(args, {}))
    damage_each_slot(executable, ["out_parts", "out_container"], lambda: entry.callable(*args))
    assert entry.callable(*args).indices.tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("number", [1e-8, 7e-5, 1e-30, 1e-42, 1e-320])
def test_a_tiny_constant_replays_with_no_warning(dtype, number):
    x = pn.zeros(2, dtype=dtype)
    with np.errstate(all="ignore"):
        expected = float(dtype(number))
    with np.errstate(all="raise"):
        assert [pn.maximum(x, number).tolist() for _ in range(3)] == [[expected] * 2] * 3
