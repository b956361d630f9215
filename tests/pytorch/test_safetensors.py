"""Safetensors files cross both ways with PyTorch's, in every dtype that both have."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import pynative as pn
from ops.dtype import ALL_DTYPES


@pytest.mark.parametrize("name", [x.name for x in ALL_DTYPES if x is not pn.complex128])
def test_both_ways(name, tmp_path):
    theirs = torch.tensor([[0, 1, 2], [3, 4, 6]]).to(getattr(torch, name))
    save_file({"x": theirs}, tmp_path / "theirs")
    ours = pn.load(tmp_path / "theirs")["x"]
    assert (ours.dtype.name, ours.tolist()) == (name, theirs.tolist())
    pn.save({"x": ours.T}, tmp_path / "ours")
    back = load_file(tmp_path / "ours")["x"]
    assert (back.dtype, back.tolist()) == (theirs.dtype, theirs.T.tolist())
