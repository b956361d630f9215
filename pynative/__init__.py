"""An eager-mode op dispatcher that explains every decision. Import it as ``pn``."""

from pynative import _shadowing as _shadowing  # First, before anything imports `ops`.

# isort: split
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
from ops.errors import DispatchError
from ops.formats import Format
from ops.registry import predict_out_type
from ops.spec import TensorSpec
from pynative import functions as _functions
from pynative import operators as _operators
from pynative.backend.calling import current_run_info
from pynative.check import check_op
from pynative.debug.breakpoints import break_on
from pynative.debug.compare import compare_rules
from pynative.debug.recording import record
from pynative.dispatch import explain, op, result_type, run_op
from pynative.functions import *  # noqa: F403
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import autocast, observe, promotion, scope
from pynative.tensor import Parameter, Tensor

__version__ = "0.1.0"
__all__ = [
    "Bool",
    "Complex",
    "DispatchError",
    "Float",
    "Format",
    "FrontendOpRunInfo",
    "Int",
    "Number",
    "Parameter",
    "Tensor",
    "TensorSpec",
    "TypeId",
    "UInt",
    "autocast",
    "bfloat16",
    "bool",
    "break_on",
    "check_op",
    "compare_rules",
    "complex128",
    "complex64",
    "current_run_info",
    "explain",
    "float16",
    "float32",
    "float64",
    "int16",
    "int32",
    "int64",
    "int8",
    "observe",
    "op",
    "predict_out_type",
    "promotion",
    "record",
    "result_type",
    "run_op",
    "scope",
    "uint16",
    "uint32",
    "uint64",
    "uint8",
]
__all__ += [name for name in vars(_functions) if not name.startswith("_")]

_operators.install()
