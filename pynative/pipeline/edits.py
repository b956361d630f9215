"""Edits of a run-info between stages, by a debugger or a callback: each applies, or is an error.

A new attribute or cast invalidates what the finished stages decided, so those stages run again.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from ops.binding import bind
from ops.dtype import Number, as_dtype
from ops.errors import DispatchTypeError, DispatchValueError, errors_of, listed, shown
from pynative.context import Interceptor
from pynative.pipeline.execute import note_result
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.settings import Settings

_Stages = Sequence[Callable[[FrontendOpRunInfo, Settings], object]]

_EDITABLE = ("attrs", "result", "cast_by_hand")
_fixed_fields = operator.attrgetter(*attrs.fields_dict(FrontendOpRunInfo).keys() - _EDITABLE)
_operand_fields = operator.attrgetter(*attrs.fields_dict(Operand))


class Edits:
    """The edits of one call. ``allow`` and ``apply`` enclose each time that it is shown."""

    def __init__(
        self, info: FrontendOpRunInfo, settings: Settings, interceptors: Sequence[Interceptor]
    ) -> None:
        self._info, self._settings, self._interceptors = info, settings, interceptors
        self._casts: list[tuple[str, Cast]] = []  # Each with the stage after which it is made.

    def allow(self) -> None:
        """Note the state of the run-info, to compare it later."""
        info = self._info
        self._fixed, self._attrs, self._result = _fixed(info), dict(info.attrs), _result(info)
        self._has_new_casts, info.cast_by_hand = False, self._cast

    def apply(self, finished: _Stages) -> None:
        """Make the edits take effect. ``finished`` are the stages that have run."""
        info = self._info
        info.cast_by_hand = None
        self._check_fixed_parts()
        has_new_attrs = info.attrs.keys() != self._attrs.keys() or not _is_same(
            info.attrs.values(), self._attrs.values()
        )
        if has_new_attrs:
            self._pass_new_attributes()
        if not _is_same(_result(info), self._result):
            self._replace_result()
        if has_new_attrs or self._has_new_casts:
            self._run_again(finished)

    def _cast(self, operand: Operand, stage: str, dtype: Number, reason: str) -> None:
        info = self._info
        with errors_of(info.op_name):
            self._check_fixed_parts()
            if not any(operand is each for each in info.operands):
                raise DispatchTypeError(f"cast takes one of info.operands, not {shown(operand)}.")
            dtype = as_dtype(dtype)
            self._refuse(f"cast {operand.name}", _why_not_cast(info, operand, dtype))
        cast = Cast(stage, operand.name, operand.spec.dtype, dtype, reason)
        _add_cast(info, cast)
        # Promotion comes after every cast by hand, because it fixes the dtype of the result.
        after = "implicit_cast" if info.stage == "implicit_cast" else "mixed_precision"
        self._casts.append((after, cast))
        self._fixed, self._has_new_casts = _fixed(info), True

    def _check_fixed_parts(self) -> None:
        if not _is_same(_fixed(self._info), self._fixed):
            raise DispatchValueError(
                f"a read-only part of the run-info was edited after {self._info.stage}.\n"
                "Only info.cast(...), info.attrs and info.result can change a call."
            )

    def _pass_new_attributes(self) -> None:
        """Change the arguments, as if the caller had passed the edited attributes."""
        info, op, old = self._info, self._info.op_def, self._attrs
        problem = None
        if info.stage == "execute":
            problem = "the kernel has already run. Stop at an earlier stage"
        elif odd := sorted(map(repr, info.attrs.keys() ^ old.keys())):
            problem = f"{listed(odd, 'and')} cannot be added or removed"
        self._refuse("change info.attrs", problem)
        values = bind(op, info.args, info.kwargs)
        for position, arg in enumerate(op.args):
            if arg.name in old and info.attrs[arg.name] is not old[arg.name]:
                values[position] = info.attrs[arg.name]
        args, info.kwargs = op.arrange(values)
        info.args = tuple(args)

    def _replace_result(self) -> None:
        info, problem = self._info, None
        if info.stage != "execute":
            problem = 'the kernel has not run yet. Stop at stage="execute"'
        elif info.op_def.writes:
            problem = "the op writes in place. Write into the tensor instead"
        elif any(each.follows_values for each in self._interceptors):
            problem = "a gradient, an audit or the tuner is following the old result"
        self._refuse("replace info.result", problem)
        note_result(info, info.result)

    def _refuse(self, edit: str, problem: str | None) -> None:
        if self._info.op_def.tags.external:
            problem = "PyTorch runs its ops as they were called"
        if problem is not None:
            raise DispatchValueError(f"cannot {edit} after {self._info.stage}: {problem}.")

    def _run_again(self, stages: _Stages) -> None:
        info = self._info
        info.attrs, info.casts = {}, []
        for stage in stages:
            stage(info, self._settings)
            info.stage = stage.__name__
            for after, cast in self._casts:
                if after == info.stage:
                    _add_cast(info, cast)


def _why_not_cast(info: FrontendOpRunInfo, operand: Operand, dtype: Number) -> str | None:
    if info.stage in ("predict", "execute"):
        return 'the dtype of the result is decided. Stop at stage="signature_cast" or earlier'
    if operand.input_rule.write or (info.op_def.view and operand is info.bound[0]):
        return "the op writes or views its memory, and a cast makes a copy"
    if operand.given.weak:
        return "a Python number takes its dtype from the tensors. Cast those instead"
    if operand.input_rule.reads == "index":
        return "it is an index"
    if dtype.category < operand.given.dtype.category:  # A gradient would pass through the cast.
        return f"{dtype} is of a lower kind than {operand.given.dtype}, which needs pn.astype"
    return None


def _add_cast(info: FrontendOpRunInfo, cast: Cast) -> None:
    operand = next(each for each in info.operands if each.name == cast.arg)
    if isinstance(cast.target, Number) and operand.spec.dtype is not cast.target:
        info.add_cast(operand, cast.stage, cast.target, cast.reason)


def _fixed(info: FrontendOpRunInfo) -> list[Any]:
    """Every object in the parts of a run-info that cannot be edited."""
    objects = [*_fixed_fields(info), *info.kwargs, *info.kwargs.values(), *info.casts]
    for operand in info.operands:
        objects += _operand_fields(operand)
    return objects


def _result(info: FrontendOpRunInfo) -> list[Any]:
    return [info.result, *info.result] if type(info.result) is list else [info.result]


def _is_same(first: Collection[Any], second: Collection[Any]) -> bool:
    """By identity, because ``==`` is an op for tensors, and cannot tell 1 from 1.0."""
    return len(first) == len(second) and all(map(operator.is_, first, second))
