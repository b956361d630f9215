"""``Tags``: what the library knows about one of its own ops, beyond the options of ``@op``."""

import functools
from collections.abc import Callable
from typing import Any

import attrs


@attrs.frozen(kw_only=True)
class Tags:
    """Facts that let the dispatcher skip a check or take a faster path. A user's op has none."""

    prevalidated: bool = False
    """Tests check the definition, so importing does not. Its ``infer`` accepts unknown sizes, its
    ``default_dtype`` ignores sizes, and its gradient rules give tensors that nobody else holds."""
    memory_safe: bool = False
    """The kernel writes and aliases only what the definition declares, and keeps no array. So its
    inputs need not be made read-only, and its outputs need not be checked for overlap."""
    numpy_kernel: bool = False
    """The kernel is a plain NumPy function that calls no op and returns ndarrays. It runs with
    floating-point errors ignored, and its exceptions are errors in the caller's arguments."""
    standard_name: bool = False
    """The op does what its name or alias means in the library, so code may choose it by name."""
    reproducible: bool = False
    """The result depends on the inputs alone, unless the op only draws random numbers, and the
    kernel makes no hidden cast. So a tool can run the kernel again in another precision."""

    product: bool = False
    """The gradient rules are matrix products too, and run in the dtype of the forward call."""
    same_when_widened: bool = False
    """The op does not widen 16-bit floats, but would give the same values if it did."""
    variant: Callable[..., Any] | None = None
    """``variant(*input_specs, **attributes)`` may give a faster kernel for those specs and
    attributes. That kernel takes no keyword-only arguments, and gives the same bits."""

    internal: bool = False
    """The op reads or copies a tensor on behalf of ``Tensor``. It has no plan and no run-info."""
    external: bool = False
    """Another framework defines the op and makes its casts, so the op never has a plan."""
    part_of: str | None = None
    """For an external op, the composite op that it is a piece of."""


@functools.cache
def builtin_tags(**more: Any) -> Tags:
    """The tags of a built-in op."""
    trust = ("prevalidated", "memory_safe", "numpy_kernel", "standard_name", "reproducible")
    facts: dict[str, Any] = dict.fromkeys(trust, True)
    return Tags(**facts, **more)
