"""PyTorch's own samples of its ops give the same results through the bridge."""

import warnings

import pytest
import torch
from torch.utils import _pytree

import pynative as pn

pytestmark = pytest.mark.opinfo

UNINITIALIZED = ("empty", "new_empty")
SAMPLES_OF_EACH = 8


def entries():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return op_db


def call(entry, sample):
    """On copies, as a sample's op may write. An error is a result too."""
    torch.manual_seed(0)
    x, args, kwargs = _pytree.tree_map_only(
        torch.Tensor, same_in_new_memory, (sample.input, sample.args, sample.kwargs)
    )
    try:
        return entry(x, *args, **kwargs)
    except Exception as error:
        return error


def same_in_new_memory(x):
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.clone()
    copy = x.new_empty(0)
    return copy.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


def agrees(entry, ours, torchs):
    if isinstance(torchs, Exception) or isinstance(ours, Exception):
        return type(ours) is type(torchs)
    if entry.name.startswith(UNINITIALIZED) or entry.name == "resize_":
        return (ours.shape, ours.dtype) == (torchs.shape, torchs.dtype)
    try:
        torch.testing.assert_close(ours, torchs, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        return False
    return True


def samples_of(entry, dtype):
    torch.manual_seed(0)
    return list(entry.sample_inputs("cpu", dtype))[:SAMPLES_OF_EACH]


@pytest.mark.filterwarnings("ignore")
def test_float32_entries_give_torchs_bits():
    tried, differing = [each for each in entries() if each.supports_dtype(torch.float32, "cpu")], []
    for entry in tried:
        for sample in samples_of(entry, torch.float32):
            with pn.record():
                ours = pn.torch.wrap(None, call)(entry, sample)
            if not agrees(entry, ours, call(entry, sample)):
                differing.append(entry.full_name)
                break
    print(f"{len(tried) - len(differing)} of {len(tried)} agree. The others: {differing}")
    assert len(tried) - len(differing) >= 655


@pytest.mark.filterwarnings("ignore")
def test_an_audit_changes_no_float16_result():
    differing = []
    for entry in (each for each in entries() if each.supports_dtype(torch.float16, "cpu")):
        for sample in samples_of(entry, torch.float16):
            report = pn.audit(pn.torch.wrap(None, call), entry, sample)
            if not agrees(entry, report.result, call(entry, sample)):
                differing.append(entry.full_name)
    assert differing == []
