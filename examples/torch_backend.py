"""A backend on PyTorch's tensors, for any torch device: `python examples/torch_backend.py [cuda]`.

It needs the torch extra. It has been tested on the CPU alone.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import pynative as pn


def our_dtype(dtype: torch.dtype) -> pn.Number:
    return getattr(pn, str(dtype).removeprefix("torch."))


class TorchBackend:
    """These three methods make every op work. One with no kernel below goes through NumPy."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)

    def describe(self, array: Any) -> pn.TensorSpec | None:
        if not isinstance(array, torch.Tensor) or array.device.type != self.device.type:
            return None
        return pn.TensorSpec(tuple(array.shape), our_dtype(array.dtype))

    # Both ways the data goes as bytes, since torch does not exchange bfloat16 with NumPy.

    def from_numpy(self, array: np.ndarray) -> torch.Tensor:
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name))
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.ravel(array).view(np.uint8)
        return tensor.to(self.device)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        flat = torch.empty(array.numel(), dtype=array.dtype).copy_(array.detach().reshape(-1))
        return flat.view(torch.uint8).numpy().view(our_dtype(array.dtype)).reshape(array.shape)


def unless_unsupported(function: Callable[..., Any]) -> Callable[..., Any]:
    """A kernel that leaves to NumPy the dtypes which torch lacks it for."""

    def kernel(*args: Any) -> Any:
        try:
            return function(*args)
        except NotImplementedError:
            return NotImplemented

    return kernel


def register(name: str, device: str) -> None:
    """Add our device `name`, which computes on the torch device `device`."""
    pn.register_backend(name, TorchBackend(device))

    # The dispatcher has promoted the inputs, and widened 16-bit floats where the op asks for that.
    # It rounds each result, and holds it to the prediction.
    for op in ("add", "subtract", "multiply", "divide", "matmul", "exp", "tanh", "relu"):
        pn.register_kernel(op, name)(unless_unsupported(getattr(torch, op)))
    pn.register_kernel(pn.linear, name)(unless_unsupported(torch.nn.functional.linear))
    pn.register_kernel(pn.softmax, name)(torch.softmax)

    # Every cast goes through this one.
    @pn.register_kernel(pn.astype, name)
    def astype(x: torch.Tensor, dtype: pn.Number, **options: Any) -> Any:
        if {our_dtype(x.dtype), dtype} <= {pn.float32, pn.float16, pn.bfloat16}:
            return x.to(getattr(torch, dtype.name), copy=True)
        return NotImplemented  # Torch rounds a float64 twice, and lets an int wrap.


def main() -> None:
    register("torch", sys.argv[1] if len(sys.argv) > 1 else "cpu")
    with pn.device("torch"):
        w = pn.Parameter(pn.linspace(-1, 1, 8).reshape(4, 2), name="w")
        x = pn.arange(4)
    with pn.autocast(pn.float16):
        print(pn.explain(pn.matmul, x, w))
        loss, gradient = pn.value_and_grad(lambda: pn.softmax(x @ w)[0], None, w)()
    print(f"loss {loss.item():.4f}, gradient {gradient.device_array()}")


if __name__ == "__main__":
    main()
