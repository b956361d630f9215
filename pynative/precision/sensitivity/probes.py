"""The clean pass: each layer's local error, and the gradient of the result at its output."""

import functools
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from ops.casting import Array, without_fp_warnings
from ops.dtype import float32
from ops.errors import DispatchValueError
from ops.op_def import AnyOp
from ops.recipes import Quantization, Recipe
from pynative.api import functions
from pynative.backend.cpu.converting import cast_through
from pynative.backend.cpu.inputs import QuantizedTensor
from pynative.context import Call, Interceptor, Proceed, run_in, untraced
from pynative.grad.backward import Backward
from pynative.grad.tape import Tape
from pynative.pipeline.mixed_precision import layer_product, may_be_quantized
from pynative.precision.measures import values_of
from pynative.tensor import Tensor, wrap

if TYPE_CHECKING:
    from pynative.torch.recipes import Layer, QuantizedProduct

_COLUMNS = 256  # Of a weight at a time, so that its error stays in the processor's cache.


@attrs.frozen(eq=False)
class LayerCall:
    """One call of a layer. Each error has a row for each token."""

    scope: str
    recipe: Recipe
    weight_key: object
    weight_size: int
    weight_error: Array
    input_error: Array
    """What quantising the input adds, once the weight is quantised."""
    output: Any
    """The place of its output in the graph of its library."""


class Probes(Interceptor):
    """Collects the calls of layers. Push ``tape``, and then this interceptor."""

    sees_external_ops = False

    def __init__(self) -> None:
        self.tape = Tape(None)
        self.ours: list[LayerCall] = []
        self.torchs: list[LayerCall] = []
        self._nodes: dict[int, Any] = {}
        """The node of each of pynative's results, by the result's ``id``."""
        self._is_past_forward = False
        # Adding a differentiated zero puts a layer into the graph, even if its weight is frozen.
        self._zero = untraced(functools.partial(functions.zeros, (), dtype=float32))
        self.tape.tracker.watch(self._zero)

    @property
    def calls(self) -> list[LayerCall]:
        """The calls of both libraries' layers."""
        return self.ours + self.torchs

    def intercepts(self, op: AnyOp) -> bool:
        return op.name in ("linear", "matmul")

    def call(self, call: Call, proceed: Proceed) -> Any:
        result, info, settings = proceed(call), call.info, call.context.settings
        product = layer_product(info, settings) if may_be_quantized(info, settings) else None
        if product is None:
            return result
        x, weight = (each.value for each in info.operands[:2])
        is_transposed = info.op_name == "linear"
        quantization = Quantization(product.recipe, "weight", int(is_transposed))
        plain = values_of(weight).astype(np.float32, copy=False)
        if weight.spec.layout is None:  # The quantised pass has cached it.
            dtypes = dict.fromkeys((weight.dtype, float32))
            quantized = QuantizedTensor(cast_through(*dtypes), quantization).unwrap(weight)
        else:
            quantized = quantization(plain)
        weights = (plain.T, quantized.T) if is_transposed else (plain, quantized)
        errors = _errors(product.recipe, values_of(x).astype(np.float32, copy=False), *weights)
        if self.tape.tracker.find(result) is None:
            result = result + self._zero
        key, node = (weight._data.ctypes.data, weight.size), self.tape.tracker.find(result)
        self.ours.append(LayerCall(info.scope, product.recipe, key, weight.size, *errors, node))
        return result

    def call_torchs(self, scope: str, layer: "Layer", quantized: "QuantizedProduct") -> Any:
        """Compute a layer of torch without its recipe. The bridge calls this."""
        torch: Any = sys.modules["torch"]
        if not torch.is_grad_enabled():
            raise DispatchValueError(
                f"sensitivity: it needs gradients, but {scope or 'a layer'} runs under no_grad or "
                "inference_mode. Call the model's forward pass without those, and not generate. "
                "Give a checkpoint use_reentrant=False."
            )
        recipe, right, alpha = quantized.product.recipe, layer.right, layer.factors.get("alpha", 1)
        result = quantized.widened(layer.x) @ quantized.widened(right)
        if alpha != 1:
            result = result * alpha
        if layer.bias is not None:
            result = result + layer.bias * layer.factors.get("beta", 1)
        result = result + torch.zeros((), dtype=torch.float32, requires_grad=True)
        if self._is_past_forward:  # A checkpoint repeats the layer.
            return result
        x, plain = quantized.values_of(layer.x), quantized.values_of(right)
        errors = _errors(recipe, x, plain, quantized.quantized_right(right))
        weight_error, input_error = errors if alpha == 1 else (each * alpha for each in errors)
        key = id(layer.parameter), right.storage_offset(), plain.shape
        edge = torch.autograd.graph.get_gradient_edge(result)
        self.torchs.append(
            LayerCall(scope, recipe, key, plain.size, weight_error, input_error, edge)
        )
        return result

    def gradients(
        self, results: list[Any], seeds: list[Array]
    ) -> Iterator[tuple[LayerCall, Array]]:
        """Yield each call that the results depend on, and the gradient at its output."""
        pairs = list(zip(results, seeds, strict=True))
        if ours := [(x, seed) for x, seed in pairs if isinstance(x, Tensor)]:
            backward, wanted = Backward(None), {each.output for each in self.ours}
            starts = [
                (self._nodes[id(x)], wrap(seed).astype(x.dtype, copy=False)) for x, seed in ours
            ]
            found = run_in(backward.context, backward.run, starts, wanted, False)
            yield from ((x, values_of(found[x.output])) for x in self.ours if x.output in found)
        torchs = [(x, seed) for x, seed in pairs if not isinstance(x, Tensor) and x.requires_grad]
        if torchs and self.torchs:
            torch: Any = sys.modules["torch"]
            gradients = torch.autograd.grad(
                [result for result, _ in torchs],
                [each.output for each in self.torchs],
                [torch.from_numpy(seed).to(result.dtype) for result, seed in torchs],
                retain_graph=True,
                allow_unused=True,
            )
            for each, gradient in zip(self.torchs, gradients, strict=True):
                if gradient is not None:
                    yield each, gradient.numpy()

    def note_results(self, results: list[Any]) -> None:
        """Find the results' nodes. Call this before the tape closes."""
        self._is_past_forward = True
        self._nodes = {id(x): self.tape.tracker.find(x) for x in results if isinstance(x, Tensor)}


def _errors(recipe: Recipe, x: Array, weight: Array, quantized: Array) -> tuple[Array, Array]:
    """The two add up to the layer's whole error. The weights are (in, out)."""
    rows = x.reshape(-1, len(weight)) if x.size else np.zeros((0, len(weight)), np.float32)

    def compute() -> tuple[Array, Array]:
        rounded = Quantization(recipe, "input", 1)(rows)
        of_weight = np.empty((len(rows), weight.shape[1]), np.float32)
        for start in range(0, weight.shape[1], _COLUMNS):
            part = np.s_[:, start : start + _COLUMNS]
            np.matmul(rows, quantized[part] - weight[part], out=of_weight[part])
        return of_weight, (rounded - rows) @ quantized

    return without_fp_warnings(compute)
