"""Gradients, in reverse mode. A Tensor has no ``grad``: as in JAX, these transform functions.

While a function runs, the tape intercepts each call and links its result into a graph, with the
values that the op's gradient rules need. The backward pass then calls those rules in reverse order.
Rules call ops, so a backward pass is recorded, audited and differentiated like any other code.

Read ``transforms.py`` first, then ``tape.py`` and ``backward.py``.
"""

from pynative.grad.scaling import LossScaler, all_finite
from pynative.grad.transforms import grad, value_and_grad, vjp

__all__ = ["LossScaler", "all_finite", "grad", "value_and_grad", "vjp"]
