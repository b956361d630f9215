"""Compares an op's values with a reference, and with its own values in a wider dtype."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ops.casting import cast
from ops.dtype import FLOATS, HALVES, Kind, bfloat16, float16, float32, float64, from_numpy
from ops.out_type import TENSOR
from pynative.debug.check.case import Case, Results, in_double, is_floating, median_size
from pynative.debug.check.comparing import Comparer, Tolerance, overflows

FLOAT32_RTOL = 1e-2
"""For float32 against float64. This looks for a wrong code path, and not for lost digits."""


def against_reference(
    case: Case, tolerance: Tolerance, reference: Callable[..., Any], must_run: bool
) -> Iterator[str]:
    """Compare with ``reference``, which gets the kernel's inputs with floats in float64."""
    exact = _with_rounded_numbers(case).after_casts()
    values = [in_double(each) if is_floating(each) else each for each in exact.values]
    args, kwargs = case.arguments(values)
    try:
        result = reference(*args, **kwargs)
    except Exception as error:
        if must_run:  # The reference may fail on variants, such as 0-d and empty inputs.
            yield f"the reference raised {error!r}"
        return
    is_one_list = isinstance(result, list) and case.predicted.out_type is TENSOR
    if is_one_list or not isinstance(result, list | tuple):
        result = [] if result is None else [result]
    expected = [np.asarray(each) for each in result or case.written(values).values()]
    actual = list(case.results().items())
    if len(expected) == len(actual) - len(case.written(values)) > 0:
        expected += case.written(values).values()  # It has written them, as the kernel does.
    comparer = Comparer(case, tolerance, "the reference")
    yield from comparer.differences(dict(actual), {str(i): x for i, x in enumerate(expected)})


def against_wider_dtype(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """Compare with the op itself, run on the same values in the next wider float dtype."""
    if case.widened is None:
        yield from _against_float16(case, tolerance)
        return
    target = case.widened[0]

    def in_wider_dtype(narrow: Case) -> Results:
        widened = _with_rounded_numbers(narrow).widened
        return {} if widened is None else widened[1].outcome or {}

    comparer = Comparer(case, tolerance, str(target), in_wider_dtype, FLOAT32_RTOL)
    yield from comparer.differences(case.results(), in_wider_dtype(case))


def _against_float16(case: Case, tolerance: Tolerance) -> Iterator[str]:
    """If an op takes only the two 16-bit dtypes, they must agree within float16's range."""
    given = case.after_casts()
    positions = [i for i, x in given.arrays.items() if from_numpy(x.dtype) is bfloat16]

    def in_float16(narrow: Case) -> Results:
        own, other = narrow.results(), narrow.in_dtype(float16, positions).results()
        for name, result in other.items():
            if is_floating(result):
                is_normal = np.isfinite(result) & (abs(result) >= FLOATS[float16].smallest_normal)
                other[name] = np.where(is_normal, in_double(result), in_double(own[name]))
        return other

    converted = given.in_dtype(float16, positions)
    pairs = [(in_double(converted.values[i]), in_double(given.values[i])) for i in positions]
    fits = all(np.allclose(a, b, atol=1e-6 * median_size(b)) for a, b in pairs)
    if positions and fits and converted.outcome is not None:
        comparer = Comparer(given, tolerance, "float16", in_float16)
        yield from comparer.differences(given.results(), in_float16(given))


def unexplained_overflows(case: Case) -> Iterator[str]:
    """Report inf or NaN from finite float16 inputs, if no wider dtype can confirm that value."""
    if case.outcome is None:
        return
    floats = list(filter(is_floating, case.after_casts().values))
    has_float16 = any(each.dtype == float16.dtype for each in floats)
    if not has_float16 or case.widened or not all(np.isfinite(each).all() for each in floats):
        return
    confirming = next((each.outcome for _, each in case.in_dtypes([bfloat16])), None) or {}
    for name, result in case.outcome.items():
        if not is_floating(result):
            continue
        is_wrong = overflows(result)
        if name in confirming:  # bfloat16 has the range to tell.
            is_wrong &= ~overflows(cast(confirming[name], float16))
        if is_wrong.any():
            yield (
                f"{name} has {result[is_wrong][0]!s} for finite inputs, and the op takes no wider "
                "dtype to compare with. If that value is right, pass reference="
            )


def _with_rounded_numbers(case: Case) -> Case:
    """The case with each Python float as the kernel gets it."""
    numbers = {}
    for i, operand in enumerate(case.predicted.operands):
        value, held = case.values[i], operand.spec.dtype
        if isinstance(value, float) and held.category is Kind.FLOAT and held is not float64:
            held = float32 if held in HALVES and case.op.widen else held
            rounded = float(cast(np.asarray(value), held))
            # A number that the dtype cannot hold stays unrounded, so that the check finds the loss.
            numbers[i] = rounded if math.isclose(rounded, value, rel_tol=1e-2) else value
    return case.replaced(numbers) if numbers else case
