"""Finds, in the bytecode of a running function, what it does with a value that it is reading.

An instruction uses the value if the instruction's stretch of source encloses the read, or encloses
a variable that is assigned on the same line as such a use.
"""

import dis
import functools
import re
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

from pynative.call_site import is_library

_AUDITS = ("pynative.precision.", "pynative.cli.")  # The packages that call the audited code.
_COMPARING = ("min", "max")
_VARIABLES = ("FAST", "NAME", "DEREF", "GLOBAL")


class _Instruction(NamedTuple):
    opname: str
    operands: tuple[Any, ...]
    """The instruction's argument, or the members of one that is a tuple."""
    symbol: str
    start: tuple[int, int]
    """The line and the column at which its stretch of source starts."""
    end: tuple[int, int]

    def encloses(self, other: "_Instruction") -> bool:
        return self.start <= other.start and other.end <= self.end

    def is_on_variable(self, verb: str) -> bool:
        return self.opname.startswith(tuple(f"{verb}_{each}" for each in _VARIABLES))


class Uses(NamedTuple):
    """What some code does with a value."""

    compared_with: tuple[Any, ...]
    """The constants and the names in the comparisons that the value is part of."""
    is_compared: bool
    calls: frozenset[str]
    """The names of the functions and methods that are applied to it, and of their arguments."""
    operators: frozenset[str]


def uses_from(reader: FrameType) -> Iterator[tuple[FrameType, Uses]]:
    """Yield the uses in the reading frame, and in each caller that the value may be returned to."""
    frame: FrameType | None = reader
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_AUDITS):
        if not is_library(frame):
            yield frame, _uses_of(frame.f_code, frame.f_lasti)
        frame = frame.f_back


def numbers_in(operands: tuple[Any, ...], frame: FrameType) -> Iterator[int | float]:
    """Yield the numbers among some constants, variables and attributes of those variables."""
    names = [each for each in operands if isinstance(each, str)]
    spaces = [frame.f_locals, frame.f_globals] if names else []
    objects = [space[name] for space in spaces for name in names if name in space]
    for each in objects:
        spaces.append(each if type(each) is dict else getattr(each, "__dict__", {}))
    values = [*operands, *(space[name] for space in spaces for name in names if name in space)]
    yield from (each for each in values if type(each) in (int, float))


def _instructions(code: CodeType) -> Iterator[tuple[int, _Instruction]]:
    """Yield each instruction with its offset, which is -1 inside a comprehension or a lambda."""
    placed = [x for x in dis.get_instructions(code) if x.positions and None not in x.positions]
    for each, following in zip(placed, placed[1:] + placed[-1:], strict=True):
        operands = each.argval if isinstance(each.argval, tuple) else (each.argval,)
        if len(parts := re.findall("(?:LOAD|STORE)_FAST", each.opname)) < 2:
            yield each.offset, _Instruction(each.opname, operands, each.argrepr, *_span(each))
            continue
        # From Python 3.13, one instruction may load or store two variables, and it has only the
        # first one's position. The second is in the expression that the next instruction is in.
        _, end = _span(following if parts[1] == "LOAD_FAST" else each)
        yield each.offset, _Instruction(parts[0], operands[:1], "", *_span(each))
        yield each.offset, _Instruction(parts[1], operands[1:], "", end, end)
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_name.startswith("<"):
            yield from ((-1, each) for _, each in _instructions(inner))


def _span(instruction: Any) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = instruction.positions
    return (line, column), (end_line, end_column)


@functools.lru_cache(maxsize=1024)
def _uses_of(code: CodeType, offset: int) -> Uses:
    """Return the uses of the value that the instruction at ``offset`` gives."""
    listed = list(_instructions(code))
    instructions = [each for _, each in listed]
    uses, variables = [each for at, each in listed if 0 <= at <= offset][-1:], set[str]()
    while stored := _variables_stored(instructions, uses) - variables:
        variables |= stored
        uses += [x for x in instructions if x.is_on_variable("LOAD") and stored & set(x.operands)]

    compared_with: list[Any] = []
    calls, operators, is_compared = set[str](), set[str](), False
    for outer in instructions:
        is_call = outer.opname in ("CALL", "CALL_KW")
        if not is_call and outer.opname not in ("COMPARE_OP", "BINARY_OP"):
            continue
        if not any(map(outer.encloses, uses)):
            continue
        loads = [x for x in instructions if x.opname.startswith("LOAD_") and outer.encloses(x)]
        operands = [x for each in loads for x in each.operands if isinstance(x, int | float | str)]
        others = [each for each in operands if each not in variables]
        if outer.opname == "COMPARE_OP" or (is_call and operands and operands[0] in _COMPARING):
            compared_with, is_compared = compared_with + others, True
        elif not is_call:
            operators.add(outer.symbol)
        elif operands[:1] != ["round"] or outer.operands == (1,):  # `round(x, 4)` gives a float.
            calls.update(_names_applied(outer, loads, uses))
    return Uses(tuple(compared_with), is_compared, frozenset(calls), frozenset(operators))


def _variables_stored(instructions: list[_Instruction], uses: list[_Instruction]) -> set[str]:
    lines = {each.start[0] for each in uses}
    stores = [x for x in instructions if x.is_on_variable("STORE") and x.start[0] in lines]
    return {each.operands[0] for each in stores}


def _names_applied(
    call: _Instruction, loads: list[_Instruction], uses: list[_Instruction]
) -> Iterator[str]:
    """Yield the name of a call's function. For ``astype``, yield the dtype's name too."""
    heads = [each for each in loads if each.start == call.start]
    function = max(heads, key=lambda each: each.end, default=None)
    if function is not None and call not in uses:
        yield str(function.operands[0])
        if function.operands[0] == "astype":
            yield from (str(each.operands[0]) for each in loads if each.start >= function.end)
