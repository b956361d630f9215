"""``Case``: one call of the op under test, from which the checks derive other calls."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import attrs
import numpy as np

from ops.args import MAIN_GROUP
from ops.casting import Array, cast
from ops.dtype import (
    FLOATS,
    Kind,
    Number,
    bfloat16,
    complex128,
    float32,
    float64,
    from_numpy,
    real_part,
)
from ops.errors import MissingExtraError
from ops.infer import broadcast
from ops.op_def import AnyOp
from pynative.dispatch import explain
from pynative.run_info import FrontendOpRunInfo, Operand, map_operands
from pynative.tensor import Tensor, wrap
from pynative.tree import tree_leaves

Results = dict[str, Array]
"""Arrays by the name that a message gives them, such as "result 1" or "the gradient for x"."""


def is_floating(value: Any) -> bool:
    """Whether a value is an array of real or complex floats."""
    return isinstance(value, np.ndarray) and from_numpy(value.dtype).category >= Kind.FLOAT


def in_double(array: Array) -> Array:
    """Convert an array to float64, or to complex128 if it is complex."""
    return cast(array, complex128 if np.iscomplexobj(array) else float64)


def epsilon(dtype: Number) -> float:
    """The gap between 1 and the next number of a float dtype. It is 0 for other dtypes."""
    return FLOATS[real_part(dtype)].eps if dtype.category >= Kind.FLOAT else 0.0


def median_size(array: Array) -> float:
    """The median magnitude of the finite elements, or 0 if there are none."""
    stride = array.size // 4096 | 1  # An estimate will do for a large array.
    sizes = np.abs(in_double(array.ravel()[::stride]))
    finite = sizes[np.isfinite(sizes)]
    return float(np.median(finite)) if finite.size else 0.0


def largest_size(array: Array) -> float:
    """The largest magnitude of the finite elements, or 0 if there are none."""
    sizes = np.abs(in_double(array))
    return float(sizes[np.isfinite(sizes)].max(initial=0))


def varied(array: Array, rng: np.random.Generator) -> Array:
    """Shrink each float by up to a quarter, and make zeros positive, so that no two are equal."""
    wide, amount = in_double(array), rng.uniform(0, 0.25, array.shape)
    moved = np.where(wide == 0, amount * (median_size(array) or 1), wide * (1 - amount))
    return cast(moved, from_numpy(array.dtype))


def exact_weights(rng: np.random.Generator, shape: int | tuple[int, ...]) -> Array:
    """Random weights of either sign, which every float dtype of 16 bits or more holds exactly."""
    return np.asarray(rng.choice([-1, 1], shape) * rng.integers(32, 96, shape) / 64)


@attrs.frozen(eq=False, slots=False)
class Case:
    """The arguments of one call. Each run gets its own copies of the arrays."""

    sample: FrontendOpRunInfo
    function: Callable[..., Any]
    values: tuple[Any, ...]
    """For each operand of the sample, an ndarray or a Python value."""
    attributes: Mapping[str, Any] = attrs.Factory(dict)
    """The attributes that differ from the sample's."""

    @property
    def op(self) -> AnyOp:
        """The op under test."""
        return self.sample.op_def

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The sample's operands, which give each value its name and its ``Input``."""
        return self.sample.operands

    @cached_property
    def arrays(self) -> dict[int, Array]:
        """The values that are tensors, by their position among the operands."""
        return {i: x for i, x in enumerate(self.values) if isinstance(x, np.ndarray)}

    @cached_property
    def written_positions(self) -> frozenset[int]:
        """The positions of the operands that the op writes."""
        return frozenset(i for i, each in enumerate(self.operands) if each.input_rule.write)

    @property
    def broadcasts(self) -> bool:
        """Whether the definition says that any inputs which broadcast together are valid."""
        return self.op.elementwise or self.op.infer is broadcast

    @cached_property
    def predicted(self) -> FrontendOpRunInfo:
        """What ``explain`` says of this call."""
        args, kwargs = self.arguments(self.tensors(self.arrays))
        return explain(self.op, *args, **kwargs)

    @cached_property
    def outcome(self) -> Results | None:
        """The results of the call, or None if it raises an error."""
        try:
            return self.results()
        except Exception:
            return None

    def replaced(self, values: Mapping[int, Any]) -> Self:
        """The same call with other values at some positions."""
        return attrs.evolve(self, values=tuple(values.get(*x) for x in enumerate(self.values)))

    def mapped(self, change: Callable[[Array], Array]) -> Self:
        """The same call with every tensor changed."""
        return self.replaced({i: change(x) for i, x in self.arrays.items()})

    def with_floats(self, change: Callable[[Array], Array]) -> Self:
        """The same call with other values, but the same dtypes, in its float tensors."""
        return self.mapped(
            lambda x: cast(np.asarray(change(x)), from_numpy(x.dtype)) if is_floating(x) else x
        )

    def in_dtype(self, dtype: Number, positions: Collection[int] | None = None) -> Self:
        """Cast some tensors. By default they are the main group, or else the first input."""
        if positions is None:
            groups = [each.input_rule.group for each in self.operands]
            positions = [i for i, group in enumerate(groups) if group == MAIN_GROUP] or [0]
        return self.replaced({i: cast(x, dtype) for i, x in self.arrays.items() if i in positions})

    def in_dtypes(self, dtypes: Sequence[Number]) -> Iterator[tuple[str, Self]]:
        """The call in each of the dtypes that NumPy has here, with a label for messages."""
        for dtype in dtypes if self.arrays else ():
            if dtype is not bfloat16 or _has_bfloat16():
                yield f"in {dtype}", self.in_dtype(dtype)

    def after_casts(self) -> Self:
        """The same call with its tensors in the dtypes that the op casts them to."""
        operands = self.predicted.operands
        return self.replaced({i: cast(x, operands[i].spec.dtype) for i, x in self.arrays.items()})

    @cached_property
    def widened(self) -> tuple[Number, Self] | None:
        """The same values in the next wider float dtype in which the op runs, if there is one."""
        narrow = self.after_casts()
        dtypes = {i: from_numpy(x.dtype) for i, x in narrow.arrays.items()}
        for target in (float32, float64):
            reals = [i for i, dtype in dtypes.items() if dtype.category is Kind.FLOAT]
            narrower = [i for i in reals if epsilon(dtypes[i]) > epsilon(target)]
            main = [i for i in narrower if self.operands[i].input_rule.group == MAIN_GROUP]
            for positions in filter(None, (narrower, main)):
                if (wide := narrow.in_dtype(target, positions)).outcome is not None:
                    return target, wide
        return None

    def with_distinct_values(self) -> Self:
        """The call with varied floats, since equal elements hide a read from the wrong place."""
        rng = np.random.default_rng(0)
        other = self.with_floats(lambda x: varied(x, rng))
        is_valid = other.outcome is not None and _nans(other.outcome) <= _nans(self.outcome or {})
        return other if is_valid else self

    def tensors(self, arrays: Mapping[int, Array] | None = None) -> list[Any]:
        """A Tensor or a Python value for each operand. Only ``arrays`` are not copied."""
        tensors, arrays = list(self.values), arrays or {}
        for i, array in self.arrays.items():
            given, tensor = self.operands[i].given, wrap(arrays[i] if i in arrays else array.copy())
            if given.layout and tensor.shape == given.shape:
                tensor = wrap(given.layout.pack(tensor._data), given.with_dtype(tensor.dtype))
            tensors[i] = tensor
        return tensors

    def arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The sample's arguments, with these values for its operands."""
        bound = self.op.signature.bind(*self.sample.args, **self.sample.kwargs)
        by_operand = dict(zip(self.operands, values, strict=True))
        inputs = map_operands(self.sample.bound, by_operand.__getitem__)
        for arg, value in zip(self.op.inputs, inputs, strict=True):
            if arg.name in bound.arguments:
                bound.arguments[arg.name] = value
        bound.arguments.update(self.attributes)
        return bound.args, bound.kwargs

    def call(self, tensors: Sequence[Any]) -> Any:
        """Call the op, and return what it returns."""
        args, kwargs = self.arguments(tensors)
        return self.function(*args, **kwargs)

    def written(self, values: Sequence[Any]) -> dict[str, Any]:
        """The values of the operands that the op writes, by name."""
        return {x.name: values[i] for i, x in enumerate(self.operands) if x.input_rule.write}

    def outputs(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Call the op, and return its outputs and then the inputs that it has written, by name."""
        result = self.call(tensors)
        found = list(tree_leaves(result, Tensor | int | float | complex))
        names = ["the result"] if len(found) == 1 else [f"result {i}" for i in range(len(found))]
        written = {
            f"the written {name}": tensor
            for name, tensor in self.written(tensors).items()
            if not any(tensor is each for each in found)
        }
        return dict(zip(names, found, strict=True)) | written

    def results(self, tensors: Sequence[Any] | None = None) -> Results:
        """Like ``outputs``, as arrays that no later call can change."""
        outputs = self.outputs(self.tensors() if tensors is None else tensors)
        return {name: np.array(each) for name, each in outputs.items()}


def _nans(results: Results) -> int:
    return sum(int(np.isnan(each).sum()) for each in filter(is_floating, results.values()))


def _has_bfloat16() -> bool:
    try:
        return bfloat16.dtype is not None
    except MissingExtraError:
        return False
