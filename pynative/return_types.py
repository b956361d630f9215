"""The classes of the objects that pynative's functions and tools return.

Pickles name these classes by this module, so each is free to move to another file. The named
results of ops, such as ``TopK``, are in ``ops.return_types``.
"""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import attrs

from ops.public import set_public_module
from ops.recipes import Quantization
from pynative.api.inspection import FloatInfo, IntInfo, NamespaceInfo
from pynative.run_info import Cast, Location, OpGradInfo
from pynative.settings import AutocastPolicy

Class = TypeVar("Class", bound=type)

set_public_module(__name__, [Cast, Location, OpGradInfo, Quantization])
set_public_module(__name__, [FloatInfo, IntInfo, NamespaceInfo])

# The tools are imported on first use, to keep `import pynative` quick.
_MODULES_OF_TOOLS_CLASSES = {
    "CastRow": "pynative.debug.cast_summary",
    "CastSummary": "pynative.debug.cast_summary",
    "Condition": "pynative.precision.findings",
    "Effect": "pynative.precision.findings",
    "Origin": "pynative.precision.findings",
    "Comparison": "pynative.debug.compare",
    "Difference": "pynative.debug.compare",
    "Divergence": "pynative.precision.comparing.report",
    "Finding": "pynative.precision.findings",
    "Gap": "pynative.precision.findings",
    "Handle": "pynative.torch.policies",
    "Headroom": "pynative.precision.ranges",
    "Kind": "pynative.precision.findings",
    "LayerShare": "pynative.precision.sensitivity.table",
    "Range": "pynative.precision.ranges",
    "Report": "pynative.precision.report",
    "RunComparison": "pynative.precision.comparing.report",
    "Scales": "pynative.precision.gradients",
    "Sensitivity": "pynative.precision.sensitivity.table",
}


def return_type(cls: Class) -> Class:
    """Make a tool's class name this module. The class also needs a row in the table above."""
    set_public_module(__name__, [cls])
    if attrs.has(cls) and "__setstate__" in vars(cls):
        cls.__setstate__ = _with_defaults(cls.__setstate__)  # type: ignore[attr-defined]
    return cls


def _with_defaults(set_state: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """A field that the release which made a pickle did not have gets its default."""

    def set_state_with_defaults(self: Any, state: Any) -> None:
        for field in attrs.fields(type(self)):
            if field.default is not attrs.NOTHING and not getattr(
                field.default, "takes_self", False
            ):
                is_made = isinstance(field.default, attrs.Factory)  # type: ignore[arg-type]
                value = field.default.factory() if is_made else field.default
                object.__setattr__(self, field.name, value)
        set_state(self, state)

    return set_state_with_defaults


def __getattr__(name: str) -> object:
    if name not in _MODULES_OF_TOOLS_CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES_OF_TOOLS_CLASSES[name]), name)


return_type(AutocastPolicy)
