"""Ctrl-C at any function entry of a wrapped call leaves torch as it was."""

import pytest
import torch
from interrupts import dispatcher_state, interrupted_at_each_entry
from torch_names import torch_names

import pynative as pn
from pynative.precision.rollback import Rollback
from pynative.torch import autocast_key, autocasting, private


def torch_state():
    return (
        private.count_dispatch_modes(),
        torch._C._len_torch_function_stack(),
        torch._C._dispatch_tls_is_dispatch_key_included(autocast_key.KEY),
        autocasting.nesting_depth(),
        torch.is_autocast_enabled("cpu"),
        torch.autocast.__init__,
        torch.nn.Module._call_impl,
        torch.optim.Optimizer.__getattribute__,
        len(torch.nn.modules.module._global_forward_hooks),
    )


@pytest.mark.parametrize("dtype", [None, pn.float16])
def test_an_interrupted_audit_leaves_torch_as_it_was(dtype, monkeypatch):
    # Registering all of autocast's kernels would add thousands of entries that are alike.
    monkeypatch.setattr(autocast_key, "_needed_for", lambda policy: frozenset())
    model, x = torch.nn.Identity(), torch.ones(1)

    def call():
        with pn.autocast(dtype):
            pn.audit(pn.torch.wrap(model, lambda: -x))

    before = dispatcher_state(), torch_state()
    for count, _ in enumerate(interrupted_at_each_entry(call)):
        assert (dispatcher_state(), torch_state()) == before, f"after entry {count}"
    assert count > 200


def test_an_interrupted_trial_leaves_torch_as_it_was(monkeypatch):
    monkeypatch.setattr(autocast_key, "_needed_for", lambda policy: frozenset())

    def call():
        with pn.autocast(keep_float32=["0"]), Rollback("tune_autocast"):
            pn.torch.wrap(None, lambda: None)()

    before = dispatcher_state(), torch_state()
    for count, _ in enumerate(interrupted_at_each_entry(call)):
        assert (dispatcher_state(), torch_state()) == before, f"after entry {count}"
    assert count > 50


def test_an_interrupted_emulation_leaves_every_name_as_it_was(monkeypatch):
    monkeypatch.setattr(autocast_key, "_needed_for", lambda policy: frozenset())
    monkeypatch.setattr(autocast_key, "_custom_autocast_ops", set)

    def call():
        with pn.torch.emulate_cuda():
            torch.ones(1).cuda()

    call()
    before = dispatcher_state(), torch_state(), torch_names()
    for count, _ in enumerate(interrupted_at_each_entry(call)):
        assert (dispatcher_state(), torch_state(), torch_names()) == before, f"after entry {count}"
    assert count > 200
