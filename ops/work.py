"""Counts the multiply-adds of a call, for ``Tags.multiply_adds``. PyTorch's ops use these too."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Sizes = tuple[int, ...]
MultiplyAdds = Callable[[Sequence[Sizes], Sizes, Mapping[str, Any]], int]
"""It takes the shapes of a call's inputs, the shape of its first output, and its attributes."""


def of_matmul(inputs: Sequence[Sizes], output: Sizes, attributes: Mapping[str, Any]) -> int:
    """Each element of the output is a sum over the last axis of the first input."""
    return math.prod(output) * inputs[0][-1]


def of_convolution(inputs: Sequence[Sizes], output: Sizes, attributes: Mapping[str, Any]) -> int:
    """Each element of the output is a sum over one filter of the second input."""
    return math.prod(output) * math.prod(inputs[1][1:])


def of_transposed_convolution(
    inputs: Sequence[Sizes], output: Sizes, attributes: Mapping[str, Any]
) -> int:
    """Each element of the first input is multiplied by one filter of the second input."""
    return of_convolution(inputs, inputs[0], attributes)


def of_weight_gradient(
    inputs: Sequence[Sizes], output: Sizes, attributes: Mapping[str, Any]
) -> int:
    """Each element of the first input is multiplied into one filter of the output."""
    return math.prod(inputs[0]) * math.prod(output[1:])


def of_attention(inputs: Sequence[Sizes], output: Sizes, attributes: Mapping[str, Any]) -> int:
    """Each pair of a query and a key is used in two products. A mask saves nothing."""
    _, key, value = inputs[:3]
    return math.prod(output[:-1]) * key[-2] * (key[-1] + value[-1])
