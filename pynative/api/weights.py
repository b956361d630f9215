"""Tensors in safetensors files."""

import importlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from ops.device import CPU, META, Device
from ops.dtype import ALL_DTYPES, Number, complex128
from ops.errors import DispatchTypeError, DispatchValueError, MissingExtraError, errors_of, shown
from pynative.api.functions import asarray, empty
from pynative.context import current_settings
from pynative.tensor import Tensor, wrap

_OTHER_FORMATS = (".pt", ".pth", ".ckpt", ".npy", ".npz", ".pkl")
_IRREGULAR_CODES = {"F8E4M3FN": "F8_E4M3", "F8E5M2": "F8_E5M2"}
_DTYPES = {_IRREGULAR_CODES.get(x.dump_text, x.dump_text.upper()): x for x in ALL_DTYPES}


def load(path: str | os.PathLike[str], device: str | None = None) -> dict[str, Tensor]:
    """The tensors of a safetensors file, by name. On the meta device, only its header is read."""
    with errors_of("load"):
        safetensors, file = _library(), _checked_path(path)
        target = Device(device) if device is not None else current_settings().device or CPU
        with open(file, "rb") as stream:  # For the system's own error, which names the file.
            try:
                if target is META:
                    return _from_header(file, safetensors.safe_open(file, "numpy"))
                entries = dict(safetensors.deserialize(stream.read()))
            except safetensors.SafetensorError as error:
                raise DispatchValueError(
                    f"{file} is cut short, or is no safetensors file: {error}."
                ) from None
        tensors = {}
        for name in sorted(entries):
            entry = entries.pop(name)
            array = np.frombuffer(entry["data"], _dtype(file, name, entry["dtype"]).dtype)
            array = array if np.little_endian else array.byteswap()
            tensors[name] = asarray(wrap(array.reshape(entry["shape"])), device=target)
        return tensors


def _from_header(file: str, opened: Any) -> dict[str, Tensor]:
    with opened:
        entries = {name: opened.get_slice(name) for name in sorted(opened.keys())}
        return {
            name: empty(x.get_shape(), dtype=_dtype(file, name, x.get_dtype()), device=META)
            for name, x in entries.items()
        }


def save(tensors: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Write tensors by name as a safetensors file, whole or not at all. Formats are not kept."""
    from pynative.writing import write_whole  # Its pathlib would add 5 ms to `import pynative`.

    with errors_of("save"):
        safetensors = _library()
        if not isinstance(tensors, Mapping):
            raise DispatchTypeError(f"tensors must be a dict by name, not {shown(tensors)}.")
        file, arrays = _checked_path(path), {}
        if os.path.splitext(file)[1].lower() in _OTHER_FORMATS:
            raise DispatchValueError(f"{file} names another format. End it in .safetensors.")
        for name, value in tensors.items():
            if not isinstance(name, str) or name == "__metadata__":
                raise DispatchTypeError(f"{shown(name)} cannot be a name in a safetensors file.")
            with errors_of(repr(name)):
                tensor = asarray(value, device=CPU)
                if tensor.dtype is complex128:
                    raise DispatchTypeError("safetensors has no complex128. Use pn.astype.")
            # The library reads an array's memory as it lies, whatever its strides.
            arrays[name] = np.asarray(tensor.numpy(), order="C")
    write_whole(file, safetensors.numpy.save(arrays))


def _library() -> Any:
    try:
        importlib.import_module("safetensors.numpy")
    except ImportError:
        raise MissingExtraError(
            "it needs the safetensors extra. Install pynative with it."
        ) from None
    return importlib.import_module("safetensors")


def _checked_path(path: object) -> str:
    if not isinstance(path, str | os.PathLike):
        raise DispatchTypeError(f"path must be a string or a path, not {shown(path)}.")
    return os.fspath(path)


def _dtype(file: str, name: str, code: str) -> Number:
    if code not in _DTYPES:
        raise DispatchTypeError(f"{file} has {name!r} as {code}, which is not a dtype here.")
    return _DTYPES[code]
