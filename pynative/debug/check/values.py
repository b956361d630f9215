"""Compares an op's values with a reference, and its 16-bit values with its float32 values."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ops.casting import Array, cast, without_fp_warnings
from ops.dtype import (
    FLOATS,
    HALVES,
    Kind,
    Number,
    bfloat16,
    complex128,
    float16,
    float32,
    float64,
    from_numpy,
    real_part,
)
from ops.out_type import TENSOR
from pynative.replay import function_of
from pynative.run_info import FrontendOpRunInfo, Operand, map_operands
from pynative.scopes import autocast
from pynative.tensor import Tensor

_TOLERANCES = {bfloat16: 5e-2, float16: 1e-2, float32: 1e-4, float64: 1e-8}


def arguments(
    call: FrontendOpRunInfo, value_for: Callable[[Operand], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the call's arguments as given, with ``value_for(operand)`` for each operand."""
    given = call.op_def.signature.bind(*call.args, **call.kwargs)
    for arg, value in zip(call.op_def.inputs, map_operands(call.bound, value_for), strict=True):
        if arg.name in given.arguments:
            given.arguments[arg.name] = value
    return given.args, given.kwargs


def against_reference(
    call: FrontendOpRunInfo, reference: Callable[..., Any], must_run: bool
) -> Iterator[str]:
    """Compare with ``reference``, which gets the kernel's inputs with floats in float64."""

    def in_double(each: Operand) -> Any:
        wide = {Kind.FLOAT: float64, Kind.COMPLEX: complex128}.get(each.spec.dtype.category)
        return _values_after_casts(call, each, wide or each.spec.dtype)

    try:
        with autocast(None):
            expected = without_fp_warnings(_results, call, reference, in_double)
    except Exception as error:
        if must_run:  # The reference may fail on variants, such as 0-d and empty inputs.
            yield f"the reference raised {error!r}"
        return
    yield from _differences(call, expected, "the reference")


def against_float32(call: FrontendOpRunInfo) -> Iterator[str]:
    """Compare with the op itself, run on the same values in float32."""

    def in_float32(each: Operand) -> Any:
        dtype = each.spec.dtype
        return _values_after_casts(call, each, float32 if dtype in HALVES else dtype)

    if not any(each.spec.dtype in HALVES for each in call.operands):
        return
    try:
        with autocast(None):
            expected = _results(call, function_of(call.op_def), in_float32)
    except Exception as error:
        yield f"in float32, to compare with, the call raised {error!r}"
        return
    yield from _differences(call, expected, "float32")


def _values_after_casts(call: FrontendOpRunInfo, operand: Operand, dtype: Number) -> Any:
    value, held = operand.value, operand.spec.dtype
    if isinstance(value, Tensor):
        return cast(cast(value.numpy(), held), dtype)
    if not isinstance(value, float) or held.category is not Kind.FLOAT:
        return value
    held = float32 if held in HALVES and call.op_def.widen else held
    rounded = float(cast(np.asarray(value), held))
    # A number that the dtype cannot hold stays unrounded, so that the check finds the loss.
    return rounded if math.isclose(rounded, value, rel_tol=_TOLERANCES[held]) else value


def _results(
    call: FrontendOpRunInfo, function: Callable[..., Any], value_for: Callable[[Operand], Any]
) -> list[Array]:
    """Return a function's results for these inputs or, if there are none, the written inputs."""
    values = {each: value_for(each) for each in call.operands}
    args, kwargs = arguments(call, values.__getitem__)
    written = [value for each, value in values.items() if each.input_rule.write]
    result = function(*args, **kwargs)
    if isinstance(result, list) and call.out_type is TENSOR:
        return [np.asarray(result)]
    if not isinstance(result, list | tuple):
        result = [] if result is None else [result]
    return [np.asarray(each) for each in result or written]


def _differences(call: FrontendOpRunInfo, expected: list[Array], source: str) -> Iterator[str]:
    def copied(each: Operand) -> Any:
        return each.value.copy() if isinstance(each.value, Tensor) else each.value

    results = _results(call, function_of(call.op_def), copied)
    if len(results) != len(expected):
        yield f"it gives {len(results)} results, where {source} gives {len(expected)}"
        return
    for number, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        name = "the result" if len(results) == 1 else f"result {number}"
        if actual.shape != wanted.shape:
            yield f"{name} has shape {actual.shape}, where {source} gives {wanted.shape}"
        elif (is_wrong := without_fp_warnings(_wrong, actual, wanted, call.operands)).any():
            first = tuple(np.argwhere(is_wrong)[0].tolist())
            yield (
                f"{name} is {actual[first]} at {list(first)}, where {source} gives "
                f"{wanted[first]}; {is_wrong.sum()} of {actual.size} elements differ"
            )


def _wrong(actual: Array, wanted: Array, operands: Sequence[Operand]) -> Array:
    """Return the wrong elements. Floats may be off by ``tolerance * (abs(exact) + typical)``."""
    dtype = from_numpy(actual.dtype)
    if dtype.category < Kind.FLOAT or wanted.dtype.kind in "OSU":
        return np.asarray(actual != wanted)
    dtypes = [dtype, *(each.spec.dtype for each in operands)]
    tolerance = max(_TOLERANCES.get(real_part(each), 0) for each in dtypes)
    got, exact = cast(actual, complex128), cast(wanted, complex128)
    rounded = cast(cast(wanted, dtype), complex128)  # A result past the dtype's limit is inf.
    typical = _median_size(exact)
    # Cap it by the inputs, or a result that is mostly a mask's large fill would hide any error.
    inputs = [each.value.numpy() for each in operands if isinstance(each.value, Tensor)]
    typical = min(typical, max(map(_median_size, inputs), default=0) or typical)
    allowed = tolerance * (np.abs(exact) + typical) + FLOATS[real_part(dtype)].smallest
    is_close = np.isfinite(exact) & (np.abs(got - exact) <= allowed)
    is_rounded = (got == rounded) & (np.iscomplexobj(actual) | (exact.imag == 0))
    return np.asarray(~(is_close | is_rounded | (np.isnan(got) & np.isnan(exact))))


def _median_size(values: Array) -> float:
    sizes = np.abs(cast(values, complex128))
    finite = sizes[np.isfinite(sizes)]
    return float(np.median(finite)) if finite.size else 0.0
