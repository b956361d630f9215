"""The example package installs, and its op is found with no import."""

import shutil

import pytest
from subprocesses import ROOT, run_python

pytestmark = pytest.mark.slow

PROGRAM = """
import sys

import numpy as np

import pynative as pn

rng = np.random.default_rng(0)
q, k, v = (pn.asarray(rng.normal(size=shape)) for shape in [(2, 5, 4), (2, 7, 4), (2, 7, 3)])
assert "blockwise_attention" not in sys.modules

for causal in (False, True):
    def ours(*inputs):
        return pn.run_op("blockwise_attention", *inputs, causal=causal, block=3).output.sum()

    def built_in(*inputs):
        return pn.scaled_dot_product_attention(*inputs, is_causal=causal).sum()

    with pn.record() as calls:
        value, gradients = pn.value_and_grad(ours, (0, 1, 2))(q, k, v)
    assert len(calls.filter("blockwise_attention_backward")) == 1
    expected, expected_gradients = pn.value_and_grad(built_in, (0, 1, 2))(q, k, v)
    for found, wanted in zip([value, *gradients], [expected, *expected_gradients], strict=True):
        np.testing.assert_allclose(found.numpy(), wanted.numpy(), atol=1e-12)
    pn.check_op("blockwise_attention", (q, k, v, {"causal": causal, "block": 3}))
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    shutil.copytree(ROOT / "examples" / "blockwise-attention", folder / "source")
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", "site"]
    done = run_python("-W", "ignore", "-m", "pip", "install", *options, "./source", cwd=folder)
    assert done.returncode == 0, done.stderr
    return folder / "site"


def test_the_command_line_finds_the_op(site, tmp_path):
    def pynative(*words):
        done = run_python("-m", "pynative", *words, cwd=tmp_path, path=[site])
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "blockwise_attention.blockwise_attention " in pynative("ops")
    explained = pynative("explain", "blockwise_attention", "f16[5,4]", "f16[7,4]", "f16[7,3]")
    assert "float16[5, 3]" in explained and "float32[5]" in explained


def test_the_op_agrees_with_the_built_in_and_has_one_backward_call(site, tmp_path):
    done = run_python("-c", PROGRAM, cwd=tmp_path, path=[site])
    assert done.returncode == 0, done.stderr
