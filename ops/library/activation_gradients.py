"""Ops that compute an activation's gradient in one call, for the rules of activations.py.

Each takes the gradient of the activation's result, and either its input x or its result y. The
formula is written once, in activations.py. Here it runs on arrays, as the op's NumPy kernel, and is
differentiated, as the op's own rule.
"""

from types import SimpleNamespace
from typing import Literal

import numpy as np

from ops.args import In
from ops.casting import Array
from ops.dtype import Float
from ops.infer import infer_along_axis
from ops.library import _erf
from ops.library._compiled import compiled_as
from ops.library._grad import Gradients, Namespace, Tensor, check_is_gradient_of, grad_of_formula
from ops.library._rules import EXACT, IN_FLOAT32, ON_REALS, UNSIGNED
from ops.library._summation import accurate_sum
from ops.library.activations import (
    gelu_gradient,
    log_softmax_gradient,
    relu_gradient,
    sigmoid,
    sigmoid_gradient,
    silu_gradient,
    softmax_gradient,
)
from ops.library.arithmetic import clip
from ops.registry import Rules, builtin
from ops.spec import TensorSpec
from ops.whole_axes import along_axis

_ON_ARRAYS = SimpleNamespace(
    clip=clip.kernel,
    erf=_erf.erf,
    exp=np.exp,
    gelu=_erf.times_normal_cdf,
    sigmoid=sigmoid.kernel,
    sum=accurate_sum,
    where=np.where,
)


def _infer_along_axis(grad: TensorSpec, y: TensorSpec, axis: int) -> TensorSpec:
    check_is_gradient_of(grad, y)
    return infer_along_axis(y, axis)


_ALONG_AXIS: Rules = {**IN_FLOAT32, "infer": _infer_along_axis, "whole_axes": along_axis}


def _grad_relu_backward(xp: Namespace, g: Tensor, y: Tensor) -> Tensor:
    return relu_gradient(xp, g, y)


@builtin(
    EXACT, dtypes=Float(), same_when_widened=True, grad={"grad": _grad_relu_backward, "y": None}
)
@compiled_as("relu_backward")
def relu_backward(grad: In, y: In, /) -> Array:
    """The gradient of x in y = relu(x)."""
    bits = grad.view(UNSIGNED[grad.itemsize])  # np.where is slow on an irregular mask.
    return np.multiply(bits, ~(y <= 0), out=...).view(grad.dtype)


def _grad_sigmoid_backward(xp: Namespace, g: Tensor, grad: Tensor, y: Tensor) -> Gradients:
    return grad_of_formula(xp, g, sigmoid_gradient, (grad, y))


@builtin(ON_REALS, grad={("grad", "y"): _grad_sigmoid_backward})
@compiled_as("sigmoid_backward")
def sigmoid_backward(grad: In, y: In, /) -> Array:
    """The gradient of x in y = sigmoid(x)."""
    return sigmoid_gradient(_ON_ARRAYS, grad, y)


def _grad_silu_backward(xp: Namespace, g: Tensor, grad: Tensor, x: Tensor) -> Gradients:
    return grad_of_formula(xp, g, silu_gradient, (grad, x))


@builtin(ON_REALS, grad={("grad", "x"): _grad_silu_backward})
@compiled_as("silu_backward")
def silu_backward(grad: In, x: In, /) -> Array:
    """The gradient of x in silu(x)."""
    return silu_gradient(_ON_ARRAYS, grad, x)


def _grad_gelu_backward(
    xp: Namespace, g: Tensor, grad: Tensor, x: Tensor, approximate: str
) -> Gradients:
    return grad_of_formula(xp, g, gelu_gradient, (grad, x), approximate)


@builtin(ON_REALS, grad={("grad", "x"): _grad_gelu_backward})
@compiled_as("gelu_backward")
def gelu_backward(grad: In, x: In, approximate: Literal["none", "tanh"], /) -> Array:
    """The gradient of x in gelu(x)."""
    return gelu_gradient(_ON_ARRAYS, grad, x, approximate)


def _grad_softmax_backward(
    xp: Namespace, g: Tensor, grad: Tensor, y: Tensor, axis: int
) -> Gradients:
    return grad_of_formula(xp, g, softmax_gradient, (grad, y), axis)


@builtin(_ALONG_AXIS, grad={("grad", "y"): _grad_softmax_backward})
@compiled_as("softmax_backward", row_inputs=2)
def softmax_backward(grad: In, y: In, axis: int, /) -> Array:
    """The gradient of x in y = softmax(x)."""
    return softmax_gradient(_ON_ARRAYS, grad, y, axis)


def _grad_log_softmax_backward(
    xp: Namespace, g: Tensor, grad: Tensor, y: Tensor, axis: int
) -> Gradients:
    return grad_of_formula(xp, g, log_softmax_gradient, (grad, y), axis)


@builtin(_ALONG_AXIS, grad={("grad", "y"): _grad_log_softmax_backward})
@compiled_as("log_softmax_backward", row_inputs=2)
def log_softmax_backward(grad: In, y: In, axis: int, /) -> Array:
    """The gradient of x in y = log_softmax(x)."""
    return log_softmax_gradient(_ON_ARRAYS, grad, y, axis)
