"""A script for test_dask.py, so that its op is defined in ``__main__``."""

from distributed import Client

import pynative as pn
from ops import Array, In, broadcast

if __name__ == "__main__":  # So no worker can find the op by importing this.

    @pn.op(infer=broadcast, elementwise=True, widen=True)
    def axpy(x: In, y: In, *, alpha: float) -> Array:
        return alpha * x + y

    @pn.op(infer=broadcast, elementwise=True)
    def nested(x: In) -> Array:
        return axpy(x, x, alpha=1).numpy()

    with Client(n_workers=1, host="127.0.0.1", dashboard_address=None, silence_logs=50):
        import dask.array as da

        x = pn.asarray(da.ones((40, 3), chunks=(7, 2)), dtype=pn.float16, device="dask")
        mean = pn.mean(axpy(x, 1, alpha=3))
        print(mean.item(), mean.dtype)
        try:
            pn.take(x, [99], axis=0).numpy()
        except pn.DispatchError as error:
            print(str(error).partition(",")[0])
        try:
            nested(x).numpy()
        except pn.DispatchError as error:
            print(": ".join(str(error).split(": ")[:2]))
        try:
            x.astype(pn.float8_e5m2).numpy()
        except pn.DispatchError as error:
            print(str(error).partition(".")[0])
