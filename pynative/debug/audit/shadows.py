"""Shadows: a tensor as other runs would have it, and running an op on them."""

import weakref
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

from ops.casting import widened
from ops.dtype import HALVES, Number
from pynative.backend.reading import NESTING
from pynative.debug.audit.findings import Finding
from pynative.dispatch import run_op
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.tensor import Tensor


@attrs.define(eq=False)
class Fault:
    """Wrong elements in one result, followed until they are absorbed."""

    number: int
    findings: list[Finding]
    is_drift: bool = False
    """Whether it is error that built up, and so is judged as a whole and not by element."""


@attrs.define(eq=False)
class Shadow:
    """What the audit knows of one tensor."""

    actual: Tensor
    """Another Tensor on the same memory, so that the shadow does not keep the real one alive."""
    wide: Tensor | None = None
    """None while nothing in 16 bits has touched it."""
    faults: dict[Fault, Tensor | None] = attrs.Factory(dict)
    """None for a fault that reaches it, but whose values are no longer followed."""
    is_outside: bool = False
    """Whether its memory is older than the audit, so that a write to it outlives the function."""
    is_used: bool = False
    root: "Shadow | None" = None
    """For a view, the shadow of the tensor that owns the memory."""
    views: "weakref.WeakSet[Shadow]" = attrs.Factory(weakref.WeakSet)

    def adopt(self, view: "Shadow") -> None:
        """Take a result of a view op into this tensor's family, if it is a plain view indeed."""
        ours, theirs = self.actual, view.actual
        is_plain = ours.dtype is theirs.dtype and not (ours.spec.layout or theirs.spec.layout)
        if view is not self and is_plain and np.may_share_memory(ours._data, theirs._data):
            view.root = self.root or self
            view.root.views.add(view)


class Shadows:
    """The shadows of the tensors that are alive."""

    def __init__(self, on_death: Callable[[Shadow], None]) -> None:
        self._by_id: dict[int, tuple[Shadow, weakref.ref[Tensor]]] = {}
        self._on_death = on_death

    def get(self, value: object) -> Shadow | None:
        """A tensor's shadow, if it has one."""
        entry = self._by_id.get(id(value))
        return entry and entry[0]

    def add(self, tensor: Tensor, shadow: Shadow) -> Shadow:
        """Keep a shadow for as long as its tensor lives."""
        key = id(tensor)
        self._by_id[key] = (
            shadow,
            weakref.ref(tensor, lambda _: self._on_death(self._by_id.pop(key)[0])),
        )
        return shadow

    def clear(self) -> list[Shadow]:
        """Forget them all, and give them."""
        shadows = [shadow for shadow, _ in list(self._by_id.values())]
        self._by_id.clear()
        return shadows


def widen(tensor: Tensor, copy: bool = False) -> Tensor:
    """A tensor in float32 if it has 16 bits."""
    return Tensor(tensor, widened(tensor.dtype)) if copy or tensor.dtype in HALVES else tensor


def results_of(
    info: FrontendOpRunInfo, outputs: Any, given: Callable[[Operand], Any]
) -> list[Tensor]:
    """The tensors that a call made or wrote, each once."""
    made = outputs if isinstance(outputs, list | tuple) else [outputs]
    written = [given(each) for each in info.operands if each.input_rule.write]
    return list({id(each): each for each in (*made, *written) if isinstance(each, Tensor)}.values())


def rerun(info: FrontendOpRunInfo, tensor_for: Callable[[Operand], Tensor]) -> list[Tensor] | None:
    """The call's results from other tensors, with nothing in 16 bits. None if it fails on them."""
    op = info.op_def
    values = {
        each: tensor_for(each) if isinstance(each.value, Tensor) else each.value
        for each in info.operands
    }
    first = op.args[0].input if info.args else None
    if first and first.reads == "data" and isinstance(info.args[0], NESTING):
        values[info.operands[0]] = info.args[0]  # It was rounded as it was read.
    attributes = {
        name: widened(value) if name == "dtype" and isinstance(value, Number) else value
        for name, value in info.attrs.items()
    }
    args, kwargs = info.call_with(values.__getitem__, attributes)
    try:
        return results_of(info, run_op(op, *args, **kwargs), values.__getitem__)
    except Exception:  # Other values may be out of bounds or singular, or an op may need 16 bits.
        return None
