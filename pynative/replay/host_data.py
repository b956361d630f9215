"""Arrays and lists as tensors, as ``implicit_cast`` would read them, so that they have a key."""

from collections.abc import Callable, Sequence
from typing import Any

from ops.args import Arg
from ops.dtype import Number
from ops.op_def import AnyOp
from ops.promotion import RuleSet
from pynative.host_arrays import is_int, is_native_array, to_array
from pynative.storage import imported
from pynative.tensor import wrap

Reader = Callable[[Any, Sequence[Any], RuleSet], Any]
"""From an input's value, with all of the call's values. What it cannot read stays as it is."""


def readers(op: AnyOp) -> list[tuple[int, Reader]]:
    """A reader, with its position, for each input."""
    return [(position, _reader(op, op.args[position])) for position in op.input_positions]


def _reader(op: AnyOp, arg: Arg) -> Reader:
    reads = arg.input.reads if arg.input else None
    if reads == "index":
        return _read_index
    if arg.many:
        return _read_sequence
    if (
        reads == "data"
        and op.tags.standard_name
        and {"dtype", "copy"} <= op.keyword_positions.keys()
    ):
        return _data_reader(arg.name, op.keyword_positions["dtype"], op.keyword_positions["copy"])
    return _read_operand


def _read_operand(value: Any, *_: Any) -> Any:
    return wrap(imported(value)) if is_native_array(value) else value


def _read_sequence(value: Any, *_: Any) -> Any:
    return tuple(map(_read_operand, value)) if type(value) in (list, tuple) else value


def _read_index(index: Any, *_: Any) -> Any:
    return tuple(map(_read_index_part, index)) if type(index) is tuple else _read_index_part(index)


def _read_index_part(part: Any) -> Any:
    return int(part) if is_int(part) else _read_operand(part)


def _data_reader(name: str, dtype_position: int, copy_position: int) -> Reader:
    """For ``asarray``. A list is read straight to the call's dtype, and has no memory to share."""

    def read_data(data: Any, values: Sequence[Any], rules: RuleSet) -> Any:
        if type(data) is not list and type(data) is not tuple:
            return _read_operand(data)
        dtype, copy = values[dtype_position], values[copy_position]
        is_checked = dtype is None or (isinstance(dtype, Number) and dtype.nbits)
        if is_checked and (copy is None or copy is True):
            return wrap(to_array(name, data, dtype, rules))
        return data

    return read_data
