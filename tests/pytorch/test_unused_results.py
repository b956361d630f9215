"""If a function returns no tensor, the audit judges its unused results, but not by-products."""

import torch
from torch import nn

import pynative as pn


def audit(fn):
    with pn.autocast(pn.float16):
        return pn.audit(pn.torch.wrap(None, fn))


def nearly_opposite():
    """It should be [1000.2, -1000.1], whose mean is 0.05. It is [1000, -1000], whose mean is 0."""
    return torch.tensor([1000.2, -1000.1]) @ torch.eye(2)


def test_a_wrong_result_that_nothing_uses_has_a_culprit():
    def script():
        nearly_opposite().float().mean()

    assert audit(script).culprit.kind == "loss of accuracy"


def test_the_mean_that_layer_norm_also_returns_is_not_judged():
    def script():
        nn.functional.layer_norm(nearly_opposite(), (2,))

    assert audit(script).ok


class Product(torch.autograd.Function):
    """Like many a user's function, it computes both gradients whether or not they are needed."""

    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return gradient * w, gradient * x


def test_a_gradient_that_autograd_discards_is_not_judged():
    x = torch.tensor([300.0], requires_grad=True)

    def script():  # The gradient of the frozen w should be 300 * 300, which overflows float16.
        y = Product.apply(x.half(), torch.ones(1).half())
        y.backward(torch.full_like(y, 300))

    report = audit(script)
    assert x.grad.tolist() == [300]
    assert [(each.kind, each.harmful) for each in report.findings] == [("overflow", False)]
    assert report.ok
