"""Stored pickles name classes and functions by module, so a module that moved keeps its name."""

import importlib
import sys
import types

from pynative import plan, run_info
from pynative.api import exchange, inspection, methods
from pynative.debug import tools as debug_tools
from pynative.precision.tools import audit, tune_autocast

sys.modules.update(
    {
        "pynative.backend.calling": plan,
        "pynative.exchange": exchange,
        "pynative.inspection": inspection,
        "pynative.location": run_info,
        "pynative.methods": methods,
    }
)
vars(debug_tools).update(audit=audit, tune_autocast=tune_autocast)


def _alias_lazily(old_name: str, new_name: str, members: str) -> None:
    """Keep an old module name for some members. The new module is imported on first use."""

    def load(member: str) -> object:
        if member not in members.split():
            raise AttributeError(f"module {old_name!r} has no attribute {member!r}")
        return getattr(importlib.import_module(new_name), member)

    sys.modules[old_name] = types.ModuleType(old_name)
    vars(sys.modules[old_name])["__getattr__"] = load


_alias_lazily(
    "pynative.debug.audit.findings", "pynative.precision.findings", "Finding Gap Kind Range"
)
_alias_lazily("pynative.debug.audit.gradients", "pynative.precision.gradients", "Scales")
_alias_lazily("pynative.debug.audit.report", "pynative.precision.report", "Report")
_alias_lazily("pynative.torch.cures", "pynative.torch.policies", "Handle apply snippet")
# A model that was saved whole after `pn.torch.apply` names these functions.
_alias_lazily(
    "pynative.torch.keeping", "pynative.torch.float32_modules", "run_in_float32 stay_unfused"
)
