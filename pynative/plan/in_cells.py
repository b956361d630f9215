"""The kernel for a device whose arrays are in cells. It keeps track of views, and does writes."""

import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ops.binding import bind
from ops.dtype import Kind
from ops.errors import DefinitionError, DispatchValueError, shown
from pynative.backend import BACKENDS
from pynative.backend.cells import Cell, flatten, map_nested, written_in
from pynative.mode import current_mode
from pynative.plan.computations import computation_for, with_part

if TYPE_CHECKING:
    from pynative.plan.plan import Plan


def kernel_in_cells(plan: "Plan") -> Callable[..., Any]:
    """A function with the op's signature, which takes cells and gives cells."""
    op, compute, describe = plan.op, computation_for(plan), BACKENDS[plan.device].describe
    is_view, gives_back = _is_view(plan), plan.gives_back_input
    is_getitem = op.trusted and op.name == "getitem"
    is_setitem = op.trusted and op.name == "setitem"

    def run(*args: Any, **kwargs: Any) -> Any:
        values = bind(op, args, kwargs)
        first = values[op.input_positions[0]] if op.inputs else None
        if (gives_back and not op.writes) or (is_setitem and _is_same_part(*values)):
            return first if gives_back else None
        targets = written_in(plan, values)
        read = _cells_read(plan, values, targets) if targets else set()
        reaches = [_reach_of_write(plan, each, read) for each in targets]
        for position in op.input_positions:
            values[position] = map_nested(_array_of, values[position])
        result, written = compute(values)

        updates = list(zip(targets, written, strict=True))
        for target, (parent, _), array in zip(targets, reaches, written, strict=True):
            if describe(array) != describe(target):
                raise DefinitionError(f"it writes a {describe(target)}, but gave {shown(array)}.")
            if parent is not None:
                updates.append((parent, with_part(plan, parent.array, target.key, array)))
        for cell, array in updates:
            cell.write(array)
        for _, missed in reaches:
            for each in missed:
                each.outdate()
        if gives_back:
            return first
        viewed = first if is_view else None
        key = values[1] if is_view and is_getitem else None
        return map_nested(lambda x: Cell(x, viewed, key) if describe(x) else x, result)

    return run


def _is_view(plan: "Plan") -> bool:
    """Whether on the CPU the result could share the first input's memory."""
    if not plan.op.view or plan.operands[0].kind != "tensor":
        return False
    first, specs = plan.operands[0], plan.out_specs
    if not specs:
        return True
    is_part = first.dtypes[0].category is Kind.COMPLEX and specs[0].dtype.category is Kind.FLOAT
    return plan.gives_view or is_part


def _array_of(value: Any) -> Any:
    return value.array if type(value) is Cell else value


def _is_same_part(target: Cell, key: tuple[Any, ...], value: Any) -> bool:
    """Whether ``value`` is ``target[key]`` itself, as at the end of ``x[key] += 1``."""
    is_child = type(value) is Cell and value.parent is not None and value.parent() is target
    return is_child and value.key == key


def _cells_read(plan: "Plan", values: list[Any], targets: list[Cell]) -> set[Cell]:
    """The cells that a built-in reads before it writes. A user's kernel may read at any time."""
    inputs = flatten([values[position] for position in plan.op.input_positions])
    cells = [each for each in inputs if type(each) is Cell]
    if plan.op.trusted:
        return set(cells).difference(targets)
    if any(cells.count(each) > 1 for each in targets):
        raise DispatchValueError(
            f"a tensor that it writes is passed twice, and on {plan.device} the kernel could not "
            "see its own write.\nPass a copy as one of the two."
        )
    return set()


def _reach_of_write(plan: "Plan", target: Cell, read: set[Cell]) -> tuple[Cell | None, set[Cell]]:
    """The parent that a write into ``x[key]`` goes through to, and the views that it outdates.

    Those are the call's own inputs, most often temporaries. No other view may be alive.
    """
    can_go_through = target.key is not None and not current_mode().tapes
    parent = target.parent() if can_go_through and target.parent else None
    missed = {x for x in read if x.parent and x.parent() is (parent or target)}
    known = {target, parent or target, *missed}
    if not known.issuperset(target.relatives):
        gc.collect()  # The other views may be garbage.
    if not known.issuperset(target.relatives):
        name = plan.op.args[plan.op.written_positions[0]].name
        raise DispatchValueError(
            f"{name} shares its memory with another tensor, and on {plan.device} a write cannot "
            "reach views.\nDelete the other tensor, copy one of the two, or write x = x + y."
        )
    return parent, missed
