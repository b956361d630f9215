"""Turning what a traced function returns into a finished ``Run``."""

import hashlib
import math
import numbers
import zlib
from collections.abc import Iterator
from typing import Any

import attrs
import numpy as np

from ops.blocks import block_keys
from ops.casting import Array, upcast
from ops.device import CPU
from pynative.debug.tables import some_of
from pynative.debug.torch_objects import as_pynative
from pynative.host_arrays import is_array
from pynative.precision.comparing.dataflow import Source
from pynative.precision.comparing.report import result_named
from pynative.precision.comparing.runs import Result, Run, Site, Values, ancestors
from pynative.precision.comparing.shadows import least_precise
from pynative.precision.comparing.sketches import (
    MASK,
    NAN,
    as_reals,
    distance,
    folded,
    with_random_signs,
    without_masks,
)
from pynative.precision.comparing.tracer import Tracer
from pynative.precision.escapes import outputs_of
from pynative.precision.measures import CHUNK, are_same, is_exact, norm, values_of
from pynative.run_info import Location
from pynative.tensor import Tensor

_MOST_ELEMENTS = 2**23  # Of all results. Beyond this, their distances are estimated from sketches.
_SHORTEST_SKETCH = 2**10


def finish_run(tracer: Tracer, returned: Any, location: Location) -> Run:
    """Describe a run that has ended. ``location`` is the line that started it."""
    site = tracer.site_of("the result", "", location, False)
    outputs = outputs_of(returned)
    named = list(_named_values(tracer, outputs))
    limit = sketch_length([x.size for _, x in named], _MOST_ELEMENTS)
    results = [_result(tracer, name, value, site, limit) for name, value in named]
    if not any(each.real for each in results):
        results += _stand_ins(tracer, results, site)
    results += [Result(name, (), "", []) for name, each in outputs.items() if each is None]
    narrow = tracer.leaves.rounded_to
    dtype = least_precise([tracer.dtype, *(x.dtype for _, x in named if isinstance(x, Tensor))])
    parts = tracer.flow.nodes, results, dtype.name, list(tracer.gaps), tracer.first_roundings
    return Run(*parts, narrow.name if narrow else "", tracer.recipe).pruned()


def _stand_ins(tracer: Tracer, exact: list[Result], site: Site) -> list[Result]:
    """Return the last floating tensor and its last view. Every weight that matters must feed it."""
    tensors, nodes = tracer.last.tensors, tracer.flow.nodes
    results = [_result(tracer, "", each, site, _MOST_ELEMENTS) for each in tensors]
    wanted = [x for each in exact for x in each.nodes]
    wanted = wanted or [position for position, each in enumerate(nodes) if each.can_be_blamed]
    left_out = set(ancestors(nodes, wanted, True))
    left_out.difference_update(ancestors(nodes, (x for each in results for x in each.nodes), True))
    weights = [nodes[x] for x in sorted(left_out) if tracer.flow.sources[x] is Source.WEIGHT]
    if names := [each.weight.name for each in weights if each.weight and each.weight.name]:
        tracer.gaps[f"the last floating tensor does not depend on {some_of(names)}"] = None
    return [attrs.evolve(each, is_stand_in=True) for each in results]


def sketch_length(sizes: list[int], total: int) -> int:
    """Return the greatest power of two at which sketches of these sizes fit into ``total``."""
    length = total
    while length > _SHORTEST_SKETCH and sum(min(each, length) for each in sizes) > total:
        length //= 2
    return length


def _named_values(tracer: Tracer, outputs: dict[str, Any]) -> Iterator[tuple[str, Tensor | Array]]:
    """Yield each array. All Python floats count as one array, as do all ints and all strings."""
    gathered: dict[type, list[Any]] = {float: [], int: [], str: []}
    for name, leaf in outputs.items():
        leaf = as_pynative(leaf)
        if isinstance(leaf, Tensor) and leaf.device is CPU:
            yield name, leaf
        elif isinstance(leaf, np.ndarray | np.number) and not leaf.dtype.hasobject:
            array = upcast(np.asarray(leaf))
            read = _read_as(tracer, array)
            yield name, array if read is None else read
        elif is_array(leaf):
            tracer.gaps[f"{result_named(name)} is no dense tensor on the CPU"] = None
        elif isinstance(leaf, str | numbers.Real):
            is_whole = isinstance(leaf, numbers.Integral)
            gathered[str if isinstance(leaf, str) else int if is_whole else float].append(leaf)
    if floats := gathered[float]:
        yield from _python_floats(tracer, floats)
    for kind, name in ((int, "(Python ints)"), (str, "(text)")):
        if gathered[kind]:
            yield name, np.array(gathered[kind])


def _python_floats(tracer: Tracer, floats: list[float]) -> list[tuple[str, Tensor | Array]]:
    """They may come from one ``tolist()``, from an ``item()`` each, or from no tensor."""
    array = np.array(floats, np.float64)
    if (whole := _read_as(tracer, array)) is not None:
        return [("(Python floats)", whole)]
    parts: list[tuple[str, Tensor | Array]] = []
    for number in array:
        if (part := _read_as(tracer, np.asarray(number))) is None:
            return [("(Python floats)", array)]
        parts.append((f"(Python float {len(parts) + 1})", part))
    return parts


def _read_as(tracer: Tracer, array: Array) -> Tensor | None:
    """Find the tensor that ``numpy()``, ``tolist()`` or ``item()`` took these floats from."""
    for tensor in reversed(tracer.reads.latest) if array.dtype.kind in "fc" else ():
        is_alike = tensor.size == array.size and (
            array.ndim < 2 or np.squeeze(array).shape == np.squeeze(tensor._data).shape
        )
        if is_alike and are_same(values_of(tensor).ravel(), array.ravel()):
            return tensor
    return None


def _result(tracer: Tracer, name: str, value: Tensor | Array, site: Site, limit: int) -> Result:
    is_tensor = isinstance(value, Tensor)
    real = values_of(value) if isinstance(value, Tensor) else value
    was_written = isinstance(value, Tensor) and bool(tracer.flow.writers_of(value))
    nodes = tracer.writers_of(value, site) if isinstance(value, Tensor) else []
    if real.dtype.kind not in "fc":
        flip = tracer.flow.memory_of(value).flip if isinstance(value, Tensor) else ""
        data = real.astype(np.int64).tobytes() if is_exact(real) else repr(real.tolist()).encode()
        digest = hashlib.sha256(data).hexdigest()
        return Result(name, real.shape, digest, nodes, flip=flip or tracer.reads.flip)

    gap, shadow = "", real
    if isinstance(value, Tensor):
        if tracer.shadows.take_external_writes(value):
            gap = "NumPy has written into a result"
        shadow = values_of(tracer.shadows.of(value))
    weight = tracer.flow.nodes[nodes[0]].weight if nodes else None
    is_given = weight is None or weight.name or weight.digest in (tracer.leaves.arguments or ())
    if not is_tensor or not (was_written or is_given):
        gap = f"no op was seen to compute {result_named(name)}"
    (clean, kinds), (wide, wide_kinds) = (without_masks(as_reals(x)) for x in (real, shadow))
    sides = _values(clean, kinds, limit), _values(wide, wide_kinds, limit)
    digest = _digest_of_floats(as_reals(real))
    return Result(
        name,
        real.shape,
        digest,
        nodes,
        *sides,
        own_error=distance(clean, wide) if sides[0].pattern == sides[1].pattern else math.inf,
        has_nan=kinds is not None and bool((kinds == NAN).any()),
        has_mask=kinds is not None and bool(np.isfinite(as_reals(real)[kinds == MASK]).any()),
        gap=gap,
    )


def _digest_of_floats(x: Array) -> str:
    digest = hashlib.sha256()
    for key in block_keys(x.shape, CHUNK):
        digest.update(np.add(x[key], 0.0, dtype="<f8").tobytes())  # The sum makes -0.0 into 0.0.
    return digest.hexdigest()


def _values(clean: Array, kinds: Array | None, limit: int) -> Values:
    pattern = 0 if kinds is None else zlib.crc32(kinds.tobytes())
    return Values(folded(with_random_signs(clean), limit), norm(clean), pattern)
