"""Recipes: the scaled formats of 8, 6 and 4 bits, and how each one rounds an array.

A recipe cuts a tensor into blocks. Each block gets a scale from its largest magnitude, and its
scaled elements are rounded to a tiny float. The result here is the values that those stand for.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import attrs
import numpy as np

from ops.blocks import BLOCK
from ops.casting import Array, cast, without_fp_warnings
from ops.dtype import bfloat16
from ops.errors import DispatchValueError, listed, shown
from ops.extensions import compiled

Role = Literal["input", "weight", "gradient"]
"""What an operand of a product is. Some recipes treat a weight or a gradient differently."""

_EXPONENT, _MAGNITUDE = np.uint32(0x7F800000), np.uint32(0x7FFFFFFF)  # Masks of float32's bits.
_FLOAT32_MAX = np.finfo(np.float32).max
_LEAST_MX_SCALE = np.float32(2.0**-127)
_LEAST_FP8_AMAX = 1e-12  # As in torchao.


class Element(NamedTuple):
    """A tiny float with no inf."""

    name: str
    mantissa_bits: int
    smallest_normal: float
    max: float

    @property
    def shift(self) -> float:
        """Times a power of two, it is a float32 whose last bit is this format's step there."""
        return 1.5 * 2.0 ** (23 - self.mantissa_bits)

    def round(self, x: Array) -> Array:
        """Round float32 values in place, with ties to even. Values beyond ``max`` saturate."""
        np.clip(x, -self.max, self.max, out=x)
        shifter = _power_of_two_below(x)
        np.maximum(shifter, self.smallest_normal, out=shifter)
        shifter *= self.shift
        x += shifter  # So float32 does the rounding.
        x -= shifter
        return x


E4M3, E5M2 = Element("e4m3", 3, 2**-6, 448), Element("e5m2", 2, 2**-14, 57344)
E2M3, E2M1 = Element("e2m3", 3, 1, 7.5), Element("e2m1", 1, 1, 6)

ScaleRule = Callable[[Array, Any, Element], tuple[Array, Array]]
"""From the blocks' and the tensor's largest magnitudes to two factors for each block: one that
brings its values into the element's range, and one that brings them back."""


def _power_of_two_below(x: Array) -> Array:
    return (x.view(np.uint32) & _EXPONENT).view(np.float32)


def _filling_range(amax: Array, element: Element) -> Array:
    return (element.max / np.maximum(amax, _LEAST_FP8_AMAX, dtype=np.float64)).astype(np.float32)


def _scale_of_tensor(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    factor = _filling_range(np.full_like(amax, tensor_amax), element)
    return factor, 1 / factor


def _scale_of_row(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    factor = _power_of_two_below(_filling_range(amax, element))
    return factor, 1 / factor


def _scale_of_fp8_block(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    factor = _power_of_two_below(np.minimum(element.max / amax, _FLOAT32_MAX))
    return factor, 1 / factor


def _scale_by_floor(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    """The rule of the OCP's specification, under which the largest elements may saturate."""
    largest_power = 2 ** math.floor(math.log2(element.max))
    scale = np.maximum(_power_of_two_below(amax) / largest_power, _LEAST_MX_SCALE)
    return 1 / scale, scale


def _scale_by_ceiling(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    """NVIDIA's rule: the least power of two under which the block fits."""
    needed = amax / element.max
    scale = np.maximum(_power_of_two_below(needed), _LEAST_MX_SCALE)
    scale = np.where(scale < needed, 2 * scale, scale)
    return 1 / scale, scale


def _scale_of_nvfp4(amax: Array, tensor_amax: Any, element: Element) -> tuple[Array, Array]:
    """The order of these float32 operations decides near-ties, and is Transformer Engine's."""
    full_range = np.float32(element.max * E4M3.max)
    encode = np.minimum(full_range / tensor_amax, _FLOAT32_MAX)
    scale = E4M3.round(amax * (encode * np.float32(1 / element.max)))
    return np.minimum(1 / (scale * (1 / encode)), _FLOAT32_MAX), scale * (tensor_amax / full_range)


@attrs.frozen(eq=False)
class Recipe:
    """One scaled format."""

    name: str
    bits: float
    """For each element of a weight, with its share of a block's scale of 8 bits."""
    element: Element
    scale_rule: ScaleRule
    block: int | None = None
    """The elements in a block. None stands for a whole row."""
    has_tensor_scale: bool = False
    has_weight_tiles: bool = False
    """Whether a weight's blocks are squares."""
    gradient_element: Element | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return get_recipe, (self.name,)


RECIPES = {
    each.name: each
    for each in [
        Recipe("fp8", 8, E4M3, _scale_of_tensor, has_tensor_scale=True, gradient_element=E5M2),
        Recipe("fp8_row", 8, E4M3, _scale_of_row),
        Recipe("fp8_block", 8, E4M3, _scale_of_fp8_block, 128, has_weight_tiles=True),
        Recipe("mxfp8", 8.25, E4M3, _scale_by_ceiling, 32),
        Recipe("mxfp6", 6.25, E2M3, _scale_by_ceiling, 32),
        Recipe("mxfp4", 4.25, E2M1, _scale_by_ceiling, 32),
        Recipe("mxfp8_floor", 8.25, E4M3, _scale_by_floor, 32),
        Recipe("mxfp6_floor", 6.25, E2M3, _scale_by_floor, 32),
        Recipe("mxfp4_floor", 4.25, E2M1, _scale_by_floor, 32),
        Recipe("nvfp4", 4.5, E2M1, _scale_of_nvfp4, 16, has_tensor_scale=True),
    ]
}


def get_recipe(name: object) -> Recipe:
    """The recipe of a name, or an error that lists the names."""
    if not isinstance(name, str) or name not in RECIPES:
        raise DispatchValueError(f"recipe must be {listed(map(repr, RECIPES))}, not {shown(name)}.")
    return RECIPES[name]


@attrs.frozen
class Quantization:
    """How a recipe rounds one operand of a product, which is contracted along ``axis``."""

    recipe: Recipe
    role: Role
    axis: int

    def __str__(self) -> str:
        return self.recipe.name

    @property
    def element(self) -> Element:
        """The float that each element is rounded to."""
        special = self.recipe.gradient_element if self.role == "gradient" else None
        return special or self.recipe.element

    @property
    def is_tiled(self) -> bool:
        """Whether the blocks are squares."""
        return self.role == "weight" and self.recipe.has_weight_tiles

    def describe(self) -> str:
        """The operand's role, its elements and its blocks, in words."""
        block = self.recipe.block
        if block is None:
            scales = "one scale" if self.recipe.has_tensor_scale else "a scale for each row"
        else:
            scales = f"tiles of {block}x{block}" if self.is_tiled else f"blocks of {block}"
        return f"the {self.role}, in {self.element.name} with {scales} along axis {self.axis}"

    def __call__(self, x: Array) -> Array:
        """Round float32 values. A block that holds an inf or a NaN becomes all NaN."""
        if not x.size:
            return x.copy()
        order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]))  # As in memory.
        stored, axis = x.transpose(order), order.index(self.axis % x.ndim)
        outer, length = math.prod(stored.shape[:axis]), stored.shape[axis]
        rounded = without_fp_warnings(self._round_middle_axis, stored.reshape(outer, length, -1))
        return rounded.reshape(stored.shape).transpose([order.index(i) for i in range(x.ndim)])

    def compact(self, x: Array) -> tuple[Array, np.float32]:
        """Return the rounded values as a bfloat16 array and a factor, in half the memory.

        Without the tensor's scale, no recipe's values have more than bfloat16's 8 significant bits.
        Only those below 1e-38 may lose some.
        """
        rounded, scale = self(x), np.float32(1)
        if self.recipe.has_tensor_scale and x.size:
            amax = np.maximum(x.max(), -x.min())
            if self.recipe.block is None:
                scale = np.maximum(amax, _LEAST_FP8_AMAX) / self.element.max
            else:
                scale = amax / (self.element.max * E4M3.max) or scale
            rounded /= scale
        return cast(rounded, bfloat16), scale

    def _round_middle_axis(self, x: Array) -> Array:
        shape, block = x.shape, self.recipe.block or x.shape[1]
        if self.is_tiled:
            x = x.reshape(1, *(shape[1:] if shape[0] == 1 else shape[:2]))
        _, length, inner = x.shape
        height, width = min(block, length), min(block, inner) if self.is_tiled else 1
        if length % height or inner % width:  # Zeros change no block's scale.
            x = np.pad(x, [(0, 0), (0, -length % height), (0, -inner % width)])
        blocks = np.ascontiguousarray(x).reshape(-1, height, x.shape[2] // width, width)
        return self._round_blocks(blocks).reshape(x.shape)[:, :length, :inner].reshape(shape)

    def _round_blocks(self, x: Array) -> Array:
        """A block spans axes 1 and 3."""
        amax = _block_amax(x)
        tensor_amax = amax.max()
        to_elements, to_values = self.recipe.scale_rule(amax, tensor_amax, self.element)
        if not np.isfinite(tensor_amax):
            is_spoilt = ~np.isfinite(amax) | self.recipe.has_tensor_scale
            to_values = np.where(is_spoilt, np.nan, to_values)
        return _round_scaled(x, to_elements, to_values, self.element)


def _parts(x: Array) -> Iterator[slice]:
    """A few blocks at a time stay in the processor's cache."""
    step = max(BLOCK // x[0].size, 1)
    return (slice(start, start + step) for start in range(0, len(x), step))


def _block_amax(x: Array) -> Array:
    if compiled is not None and (amax := compiled.block_amax(x)) is not None:
        return amax  # type: ignore[no-any-return]
    # Magnitudes are in the order of their bits, and a NaN's come last.
    parts = [
        (x[each].view(np.uint32) & _MAGNITUDE).max((1, 3), keepdims=True) for each in _parts(x)
    ]
    return np.concatenate(parts).view(np.float32)


def _round_scaled(x: Array, to_elements: Array, to_values: Array, element: Element) -> Array:
    limits = element.max, element.smallest_normal, element.shift
    rounded: Array | None = compiled and compiled.round_blocks(x, to_elements, to_values, *limits)
    if rounded is None:
        rounded = np.empty(x.shape, np.float32)
        for each in _parts(x):
            element.round(np.multiply(x[each], to_elements[each], out=rounded[each]))
            rounded[each] *= to_values[each]
    return rounded
