"""Recipes over torch's linear layers.

A layer becomes one call of ``mm`` or ``addmm`` on its unrounded operands, with a kernel of ours. So
observers see one call for each product, with the casts and the recipe as decisions about inputs.
"""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import attrs
import numpy as np
import torch

from ops.casting import Array, without_fp_warnings
from ops.dtype import Number
from ops.errors import DispatchValueError
from ops.extensions import compiled
from ops.recipes import Quantization
from pynative.layer_recipes import LayerRecipes, Product
from pynative.torch import private
from pynative.torch.definitions import Schema
from pynative.torch.storages import CASTABLE, TORCH_DTYPES, why_untracked
from pynative.weak import WeakTable

T = TypeVar("T")

_FACTORS = {
    torch.ops.aten.linear.default: ("input", "weight", "bias"),
    torch.ops.aten.matmul.default: ("self", "other", None),
    torch.ops.aten.mm.default: ("self", "mat2", None),
    torch.ops.aten.addmm.default: ("mat1", "mat2", "self"),
}
"""For each op that can be a layer, the names of its input, its weight and its bias."""
_COPIES = ("_to_copy", "clone")


class Weights:
    """Finds the Parameter behind a tensor such as ``w.to(x.dtype).T``.

    Torch keeps no link from a copy to its source, nor from a view in inference mode.
    """

    def __init__(self) -> None:
        self._by_memory: WeakTable[torch.UntypedStorage, torch.Tensor] = WeakTable()

    def parameter_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """Return the Parameter that a tensor is, or is a view or a copy of."""
        for each in (tensor, private.base_of(tensor)):
            if isinstance(each, torch.nn.Parameter):
                return each
        return None if why_untracked(tensor) else self._by_memory.get(tensor.untyped_storage())

    def note_call(self, schema: Schema, args: Any, result: Any) -> None:
        """Note a call's result, if the call views or copies a weight."""
        if (schema.is_view or schema.stem in _COPIES) and isinstance(args[0], torch.Tensor):
            parameter, holder = self.parameter_of(args[0]), args[0] if schema.is_view else result
            if parameter is not None and not why_untracked(holder):
                self._by_memory[holder.untyped_storage()] = parameter


class Layer(NamedTuple):
    """The arguments of a call that multiplies by a weight."""

    x: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    is_transposed: bool
    """Whether the weight is (out, in)."""
    factors: dict[str, Any]
    """The ``alpha`` and ``beta`` of ``addmm``."""
    parameter: torch.Tensor | None
    """The Parameter that the weight is, or is a view or a copy of."""

    @property
    def right(self) -> torch.Tensor:
        """The weight as (in, out)."""
        return self.weight.t() if self.is_transposed else self.weight


def find_layer(schema: Schema, args: Any, kwargs: dict[str, Any], weights: Weights) -> Layer | None:
    """Return None for any other call, and for one that torch will reject."""
    if schema.func not in _FACTORS:
        return None
    named: dict[Any, Any] = dict(zip(schema.positions, schema.bind(args, kwargs), strict=True))
    x, weight, bias = map(named.get, _FACTORS[schema.func])
    assert x is not None and weight is not None
    factors = {name: named[name] for name in ("alpha", "beta") if named.get(name, 1) != 1}
    layer = Layer(x, weight, bias, schema.stem == "linear", factors, weights.parameter_of(weight))
    tensors = [each for each in (x, weight, bias) if each is not None]
    if weight.ndim != 2 or not all(each.dtype in CASTABLE for each in tensors):
        return None
    has_rank = x.ndim == 2 if schema.stem.endswith("mm") else x.ndim > 0
    if not has_rank or x.size(-1) != weight.size(int(layer.is_transposed)):
        return None
    return layer if layer.is_transposed or layer.parameter is not None else None


@attrs.frozen
class QuantizedProduct:
    """The decisions for one product of a layer, and its kernel."""

    product: Product
    dtype: Number
    reason: str
    """Why the operands are cast to ``dtype``."""
    recipes: LayerRecipes
    parameter: torch.Tensor | None
    """The Parameter under the layer's weight."""

    @property
    def quantizations(self) -> tuple[Quantization, Quantization]:
        """How the two factors are rounded."""
        recipe, left, right, _ = self.product
        return Quantization(recipe, left, 1), Quantization(recipe, right, 0)

    def multiply(self, *args: torch.Tensor, **factors: Any) -> torch.Tensor:
        """The kernel, for the arguments of ``mm`` or ``addmm``. It sums in float32."""
        *biases, left, right = args
        biases = [self.widened(each) for each in biases]
        rows = self.quantizations[0](self.values_of(left))
        if compiled and len(rows) == 1 and self.product.right == "weight" and not factors:
            result = torch.from_numpy(without_fp_warnings(self._one_token, rows, right))
            for each in biases:
                result += each
        else:
            matrices = map(torch.from_numpy, (rows, self.quantized_right(right)))
            result = (torch.addmm if biases else torch.mm)(*biases, *matrices, **factors)
        return result.to(TORCH_DTYPES[self.dtype])

    def _one_token(self, row: Array, right: torch.Tensor) -> Array:
        """Reading the weight takes all of this product's time, so it is kept in 16 bits."""
        matrix, scale = self._rounded(right, Quantization.compact)
        return compiled.row_product(row * scale, matrix)  # type: ignore[no-any-return]

    def widened(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a tensor's values after autocast's cast, in float32."""
        return tensor.to(TORCH_DTYPES[self.dtype]).float()

    def values_of(self, tensor: torch.Tensor) -> Array:
        """Like ``widened``, as an ndarray. ``numpy()`` would forbid resizing the memory."""
        return np.from_dlpack(self.widened(tensor.detach()))

    def quantized_right(self, right: torch.Tensor) -> Array:
        """Return the right factor's rounded values."""
        return self._rounded(right, Quantization.__call__)

    def _rounded(self, right: torch.Tensor, round_with: Callable[[Quantization, Array], T]) -> T:
        """A weight is rounded again only if its checksum has changed.

        Nothing else shows every write: one through ``.data`` or NumPy leaves torch's version as is.
        """
        quantization, weights = self.quantizations[1], self.recipes.weights
        if quantization.role != "weight" or self.parameter is None or not self.recipes.is_open:
            return round_with(quantization, self.values_of(right))
        view = right.storage_offset(), right.size(), right.stride(), right.dtype
        key = id(self.parameter), view, self.dtype, quantization, round_with
        known, checksum = weights.get(key), _checksum(right)
        if known is None or known[0] != checksum:
            rounded = round_with(quantization, self.values_of(right))
            known = weights[key] = checksum, rounded, self.parameter
        return known[1]


def _checksum(matrix: torch.Tensor) -> object:
    integers = matrix.detach().view(torch.int32 if matrix.itemsize == 4 else torch.int16)
    data = np.from_dlpack(integers).ravel("K").data
    return (compiled and compiled.checksum_of(data)) or zlib.crc32(data)


RunProduct = Callable[..., torch.Tensor]
"""A function of a ``QuantizedProduct``, and then of the arguments of ``mm`` or ``addmm``."""


def call_layer(layer: Layer, product: QuantizedProduct, run: RunProduct) -> torch.Tensor:
    """Compute a layer's result under a recipe."""
    x, bias, factors = layer.x, layer.bias, layer.factors
    tensors = [each for each in (x, layer.weight, bias) if each is not None]
    if why := next(filter(None, map(why_untracked, tensors)), None):
        raise DispatchValueError(f"autocast: a recipe cannot quantise a layer that takes {why}.")
    if private.is_in_torch_func():
        raise DispatchValueError("autocast: a recipe cannot quantise a layer under torch.func.")
    shape = x.size()[:-1]
    rows, right = x if x.ndim == 2 else x.reshape(shape.numel(), x.size(-1)), layer.right
    if bias is not None and bias.ndim > 1 and x.ndim != 2:
        bias = bias.expand(*shape, right.size(1)).reshape(len(rows), right.size(1))
    args = (rows, right) if bias is None else (bias, rows, right)
    if torch.is_grad_enabled() and any(each.requires_grad for each in args):
        result = QuantizedLinear.apply(run, product, factors, *args)
    else:
        result = run(product, *args, **factors)
    return result if x.ndim == 2 else result.view(*shape, right.size(1))


class QuantizedLinear(torch.autograd.Function):
    """Each of a layer's three products quantises its own factors."""

    @staticmethod
    def forward(ctx: Any, run: RunProduct, product: Any, factors: Any, *args: Any) -> Any:
        *biases, left, right = args
        ctx.run, ctx.product, ctx.factors = run, product, factors
        ctx.bias_shapes = [each.size() for each in biases]
        *_, needs_left, needs_right = ctx.needs_input_grad
        ctx.save_for_backward(left if needs_right else None, right if needs_left else None)
        return run(product, *args, **factors)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise DispatchValueError(
                "a layer under a recipe has no second derivative. Leave out create_graph=True."
            )

        def scaled(tensor: torch.Tensor, name: str) -> torch.Tensor:
            return tensor * ctx.factors[name] if name in ctx.factors else tensor

        def multiply(factor: int, *matrices: torch.Tensor) -> torch.Tensor:
            own = attrs.evolve(ctx.product, product=ctx.product.product.gradient_for(factor))
            return scaled(ctx.run(own, *matrices), "alpha")

        left, right = ctx.saved_tensors
        of_biases = [scaled(gradient.sum_to_size(each), "beta") for each in ctx.bias_shapes]
        of_left = None if right is None else multiply(0, gradient, right.t())
        of_right = None if left is None else multiply(1, left.t(), gradient)
        return None, None, None, *of_biases, of_left, of_right
