"""An object of each kind that users pickle, made through public names alone.

With a release on the path, `python tests/support/stored_objects.py FILE` stores its pickles.
"""

import base64
import json
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from users_ops import bounds, lerp

import ops
import pynative as pn

HAS_ML_DTYPES = find_spec("ml_dtypes") is not None


class TaggedTensor(pn.Tensor):
    """A user's subclass, which has state of its own."""


def error_of(call):
    try:
        call()
    except pn.DispatchError as error:
        return error
    raise AssertionError("it was not refused")


def tensors():
    values = np.array([[1, -2, 0], [3, 4, 5]])
    names = ["bool", "int8", "uint64", "float16", "float32", "float64", "complex64"]
    on_meta = pn.ones((2, 3), dtype=pn.float16, device="meta")
    tagged = TaggedTensor(values, "int8")
    tagged.tag = "bias"
    return {
        **{name: pn.Tensor(values, name) for name in names},
        "0-d": pn.Tensor(2.5),
        "empty": pn.zeros((0, 3)),
        "view": pn.Tensor(values).T[::-1],
        "Parameter": pn.Parameter(pn.to_format(pn.Tensor(values, "int16"), "NHWC"), name="w"),
        "tiled": pn.to_format(pn.Tensor(values, "int8"), "FRACTAL_NZ", c0=4),
        "meta": on_meta,
        "Parameter on meta": pn.Parameter(on_meta, name="w"),
        "subclass": tagged,
    }


def ml_dtypes_tensors():
    names = ["bfloat16", "float8_e4m3fn", "float8_e5m2"] if HAS_ML_DTYPES else []
    return {name: pn.Tensor([1.0, -2.5, 0.0], name) for name in names}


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
        "meta device": pn.ones(1, device="meta").device,
        "meta spec": pn.ones(1, device="meta").spec,
        "GE dtypes": [ops.ge.DataType.DT_FLOAT16, ops.ge.ProtoDataType.DT_FLOAT16],
        "out types": [pn.predict_out_type(name) for name in ("add", "top_k", "unstack")],
        "input markers": [ops.In, ops.Input(group=None, dtypes=pn.Float(), write=True)],
        "a user's op": lerp,
        "a user's named result": bounds([pn.Tensor([1.0, 4.0]), pn.Tensor([2.0, 3.0])]),
        "namespace info": pn.__array_namespace_info__(),
    }


def training_state():
    scaler = pn.LossScaler(init_scale=1024.0, growth_interval=3)
    for is_finite in (False, True, True):
        scaler.adjust(is_finite)
    generator = pn.random.default_rng(0)
    generator.integers(100, size=3)
    return {"LossScaler": scaler, "Generator": generator}


def scopes():
    return {
        "autocast off": pn.autocast(None),
        "device": pn.device("meta"),
        "scope": pn.scope("encoder"),
        "observe": pn.observe(repr),
    }


def reports():
    def overflows(x):
        with pn.scope("head"):
            return (x * 300) @ (x * 300)

    def leaves_for_numpy(x):
        return pn.Tensor((x @ x).numpy() * 2)

    x = pn.ones((2, 2))
    with pn.autocast(pn.float16, keep_float32=["tail"]):
        forward = pn.audit(overflows, x)
        backward = pn.audit(pn.grad(lambda x: pn.sum(x @ x) * 1e6), x)
        inconclusive = pn.audit(leaves_for_numpy, x / 3)
        with pn.record() as recording:
            x @ x
    integers, halves = pn.ones(2, dtype=pn.int32), pn.ones(2, dtype=pn.float16)
    return {
        "Report": forward,
        "Report of a backward pass": backward,
        "Report with a gap": inconclusive,
        "Finding": forward.culprit,
        "Gap": inconclusive.gaps[0],
        "OpGradInfo": backward.culprit.op_grad_info,
        "summary of casts": recording.casts(),
        "comparison of rules": pn.compare_rules(
            lambda: integers + halves, rules=("torch", "numpy")
        ),
    }


def public_names():
    """The public classes, functions and methods, which are pickled by name. Ops are in `others`."""
    op_names = set(ops.list_ops())
    modules = (pn, pn.random, ops, ops.ge)
    found = {f"{x.__name__}.{name}": getattr(x, name) for x in modules for name in x.__all__}
    found |= {f"Tensor.{name}": x for name, x in vars(pn.Tensor).items() if name[0] != "_"}
    return {
        name: value
        for name, value in found.items()
        if callable(value)
        and value.__module__.split(".")[0] in ("ops", "pynative")
        and name.removeprefix("pynative.") not in op_names
    }


def stored_objects():
    groups = [tensors, ml_dtypes_tensors, named_results, errors, others]
    groups += [training_state, scopes, reports, public_names]
    return {f"{each.__name__}: {name}": x for each in groups for name, x in each().items()}


if __name__ == "__main__":
    import stored_objects as by_name  # So that no pickle names `__main__`.

    assert HAS_ML_DTYPES, "Install the bf16 extra, whose tensors are stored too."
    pickles = {
        name: base64.b64encode(pickle.dumps(value)).decode()
        for name, value in by_name.stored_objects().items()
    }
    Path(sys.argv[1]).write_text(json.dumps(pickles, indent=1) + "\n")
