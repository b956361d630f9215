from math import inf

from .arrays import complexes, definite, floats, ints

ON_SQUARES = ["det", "slogdet", "inv", "eig", "eigh", "eigvals", "eigvalsh"]

SAMPLES = {
    "matmul": [
        (floats(2, 3), floats(3, 4)),
        (floats(3), floats(3)),
        (floats(2, 1, 2, 3), ints(2, 3, 1)),
        (floats(3), floats(2, 3, 2)),
    ],
    "tensordot": [
        (floats(2, 3, 2), floats(3, 2)),
        (floats(2, 3), floats(4, 2), {"axes": ((0,), (1,))}),
        (floats(2), floats(3), {"axes": 0}),
    ],
    "vecdot": [(floats(2, 3), floats(3)), (complexes(2, 3), complexes(2, 1), {"axis": -2})],
    "linalg.cross": [(floats(2, 3), floats(3)), (floats(3, 2), floats(3, 1), {"axis": -2})],
    "linalg.outer": [(floats(2), floats(3))],
    "linalg.diagonal": [(floats(3, 3),), (floats(2, 2, 3), {"offset": 1})],
    "linalg.trace": [(floats(3, 3),), (floats(2, 3, 2), {"offset": -1, "dtype": "complex128"})],
    **{f"linalg.{name}": [(definite(3),), (definite(2, 2),)] for name in ON_SQUARES},
    "linalg.cholesky": [(definite(3),), (definite(2, 2), {"upper": True})],
    "linalg.matrix_power": [
        (definite(3), 2),
        (definite(2, 2), -1),
        *((definite(2), n) for n in (0, 1)),
    ],
    "linalg.solve": [(definite(2, 3), floats(3)), (definite(3), floats(2, 3, 2))],
    **{
        f"linalg.{name}": [(floats(2, 3),), (floats(2, 3, 2), {"rtol": 0.5})]
        for name in ["matrix_rank", "pinv"]
    },
    "linalg.qr": [(floats(3, 2),), (floats(2, 3, 2), {"mode": "complete"})],
    "linalg.svd": [(floats(3, 2),), (floats(2, 2, 3), {"full_matrices": False})],
    "linalg.svdvals": [(floats(2, 3),), (floats(2, 3, 2),)],
    "linalg.vector_norm": [
        (floats(2, 3),),
        *((floats(2, 3), {"axis": 0, "keepdims": True, "ord": n}) for n in (0, 1, -2, inf, -inf)),
    ],
    "linalg.matrix_norm": [
        (floats(2, 3), {"keepdims": True}),
        *((floats(2, 2, 3), {"ord": n}) for n in ("nuc", 1, -2, inf)),
    ],
}
