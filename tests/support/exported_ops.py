"""Ops for the tests of pn.torch.custom_op, with a count of the runs of some kernels and rules."""

import collections
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

import ops
import pynative as pn
from ops import Array, In, Input, broadcast

RUNS = collections.Counter()
Written = Annotated[Any, Input(write=True)]


@pn.op(
    infer=broadcast,
    promote="to_float",
    widen=True,
    grad={
        "x": lambda xp, g, x, y, alpha: alpha * g * y * xp.cos(x),
        "y": lambda xp, g, x, alpha: alpha * g * xp.sin(x),
    },
)
def wave(x: In, y: In, *, alpha: float = 1.0) -> Array:
    return alpha * np.sin(x) * y


class Peak(NamedTuple):
    value: Array
    position: Array


def _infer_peak(x):
    rows, _ = ops.shape_of_rank("x", x, 2)
    return x.with_shape([rows]), pn.TensorSpec([rows], pn.int64)


def _peak_rule(xp, g, out, x_spec):
    return (xp.arange(x_spec.shape[1]) == out.position[:, None]) * g[0][:, None]


@pn.op(infer=_infer_peak, grad={"x": _peak_rule})
def peak(x: In) -> Peak:
    return Peak(x.max(axis=1), x.argmax(axis=1))


@pn.op(grad={"x": lambda g, y: g * y, "y": lambda g, x: g * x})
def scale_by(x: Written, y: In) -> None:
    x *= y


def _infer_project(x, w, bias):
    (rows, inner), (w_inner, columns) = x.shape, w.shape
    ops.same_size("the inner sizes", inner, w_inner)
    return x.with_shape([rows, columns])


def _project_rule(g, x, w, needed):
    RUNS["rule", needed] += 1
    return g @ w.T if needed[0] else None, x.T @ g if needed[1] else None, g


@pn.op(infer=_infer_project, autocast="low", widen=True, grad={("x", "w", "bias"): _project_rule})
def project(x: In, w: In, bias: In | None = None) -> Array:
    RUNS["kernel"] += 1
    return x @ w + (0 if bias is None else bias)


@pn.op(infer=broadcast, grad={"xs": lambda g, xs: [g] * len(xs), "gain": None})
def total(*xs: In, gain: In) -> Array:
    return sum(xs) + gain


@pn.op(infer=lambda xs: list(xs), grad={"xs": lambda g: [-each for each in g]})
def negate_all(xs: Sequence[In]) -> list[Array]:
    return [-each for each in xs]


_SOURCE = np.random.default_rng(0)


@pn.op(infer=broadcast, random=True, grad={"x": lambda g, x, out: g * out / x})
def jitter(x: In) -> Array:
    return x * _SOURCE.uniform(1, 2, x.shape).astype(x.dtype)
