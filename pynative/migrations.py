"""Opens the pickles of earlier releases, which name classes and functions by their old modules.

New pickles name only public modules, such as ``pynative`` and ``pynative.return_types``, so moving
a definition needs no new row here.
"""

import importlib
import sys
from types import ModuleType, SimpleNamespace

from pynative import backend, devices, return_types, run_info
from pynative.api import backends, exchange, inspection, methods
from pynative.backend import executable
from pynative.debug import tools as debug_tools
from pynative.precision.tools import audit, record, tune_autocast
from pynative.settings import AutocastPolicy


def _imported_on_use(module_name: str, *names: str) -> ModuleType:
    """A stand-in that has these names of a module, and imports the module when one is needed."""

    def load(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return getattr(importlib.import_module(module_name), name)

    stand_in = ModuleType(module_name)
    vars(stand_in)["__getattr__"] = load
    return stand_in


# For each module that no longer exists, an object that has the module's old names as attributes.
# That object can be a module, or a SimpleNamespace if a name has changed too.
_FORMER_MODULES: dict[str, object] = {
    "pynative.backend.calling": executable,
    "pynative.debug.audit": return_types,  # Python imports a package before the modules in it.
    "pynative.debug.audit.findings": return_types,
    "pynative.debug.audit.gradients": return_types,
    "pynative.debug.audit.report": return_types,
    "pynative.exchange": exchange,
    "pynative.inspection": inspection,
    "pynative.location": run_info,
    "pynative.methods": methods,
    "pynative.mode": SimpleNamespace(Policy=AutocastPolicy),
    "pynative.plan.running": executable,
    "pynative.torch.cures": _imported_on_use(
        "pynative.torch.policies", "Handle", "apply", "snippet"
    ),
    # A model that was saved whole after `pn.torch.apply` names these functions.
    "pynative.torch.keeping": _imported_on_use(
        "pynative.torch.float32_modules", "run_in_float32", "stay_unfused"
    ),
}
sys.modules.update(_FORMER_MODULES)  # type: ignore[arg-type]

# These names have moved out of a module that still exists.
vars(debug_tools).update(audit=audit, record=record, tune_autocast=tune_autocast)
vars(backend).update(Backend=devices.Backend)
vars(devices).update(
    register_backend=backends.register_backend, register_kernel=backends.register_kernel
)
