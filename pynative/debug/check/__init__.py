"""``check_op``: tests an op's definition against its own kernel, with one named check at a time."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from ops.dtype import DTYPES, Kind, float16, float32
from ops.errors import DefinitionError, DispatchError
from ops.op_def import AnyOp
from pynative.debug.check import gradients, layouts, memory, ranges, values
from pynative.debug.check.blocks import block_problems
from pynative.debug.check.case import Case, Results, in_double, is_floating
from pynative.debug.check.comparing import Comparer, Tolerance, default_rtol
from pynative.debug.check.inference import inference_problems
from pynative.dispatch import explain
from pynative.replay import function_of
from pynative.tensor import Tensor

CHECKS = (
    *("dtypes", "shapes", "infer", "reference", "low_precision", "layouts", "aliasing", "blocks"),
    *("view", "memory", "repeatable", "gradient", "second_derivative", "signs", "large_values"),
)
"""The checks that can be skipped. The check "sample", that the samples are usable, cannot."""

_GIVEN, _VARIED = "as given", "with varied values"
_ADVICE = {
    "dtypes": ". If the kernel is not meant for this dtype, leave the dtype out of dtypes=",
    "shapes": ". If the kernel is not meant for these shapes, raise a ValueError in infer",
}


@attrs.define
class Checker:
    """Runs the checks on the samples of one op, and collects the problems."""

    op: AnyOp
    reference: Callable[..., Any] | None
    rtol: float | None
    atol: float | None
    skipped: Collection[str]
    _problems: list[str] = attrs.Factory(list)
    _where: str = ""
    _covered: dict[tuple[str, str], bool] = attrs.Factory(dict)
    """For what at least one sample must show: whether one has, by the check and the message."""

    def problems(self, samples: Sequence[tuple[Any, ...]]) -> list[str]:
        """Describe each way in which the op fails on a sample, or on a variant of a sample."""
        for number, sample in enumerate(samples, 1):
            self._where = f"sample {number}"
            self._check_sample(sample)
        missing = [key for key, is_covered in self._covered.items() if not is_covered]
        return self._problems + [f"[{check}] {text}" for check, text in missing]

    def _run(self, check: str, label: str, problems: Iterable[str]) -> bool:
        """Run a check, which is a generator, unless it is skipped. Return whether it passed."""
        if check in self.skipped:
            return True
        found = []
        try:
            for problem in problems:
                found.append(problem)
        except Exception as error:
            found.append(f"it raised {error!r}")
        for problem in found:
            text = f"[{check}] {self._where}, {label}: {' '.join(problem.split())}"
            if check in ("signs", "large_values"):
                text += f'. If the op is not meant for such values, pass skip="{check}"'
            self._problems.append(text)
        return not found

    def _require(self, check: str, text: str, is_covered: bool) -> None:
        if check not in self.skipped:
            self._covered[check, text] = self._covered.get((check, text), False) or is_covered

    def _check_sample(self, sample: tuple[Any, ...]) -> None:
        has_keywords = bool(sample) and isinstance(sample[-1], dict)
        args, kwargs = (sample[:-1], sample[-1]) if has_keywords else (sample, {})
        try:
            info = explain(self.op, *args, **kwargs)
            given = [
                x.value.numpy() if isinstance(x.value, Tensor) else x.value for x in info.operands
            ]
        except Exception as error:
            self._run("sample", _GIVEN, [f"it is rejected: {error}"])
            return
        case = Case(info, function_of(self.op), tuple(given))
        if not self._run("sample", _GIVEN, _call_problems(case, "sample")):
            return
        results = case.outcome or {}
        tolerance = Tolerance(self.rtol, self.atol, default_rtol(case, *results.values()))
        text = "every result is empty or NaN, so nothing is checked"
        self._require("sample", text, _has_values(results))
        # A cast would hand the kernel a copy, in place of the memory that some checks prepare.
        uncast = case.after_casts()
        if not (self.op.random or self._run("repeatable", _GIVEN, memory.state_problems(uncast))):
            return  # Every comparison would repeat this failure.

        earlier_problems = len(self._problems)
        self._check_call(_GIVEN, case, tolerance)
        for check, label, variant in _variants(case):
            is_skipped = check in self.skipped
            if not is_skipped and self._run(check, label, _call_problems(variant, check)):
                self._check_call(label, variant, tolerance)
        if self.reference:  # The kernel may reuse what it has computed for the sample.
            halved = case.with_floats(lambda x: in_double(x) / 2)
            self._check_reference("with halved values", halved, tolerance)
        else:
            in_float16 = case if "dtypes" in self.skipped else case.in_dtype(float16)
            self._run("low_precision", "in float16", values.unexplained_overflows(in_float16))
        self._check_declarations(uncast, tolerance)
        self._check_layouts(uncast, tolerance)
        if self._has_rules:
            self._check_gradients(case, tolerance)
        if len(self._problems) == earlier_problems:  # Otherwise this would repeat a failure.
            self._check_other_values(uncast, tolerance)

    @property
    def _has_rules(self) -> bool:
        """Whether there are rules to check. The built-in rules have tests of their own."""
        return bool(self.op.grad) and not self.op.tags.prevalidated

    def _check_call(self, label: str, case: Case, tolerance: Tolerance) -> None:
        """The checks that run on every variant of a sample."""
        if case.outcome is None:
            return
        if self.op.random or self._run("repeatable", label, memory.replay_problems(case)):
            self._run("memory", label, memory.memory_problems(case.after_casts()))
            self._check_reference(label, case, tolerance)
            self._run("low_precision", label, values.against_wider_dtype(case, tolerance))

    def _check_reference(self, label: str, case: Case, tolerance: Tolerance) -> None:
        if self.reference and case.outcome is not None and _suits_reference(case):
            problems = values.against_reference(case, tolerance, self.reference, label == _GIVEN)
            self._run("reference", label, problems)

    def _check_declarations(self, case: Case, tolerance: Tolerance) -> None:
        op = self.op
        self._run("infer", _GIVEN, inference_problems(case))
        with_batch = case if op.elementwise else layouts.as_matrices(case)
        self._run("blocks", _VARIED, block_problems(with_batch, tolerance))
        if op.view and not (op.writes or op.tags.prevalidated):
            text = "it has view=True, but no result shares memory with the first input"
            self._require("view", text, memory.returns_view(case))
        if not op.writes:
            return
        for each in (case, ranges.with_mixed_signs(case) or case):
            for name, is_changed in memory.changed_inputs(each).items():
                text = f"no sample changes {name}, which is marked write. Use {name}[...] = value"
                self._require("memory", text, is_changed)

    def _check_layouts(self, case: Case, tolerance: Tolerance) -> None:
        distinct = layouts.as_matrices(case).with_distinct_values()
        comparer = Comparer(distinct, tolerance, "C order", Case.results)
        self._run("layouts", _VARIED, layouts.layout_problems(comparer, Case.results))
        comparer = comparer._replace(source="a copy")
        self._run("aliasing", _VARIED, layouts.aliasing_problems(comparer))

    def _check_other_values(self, case: Case, tolerance: Tolerance) -> None:
        self._run("signs", "with mixed signs", self._sign_problems(case, tolerance))
        if "low_precision" in self.skipped or "dtypes" in self.skipped:
            return
        for label, variant in case.in_dtypes([float32, float16]):
            problems = self._large_value_problems(variant, ranges.gross_errors_only(tolerance))
            if not self._run("large_values", f"scaled up to {ranges.LARGE} {label}", problems):
                return

    def _sign_problems(self, given: Case, tolerance: Tolerance) -> Iterator[str]:
        case = ranges.with_mixed_signs(given)
        if case is None:
            return
        if "memory" not in self.skipped:
            yield from memory.memory_problems(case)
        if self.reference and "reference" not in self.skipped:
            yield from values.against_reference(case, tolerance, self.reference, must_run=False)
        if self._has_rules and "gradient" not in self.skipped:
            yield from self._wrong_slopes(gradients.widest(case), tolerance, is_variant=True)

    def _large_value_problems(self, given: Case, tolerance: Tolerance) -> Iterator[str]:
        case = ranges.with_large_values(given)
        if case.outcome is None:
            return
        problems = list(values.against_wider_dtype(case, tolerance))
        yield from problems
        if not problems and self._has_rules and gradients.differentiable(case):
            yield from gradients.against_wider_gradients(case, tolerance)

    def _check_gradients(self, given: Case, tolerance: Tolerance) -> None:
        in_dtypes = [] if "dtypes" in self.skipped else given.in_dtypes(gradients.REAL_FLOATS)
        cases: dict[object, tuple[str, Case]] = {}
        for label, variant in [(_GIVEN, given), *in_dtypes]:
            case = variant.outcome and gradients.with_float_tensors(variant)
            if case and case.outcome and gradients.differentiable(case):
                cases.setdefault(tuple(x.dtype for x in case.arrays.values()), (label, case))
        if not cases:
            return
        label, case = next(iter(cases.values()))
        wide = gradients.widest(case)
        if not self._run("gradient", label, self._wrong_slopes(wide, tolerance)):
            return
        others = gradients.other_calls(wide if wide.op.elementwise else layouts.as_matrices(wide))
        for other_label, other in [*others, *_broadcast_variants(wide)]:
            if other.outcome:
                self._run("gradient", other_label, self._wrong_slopes(other, tolerance, True))
        for other_label, other in cases.values():
            if other.widened:
                problems = gradients.against_wider_gradients(other, tolerance)
                self._run("low_precision", other_label, problems)
            elif any(x.dtype != wide.values[i].dtype for i, x in other.arrays.items()):
                self._run("gradient", other_label, self._wrong_slopes(other, tolerance))
        if not self.op.random:
            self._run("gradient", label, gradients.subset_problems(wide, tolerance))
            self._run("second_derivative", label, gradients.second_order(wide, tolerance))
            if self._run("repeatable", label, gradients.saved_state_problems(case)):
                self._run("layouts", _VARIED, _gradient_layouts(case, tolerance))

    def _wrong_slopes(
        self, case: Case, tolerance: Tolerance, is_variant: bool = False
    ) -> Iterator[str]:
        for i in gradients.differentiable(case):
            name = case.operands[i].name
            try:
                problem, is_conclusive = gradients.first_order(case, i, tolerance, not is_variant)
            except Exception as error:
                # A rule may refuse an attribute's value that no sample has asked for.
                problem, is_conclusive = None if is_variant else f"raised {error!r}", not is_variant
            if problem:
                yield f"the gradient for {name} {problem}"
            if not is_variant:
                text = (
                    f"no sample tests the gradient for {name.partition('[')[0]}, because its "
                    "finite differences are empty, NaN or lost in rounding"
                )
                self._require("gradient", text, is_conclusive)


def _variants(case: Case) -> Iterator[tuple[str, str, Case]]:
    """The sample in other dtypes and shapes, each with its check and its label."""
    for label, variant in case.in_dtypes(DTYPES):
        if any(x.dtype != case.values[i].dtype for i, x in variant.arrays.items()):
            yield "dtypes", label, variant
    if case.arrays:
        yield "shapes", "0-d", case.mapped(lambda x: np.array(x.flat[0]) if x.size else x)
        batch = next((x.shape[:1] for x in case.arrays.values() if x.ndim), None)
        yield "shapes", "empty", case.mapped(lambda x: x[:0] if x.shape[:1] == batch else x)
    for label, variant in _broadcast_variants(case):
        yield "shapes", label, variant


def _broadcast_variants(case: Case) -> Iterator[tuple[str, Case]]:
    """If the op broadcasts, the sample with one input at a time made smaller."""
    for i, array in case.arrays.items() if case.broadcasts and len(case.arrays) > 1 else ():
        if array.size < 2 or i in case.written_positions:
            continue
        parts = [array[:1]]
        if array.ndim > 1:
            parts += [array[0], array[..., :1]] if case.op.elementwise else [array[0]]
        for part in parts:
            label = f"with {case.operands[i].name} broadcast from {list(part.shape)}"
            yield label, case.replaced({i: part})


def _call_problems(case: Case, check: str) -> Iterator[str]:
    """Describe a call that the definition accepts and that fails."""
    try:
        _ = case.predicted
    except DefinitionError as error:
        yield str(error)
        return
    except DispatchError:
        return  # A definition is free to reject a variant.
    except Exception as error:
        yield f"infer raised {error!r}"
        return
    try:
        _ = case.outcome or case.results()
    except DefinitionError as error:
        yield str(error)
    except Exception as error:
        # A built-in may reject a value, such as an index, that specs do not describe.
        by_value = isinstance(error, DispatchError) and error.__cause__ is None
        # An op that works along an axis cannot be blamed for raising an error on a scalar.
        has_no_axis = not any(each.ndim for each in case.arrays.values())
        needs_axis = check == "shapes" and has_no_axis and not case.broadcasts
        if check == "sample" or not (by_value or needs_axis):
            yield f"the call raised {error!r}{_ADVICE.get(check, '')}"


def _gradient_layouts(case: Case, tolerance: Tolerance) -> Iterator[str]:
    case = layouts.as_matrices(case).with_distinct_values()
    comparer = gradients.gradient_comparer(case, tolerance, "C order", gradients.gradients_of(case))
    yield from layouts.layout_problems(comparer, gradients.gradients_of)
    yield from gradients.output_layout_problems(comparer)


def _suits_reference(case: Case) -> bool:
    """A reference is expected to handle only the sample's dtypes, and real floats."""
    pairs = zip(case.predicted.operands, case.operands, strict=True)
    return all(
        each.given.dtype is given.given.dtype or each.given.dtype.category is Kind.FLOAT
        for each, given in pairs
    )


def _has_values(results: Results) -> bool:
    arrays = results.values()
    return not arrays or any(not np.isnan(x).all() if is_floating(x) else x.size for x in arrays)
