"""Makes sure that ``import ops`` finds our package, since the name is a common one."""

import importlib
import importlib.util
import os


def _check() -> None:
    # Look before importing: a user's ops.py may itself import pynative.
    spec = importlib.util.find_spec("ops")
    if spec is None:
        raise ImportError("pynative needs its package 'ops', which is missing. Reinstall pynative.")
    folders = list(spec.submodule_search_locations or ())
    has_our_files = any(os.path.exists(f"{each}/op_def.py") for each in folders)
    if not has_our_files or not hasattr(importlib.import_module("ops"), "OpDef"):
        raise ImportError(
            f"pynative needs its package 'ops', but {spec.origin or folders[0]} has that name.\n"
            "Rename that file, or uninstall the distribution that owns it and reinstall pynative."
        )


_check()
