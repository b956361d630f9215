"""An eager-mode op dispatcher that explains every decision. Import it as ``pn``."""

from pynative import _shadowing as _shadowing  # First, before anything imports `ops`.

# isort: split
import importlib as _importlib
from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from ops.dtype import (
    Bool,
    Complex,
    Float,
    Int,
    Number,
    TypeId,
    UInt,
    bfloat16,
    complex64,
    complex128,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from ops.dtype import bool_ as bool
from ops.errors import DefinitionError, DispatchError
from ops.formats import Format
from ops.public import set_public_module as _set_public_module
from ops.registry import predict_out_type
from ops.spec import TensorSpec
from pynative import fft, linalg, random
from pynative import migrations as migrations
from pynative.api import exchange as _exchange
from pynative.api import functions as _functions
from pynative.api import inspection as _inspection
from pynative.api import methods as _methods
from pynative.api import migration_hints as _migration_hints
from pynative.api import operators as _operators
from pynative.api.backends import register_backend, register_kernel
from pynative.api.exchange import from_dlpack
from pynative.api.functions import *  # noqa: F403
from pynative.api.inspection import broadcast_shapes, can_cast, finfo, iinfo, isdtype, result_type
from pynative.api.weights import Checkpoint, load, save
from pynative.backend.executable import current_run_info
from pynative.debug.breakpoints import break_on, nonfinite
from pynative.debug.tools import check_op, compare_rules
from pynative.defining import op
from pynative.devices import Backend
from pynative.dispatch import explain, run_op
from pynative.grad import LossScaler, all_finite, grad, value_and_grad, vjp
from pynative.precision.tools import audit, compare, record, sensitivity, tune_autocast
from pynative.random import dropout
from pynative.replay import accelerated
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import autocast, device, observe, promotion, scope
from pynative.tensor import Parameter, Tensor

__version__ = "0.1.0"
__array_api_version__ = _inspection.API_VERSIONS[-1]
__array_namespace_info__ = _inspection.NamespaceInfo
newaxis = None

__all__ = [
    "Backend",
    "Bool",
    "Checkpoint",
    "Complex",
    "DefinitionError",
    "DispatchError",
    "Float",
    "Format",
    "FrontendOpRunInfo",
    "Int",
    "LossScaler",
    "Number",
    "Parameter",
    "Tensor",
    "TensorSpec",
    "TypeId",
    "UInt",
    "accelerated",
    "all_finite",
    "audit",
    "autocast",
    "bfloat16",
    "bool",
    "break_on",
    "broadcast_shapes",
    "can_cast",
    "check_op",
    "compare",
    "compare_rules",
    "complex128",
    "complex64",
    "current_run_info",
    "device",
    "dropout",
    "e",
    "explain",
    "fft",
    "finfo",
    "float16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "from_dlpack",
    "grad",
    "iinfo",
    "inf",
    "int16",
    "int32",
    "int64",
    "int8",
    "isdtype",
    "linalg",
    "load",
    "nan",
    "newaxis",
    "nonfinite",
    "observe",
    "op",
    "pi",
    "predict_out_type",
    "promotion",
    "random",
    "record",
    "register_backend",
    "register_kernel",
    "result_type",
    "run_op",
    "save",
    "scope",
    "sensitivity",
    "tune_autocast",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
    "value_and_grad",
    "vjp",
]
__all__ += [name for name in vars(_functions) if not name.startswith("_")]

if TYPE_CHECKING:
    from pynative import torch as torch
else:

    def __getattr__(name: str) -> object:
        """``pn.torch`` is imported on first use, as it imports PyTorch."""
        if name != "torch":
            _migration_hints.missing_in_module(__name__, name)
        return _importlib.import_module("pynative.torch")


_set_public_module(__name__, map(globals().get, __all__))
_operators.install()
_methods.install()
_exchange.install()
_migration_hints.install(fft, linalg, random)
