"""The example of a backend runs every op, on PyTorch's tensors."""

import pytest
import torch
import torch_backend
from on_devices import ALL_SAMPLES, assert_is_as_on_cpu
from subprocesses import ROOT, run_python

torch_backend.register("torch", "cpu")


@pytest.mark.parametrize("name", ALL_SAMPLES)
def test_every_op_gives_the_cpus_result(name):
    assert_is_as_on_cpu(name, "torch")


def test_the_example(tmp_path):
    x, w = torch.arange(4.0), torch.linspace(-1, 1, 8).reshape(4, 2)
    result = run_python(ROOT / "examples" / "torch_backend.py", cwd=tmp_path)
    assert "float16[2] on torch" in result.stdout, result.stderr
    assert f"loss {(x @ w).softmax(0)[0]:.2f}" in result.stdout
