"""The example of a backend runs every op, on PyTorch's tensors."""

import numpy as np
import pytest
import torch
import torch_backend
from on_devices import ALL_SAMPLES, FLOATS, run_sample
from subprocesses import ROOT, run_python

import pynative as pn

torch_backend.register("torch", "cpu")


@pytest.mark.parametrize("name", ALL_SAMPLES)
def test_every_op_gives_the_cpus_result(name):
    for sample in ALL_SAMPLES[name]:
        for dtype in FLOATS:
            expected, on_cpu = run_sample(name, sample, "cpu", dtype)
            found, on_torch = run_sample(name, sample, "torch", dtype)
            assert found == expected
            for ours, theirs in zip(on_cpu, on_torch, strict=True):
                values = (each.numpy().astype(complex) for each in (theirs, ours))
                np.testing.assert_allclose(*values, rtol=4 * pn.finfo(dtype).eps)


def test_the_example(tmp_path):
    x, w = torch.arange(4.0), torch.linspace(-1, 1, 8).reshape(4, 2)
    result = run_python(ROOT / "examples" / "torch_backend.py", cwd=tmp_path)
    assert "float16[2] on torch" in result.stdout, result.stderr
    assert f"loss {(x @ w).softmax(0)[0]:.2f}" in result.stdout
