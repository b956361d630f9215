"""``Tape.record`` for the usual call, spelled out in one function. That halves its cost."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ops.dtype import FLOAT8, Kind
from pynative.backend.cpu import HostArray
from pynative.call_site import users_frame
from pynative.grad.nodes import Node
from pynative.mode import current_mode
from pynative.plan import Plan
from pynative.plan.results import is_plain
from pynative.tensor import Tensor, new_object


def is_usual(plan: Plan) -> bool:
    """Whether a built-in makes one new floating tensor, from tensors and planned attributes."""
    recipe, op = plan.recipe, plan.op
    if not op.trusted or op.view or not plan.out_specs or not is_plain(plan):
        return False
    has_only_tensors = not recipe.readers and not recipe.attribute_positions
    dtype = plan.out_spec.dtype
    has_own_gradient = dtype.category >= Kind.FLOAT and dtype not in FLOAT8
    return has_only_tensors and bool(recipe.steps) and has_own_gradient


def quick_finish(plan: Plan) -> Callable[[Plan, Any, Sequence[Any]], Any]:
    """A ``finish`` for a single tape that has seen no write. Other cases go to the general one."""
    general, spec = plan.finish, plan.out_spec
    dtype, shape = spec.dtype.dtype, spec.shape
    steps = [(each, each.position, each.pick, each.constants) for each in plan.recipe.steps]

    def finish(plan: Plan, result: Any, values: Sequence[Any]) -> Any:
        mode = current_mode()
        tapes: Any = mode.tapes
        is_ready = type(result) is HostArray and result.dtype is dtype and result.shape == shape
        is_alone = type(tapes) is tuple and len(tapes) == 1  # Other threads see a list of tapes.
        if not is_ready or not is_alone or tapes[0].blocks:
            return general(plan, result, values)
        tape, edges, output = tapes[0], [], new_object(Tensor)
        output._data, output._spec, output._master = result, spec, None
        for step, position, pick, constants in steps:
            value = values[position]
            parent = tape.by_tensor.get(id(value))
            if parent is not None and parent.tensor() is value:
                edges.append((step, parent, pick((*values, output, *constants)) if pick else ()))
            elif value._master is not None:  # It may be a view of a weight.
                return general(plan, result, values)
        if not edges:
            return general(plan, result, values)
        frame = sys._getframe(1)
        if frame.f_globals is not tape.users_globals:
            frame = users_frame(frame)
            tape.users_globals = frame.f_globals
        node = tape.by_tensor[id(output)] = new_object(Node)
        node.spec, node.edges, node.tensor, node.writes = spec, edges, weakref.ref(output), 0
        node.place = mode.scope, frame.f_code.co_filename, frame.f_lineno
        tape.nodes.append(node)
        return output

    return finish
