"""Stored pickles name classes and functions by module, so a module that moved keeps its name."""

import sys

from pynative import plan, run_info
from pynative.api import exchange, inspection, methods

sys.modules.update(
    {
        "pynative.backend.calling": plan,
        "pynative.exchange": exchange,
        "pynative.inspection": inspection,
        "pynative.location": run_info,
        "pynative.methods": methods,
    }
)
