"""Elementwise roots, exponentials, logarithms and their kin."""

import numpy as np

from ops.library._rules import FLOATING
from ops.library._ufuncs import unary

sqrt = unary("sqrt", np.sqrt, "The square root.", FLOATING, aliases=["Sqrt"])
exp = unary("exp", np.exp, "e ** x.", FLOATING, autocast="float32", aliases=["Exp"])
log = unary("log", np.log, "The natural logarithm.", FLOATING, autocast="float32", aliases=["Log"])
tanh = unary("tanh", np.tanh, "The hyperbolic tangent.", FLOATING, aliases=["Tanh"])
