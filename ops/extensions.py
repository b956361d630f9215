"""Loading the optional C extensions."""

import importlib
import os
import zlib
from typing import Any


def is_set(variable: str) -> bool:
    """Whether an environment variable turns its option on."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def load_extension(name: str) -> Any:
    """The module, or None if it was not built, is stale, or ``PYNATIVE_PURE`` turns it off."""
    if is_set("PYNATIVE_PURE"):
        return None
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    return None if _is_stale(module) else module


def _is_stale(module: Any) -> bool:
    """Whether this is a checkout whose C files have changed since the module was built."""
    folder = os.path.join(os.path.dirname(module.__file__), "c")
    if not os.path.isdir(folder):
        return False
    checksum = 0
    for name in sorted(os.listdir(folder)):
        if name.endswith((".c", ".h")):
            with open(os.path.join(folder, name), "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return bool(getattr(module, "checksum", None) != checksum >> 1)


compiled = load_extension("ops._kernels")
"""The kernels of ops/c/, or None where the NumPy kernels must serve."""
if compiled is not None:
    compiled.use_avx2(not is_set("PYNATIVE_NO_AVX2"))
