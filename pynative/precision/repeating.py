"""What a tool needs to call a function again as it was called the first time."""

import copy
import random
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ops.errors import DispatchTypeError
from pynative.foreign import is_torch_instance
from pynative.precision.escapes import leaves
from pynative.tensor import Parameter


def save_random_state() -> Callable[[], None]:
    """Return a function that puts Python's, NumPy's and torch's generators back as they are now."""
    torch: Any = sys.modules.get("torch")
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    state = torch and torch.get_rng_state()

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
        if torch:
            torch.set_rng_state(state)

    return restore


def copied_arguments(tool: str, arguments: Any, shares_parameters: bool = False) -> Any:
    """Return a deep copy. Torch itself refuses to copy a tensor that autograd has computed."""
    memo = {
        id(each): each.detach().clone().requires_grad_(each.requires_grad)
        for each in leaves(arguments)
        if is_torch_instance(each, "Tensor") and not is_torch_instance(each, "nn.Parameter")
    }
    for each in leaves(arguments) if shares_parameters else ():
        if isinstance(each, Parameter) or is_torch_instance(each, "nn.Parameter"):
            memo[id(each)] = each
    try:
        return copy.deepcopy(arguments, memo)
    except TypeError as error:
        raise DispatchTypeError(
            f"{tool}: each run needs a copy of the arguments, but copying failed: {error}. "
            "Put such an argument into the function instead."
        ) from None
