"""Run Python as a user would, in a process with an op registry of its own."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]


def run_python(*args, cwd, path=(), typed=None):
    """Run with warnings as errors, importing from `path` first and then from this checkout."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*path, ROOT])), "PYTHONUTF8": "1"}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # Compiling anew would be most of each run.
    command = [sys.executable, "-W", "error", *map(str, args)]
    return subprocess.run(
        command,
        cwd=cwd,
        env=env,
        input=typed,
        capture_output=True,
        encoding="utf-8",
        timeout=120,
        check=False,
    )
