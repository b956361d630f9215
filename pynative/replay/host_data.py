"""Arrays and lists as tensors, as ``implicit_cast`` would read them, so that they have a key."""

from collections.abc import Callable, Sequence
from typing import Any

from ops.args import Arg
from ops.dtype import Kind, Number, float64, real_part
from ops.op_def import AnyOp
from ops.promotion import RuleSet
from pynative.host_arrays import PYTHON_KINDS, is_int, is_native_array, read_short_list, to_array
from pynative.storage import imported
from pynative.tensor import Tensor, wrap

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
    is_plain_operand = reads == "operand" and arg.input and not arg.input.write
    return _operand_reader(op, arg) if is_plain_operand else _read_operand


def _operand_reader(op: AnyOp, arg: Arg) -> Reader:
    """For an input that may also be given as a short list of numbers."""
    group = arg.input and arg.input.group
    pairs = zip(op.input_positions, op.input_rules, strict=True)
    positions_in_group = [position for position, rule in pairs if group and rule.group == group]

    def read_operand(value: Any, values: Sequence[Any], rules: RuleSet) -> Any:
        if type(value) is not list:
            return _read_operand(value)
        for position in positions_in_group:
            other = values[position]
            if other is not value and not _leaves_lists_alone(other, op.writes):
                return value
        array = read_short_list(value, None, rules)
        return value if array is None else wrap(array)

    return read_operand


def _leaves_lists_alone(value: Any, may_be_written: bool) -> bool:
    """Whether a list in this value's dtype group is surely read at its default dtype."""
    if not isinstance(value, Tensor):
        return value is None or type(value) in PYTHON_KINDS
    dtype = value._spec.dtype
    return real_part(dtype) is not float64 and not (may_be_written and dtype.category is Kind.INT)


def _read_operand(value: Any, *_: Any) -> Any:
    return wrap(imported(value)) if is_native_array(value) else value


def _read_sequence(value: Any, *_: Any) -> Any:
    return tuple(map(_read_operand, value)) if type(value) in (list, tuple) else value


def _read_index(index: Any, values: Sequence[Any], rules: RuleSet) -> Any:
    if type(index) is tuple:
        return tuple([_read_index_part(part, rules) for part in index])
    return _read_index_part(index, rules)


def _read_index_part(part: Any, rules: RuleSet) -> Any:
    if type(part) is list:
        array = read_short_list(part, None, rules)
        if array is None and part and set(map(type, part)) <= {int, bool}:
            array = to_array("key", part, None, rules)
        return part if array is None else wrap(array)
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
