"""What an op is: dtypes, promotion, specs, definitions, the registry and the built-in library."""

import importlib
from typing import TYPE_CHECKING

from ops import hints as _hints
from ops import library as library  # Importing it registers the built-ins.
from ops import migrations as migrations
from ops import public as _public
from ops.args import Arg, In, Input
from ops.casting import Array
from ops.dtype import Bool, Complex, Float, Int, Number, TypeId, UInt
from ops.errors import DefinitionError, DispatchError
from ops.formats import Format
from ops.infer import broadcast, checked_axis, reduced_shape, same_size, shape_of_rank
from ops.op_def import OpDef
from ops.registry import get_op_def, list_ops, register
from ops.spec import TensorSpec

if TYPE_CHECKING:
    from ops import ge

__all__ = [
    "Arg",
    "Array",
    "Bool",
    "Complex",
    "DefinitionError",
    "DispatchError",
    "Float",
    "Format",
    "In",
    "Input",
    "Int",
    "Number",
    "OpDef",
    "TensorSpec",
    "TypeId",
    "UInt",
    "broadcast",
    "checked_axis",
    "ge",
    "get_op_def",
    "list_ops",
    "reduced_shape",
    "register",
    "same_size",
    "shape_of_rank",
]
_public.set_public_module(__name__, map(globals().get, __all__))


def __getattr__(name: str) -> object:
    if name == "ge":  # Its enums are slow to make, and few programs need them.
        return importlib.import_module("ops.ge")
    hint = _hints.name_hint(name)
    hint = hint and f"This package defines ops, and pynative calls them. {hint}"
    raise _hints.no_attribute("module 'ops'", name, hint)
