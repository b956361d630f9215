"""Loading the optional C extensions."""

import importlib
import os
import zlib
from typing import Any


def is_set(variable: str) -> bool:
    """Whether an environment variable turns its option on."""
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def load_extension(name: str) -> Any:
    """The module, or None if it was not built or ``PYNATIVE_PURE`` turns it off."""
    if is_set("PYNATIVE_PURE"):
        return None
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def _is_stale(module: Any) -> bool:
    """Whether this is a checkout whose C files have changed since the module was built."""
    folder = os.path.join(os.path.dirname(__file__), "c")
    if not os.path.isdir(folder):
        return False
    checksum = 0
    for name in sorted(os.listdir(folder)):
        if name.endswith((".c", ".h")):
            with open(os.path.join(folder, name), "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return bool(module.checksum != checksum >> 1)


def _load_kernels() -> Any:
    module = load_extension("ops._kernels")
    if module is None or _is_stale(module):
        return None
    module.use_avx2(not is_set("PYNATIVE_NO_AVX2"))
    return module


compiled = _load_kernels()
"""The kernels of ops/c/, or None where the NumPy kernels must serve."""
