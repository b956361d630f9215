"""`pn.torch.watch` under the training libraries, on two ranks, and in its example."""

import re
import sys

import pytest
from subprocesses import ROOT, SUPPORT, on_two_ranks, run_python

SCRIPT = SUPPORT / "watched_libraries.py"


def test_trainer_with_lora_accelerate_and_lightning(tmp_path):
    result = run_python("-W", "ignore", SCRIPT, cwd=tmp_path)
    assert "All checks passed." in result.stdout, result.stderr
    assert "could not" not in result.stderr and "no call" not in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="It names Linux's loopback device.")
def test_ddp_and_lightning_on_two_ranks(tmp_path):
    for printed in on_two_ranks(lambda rank: [SCRIPT, rank], tmp_path):
        assert "All checks passed." in printed, printed


def test_the_example(tmp_path):
    result = run_python(ROOT / "examples" / "watch_training.py", cwd=tmp_path)
    assert "failed: the output of the model holds inf or NaN" in result.stderr, result.stderr
    assert "Culprit: overflow in aten.bmm at " in result.stdout
    assert "keep_float32=['attention.scores']" in result.stdout
    assert re.search(r"the same training runs (\d+) of \1 steps", result.stdout)
