"""The network ops' gradients are PyTorch's, at kinks too."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import pynative as pn

LABELS = np.array([[0, 2], [-100, 1], [1, 1], [2, 0]])
MASK = np.array([[True, False, True]] * 2 + [[False] * 3])


def same(name, *shapes, **options):
    """An op that has torch's name and signature."""
    return pytest.param(
        lambda *xs: getattr(pn, name)(*xs, **options),
        lambda *xs: getattr(F, name, getattr(torch, name, None))(*xs, **options),
        shapes,
        id=name,
    )


CASES = [
    *(same(name, (9,)) for name in ("relu", "leaky_relu", "gelu", "silu", "softplus", "abs")),
    *(same(name, (9,), (9,)) for name in ("maximum", "minimum", "mse_loss", "l1_loss")),
    *(same("huber_loss", (30,), (30,), reduction=each) for each in ("none", "mean", "sum")),
    same("huber_loss", (30,), (30,), delta=2.0),
    same("kl_div", (4, 3), (4, 3), reduction="batchmean", log_target=True),
    same("kl_div", (4, 3), (4, 3), reduction="none"),  # The targets include 0 and negative numbers.
    *(
        (
            lambda x, y, w, name=name: getattr(pn, name)(x, y, weight=w + 3),
            lambda x, y, w, name=name: getattr(F, name)(x, y, weight=w + 3),
            [(4, 3)] * 3,
        )
        for name in ("l1_loss", "huber_loss")
    ),
    (
        lambda x, w, b: pn.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        [(2, 4, 5), (4,), (4,)],
    ),
    same("elu", (9,), alpha=0.5),
    same("glu", (3, 4)),
    same("normalize", (3, 4)),
    same("normalize", (3, 4), p=1.0),
    same("interpolate", (2, 1, 3, 4), size=(5, 3)),
    same("interpolate", (2, 1, 3, 4), scale_factor=1.7, mode="bilinear"),
    same("adaptive_avg_pool2d", (2, 5, 3), output_size=(3, 4)),
    same("binary_cross_entropy_with_logits", (4, 3), (4, 3)),
    same("scaled_dot_product_attention", (4, 3, 4), (2, 5, 4), (2, 5, 2), enable_gqa=True),
    (
        lambda x: pn.nll_loss(x, LABELS, np.array([1.0, 2, 4])),
        lambda x: F.nll_loss(x, torch.tensor(LABELS), x.new_tensor([1, 2, 4])),
        [(4, 3, 2)],
    ),
    # From 2.14, torch splits the gradient between x and a tensor bound that equals it.
    *([same("clip", (30,), (30,), (30,))] if torch.__version__ < "2.14" else []),
    same("gelu", (9,), approximate="tanh"),
    same("linear", (2, 3, 4), (5, 4), (5,)),
    same("conv1d", (2, 4, 9), (6, 2, 3), (6,), stride=2, padding=2, dilation=2, groups=2),
    same("conv2d", (2, 4, 7, 6), (2, 4, 3, 2), (2,), stride=(2, 3), padding=(0, 1)),
    same("conv2d", (2, 5, 5), (2, 1, 3, 3), padding="same", groups=2),
    same("conv_transpose2d", (2, 4, 3, 4), (4, 3, 3, 2), (3,), stride=2, padding=1),
    same(
        "conv_transpose2d",
        (4, 3, 4),
        (4, 1, 2, 3),
        stride=(3, 1),
        output_padding=1,
        groups=2,
        dilation=2,
    ),
    same("max_pool2d", (2, 2, 7, 6), kernel_size=3, stride=2, padding=1, ceil_mode=True),
    same("avg_pool2d", (2, 7, 6), kernel_size=3, stride=2, padding=1, ceil_mode=True),
    same("avg_pool2d", (2, 7, 6), kernel_size=2, padding=1, count_include_pad=False),
    same("scaled_dot_product_attention", (2, 3, 4), (2, 5, 4), (2, 5, 2), is_causal=True),
    same("scaled_dot_product_attention", (2, 3, 4), (2, 5, 4), (2, 5, 2), (3, 5)),
    same("cross_entropy", (4, 3, 2), (4, 3, 2), label_smoothing=0.1),
    (
        lambda *xs: pn.scaled_dot_product_attention(*xs, MASK),
        lambda *xs: F.scaled_dot_product_attention(*xs, torch.tensor(MASK)),
        [(3, 4)] * 3,
    ),
    (
        lambda x: pn.cross_entropy(x, LABELS, np.array([1.0, 2, 4]), label_smoothing=0.2),
        lambda x: F.cross_entropy(
            x, torch.tensor(LABELS), x.new_tensor([1, 2, 4]), label_smoothing=0.2
        ),
        [(4, 3, 2)],
    ),
    (pn.softmax, lambda x: x.softmax(-1), [(3, 4)]),
    (pn.log_softmax, lambda x: x.log_softmax(-1), [(3, 4)]),
    (pn.layer_norm, lambda x, w, b: F.layer_norm(x, [6], w, b), [(2, 3, 6), (6,), (6,)]),
    (pn.rms_norm, lambda x, w: F.rms_norm(x, [6], w), [(3, 6), (6,)]),
    (
        lambda x, w, b: pn.group_norm(x, 2, w, b),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        [(2, 4, 5), (4,), (4,)],
    ),
    (
        lambda x, w, b: pn.batch_norm(x, np.ones(4), np.full(4, 2.0), w, b),
        lambda x, w, b: F.batch_norm(x, x.new_ones(4), x.new_full([4], 2), w, b),
        [(2, 4, 5), (4,), (4,)],
    ),
    (
        lambda w: pn.embedding(LABELS % 3, w),
        lambda w: F.embedding(torch.tensor(LABELS % 3), w),
        [(4, 2)],
    ),
]


@pytest.mark.parametrize(("ours", "torchs", "shapes"), CASES)
def test_on_small_whole_numbers_with_many_ties(ours, torchs, shapes):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-2, 3, shape).astype(float) for shape in shapes]
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    expected = torchs(*leaves)
    out, pullback = pn.vjp(ours, *arrays)
    np.testing.assert_allclose(out.numpy(), expected.detach(), atol=1e-10)
    g = np.asarray(rng.normal(size=out.shape))
    for found, true in zip(
        pullback(g), torch.autograd.grad(expected, leaves, torch.tensor(g)), strict=True
    ):
        np.testing.assert_allclose(found.numpy(), true, atol=1e-10)
