"""Looks up dtypes, ops and rule sets by any name that a person would type."""

import contextlib
import sys

from ops.dtype import ALL_DTYPES, Number, as_dtype, float16, float32, float64, int64
from ops.errors import shown, suggest
from ops.migration_hints import BY_NAME, PRIMITIVES
from ops.op_def import AnyOp
from ops.promotion import RuleSet, get_rule_set
from ops.registry import UnknownOpError, get_op_def, registered_ops
from pynative.cli.usage import UsageError

DTYPE_NAMES: dict[str, Number] = {
    **{name.lower(): each for each in ALL_DTYPES for name in (each.name, each.dump_text)},
    **{f"fp{each.nbits}": each for each in (float16, float32, float64)},
    "half": float16,
    "single": float32,
    "double": float64,
    "long": int64,
}
_GENERICS = ("number", "int", "uint", "float", "complex")


def dtype_named(word: str) -> Number:
    """Return the dtype for a name such as ``float16``, ``F16``, ``fp16`` or ``half``."""
    name = word.strip().lower()
    if name in DTYPE_NAMES or name in _GENERICS:
        return DTYPE_NAMES.get(name) or as_dtype(name)  # A generic's error lists its widths.
    hint = suggest(name, DTYPE_NAMES) or " Try float32, int64 or bool."
    raise UsageError(f"{shown(word)} is not a dtype.{hint}")


def op_named(word: str) -> AnyOp:
    """Return the op for a name or an alias, in any letter case."""
    name = word.strip()
    try:
        with contextlib.redirect_stdout(sys.stderr):  # A plug-in's output would corrupt the JSON.
            return get_op_def(name)
    except UnknownOpError as error:
        if BY_NAME.get(name) not in PRIMITIVES:  # MindSpore's GeLU is not our gelu.
            for op in registered_ops():
                if name.lower() in map(str.lower, (op.name, *op.aliases)):
                    return op
        if name in BY_NAME or error.__cause__ is not None:
            raise UsageError(str(error)) from None
        hint = "" if str(error).endswith("?") else " 'pynative ops' lists them."
        raise UsageError(f"{error}{hint} For one of your own, give --import MODULE.") from None


def rules_named(word: str) -> RuleSet:
    """Return the rule set for a name, in any letter case."""
    return get_rule_set(word.strip().lower())
