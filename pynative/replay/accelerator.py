"""Loads the compiled replay, if it was built and ``PYNATIVE_PURE`` does not turn it off."""

from types import ModuleType

from ops.args import REQUIRED
from ops.casting import FP_ERRORS_IGNORED
from ops.dtype import Number
from ops.extensions import load_extension
from ops.spec import INTERNED, TensorSpec
from pynative.backend import inputs
from pynative.backend.cpu.converting import NumberCast
from pynative.backend.cpu.inputs import TensorCast, WrittenTensor
from pynative.backend.cpu.outputs import wrap_plain_output
from pynative.backend.executable import RUNNING, Executable
from pynative.backend.writeback import COPIES
from pynative.context import (
    CONTEXT,
    PROCESS_WIDE,
    Call,
    Chain,
    Context,
    InterceptorStack,
    run_kernel,
)
from pynative.plan import index_parts
from pynative.replay import cache, keys
from pynative.replay.dispatcher import OpDispatcher, ReplayedCall
from pynative.replay.shape_generic import ShapeGenericPlan
from pynative.tensor import Tensor


def load_compiled(function_class: type) -> ModuleType | None:
    """The C module, ready for use. None where the Python replay must serve."""
    module: ModuleType | None = load_extension("pynative.replay._compiled")
    return module if module and _connect(module, function_class) else None


def _connect(module: ModuleType, function_class: type) -> bool:
    """Show the C code the slots that it reads, and the functions whose easy cases it knows.

    False if it already serves another import of pynative in this process.
    """
    classes = [Tensor, TensorSpec, Context, InterceptorStack, Executable, TensorCast, NumberCast]
    classes += [Chain, Call, ReplayedCall, OpDispatcher, function_class]
    classes += [cache.PlanCache, ShapeGenericPlan, WrittenTensor]
    slots = {
        f"{each.__name__}_{name}": slot for each in classes for name, slot in vars(each).items()
    }
    return module.connect(  # type: ignore[no-any-return]
        {
            **slots,
            "CONTEXT": CONTEXT,
            "PROCESS_WIDE": PROCESS_WIDE,
            "COPIES": COPIES,
            "run_kernel": run_kernel,
            "RUNNING": RUNNING,
            "FP_ERRORS_IGNORED": FP_ERRORS_IGNORED,
            "REQUIRED": REQUIRED,
            "NO_KEY": keys.NO_KEY,
            "TRUE_KEY": keys.attribute_key(True),
            "FALSE_KEY": keys.attribute_key(False),
            "operand_key": keys.operand_key,
            "sequence_key": keys.sequence_key,
            "index_key": keys.index_key,
            "attribute_key": keys.attribute_key,
            "dynamic_attribute_key": keys.dynamic_attribute_key,
            "operand_rank_key": keys.operand_rank_key,
            "sequence_rank_key": keys.sequence_rank_key,
            "index_rank_key": keys.index_rank_key,
            "shape_key": keys.shape_key,
            "Number": Number,
            "cache_module": cache,
            "INTERNED": INTERNED,
            "unchanged": inputs.unchanged,
            "unwrap_index": inputs.unwrap_index,
            "unwrap_data": inputs.unwrap_data,
            "unwrap_each_data": inputs.unwrap_each_data,
            "index_parts": index_parts,
            "wrap_plain_output": wrap_plain_output,
        }
    )
