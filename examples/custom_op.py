"""Four ways to define an op, and how to test a definition."""

from typing import Annotated, Any, NamedTuple

import numpy as np

import ops
import pynative as pn
from ops import Array, In, Input, broadcast


# A plain NumPy function is enough. With no `infer`, its result decides the output.
@pn.op
def running_max(x):
    """The largest value so far, along the last axis."""
    return np.maximum.accumulate(x, axis=-1)


class Polar(NamedTuple):
    radius: Array
    angle: Array


def infer_polar(x: pn.TensorSpec, y: pn.TensorSpec) -> tuple[pn.TensorSpec, pn.TensorSpec]:
    spec = broadcast(x, y)
    return spec, spec


Real = Annotated[Any, Input(dtypes=(pn.Float(),))]


# With `infer`, the outputs are known before the kernel runs, and the kernel is held to them.
@pn.op(infer=infer_polar, promote="to_float", widen=True, autocast="float32")
def to_polar(x: Real, y: Real) -> Polar:
    """Cartesian coordinates as a radius and an angle."""
    return Polar(np.hypot(x, y), np.arctan2(y, x))


# A written argument is never cast, so the update lands in the Parameter itself.
@pn.op
def sgd_step(weight: Annotated[Any, Input(write=True)], grad: In, *, lr: float) -> None:
    """Move `weight` against `grad`, in place."""
    weight -= lr * grad


# The decorator only builds an OpDef, and one can be built from data as well.
scale = pn.op(
    ops.OpDef(
        name="scale",
        args=(ops.Arg("x", Input(dtypes=(pn.Float(),))), ops.Arg("alpha", float, default=1.0)),
        kernel=lambda x, alpha: x * alpha,
        infer=broadcast,
        returns=Array,
        widen=True,
    )
)


def main() -> None:
    print("running_max:", running_max([1, 3, 2, 5, 4]).tolist())

    x, y = pn.asarray([3, 0]), pn.asarray([4.0, 2.0], dtype=pn.float16)
    print("radius:", to_polar(x, y).radius.tolist())
    with pn.autocast(pn.float16):
        print(pn.explain(to_polar, x, y))

    weight = pn.Parameter([1.0, 1.0], name="weight")
    sgd_step(weight, y, lr=0.25)
    print("weight:", weight.tolist())

    print("scale:", pn.run_op("scale", y, alpha=0.5).tolist())

    try:
        to_polar([1j], [1.0])
    except pn.DispatchError as error:
        print("refused:", error)

    pn.check_op(to_polar, (x, y))
    pn.check_op(scale, (y, {"alpha": 3.0}))
    print("check_op found no mismatch")


if __name__ == "__main__":
    main()
