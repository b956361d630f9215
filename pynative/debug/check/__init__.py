"""``check_op``: tests an op's definition against its own kernel."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ops.args import MAIN_GROUP
from ops.casting import Array, cast
from ops.dtype import DTYPES, Kind, Number, bfloat16
from ops.errors import DefinitionError, DispatchError, MissingExtraError
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative import pipeline
from pynative.context import current_context
from pynative.debug.check.gradients import gradient_problems
from pynative.debug.check.values import against_float32, against_reference, arguments
from pynative.dispatch import explain
from pynative.pipeline.predict import predict
from pynative.replay import function_of
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor, wrap
from pynative.tree import tree_leaves

_CASTS = pipeline.STAGES[: pipeline.STAGES.index(predict)]
Change = Callable[[Operand, Array], Array]


class Comparisons(NamedTuple):
    """What the op's values are compared with, from the options of ``pn.check_op``."""

    reference: Callable[..., Any] | None
    low_precision: bool


def check_sample(op: AnyOp, sample: tuple[Any, ...], comparisons: Comparisons) -> Iterator[str]:
    """Describe each way in which the op fails on a sample or on a variant of it."""
    has_keywords = bool(sample) and isinstance(sample[-1], dict)
    args, kwargs = (sample[:-1], sample[-1]) if has_keywords else (sample, {})
    try:
        given = explain(op, *args, **kwargs)
    except Exception as error:
        yield f"as given: it is rejected: {error}"
        return
    for label, change in _variants(given):
        trial = _Trial(given, change, comparisons, must_run=label == "as given")
        for problem in trial.problems():
            yield f"{label}: {' '.join(problem.split())}"
    if op.grad and not op.tags.prevalidated:
        yield from (" ".join(each.split()) for each in gradient_problems(given))


def _variants(given: FrontendOpRunInfo) -> Iterator[tuple[str, Change]]:
    yield "as given", lambda operand, array: array
    for dtype in DTYPES if given.operands else ():
        if dtype is not bfloat16 or _has_bfloat16():
            yield f"in {dtype}", _recast(given, dtype)
    yield "strided", lambda operand, array: _strided(array)
    yield "0-d", lambda operand, array: np.array(array.flat[0]) if array.size else array
    yield "empty", lambda operand, array: array[:0] if array.ndim else array


def _has_bfloat16() -> bool:
    try:
        return bfloat16.dtype is not None
    except MissingExtraError:
        return False


def _recast(given: FrontendOpRunInfo, dtype: Number) -> Change:
    """Change the dtype of the main group, or of the first input where there is no such group."""
    main = [each for each in given.operands if each.input_rule.group == MAIN_GROUP]
    changed = main or given.operands[:1]
    return lambda operand, array: cast(array, dtype) if operand in changed else array


def _strided(array: Array) -> Array:
    """Return the same values, stored backwards and with gaps in memory."""
    room: Any = np.zeros([2 * size for size in array.shape], array.dtype)
    view: Array = room[(*[slice(None, None, -2)] * array.ndim, ...)]
    view[...] = array
    return view


class _Trial(NamedTuple):
    """One sample with one change to its tensors."""

    given: FrontendOpRunInfo
    change: Change
    comparisons: Comparisons
    must_run: bool

    def problems(self) -> Iterator[str]:
        op = self.given.op_def
        args, kwargs, _ = self._arguments()
        try:
            predicted = explain(op, *args, **kwargs)
        except DefinitionError as error:
            yield str(error)
            return
        except DispatchError:
            return  # A definition is free to reject a variant.
        except Exception as error:
            yield f"infer raised {error!r}"
            return
        call = function_of(op)
        first, replay = self._run(call), self._run(call)
        if isinstance(first, Exception):
            # A built-in may reject a value, such as an index, that specs do not describe.
            by_value = isinstance(first, DispatchError) and first.__cause__ is None
            if self.must_run or not by_value or isinstance(first, DefinitionError):
                yield f"explain accepts it, but the call raised {first!r}"
        else:
            yield from self._undeclared_effects(*first)
            yield from self._inference_with_unknowns(predicted)
            yield from self._wrong_values(predicted)
        if _fingerprint(first) != _fingerprint(replay):
            yield "a replay differs from the first call"

    def _arguments(self) -> tuple[tuple[Any, ...], dict[str, Any], list[Any]]:
        """Copy the arguments, and list each new tensor with its operand and its initial bytes."""
        made = []

        def fresh(each: Operand) -> Any:
            if not isinstance(each.value, Tensor):
                return each.value
            tensor = wrap(self.change(each, each.value.numpy().copy()))
            if (layout := each.given.layout) and tensor.shape == each.given.shape:
                tensor = wrap(layout.pack(tensor._data), each.given.with_dtype(tensor.dtype))
            made.append((each, tensor, tensor.numpy().tobytes()))
            return tensor

        return (*arguments(self.given, fresh), made)

    def _run(self, call: Callable[..., Any]) -> tuple[Any, list[Any]] | Exception:
        args, kwargs, made = self._arguments()
        try:
            return call(*args, **kwargs), made
        except Exception as error:
            return error

    def _wrong_values(self, call: FrontendOpRunInfo) -> Iterator[str]:
        reference, low_precision = self.comparisons
        # A reference is expected to handle only the sample's dtypes, and real floats.
        is_comparable = all(
            each.given.dtype is sample.given.dtype or each.given.dtype.category is Kind.FLOAT
            for each, sample in zip(call.operands, self.given.operands, strict=True)
        )
        if reference and is_comparable:
            yield from against_reference(call, reference, self.must_run)
        if low_precision:
            yield from against_float32(call)

    def _undeclared_effects(self, result: Any, made: list[Any]) -> Iterator[str]:
        op, outputs = self.given.op_def, list(tree_leaves(result, Tensor))
        for operand, tensor, before in made:
            if not operand.input_rule.write and tensor.numpy().tobytes() != before:
                yield f"it wrote {operand.name}, which is not marked write"
            shares = any(np.may_share_memory(out._data, tensor._data) for out in outputs)
            if shares and not op.view:
                yield f"its result shares memory with {operand.name}, without view=True"

    def _inference_with_unknowns(self, exact: FrontendOpRunInfo) -> Iterator[str]:
        """Check that a built-in infers consistent specs when sizes or ranks are unknown."""
        op, context = exact.op_def, current_context()
        for known_rank in (True, False) if op.tags.prevalidated and op.infer else ():
            info = pipeline.begin(op, exact.args, exact.kwargs, context)
            pipeline.run_without_data(info, context.settings, _CASTS)
            for each in info.operands:
                shape = (None,) * len(each.spec.shape or ()) if known_rank else None
                each.spec = TensorSpec(shape, each.spec.dtype, each.spec.format)
            what = "sizes" if known_rank else "ranks"
            try:
                pipeline.run_without_data(info, context.settings, [predict])
            except Exception as error:
                yield f"with unknown {what}, infer raised {error!r}"
                continue
            if not all(map(_agree, info.out_specs or (), exact.out_specs or ())):
                yield f"with unknown {what}, infer gives {info.out_specs}, not {exact.out_specs}"


def _agree(loose: TensorSpec, exact: TensorSpec) -> bool:
    if loose.shape is None or exact.shape is None:
        return loose.dtype is exact.dtype
    sizes = zip(loose.shape, exact.shape, strict=False)
    same_rank = loose.ndim == exact.ndim
    return (
        loose.dtype is exact.dtype and same_rank and all(None in (a, b) or a == b for a, b in sizes)
    )


def _fingerprint(outcome: tuple[Any, list[Any]] | Exception) -> object:
    """Return the bits of a call's results and of its inputs afterwards, or the call's error."""
    if isinstance(outcome, Exception):
        return type(outcome), str(outcome)
    tensors = tree_leaves(outcome, Tensor)
    return type(outcome[0]), [(each.spec, each.numpy().tobytes()) for each in tensors]
