"""What `import pynative` adds to NumPy's import. Run as `python benchmarks/importing.py`."""

import os
import subprocess
import sys
import tempfile

from timing import machine, table

PROBE = """
from time import perf_counter as now
start = now()
import numpy
middle = now()
import pynative
print(middle - start, now() - middle)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", PROBE]
        runs = [subprocess.check_output(command, env=env).split() for _ in range(20)]
    numpy, ours = (min(map(float, column)) * 1e3 for column in zip(*runs, strict=True))
    rows = [
        ["numpy", f"{numpy:.0f}", "1.00"],
        ["pynative, after it", f"{ours:.0f}", f"{ours / numpy:.2f}"],
    ]
    print(machine("numpy", "attrs"), table(["Import", "ms", "/ NumPy"], rows), sep="\n\n")


if __name__ == "__main__":
    main()
