"""``einsum`` runs as a chain of matrix products, so that BLAS does the work."""

import functools
import itertools
import math
import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ops import work
from ops.args import In
from ops.casting import Array
from ops.errors import DispatchValueError, shown
from ops.infer import same_size
from ops.library import _direct
from ops.library._grad import Namespace, Tensor, conj
from ops.library._summation import accurate_sum
from ops.library.products import CONTRACTION
from ops.registry import builtin
from ops.spec import Size, TensorSpec, spec_of

Labels = tuple[str, ...]  # A letter, or ".1", ".2" and so on for the ellipsis, from its end.
_CANDIDATES = 24  # The search for the next pair looks at this many operands at most.
_TERM = re.compile(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*")


def _split_equation(equation: str, count: int) -> tuple[list[str], str | None]:
    """The term of each operand, and the result's term if the equation gives one."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, [*terms, right])):
        raise DispatchValueError(
            f"equation {shown(equation)} is not of the form 'ab,...bc->...ac'."
        )
    if len(terms) != count:
        raise DispatchValueError(
            f"equation has {len(terms)} terms, but there are {count} operands."
        )
    return terms, right if arrow else None


def _expand_ellipsis(term: str, width: int) -> Labels:
    """The labels of a term whose ellipsis, if it has one, stands for ``width`` axes."""
    before, dots, after = term.partition("...")
    ellipsis = [f".{i}" for i in range(width, 0, -1)] if dots else []
    return (*before, *ellipsis, *after)


@functools.lru_cache(maxsize=256)
def parse_equation(equation: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    """A label for each axis of each operand, and of the result."""
    terms, result = _split_equation(equation, len(ranks))
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    for i, (term, width) in enumerate(zip(terms, widths, strict=True)):
        if width < 0 or (width and "..." not in term):
            raise DispatchValueError(
                f"operands[{i}] has rank {ranks[i]}, which {shown(term)} does not fit."
            )
    letters = "".join(terms).replace(".", "")
    if result is None:
        result = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    for each in result.replace(".", ""):
        if each not in letters or result.count(each) > 1:
            raise DispatchValueError(
                f"in equation, the result's {each!r} is repeated, or in no term."
            )
    return list(map(_expand_ellipsis, terms, widths)), _expand_ellipsis(result, max(widths))


def _label_sizes(inputs: list[Labels], shapes: Sequence[Sequence[Size]]) -> dict[str, Size]:
    """The size of each label. Between operands, a size of 1 broadcasts."""
    found: dict[str, list[Size]] = {}
    for i, (labels, shape) in enumerate(zip(inputs, shapes, strict=True)):
        for label in dict.fromkeys(labels):
            own = [size for each, size in zip(labels, shape, strict=True) if each == label]
            found.setdefault(label, []).append(
                same_size(f"the sizes of {label!r} in operands[{i}]", *own)
            )
    common: dict[str, Size] = {}
    for label, sizes in found.items():
        name = label if label.isalpha() else "..."
        not_one = [n for n in sizes if n != 1]
        common[label] = same_size(f"the sizes of {name!r} in operands", *not_one) if not_one else 1
    return common


def _infer_einsum(equation: str, operands: Sequence[TensorSpec]) -> TensorSpec:
    _split_equation(equation, len(operands))
    shapes = [each.shape for each in operands if each.shape is not None]
    if len(shapes) < len(operands):
        return spec_of(None, operands[0].dtype)
    inputs, result = parse_equation(equation, tuple(map(len, shapes)))
    sizes = _label_sizes(inputs, shapes)
    return operands[0].with_shape([sizes[label] for label in result])


def _reduction(labels: Labels, wanted: Sequence[str]) -> Callable[[Array], Array]:
    """A function that takes diagonals, sums the axes not ``wanted``, and orders the rest."""
    axes, diagonals = list(labels), []
    for label in dict.fromkeys(labels):
        while axes.count(label) > 1:
            first = axes.index(label)
            second = axes.index(label, first + 1)
            diagonals.append((first, second))
            del axes[second], axes[first]
            axes.append(label)
    summed_axes = tuple(i for i, label in enumerate(axes) if label not in wanted)
    kept = [label for label in axes if label in wanted]
    order = [kept.index(label) for label in wanted]

    def reduce(x: Array) -> Array:
        for first, second in diagonals:
            x = x.diagonal(0, first, second)
        if summed_axes:
            x = np.asarray(accurate_sum(x, summed_axes, dtype=x.dtype))
        return x.transpose(order)

    return reduce


def _contraction(
    a: Labels, b: Labels, needed: set[str], sizes: dict[str, int]
) -> tuple[Callable[[Array, Array], Array], Labels]:
    """A batched matrix product that sums over the labels not ``needed``, and the labels left."""
    a_labels, b_labels = dict.fromkeys(a), dict.fromkeys(b)
    shared = [label for label in a_labels if label in b_labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows = [label for label in a_labels if label in needed and label not in shared]
    columns = [label for label in b_labels if label in needed and label not in shared]

    def merged(*groups: list[str]) -> list[int]:
        return [math.prod(sizes[label] for label in group) for group in groups]

    reduce_a, a_shape = _reduction(a, batch + rows + inner), merged(batch, rows, inner)
    reduce_b, b_shape = _reduction(b, batch + inner + columns), merged(batch, inner, columns)
    labels = (*batch, *rows, *columns)
    shape = [sizes[label] for label in labels]

    def contract(x: Array, y: Array) -> Array:
        return (reduce_a(x).reshape(a_shape) @ reduce_b(y).reshape(b_shape)).reshape(shape)

    return contract, labels


def _next_pair(
    terms: list[set[str]], result: Labels, sizes: dict[str, int]
) -> tuple[int, int, set[str]]:
    """Greedily, the operands whose product shrinks the data most, and the labels that it keeps."""
    uses = Counter(itertools.chain(result, *terms))

    def kept(i: int, j: int) -> set[str]:
        return {x for x in terms[i] | terms[j] if uses[x] > (x in terms[i]) + (x in terms[j])}

    def size(labels: set[str]) -> int:
        return math.prod(sizes[label] for label in labels)

    def growth(pair: tuple[int, int]) -> int:
        return size(kept(*pair)) - size(terms[pair[0]]) - size(terms[pair[1]])

    i, j = min(itertools.combinations(range(min(len(terms), _CANDIDATES)), 2), key=growth)
    return i, j, kept(i, j)


@_direct.cached
def _schedule(equation: str, *shapes: tuple[int, ...]) -> Callable[[Sequence[Array]], Array]:
    """The function that computes an equation for operands of these shapes."""
    inputs, result = parse_equation(equation, tuple(map(len, shapes)))
    sizes = {label: size or 0 for label, size in _label_sizes(inputs, shapes).items()}
    terms, kept_shapes, steps = [], [], []
    for shape, labels in zip(shapes, inputs, strict=True):  # An axis that broadcasts is dropped.
        kept = [i for i, label in enumerate(labels) if shape[i] == sizes[label]]
        terms.append(tuple(labels[i] for i in kept))
        kept_shapes.append([shape[i] for i in kept])
    while len(terms) > 1:
        i, j, needed = _next_pair(list(map(set, terms)), result, sizes)
        contract, terms[i] = _contraction(terms[i], terms[j], needed, sizes)
        steps.append((i, j, contract))
        del terms[j]
    finish = _reduction(terms[0], result)

    def compute(operands: Sequence[Array]) -> Array:
        pending: list[Array] = list(map(np.ndarray.reshape, operands, kept_shapes))
        for i, j, contract in steps:
            pending[i] = contract(pending[i], pending[j])
            del pending[j]
        return finish(pending[0])

    return compute


def _multiply_adds(
    inputs: Sequence[work.Sizes], output: work.Sizes, attributes: Mapping[str, Any]
) -> int:
    """The work of contracting the operands in pairs, in the kernel's order."""
    labels, result = parse_equation(attributes["equation"], tuple(map(len, inputs)))
    sizes = {label: size or 0 for label, size in _label_sizes(labels, inputs).items()}
    terms, total = list(map(set, labels)), 0
    while len(terms) > 1:
        i, j, kept = _next_pair(terms, result, sizes)
        total += math.prod(sizes[label] for label in terms[i] | terms[j])
        terms[i] = kept
        del terms[j]
    return total


def _grad_einsum(
    xp: Namespace, g: Tensor, equation: str, operands: Sequence[Tensor]
) -> list[Tensor]:
    """An operand's gradient is the einsum of g and the other operands."""
    inputs, result = parse_equation(equation, tuple(each.ndim for each in operands))
    sizes = _label_sizes(inputs, [each.shape for each in operands])
    letters = dict(zip(sizes, string.ascii_letters, strict=False))
    gradients = []
    for i, own in enumerate(inputs):
        others = [j for j in range(len(inputs)) if j != i]
        terms = [result, *(inputs[j] for j in others)]
        known = tuple(label for label in dict.fromkeys(own) if any(label in x for x in terms))
        *left, right = ["".join(letters[label] for label in term) for term in (*terms, known)]
        factors = [conj(xp, operands[j]) for j in others]
        product = xp.einsum(f"{','.join(left)}->{right}", g, *factors)
        gradients.append(_onto_labels(xp, product, known, own, operands[i].shape))
    return gradients


def _onto_labels(
    xp: Namespace, x: Tensor, labels: Labels, wanted: Labels, shape: tuple[int, ...]
) -> Tensor:
    """The reverse of ``_reduction``: a summed axis is repeated, and a diagonal is filled."""
    sizes = dict(zip(labels, x.shape, strict=True))
    x = xp.reshape(x, tuple(sizes.pop(label, 1) for label in wanted))
    for axis, label in enumerate(wanted):
        if (first := wanted.index(label)) != axis:
            square = tuple(size if i in (first, axis) else 1 for i, size in enumerate(shape))
            x = xp.where(xp.reshape(xp.eye(shape[axis], dtype=xp.bool), square), x, 0)
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, shape))


@builtin(
    CONTRACTION,
    infer=_infer_einsum,
    product=True,
    multiply_adds=_multiply_adds,
    grad={"operands": _grad_einsum},
)
def einsum(equation: str, *operands: In) -> Array:
    """Products summed over the letters that an equation such as "ij,jk->ik" drops."""
    result = _schedule(equation, *[each.shape for each in operands])(operands)
    return result.copy() if len(operands) == 1 else result
