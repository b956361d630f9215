"""Matching the weights of two runs by a sum of hashes, which survives transposing and fusing."""

import itertools
from collections.abc import Iterator

import numpy as np

from ops.blocks import block_keys
from ops.casting import Array, cast, upcast
from ops.dtype import Number
from pynative.precision.comparing.runs import Run, Weight
from pynative.precision.comparing.sketches import as_reals, without_masks
from pynative.precision.measures import CHUNK

_MODULUS = 2**32


def _chunks(values: Array) -> Iterator[Array]:
    flat = values.ravel("K")
    return (as_reals(upcast(flat[key])) for key in block_keys(flat.shape, CHUNK))


def digest_of(values: Array, rounded_to: Number | None = None) -> int:
    """Return the sum of the hashes of the elements' float32 bits. Zeros add nothing."""
    digest = 0
    for chunk in _chunks(values):
        chunk = chunk if rounded_to is None else cast(chunk, rounded_to)
        bits = upcast(chunk).astype(np.float32, copy=False).view(np.uint32)
        mixed = bits >> 15  # A 16-bit float's low bits are 0, and so would its square be.
        mixed ^= bits
        mixed *= mixed
        digest += int(np.add.reduce(mixed, dtype=np.uint32))
    return digest % _MODULUS


def holds_whole_numbers(values: Array, limit: int) -> bool:
    """Whether the elements are masks and whole numbers up to a limit."""
    first_few = as_reals(upcast(values.flat[:16]))  # Most weights fail at once.
    for part in itertools.chain([first_few], _chunks(values)):
        sizes = np.abs(without_masks(part)[0])
        if not ((sizes <= limit) & (sizes == np.round(sizes))).all():
            return False
    return True


def weights_of(run: Run) -> dict[int, Weight]:
    """Return a run's weights by the positions of their nodes."""
    return {position: x.weight for position, x in enumerate(run.nodes) if x.weight is not None}


def unmatched_weights(first: Run, second: Run) -> tuple[set[int], set[int]]:
    """Return the positions of each run's weights that have no exact counterpart in the other."""
    weights = weights_of(first), weights_of(second)
    keys = [{(x.size, x.digest) for x in each.values()} for each in weights]
    left = [
        {position: x for position, x in own.items() if (x.size, x.digest) not in others}
        for own, others in zip(weights, reversed(keys), strict=True)
    ]
    if _joined(list(left[0].values())) == _joined(list(left[1].values())):
        return set(), set()
    _drop_fused(left[0], left[1])
    _drop_fused(left[1], left[0])
    return set(left[0]), set(left[1])


def _joined(parts: list[Weight]) -> tuple[int, int]:
    return sum(each.size for each in parts), sum(each.digest for each in parts) % _MODULUS


def _drop_fused(wholes: dict[int, Weight], parts: dict[int, Weight]) -> None:
    """Drop each whole that joins parts of one rank which are used in turn, and those parts."""
    for rank in {each.rank for each in parts.values()}:
        positions = [position for position, each in parts.items() if each.rank == rank]
        sizes = [0, *itertools.accumulate(parts[each].size for each in positions)]
        digests = [0, *itertools.accumulate(parts[each].digest for each in positions)]
        stops = {size: stop for stop, size in enumerate(sizes)}
        spans = {
            (size, (digests[stop] - digests[start]) % _MODULUS): positions[start:stop]
            for size in {each.size for each in wholes.values()}
            for start in range(len(positions))
            if (stop := stops.get(sizes[start] + size)) is not None
        }
        for position, whole in list(wholes.items()):
            if (span := spans.get((whole.size, whole.digest))) is not None:
                del wholes[position]
                for each in span:
                    parts.pop(each, None)
