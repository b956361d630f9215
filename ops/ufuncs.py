"""Reading an op's definition from the loops of a NumPy ufunc, such as ``np.cbrt``."""

import functools
import inspect
import types
from typing import Any

import numpy as np

from ops.args import Arg, Input
from ops.casting import Array, compute_dtype
from ops.dtype import HALVES, Number, float32, from_numpy
from ops.errors import DefinitionError, DispatchTypeError, listed
from ops.infer import broadcast
from ops.spec import TensorSpec

_INTS = frozenset("?" + np.typecodes["AllInteger"])
_NUMBERS = _INTS | frozenset(np.typecodes["AllFloat"])


def _input_codes(ufunc: np.ufunc) -> list[set[str]]:
    """For each input, NumPy's codes of the dtypes that it has in the ufunc's loops on numbers."""
    loops = [each for each in ufunc.types if set(each.replace("->", "")) <= _NUMBERS]
    if not loops:
        raise DefinitionError("this ufunc has no loop on numbers. Wrap it in a def.")
    return [{each[position] for each in loops} for position in range(ufunc.nin)]


def args_of(ufunc: np.ufunc) -> list[Arg]:
    """The ufunc's inputs alone, with none of the options that all ufuncs share."""
    codes = _input_codes(ufunc)
    takes_floats = not set().union(*codes) <= _INTS
    return [
        Arg(
            "x" if ufunc.nin == 1 else f"x{number}",
            # An input such as the exponent of `ldexp` must stay an int.
            Input(group=None) if takes_floats and own <= _INTS else Input(),
            kind=inspect.Parameter.POSITIONAL_ONLY,
        )
        for number, own in enumerate(codes, 1)
    ]


def returns_of(ufunc: np.ufunc) -> Any:
    """The ufunc's return annotation."""
    return Array if ufunc.nout == 1 else types.GenericAlias(tuple, (Array,) * ufunc.nout)


def with_defaults(ufunc: np.ufunc, rules: Any) -> Any:
    """The options of ``@op``, completed with those that the ufunc's loops imply."""
    if ufunc.signature is not None:  # It works on whole axes, as `matmul` does.
        return rules
    floats = [each for each in _input_codes(ufunc) if not each <= _INTS]
    widen = rules.get("widen", bool(floats) and "e" not in floats[0])  # "e" is float16.
    return {
        "doc": f"The ufunc {ufunc.__name__}.",  # Its own text describes options that the op lacks.
        "elementwise": True,
        "promote": "to_float" if any(each.isdisjoint(_INTS) for each in floats) else "same",
        "widen": widen,
        "infer": functools.partial(_infer, ufunc, widen is True),
        **rules,
    }


def _infer(ufunc: np.ufunc, widens: bool, *specs: Any, result_dtype: Number) -> list[TensorSpec]:
    dtypes = [compute_dtype(each.dtype) if widens else each.dtype for each in specs]
    try:
        loop = ufunc.resolve_dtypes((*(each.dtype for each in dtypes), *[None] * ufunc.nout))
    except TypeError:
        raise DispatchTypeError(f"it has no loop for {listed(map(str, dtypes), 'and')}.") from None
    outputs = list(map(from_numpy, loop[ufunc.nin :]))
    if widens and result_dtype in HALVES:
        outputs = [result_dtype if each is float32 else each for each in outputs]
    return [broadcast(*specs, result_dtype=each) for each in outputs]
