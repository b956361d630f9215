"""Compares an op's gradient rules with finite differences."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ops.casting import Array
from ops.dtype import Kind, complex128, float64
from ops.errors import DispatchError
from pynative.debug.check.values import arguments
from pynative.dispatch import explain, run_op
from pynative.grad import vjp
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.scopes import autocast
from pynative.tensor import Tensor
from pynative.tree import tree_leaves

_STEPS = {True: 1e-6, False: 1e-2}  # Relative steps, keyed by whether the op runs in float64.
_TOLERANCES = {True: 1e-4, False: 2e-2}


def gradient_problems(given: FrontendOpRunInfo) -> Iterator[str]:
    """Check the rule of each floating input that has one, along a random direction."""
    for operand in given.operands:
        has_rule = given.op_def.grad_rules.get(operand.name.partition("[")[0])
        if has_rule and _is_floating(operand.value):
            try:
                with autocast(None):
                    problem = _Probe(given, operand).problem()
            except Exception as error:
                problem = f"raised {error!r}"
            if problem:
                yield f"the gradient for {operand.name} {problem}"


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.category >= Kind.FLOAT


class _Probe:
    """One sample, as a function of one of its inputs."""

    def __init__(self, given: FrontendOpRunInfo, operand: Operand) -> None:
        self._given, self._operand = given, operand
        self._rng = np.random.default_rng(0)
        self._is_double = True
        try:
            args, kwargs = self._arguments(self._promoted(operand.value))
            explain(given.op_def, *args, **kwargs)
        except DispatchError:
            self._is_double = False

    def _promoted(self, tensor: Tensor) -> Tensor:
        double = complex128 if tensor.dtype.category is Kind.COMPLEX else float64
        return tensor.astype(double if self._is_double else tensor.dtype)

    def _arguments(self, x: Tensor) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def value_for(each: Operand) -> Any:
            if each is self._operand:
                return x.copy()  # The op may write to its input.
            return self._promoted(each.value) if _is_floating(each.value) else each.value

        return arguments(self._given, value_for)

    def _outputs(self, x: Tensor) -> list[Tensor]:
        op = self._given.op_def
        args, kwargs = self._arguments(x)
        result = run_op(op, *args, **kwargs)
        if op.out_type is None:
            written = op.args[op.written_positions[0]].name
            result = op.signature.bind(*args, **kwargs).arguments[written]
        return list(filter(_is_floating, tree_leaves(result)))

    def _noise_like(self, tensor: Tensor) -> Array:
        real, imaginary = self._rng.uniform(0.5, 1.5, (2, *tensor.shape))
        signs = self._rng.choice([-1.0, 1.0], tensor.shape)
        return np.asarray(
            signs * (real + 1j * imaginary if tensor.dtype.category is Kind.COMPLEX else real)
        )

    def problem(self) -> str | None:
        """Describe a wrong slope, if any. At a kink, any slope between the two sides passes."""
        x = self._promoted(self._operand.value)
        outputs, pullback = vjp(self._outputs, x)
        weights, values = list(map(self._noise_like, outputs)), x.numpy()
        direction = self._noise_like(x) * np.where(values == 0, 1, np.abs(values))

        def total(step: float) -> float:
            moved = self._outputs(Tensor(values + step * direction, x.dtype))
            pairs = zip(weights, moved, strict=True)
            return sum(float(np.vdot(weight, y.numpy()).real) for weight, y in pairs)

        step, middle = _STEPS[self._is_double], total(0)
        sides = (middle - total(-step)) / step, (total(step) - middle) / step
        slope = float(np.vdot(pullback(weights)[0].numpy(), direction).real)
        rounding = 100 * float(np.finfo(values.real.dtype).eps) * abs(middle) / step
        slack = _TOLERANCES[self._is_double] * max(map(abs, sides)) + rounding
        if min(sides) - slack <= slope <= max(sides) + slack:
            return None
        return f"gives a slope of {slope:.6g}, where finite differences give {sum(sides) / 2:.6g}"
