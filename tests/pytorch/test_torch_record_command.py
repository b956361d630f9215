"""`pynative record --torch` on a script with threads."""

from subprocesses import run_python

SCRIPT = """
import torch
from concurrent.futures import ThreadPoolExecutor

with ThreadPoolExecutor(1) as pool:
    pool.submit(torch.tanh, torch.ones(2)).result()
"""


def test_torchs_ops_in_the_scripts_threads_are_recorded(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_python("-m", "pynative", "record", "--torch", "train.py", cwd=tmp_path)
    assert (result.returncode, "aten.tanh" in result.stdout) == (0, True), result.stderr
    assert "only with --torch" not in result.stderr


def test_without_the_option_an_empty_recording_names_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    result = run_python("-m", "pynative", "record", "train.py", cwd=tmp_path)
    assert "torch's ops are recorded only with --torch" in result.stderr
