"""Gradients, in reverse mode. A Tensor has no ``grad``: these are functions of functions.

While a function runs, each plan tells the ``tape`` of its call, and the tape saves what the op's
rules name. ``backward`` then calls those rules in reverse order. They call ops, so a backward pass
is dispatched, recorded, audited and differentiated like any other code.

Read ``transforms.py`` first, then ``tape.py`` and ``backward.py``.
"""

from pynative.grad.scaling import LossScaler, all_finite
from pynative.grad.transforms import grad, value_and_grad, vjp

__all__ = ["LossScaler", "all_finite", "grad", "value_and_grad", "vjp"]
