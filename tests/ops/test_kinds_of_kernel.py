"""Kernels as authors write them: annotated with Tensor, as ufuncs, and for native code."""

import copy
import pickle
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NamedTuple, Optional

import numpy as np
import pytest

import ops
import pynative as pn
from ops import Array, In, Input

Contiguous = Annotated[Any, Input(contiguous=True)]
WrittenContiguous = Annotated[Any, Input(contiguous=True, write=True)]


def define(kernel, **options):
    return pn.op(kernel, name="kinds.kernel", replace=True, **options)


def annotated(annotation=In, returns=Array):
    def kernel(x, w):
        return x @ (w[0] if isinstance(w, tuple) else w)

    kernel.__annotations__ = {"x": In, "w": annotation, "return": returns}
    return kernel


@pytest.mark.parametrize(
    "annotation",
    [
        pn.Tensor,
        pn.Parameter,
        "pn.Tensor",
        pn.Tensor | None,
        float | pn.Tensor,
        Optional["pn.Tensor"],
        Annotated[pn.Tensor, "the weight"],
        Sequence[pn.Tensor],
        list["pn.Tensor"],
    ],
    ids=str,
)
def test_a_tensor_annotation_makes_an_input(annotation):
    project = define(annotated(annotation), autocast="low")
    w = pn.ones((2, 2))
    with pn.autocast(pn.float16):
        result = project(pn.ones(2), [w] if project.op_def.by_name["w"].many else w)
    assert (result.dtype, result.tolist()) == (pn.float16, [2, 2])


@pytest.mark.parametrize(
    "annotation", [dict[str, pn.Tensor], Iterable[In], tuple[int, In]], ids=str
)
def test_other_containers_of_inputs_are_refused(annotation):
    with pytest.raises(ops.DefinitionError, match=r"cannot hold inputs. Use Sequence\[In\]"):
        define(annotated(annotation))


def test_a_name_that_cannot_be_read_inside_an_annotation_leaves_an_attribute():
    assert define(annotated(list["Local"])).op_def.by_name["w"].input is None  # noqa: F821


@pytest.mark.parametrize(
    ("ufunc", "args", "expected", "dtype"),
    [
        (np.cbrt, [[8, 27]], [2, 3], pn.float32),
        (np.cbrt, [np.float16([8])], [2], pn.float16),
        (np.cbrt, [8.0], 2, pn.float32),
        (np.gcd, [np.int8([12, 9]), 6], [6, 3], pn.int8),
        (np.fmax, [[1], [[2], [0]]], [[2], [1]], pn.int64),
        (np.signbit, [[-1.0, 1.0]], [True, False], pn.bool),
        (np.ldexp, [np.float16([3]), [2]], [12], pn.float16),
        (np.spacing, [np.float16([1])], [2**-10], pn.float16),
        (np.absolute, [np.complex64([3 + 4j])], [5], pn.float32),
    ],
)
def test_a_ufunc_is_an_elementwise_op(ufunc, args, expected, dtype, twice):
    op = define(ufunc)
    result = op(*args)
    assert (result.tolist(), result.dtype) == (expected, dtype)
    assert op.op_def.elementwise and pn.explain(op, *args).out_specs == (result.spec,)


def test_a_ufunc_with_two_outputs_and_one_on_whole_axes():
    fraction, exponent = define(np.frexp)([12.0])
    assert (fraction.item(), exponent.item(), exponent.dtype) == (0.75, 4, pn.int32)
    product = define(np.vecdot)
    assert product([1, 2], [3, 4]).item() == 11 and not product.op_def.elementwise


def test_a_ufunc_with_no_float16_loop_is_widened():
    special = pytest.importorskip("scipy.special")
    result = define(special.expit)(np.float16([0]))
    assert (result.tolist(), result.dtype) == ([0.5], pn.float16)


def test_a_ufunc_takes_options_and_names_what_it_lacks():
    cube_root = define(np.cbrt, widen=True, grad={"x": lambda g, out: g / (3 * out * out)})
    pn.check_op(cube_root, ([8.0, 27.0],))
    with pytest.raises(pn.DispatchError, match="no loop for complex64"):
        cube_root([1j])
    with pytest.raises(ops.DefinitionError, match="no loop on numbers"):
        define(np.frompyfunc(abs, 1, 1))


def test_two_modules_that_wrap_one_ufunc_get_their_own_ops():
    first, second = ({"__name__": name, "pn": pn, "np": np} for name in ("wraps_a", "wraps_b"))
    for _ in range(2):  # As when a notebook cell is run again.
        exec("root = pn.op(np.cbrt, grad={'x': lambda g: 2 * g})", first)
    exec("root = pn.op(widen=True)(np.cbrt)", second)
    assert [x["root"].op_def.name for x in (first, second)] == ["wraps_a.cbrt", "wraps_b.cbrt"]
    assert pn.grad(first["root"])(pn.asarray(8.0)).item() == 2
    assert "where" not in first["root"].op_def.doc


def memory_of(x):
    """What native code sees through the array's pointer."""
    assert x.flags.c_contiguous and x.flags.aligned
    return x


VALUES = np.arange(6.0, dtype=np.float32).reshape(2, 3)
LAYOUTS = {
    "transposed": lambda: pn.asarray(VALUES.T.copy()).T,
    "reversed": lambda: pn.flip(pn.asarray(np.flip(VALUES).copy())),
    "sliced": lambda: pn.asarray(VALUES.repeat(2, axis=1))[:, ::2],
    "tiled": lambda: pn.to_format(pn.asarray(VALUES.copy()), "FRACTAL_NZ"),
    "unaligned": lambda: pn.asarray(
        np.frombuffer(bytearray(b"\0" + VALUES.tobytes()), np.float32, offset=1).reshape(2, 3)
    ),
}


@pytest.mark.parametrize("dtype", [pn.float32, pn.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_contiguous_inputs(layout, dtype, twice):
    def kernel(x: Contiguous, others: Sequence[Contiguous]) -> Array:
        assert not x.flags.writeable and others[1].ndim == 0
        return memory_of(x) + memory_of(others[0]) * others[1]

    ones = pn.broadcast_to(pn.ones(3, dtype=dtype), (2, 3))
    assert define(kernel)(LAYOUTS[layout](), [ones, 2]).tolist() == (VALUES + 2).tolist()


@pytest.mark.parametrize("returns_target", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_write_to_a_contiguous_copy_is_copied_back(layout, returns_target, twice):
    def kernel(x: WrittenContiguous) -> Array if returns_target else None:
        memory_of(x).reshape(-1)[1] = 9
        return x if returns_target else None

    x = LAYOUTS[layout]()
    result = define(kernel, view=returns_target)(x)
    assert x.tolist() == [[0, 9, 2], [3, 4, 5]]
    assert result is (x if returns_target else None)


def test_contiguous_memory_is_not_copied():
    def kernel(x: Contiguous, y: WrittenContiguous) -> bool:
        return np.shares_memory(x, first) and np.shares_memory(y, second)

    first, second = VALUES.copy(), VALUES.copy()
    assert define(kernel)(pn.asarray(first), pn.asarray(second))


def test_a_view_cannot_be_of_a_contiguous_copy():
    def kernel(x: Contiguous) -> Array:
        return x

    with pytest.raises(ops.DefinitionError, match="drop view or contiguous"):
        define(kernel, view=True)


def test_a_marker_is_copied_and_pickled_whole():
    marker = Input(group=None, dtypes=pn.Float(), autocast=False, format="any", contiguous=True)
    assert pickle.loads(pickle.dumps(marker)) == copy.deepcopy(marker) == marker


class WithMask(NamedTuple):
    values: Array
    mask: Array | None


@pytest.mark.parametrize(
    "returns",
    [Array | None, tuple[Array, Array | None], list[Array | None], WithMask, list[Array] | None],
)
def test_an_optional_output_is_refused_by_its_annotation(returns):
    with pytest.raises(ops.DefinitionError, match="kernel: an output cannot be optional"):
        define(annotated(returns=returns))


@pytest.mark.parametrize("returns", [Any, tuple[Array, Array], list[Array]])
@pytest.mark.parametrize("infer", [None, lambda x: (x, x), lambda x: (x, None)])
def test_an_optional_output_is_refused_in_a_call(returns, infer):
    def kernel(x: In) -> returns:
        return x + 1, None

    with pytest.raises(ops.DefinitionError, match="an output cannot be optional"):
        define(kernel, infer=infer)([1.0])


def test_a_result_that_is_no_tensor_may_be_optional():
    def kernel(x: In) -> tuple[int, int | None] | None:
        return x.size, None

    assert define(kernel)([1.0]) == (1, None)
