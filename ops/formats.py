"""The names of the memory formats that a tensor can have."""

import enum

from ops.errors import DispatchValueError, shown, suggest


class Format(enum.StrEnum):
    """How a tensor's elements lie in its buffer. The values are MindSpore's strings."""

    DEFAULT = "DefaultFormat"


_BY_NAME = {name.lower(): each for each in Format for name in (each.name, each.value)}


def as_format(value: object) -> Format:
    """The format for an enum member or a name, in any letter case."""
    if isinstance(value, str) and value.lower() in _BY_NAME:
        return _BY_NAME[value.lower()]
    hint = suggest(value, [each.value for each in Format]) if isinstance(value, str) else ""
    raise DispatchValueError(f"{shown(value)} is not a format.{hint}")
