"""Loads the compiled replay, if it was built and ``PYNATIVE_PURE`` does not turn it off."""

from types import ModuleType

from ops.args import REQUIRED
from ops.casting import QUIET_CONTEXT
from ops.extensions import load_extension
from ops.spec import TensorSpec, spec_of
from pynative.mode import MODE, Mode
from pynative.plan import Plan, inputs, loading, results, running
from pynative.replay import keys
from pynative.replay.calls import Calls
from pynative.tensor import Tensor


def load_compiled(entry_class: type) -> ModuleType | None:
    """The C module, ready for use. None where the Python replay must serve."""
    module: ModuleType | None = load_extension("pynative.replay._compiled")
    return module if module and _connect(module, entry_class) else None


def _connect(module: ModuleType, entry_class: type) -> bool:
    """Show the C code the slots that it reads, and the functions whose easy cases it knows.

    False if it already serves another import of pynative in this process.
    """
    classes = (Tensor, TensorSpec, Mode, Plan, loading.CastLoader, Calls, entry_class)
    slots = {
        f"{each.__name__}_{name}": slot for each in classes for name, slot in vars(each).items()
    }
    return module.connect(  # type: ignore[no-any-return]
        {
            **slots,
            "MODE": MODE,
            "RUNNING": running.RUNNING,
            "QUIET_CONTEXT": QUIET_CONTEXT,
            "REQUIRED": REQUIRED,
            "NO_KEY": keys.NO_KEY,
            "TRUE_KEY": keys.attribute_key(True),
            "FALSE_KEY": keys.attribute_key(False),
            "operand_key": keys.operand_key,
            "sequence_key": keys.sequence_key,
            "index_key": keys.index_key,
            "attribute_key": keys.attribute_key,
            "unplanned_key": keys.unplanned_key,
            "load_data": loading.load_data,
            "load_each_data": loading.load_each_data,
            "index_parts": inputs.index_parts,
            "spec_of": spec_of,
            "finish_plain": results.finish_plain,
        }
    )
