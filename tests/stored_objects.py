"""An object of each kind that users pickle, made through public names alone.

With a release on the path, `python tests/stored_objects.py FILE` stores its pickles of them.
"""

import base64
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import ops
import pynative as pn


def error_of(call):
    try:
        call()
    except pn.DispatchError as error:
        return error
    raise AssertionError("it was not refused")


def tensors():
    values = np.array([[1, -2, 0], [3, 4, 5]])
    names = ["bool", "int8", "uint64", "float16", "float32", "float64", "complex64"]
    return {
        **{name: pn.Tensor(values, name) for name in names},
        "0-d": pn.Tensor(2.5),
        "empty": pn.zeros((0, 3)),
        "view": pn.Tensor(values).T[::-1],
        "Parameter": pn.Parameter(pn.to_format(pn.Tensor(values, "int16"), "NHWC"), name="w"),
        "tiled": pn.to_format(pn.Tensor(values, "int8"), "FRACTAL_NZ", c0=4),
    }


def named_results():
    x = pn.Tensor([[2.0, 0.0], [0.0, 1.0]])
    functions = [pn.unique_all, pn.unique_counts, pn.unique_inverse, pn.finfo]
    functions += [pn.linalg.eig, pn.linalg.eigh, pn.linalg.qr, pn.linalg.slogdet, pn.linalg.svd]
    results = {function.__name__: function(x) for function in functions}
    return results | {"top_k": pn.top_k(x, 1), "iinfo": pn.iinfo(pn.int8)}


def errors():
    x = pn.ones(2, dtype=pn.int8)
    calls = {
        "type": lambda: pn.exp("a"),
        "value": lambda: x + pn.ones(3),
        "overflow": lambda: x + 300,
        "index": lambda: x[2],
        "axis": lambda: pn.sum(x, axis=1),
        "linalg": lambda: pn.linalg.inv(pn.zeros((2, 2))),
        "memory": lambda: pn.ones((2**29, 2**29)),
        "definition": lambda: pn.op(1),
        "unknown op": lambda: pn.run_op("no_such_op_at_all"),
        "exchange": lambda: x[::-1].__dlpack__(copy=False),
    }
    return {name: error_of(call) for name, call in calls.items()}


def others():
    x = pn.ones(2, dtype=pn.int8)
    info = pn.explain(pn.add, x, 0.5)
    return {
        "dtypes": [pn.bool, pn.int8, pn.bfloat16, pn.complex128, pn.Float(), pn.Number()],
        "type id": pn.TypeId.kNumberTypeFloat16,
        "specs": [pn.TensorSpec(None, pn.int8), pn.TensorSpec((None, 3), pn.bfloat16)],
        "tiled spec": pn.TensorSpec((4, 3, 1, 2), pn.float16, "FRACTAL_Z", c0=8, groups=2),
        "a number's spec": pn.explain(pn.add, x, 0.5).operands[1].given,
        "device": x.device,
        "formats": [pn.Format.DEFAULT, pn.Format.FRACTAL_NZ, ops.ge.Format.FORMAT_NHWC],
        "ops": [pn.add, pn.gelu, pn.linalg.svd, pn.fft.rfft, pn.Tensor.astype],
        "functions": [pn.result_type, pn.from_dlpack, pn.Tensor.reshape, pn.current_run_info],
        "cast": info.casts[0],
        "location": type(info.location)("model.py", 7),
        "autocast": pn.autocast(pn.float16, rules={"add": "low"}, keep_float32=["*.wo"]),
    }


def stored_objects():
    groups = (tensors, named_results, errors, others)
    return {f"{each.__name__}: {name}": x for each in groups for name, x in each().items()}


if __name__ == "__main__":
    pickles = {
        name: base64.b64encode(pickle.dumps(value)).decode()
        for name, value in stored_objects().items()
    }
    Path(sys.argv[1]).write_text(json.dumps(pickles, indent=1) + "\n")
