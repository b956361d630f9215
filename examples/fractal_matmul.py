"""A matrix product that works on FRACTAL_NZ tiles, as a kernel for Ascend's cube unit does."""

from typing import Annotated, Any

import numpy as np

import pynative as pn
from ops import Array, Input

# Float tiles are 16 by 16, so a's tiles along K line up with b's.
Tiles = Annotated[Any, Input(format="FRACTAL_NZ", dtypes=(pn.Float(),))]


def infer_product(a: pn.TensorSpec, b: pn.TensorSpec) -> pn.TensorSpec:
    """Inference sees logical shapes: (M, K) and (K, N)."""
    (m, k), (rows, n) = a.shape or (None, None), b.shape or (None, None)
    if None not in (k, rows) and k != rows:
        raise ValueError(f"a has {k} columns, but b has {rows} rows.")
    return pn.TensorSpec((m, n), a.dtype, "FRACTAL_NZ")


@pn.op(infer=infer_product, promote="to_float", widen=True, autocast="low")
def fractal_matmul(a: Tiles, b: Tiles) -> Array:
    """a @ b for two matrices. The padding is zero, so it adds nothing to any sum."""
    # a is (K1, M1, 16, 16), b is (N1, K1, 16, 16) and the result is (N1, M1, 16, 16).
    return np.einsum("kmij,nkjl->nmil", a, b, optimize=True)


def main() -> None:
    rng = np.random.default_rng(0)
    a = pn.asarray(rng.normal(size=(17, 35)), dtype=pn.float16)
    b = pn.to_format(pn.asarray(rng.normal(size=(35, 50)), dtype=pn.float16), "FRACTAL_NZ")

    # a is converted on the way in, and b is already tiled.
    info = pn.explain(fractal_matmul, a, b)
    print(info)
    print(info.render(ge=True))

    product = fractal_matmul(a, b)
    np.testing.assert_allclose(product.numpy(), pn.matmul(a, b).numpy(), rtol=1e-3, atol=1e-3)
    print("product:", product.spec)
    print("it agrees with matmul")


if __name__ == "__main__":
    main()
