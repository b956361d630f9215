"""``Tracer``: the interceptor that follows a run in float64, and builds its nodes."""

import functools
import linecache
import math
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import attrs
import numpy as np

from ops.casting import Array, without_fp_warnings
from ops.device import CPU
from ops.dtype import Number, float32, float64, real_part
from ops.op_def import AnyOp
from ops.tags import Role
from pynative.backend.writeback import updates_after_write
from pynative.call_site import caller, debugger_depth
from pynative.context import Call, Proceed, current_settings, untraced_with
from pynative.events import Event, TrackingLost
from pynative.host_arrays import distinct_elements
from pynative.precision.adapters import RerunError, only_moves_data, reads_numbers, written_tensors
from pynative.precision.auditor import Tracking
from pynative.precision.comparing.dataflow import Dataflow, LastTensor, Memory, Source
from pynative.precision.comparing.leaves import Leaves
from pynative.precision.comparing.reads import Reads
from pynative.precision.comparing.runs import Node, Rows, Run, Site
from pynative.precision.comparing.shadows import Shadows, is_floating, least_precise
from pynative.precision.comparing.sketches import (
    as_reals,
    distance,
    has_no_mask,
    sketch_rows,
    without_masks,
)
from pynative.precision.measures import norm, ratio, values_of
from pynative.run_info import FrontendOpRunInfo, Location, Operand
from pynative.settings import Settings
from pynative.storage import import_of, same_storage
from pynative.tensor import COPY, READ, ReadKind, Tensor, wrap

_CONVOLUTIONS = ("aten.convolution", "conv1d", "conv2d", "conv_transpose2d")
_SCATTERS = ("aten.index_put_", "aten.index_copy_", "aten.scatter_", "aten.masked_scatter_")

T = TypeVar("T")
Targets = dict[Operand, Tensor]
"""For each operand that a call writes, what the float64 run writes in its place."""


@functools.lru_cache(maxsize=256)
def _without_autocast(settings: Settings) -> Settings:
    return attrs.evolve(settings, autocast=None)


class _InKernel(threading.local):
    is_set = False


class Tracer(Tracking):
    """Follows the calls of one run. ``Leaves`` explains the parameters."""

    def __init__(self, arguments: set[int] | None = None, other: Run | None = None) -> None:
        self.flow, self.shadows = Dataflow(), Shadows()
        self.leaves = Leaves(self.shadows, arguments, other)
        self.reads = Reads(self.flow, self.shadows, self.leaves)
        self.dtype: Number = float64
        """The narrowest float that an op has computed activations in."""
        self.gaps: dict[str, None] = {}
        self.first_roundings: dict[str, str] = {}
        self.recipe = ""
        self.last = LastTensor()
        self._image_shapes: set[tuple[int, ...]] = set()
        """What follows the batch and the channels in the shapes of convolutions' images."""
        self._sites: dict[object, Site] = {}
        self._is_over = False
        self._in_kernel, self._lock = _InKernel(), threading.RLock()
        self._debugger_depth = debugger_depth()

    def untraced(self, function: Callable[..., T], *args: Any) -> T:
        """Do the tracer's own work unseen, with no NumPy warnings and no autocast."""
        with self._lock:
            settings = _without_autocast(current_settings())
            return without_fp_warnings(lambda: untraced_with(settings, function, *args))

    def close(self) -> None:
        """Stop following calls, and free the shadows."""
        self._is_over, self.last = True, LastTensor()
        self.reads.latest.clear()
        self.shadows.storages.clear()
        self.flow.clear()

    def intercepts(self, op: AnyOp) -> bool:
        return op.tags.role is not Role.REARRANGEMENT  # Such a view is sketched when it is used.

    def event(self, event: Event) -> None:
        if isinstance(event, TrackingLost) and not self._in_kernel.is_set:
            self.gaps[f"{event.reason}, at {caller()}"] = None

    def call(self, call: Call, proceed: Proceed) -> Any:
        if self._is_over or self._in_kernel.is_set or debugger_depth() > self._debugger_depth:
            return proceed(call)
        if call.op is READ:
            if call.values[0].device is CPU:
                self.untraced(self.reads.note, *call.values[:2], caller(), self.dtype)
            return proceed(call)
        if call.op is COPY:
            result = proceed(call)
            self.untraced(self._note_copy, call.values[0], result)
            return result
        info = call.info
        if info.device is not CPU or any(x.given.device is not CPU for x in info.operands):
            self.gaps[f"{_call(info)} does not run on the CPU"] = None
            return proceed(call)
        before = self.untraced(self._before_write, info) if info.op_def.writes else None
        try:
            self._in_kernel.is_set = True  # A user's kernel is repeated as a whole.
            result = proceed(call)
        finally:
            self._in_kernel.is_set = False
        self.untraced(self._after_call, info, before)
        return result

    def site_of(self, op_name: str, scope: str, location: Location, is_backward: bool) -> Site:
        """Return the one ``Site`` for all calls of an op on a line."""
        key = op_name, scope, location, is_backward
        if key not in self._sites:
            source = linecache.getline(*location).strip()
            self._sites[key] = Site(op_name, scope, *location, source, is_backward)
        return self._sites[key]

    def writers_of(self, tensor: Tensor, site: Site) -> list[int]:
        """Return the nodes that a tensor has its values from. A tensor from outside gets a node."""
        memory = self.flow.memory_of(tensor)
        positions = [each.node for each in memory.writes_into(tensor)]
        # However a script has made or loaded a Parameter, it counts as given, until it is trained.
        is_new_weight = tensor._storage is not None and not memory.is_leaf
        if is_new_weight and Source.GRADIENT not in self.flow.sources_of(positions):
            positions = []
        return positions if positions or not tensor.size else [self._add_leaf(tensor, memory, site)]

    def _add_leaf(self, tensor: Tensor, memory: Memory, site: Site) -> int:
        node, source = Node(site), Source.DATA
        if memory.is_uninitialized:
            node.gap = f"{site.op_name} at {site.location} takes a tensor that no op has filled"
        elif is_floating(tensor):
            node.weight, source = self.leaves.describe(tensor)
        else:
            node.integer_parents = self.reads.take_integers(len(self.flow.nodes))
        if node.weight is not None and tensor._storage is None and not node.weight.name:
            is_imported = memory.is_imported or import_of(tensor._data) is not None
            if self.reads.export and not self.leaves.is_argument(tensor):
                export, is_sure = self.reads.export, is_imported
            else:
                export, is_sure = self.reads.exact_export if is_imported else "", False
            node.weight = node.weight._replace(export=export, is_surely_computed=is_sure)
        return self.flow.add_leaf(node, source, tensor)

    def _new_node(self, info: FrontendOpRunInfo) -> int:
        """Add a call's node, with its inputs as they are before the call writes any."""
        site = self.site_of(info.op_name, info.scope, info.location, info.op_grad_info is not None)
        node = Node(site)
        if info.op_name in _CONVOLUTIONS:
            self._image_shapes |= {x.shape[2:] for x in (info.operands[0].value, *info.outputs)}
        for tensor in _tensors_read(info):
            if self.flow.memory_of(tensor).is_uninitialized and _scatters_into(info, tensor):
                continue
            if not is_floating(tensor):
                node.integer_parents += self.writers_of(tensor, site)
                node.flip = node.flip or self.flow.memory_of(tensor).flip
                continue
            node.parents += self.writers_of(tensor, site)
            if self.reads.latest and self.shadows.take_external_writes(tensor):
                node.gap = f"{_call(info)} takes a tensor that NumPy has written"
            self._sketch_view(tensor)
        parents = node.parents + node.integer_parents
        sources = self.flow.sources_of(parents) if parents else Source.DATA
        if info.op_def.tags.role is Role.DRAW and self.leaves.arguments is None:
            sources |= Source.INPUT
        return self.flow.add(node, sources | Source.GRADIENT if site.is_backward else sources)

    def _before_write(self, info: FrontendOpRunInfo) -> tuple[int, Targets]:
        position, written = self._new_node(info), [x for x in info.operands if x.input_rule.write]
        if updates_after_write([each.value for each in written]):
            self.gaps[f"{_call(info)} writes a view of a tiled tensor"] = None
        return position, {each: self.shadows.before_write(each.value) for each in written}

    def _written_part(self, info: FrontendOpRunInfo, node: Node, targets: Targets) -> Any:
        """For ``x[index] = y``, return the view that is written, and that view of the shadow."""
        ((operand, shadow),) = targets.items()
        part = operand.value[info.values[1]]
        if same_storage(part._data, operand.value._data):
            return part, shadow[info.values[1]]
        parents = node.parents if is_floating(part) else node.integer_parents
        parents += self.flow.writers_of(operand.value)  # The other elements stay as they were.
        return operand.value, shadow

    def _after_call(self, info: FrontendOpRunInfo, before: tuple[int, Targets] | None) -> None:
        op, outputs = info.op_def, info.outputs
        if op.tags.role is Role.UNINITIALIZED and op.tags.external:
            for each in outputs:
                self.flow.memory_of(each).is_uninitialized = True
        elif before is None and _gives_views(info):
            self._note_views(info)
        elif before is None and not outputs:  # Such as `item`.
            for tensor in _tensors_read(info):
                self.reads.note(tensor, ReadKind.PYTHON, info.location, self.dtype)
        else:
            self._note_results(info, *(before or (self._new_node(info), {})))

    def _note_views(self, info: FrontendOpRunInfo) -> None:
        viewed = info.operands[0].value
        if info.op_def.tags.role is Role.IMPORT:
            self.flow.memory_of(viewed).is_imported = True
        for position, view in enumerate(info.outputs):
            if view.dtype is not viewed.dtype and not self.shadows.is_as_real(viewed):
                if is_floating(view) and real_part(view.dtype) is real_part(viewed.dtype):
                    self.shadows.store(view, self.shadows.rerun(info, {})[position])
                else:
                    self.gaps[f"{_call(info)} takes a tensor's bits as another dtype"] = None
            if is_floating(view) and view.size:
                self._sketch_view(view)
                self.last.note_view(view)

    def _note_results(self, info: FrontendOpRunInfo, position: int, targets: Targets) -> None:
        node, written = self.flow.nodes[position], [each.value for each in targets]
        made = [each for each in info.outputs if not any(each is x for x in written)]
        results = made + written
        if self.flow.sources[position].is_activation:
            is_copy = info.op_def.tags.role is Role.CAST or info.op_name == "aten.clone"
            is_first = not any(self.flow.nodes[each].can_be_blamed for each in node.parents)
            node.can_be_blamed = any(map(is_floating, results)) and not (is_copy and is_first)
            node.rounded, node.flip = self.reads.rounded, node.flip or self.reads.flip
            inputs = [each.spec for each in info.operands if not each.spec.weak]
            self.dtype = least_precise({self.dtype, *(each.dtype for each in inputs + results)})

        if info.casts and not self.recipe:
            self.recipe = next(map(str, info.quantizations.values()), "")
        shadows = self._repeat(info, node, targets, results)
        if info.op_def.tags.role is Role.OVERWRITE and info.op_def.indexes:
            part, shadow = self._written_part(info, node, targets)
            results, shadows = [part], {id(part): shadow} if shadows else {}
        for tensor in reversed(results):  # The first output is then the last tensor.
            shadow, memory = shadows.get(id(tensor)), self.flow.note_write(position, tensor)
            if is_floating(tensor):
                self._note_floats(info, position, tensor, shadow)
            elif shadow is not None and (values_of(shadow) != values_of(tensor)).any():
                memory.flip = node.flip or _call(info)
            else:  # A draw from rounded probabilities cannot be repeated.
                is_drawn = info.op_def.random and node.parents
                memory.flip = node.flip or (_call(info) if is_drawn else memory.flip)

    def _repeat(
        self, info: FrontendOpRunInfo, node: Node, targets: Targets, results: list[Tensor]
    ) -> dict[int, Tensor]:
        """Return each result's float64 values by its ``id``, unless those are its real values."""
        op, floats = info.op_def, list(filter(is_floating, results))
        may_round = floats and not only_moves_data(info)
        if not may_round and all(map(self.shadows.is_as_real, _tensors_read(info))):
            return {}
        if op.random and op.tags.reproducible:  # It only draws.
            if floats and op.tags.role is Role.DRAW and floats[0]._storage is None:
                self.shadows.drop(floats[0])
                node.weight, _ = self.leaves.describe(floats[0])
            return {}
        try:
            if op.random or op.tags.has_effects:
                raise RerunError
            outputs = self.shadows.rerun(info, targets)
        except RerunError:
            dtype = least_precise([self.dtype, *(each.dtype for each in floats)])
            node.rounded = dtype.name, f"{_call(info)} cannot be repeated in float64"
            return {}
        if not op.tags.reproducible and node.rounded is None:
            node.rounded = float32.name, f"{_call(info)} may round inside its own kernel"
        made = dict(zip(map(id, info.outputs), outputs, strict=True))
        return made | {id(each.value): shadow for each, shadow in targets.items()}

    def _note_floats(
        self, info: FrontendOpRunInfo, position: int, tensor: Tensor, shadow: Tensor | None
    ) -> None:
        node, real = self.flow.nodes[position], as_reals(values_of(tensor))
        wide, error, has_masks = _compared(real, real if shadow is None else values_of(shadow))
        sources, dtype_name = self.flow.sources[position], real_part(tensor.dtype).name
        if error and sources is not Source.WEIGHT and dtype_name not in self.first_roundings:
            self.first_roundings[dtype_name] = _call(info)
        if error and sources is Source.DATA and _merges_whole_numbers(real, wide):
            shadow, error = None, 0.0
        is_written = any(same_storage(tensor._data, each._data) for each in written_tensors(info))
        if is_written:
            self.shadows.after_write(tensor, has_rerun=shadow is not None)
        if shadow is None or not (error or has_masks):
            self.shadows.drop(tensor)
        elif not is_written:
            is_unshared = info.op_def.tags.external and info.op_def.tags.reproducible
            self.shadows.store(tensor, shadow, is_unshared and not info.op_def.view)
        if not tensor.size:
            return
        node.own_error = error
        if node.can_be_blamed:
            self._sketch_view(tensor, wide)
        is_part = info.op_def.indexes and is_written
        self.last.note(info.operands[0].value if is_part else tensor, sources)

    def _sketch_view(self, view: Tensor, values: Array | None = None) -> None:
        """Add a sketch to the node that made an activation, unless it has one of these rows."""
        memory = self.flow.memory_of(view)
        writes = memory.writes_into(view) if values is None else memory.writes[-1:]
        if len(writes) != 1 or not (node := self.flow.nodes[writes[0].node]).can_be_blamed:
            return
        data = view._data
        data = (distinct_elements(data) if 0 in data.strides else data).squeeze()
        start = 0 if data.size == writes[0].size else data.ctypes.data  # Asking for it is slow.
        key = (start, data.size, data.shape[-1:], data.strides[-1:])
        if key in memory.sketched or not data.size:
            return
        memory.sketched.add(key)
        if values is None:
            shadow = self.shadows.of(view if view.spec.layout else wrap(data))
            values, _ = without_masks(as_reals(values_of(shadow)))
        sketch = sketch_rows(values)
        if len(sketch) or not data.ndim:
            width = data.shape[-1] if data.ndim else 1
            node.rows.append(Rows(sketch, width, data.size, writes[0].size))
        is_image = values.ndim > 2 and values.shape[2:] in self._image_shapes
        if is_image and values.shape[1] > 1:  # The other run may have its channels last.
            pixels = sketch_rows(np.moveaxis(values, 1, -1))
            node.rows.append(Rows(pixels, -values.shape[1], data.size, writes[0].size))

    def _note_copy(self, data: Any, copy: Tensor) -> None:
        """Follow ``Tensor(data)``, which is no op."""
        if copy.device is not CPU or copy._data is getattr(data, "_data", None):
            return
        node = Node(self.site_of("Tensor", current_settings().scope, caller(), False))
        if isinstance(data, Tensor) and data.device is CPU:
            parents = self.flow.writers_of(data)
            if parents and not same_storage(data._data, copy._data):
                (node.parents if is_floating(data) else node.integer_parents).extend(parents)
                position = self.flow.add(node, self.flow.sources_of(parents))
                self.flow.note_write(position, copy).flip = self.flow.memory_of(data).flip
                if is_floating(copy):
                    self.shadows.store(copy, self.shadows.of(data))
        elif isinstance(data, float | int) and is_floating(copy):  # The number is not yet rounded.
            self.flow.note_write(self.flow.add(node, Source.NOTHING), copy)
            self.shadows.store(copy, wrap(np.asarray(data, np.float64)))
        else:
            self.flow.memory_of(copy).is_imported = True


def _call(info: FrontendOpRunInfo) -> str:
    return f"{info.op_name} at {info.location}"


def _compared(real: Array, shadow: Array) -> tuple[Array, float, bool]:
    """Return a shadow without its masks, the real values' error, and whether there were masks."""
    shadow = as_reals(shadow)
    size = norm(shadow)
    if has_no_mask(shadow, size):
        error = ratio(distance(real, shadow), size) if real is not shadow else 0.0
        return shadow, math.inf if math.isnan(error) else error, False
    (real, kinds), (shadow, shadow_kinds) = without_masks(real), without_masks(shadow)
    is_alike = np.array_equal(kinds, shadow_kinds)  # type: ignore[arg-type]
    return shadow, ratio(distance(real, shadow), norm(shadow)) if is_alike else math.inf, True


def _tensors_read(info: FrontendOpRunInfo) -> list[Tensor]:
    """Return the tensors whose values a call reads. A list of numbers is no tensor yet."""
    overwrites = info.op_def.tags.role is Role.OVERWRITE
    return [
        each.value
        for each in (info.operands[1:] if reads_numbers(info) else info.operands)
        if isinstance(each.value, Tensor) and each.input_rule.reads != "shape"
        if not (overwrites and each.input_rule.write)
    ]


def _merges_whole_numbers(real: Array, shadow: Array) -> bool:
    """Positions that rounding has made equal are a bug, so the float64 run must keep them so."""
    are_whole = bool((shadow == np.round(shadow)).all())
    return are_whole and len(np.unique(real)) < len(np.unique(shadow))


def _scatters_into(info: FrontendOpRunInfo, tensor: Tensor) -> bool:
    return info.op_name in _SCATTERS and tensor is info.operands[0].value


def _gives_views(info: FrontendOpRunInfo) -> bool:
    first = info.operands[0].value if info.op_def.view and info.operands else None
    if not isinstance(first, Tensor) or reads_numbers(info):
        return False
    return all(same_storage(each._data, first._data) for each in info.outputs)
