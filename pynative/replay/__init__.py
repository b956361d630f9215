"""The cache of plans, and each op's public function, such as ``pn.add``, which replays them."""

from ops import halves
from pynative.replay.function import compiled, forget_plans, function_by_name, function_of

accelerated = compiled is not None and halves.compiled is not None
"""Whether the compiled replay and the compiled kernels are in use."""

__all__ = ["accelerated", "function_by_name", "forget_plans", "function_of"]
