"""The native kernels in the docs compile, and pass `check_op`."""

import re
import shutil
import subprocess

import pytest
from subprocesses import ROOT, run_python

PAGE = (ROOT / "docs" / "shipping-ops.md").read_text(encoding="utf-8")
(C_SOURCE,) = re.findall(r"^```c\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
WITH_CTYPES, WITH_NUMBA = re.findall(r"^```py\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
CHECK = """
sample = np.float32([[-1, 2, 3], [4, -5, 6]]), {"slope": 0.5}
pn.check_op(leaky, sample, reference=lambda x, slope: np.maximum(x, slope * x))
"""


@pytest.mark.skipif(shutil.which("cc") is None, reason="there is no C compiler")
def test_the_kernel_in_c(tmp_path):
    (tmp_path / "leaky.c").write_text(C_SOURCE)
    subprocess.run(re.search("`(cc .*?)`", PAGE)[1].split(), cwd=tmp_path, check=True)
    done = run_python("-c", WITH_CTYPES + CHECK, cwd=tmp_path)
    assert done.returncode == 0, done.stderr


def test_the_kernel_in_numba_needs_its_read_only_type(tmp_path):
    pytest.importorskip("numba")
    done = run_python("-c", WITH_NUMBA + CHECK, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    writable = WITH_NUMBA.replace("readonly=True", "readonly=False")
    assert "No matching definition" in run_python("-c", writable + CHECK, cwd=tmp_path).stderr
