"""``record``: collect the run-infos of the calls in a block."""

from collections.abc import Sequence
from typing import Any, overload

import attrs

from pynative.mode import Layer
from pynative.reading import NESTING, is_array
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.scope_base import Scope
from pynative.scopes import observing
from pynative.tensor import Tensor


class Recording(Sequence[FrontendOpRunInfo]):
    """Finished run-infos, in order. Specs stand where the tensors were, so it holds no data."""

    def __init__(self) -> None:
        self._calls: list[FrontendOpRunInfo] = []
        self._open = True

    @overload
    def __getitem__(self, index: int) -> FrontendOpRunInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[FrontendOpRunInfo]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._calls[index]

    def __len__(self) -> int:
        return len(self._calls)

    def _take(self, info: FrontendOpRunInfo) -> None:
        if self._open:
            self._calls.append(without_data(info))

    def _close(self) -> None:
        self._open = False


class record(Scope[Recording]):
    """``with pn.record() as calls:`` collects the run-info of each call that finishes inside."""

    def _open(self) -> Layer:
        calls = Recording()
        return Layer(self, observing(calls._take, "execute"), calls._close, calls)


def without_data(info: FrontendOpRunInfo) -> FrontendOpRunInfo:
    """A copy of a run-info with a spec in place of each tensor and array."""
    copies = {
        each: Operand(each.name, each.mark, _light(each.value), each.given, each.spec)
        for each in info.operands
    }

    def rebound(each: Any) -> Any:
        if isinstance(each, tuple):
            return tuple(map(rebound, each))
        return copies[each] if isinstance(each, Operand) else each

    return attrs.evolve(
        info,
        args=tuple(map(_light, info.args)),
        kwargs={name: _light(value) for name, value in info.kwargs.items()},
        attrs={name: _light(value) for name, value in info.attrs.items()},
        operands=tuple(copies.values()),
        bound=rebound(info.bound),
        outputs=info.out_specs or (),
        result=None,
    )


def _light(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.spec
    if isinstance(value, NESTING):
        return tuple(map(_light, value)) if len(value) <= 64 else f"<{len(value)} items>"
    if is_array(value) and getattr(value, "ndim", None) != 0:
        return f"<{type(value).__name__} of shape {getattr(value, 'shape', None)}>"
    return value
