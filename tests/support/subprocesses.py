"""Run Python as a user would, in a process with an op registry of its own."""

import os
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
ENVIRONMENT = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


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


def on_two_ranks(command_for, folder):
    """Run a command for each rank, and return what each printed."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    commands = [[sys.executable, *command_for(str(rank))] for rank in range(2)]
    ranks = [subprocess.Popen(x, env=ENVIRONMENT, cwd=folder, **options) for x in commands]
    try:
        return [each.communicate(timeout=300)[0] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
