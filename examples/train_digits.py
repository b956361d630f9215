"""Train an MLP on scikit-learn's digits in three precisions, and fix a network that underflows.

It needs the `examples` and `bf16` extras, and downloads nothing.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from sklearn.datasets import load_digits

import pynative as pn
from ops import In, Input

DIGITS = load_digits()
IMAGES, LABELS = pn.asarray(DIGITS.data / 16, dtype=pn.float32), pn.asarray(DIGITS.target)
TRAINING, BATCH = 1500, 32

Written = Annotated[Any, Input(write=True)]


@pn.op
def adamw(
    weight: Written, mean: Written, square: Written, gradient: In, *, step: int, lr: float = 1e-3
) -> None:
    """One step of AdamW, with PyTorch's defaults."""
    mean += (1 - 0.9) * (gradient - mean)
    square += (1 - 0.999) * (gradient * gradient - square)
    weight *= 1 - lr * 0.01
    weight -= lr / (1 - 0.9**step) * mean / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)


class MLP:
    def __init__(self, widths: Sequence[int], activation: Callable[[pn.Tensor], pn.Tensor]) -> None:
        self.activation = activation
        self.weights = []
        rng = np.random.RandomState(0)
        for i, (inputs, outputs) in enumerate(itertools.pairwise(widths)):
            for name, shape in (("weight", (outputs, inputs)), ("bias", (outputs,))):
                values = rng.uniform(-1, 1, shape) / math.sqrt(inputs)
                self.weights.append(pn.Parameter(values, pn.float32, f"layers.{i}.{name}"))

    def __call__(self, x: pn.Tensor) -> pn.Tensor:
        for i, (weight, bias) in enumerate(zip(self.weights[::2], self.weights[1::2], strict=True)):
            with pn.scope(f"layers.{i}"):
                x = pn.linear(self.activation(x) if i else x, weight, bias)
        return x

    def loss(self, step: int) -> pn.Tensor:
        rows = (BATCH * step + pn.arange(BATCH)) % TRAINING
        return pn.cross_entropy(self(IMAGES[rows]), LABELS[rows])

    def accuracy(self) -> float:
        return pn.mean(pn.argmax(self(IMAGES[TRAINING:]), axis=1) == LABELS[TRAINING:]).item()


def train(model: MLP, steps: int, dtype: Any = None) -> Iterator[float]:
    """Give each step's loss. The weights stay in float32, and only float16 needs the scale."""
    scaler = pn.LossScaler(init_scale=2.0**16 if dtype is pn.float16 else 1.0)
    moments = [(pn.zeros_like(each), pn.zeros_like(each)) for each in model.weights]
    updates = itertools.count(1)

    @pn.autocast(dtype)
    def scaled_loss(step: int) -> tuple[pn.Tensor, pn.Tensor]:
        loss = model.loss(step)
        return scaler.scale(loss), loss

    gradients_at = pn.grad(scaled_loss, None, model.weights, has_aux=True)
    for step in range(steps):
        scaled, loss = gradients_at(step)
        gradients = scaler.unscale(scaled)
        if is_finite := pn.all_finite(gradients):
            update = next(updates)
            for weight, state, gradient in zip(model.weights, moments, gradients, strict=True):
                adamw(weight, *state, gradient, step=update)
        scaler.adjust(is_finite)
        yield loss.item()


def audit_gradients(model: MLP, scale: float = 1.0) -> Any:
    with pn.autocast(pn.float16):
        return pn.audit(pn.grad(lambda: model.loss(0) * scale, None, model.weights))


def main() -> None:
    for dtype in (None, pn.float16, pn.bfloat16):
        model = MLP([64, 128, 128, 10], pn.relu)
        *_, loss = train(model, 300, dtype)
        print(f"{dtype or pn.float32}: loss {loss:.3f}, test accuracy {model.accuracy():.1%}")

    deep = MLP([64, *[32] * 6, 10], pn.sigmoid)
    report = audit_gradients(deep)
    print(f"\nSix sigmoid layers in float16:\n{report}")
    scale = report.loss_scale
    print(f"\nWith the loss times {scale:g}:\n{audit_gradients(deep, scale)}")


if __name__ == "__main__":
    main()
