"""Backends: each compiles a plan into an ``Executable`` for the arrays of its device.

``cpu/`` runs the ops' own NumPy kernels, and ``meta.py`` computes nothing. ``functional.py`` adapts
a library whose arrays cannot be written, which serves a user's ``pn.Backend`` and ``dask/``.
"""

from ops.device import CPU, META
from pynative.backend import cpu, meta
from pynative.backend.executable import Executable
from pynative.devices import BACKENDS
from pynative.plan import Plan

BACKENDS.update({CPU: cpu, META: meta})


def compile_plan(plan: Plan, similar: Executable | None = None) -> Executable:
    """Compile a plan for its device. The plan of ``similar`` differs from it only in sizes."""
    return BACKENDS[plan.device].compile(plan, similar)  # type: ignore[no-any-return]
