"""Loading the optional C extensions."""

import importlib
import os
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
