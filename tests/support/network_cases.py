"""Calls of the network ops, and what PyTorch gives for them.

With PyTorch installed, ``python tests/support/network_cases.py`` writes data/networks.json again.
"""

import json
import math
from pathlib import Path

import numpy as np

INF, NAN = math.inf, math.nan


def wave(*shape):
    """Irregular eighths from -2 to 2, which every float dtype holds exactly."""
    i = np.arange(math.prod(shape)) + sum(shape)
    return ((i * i * 5 + i * 11) % 31 - 15).reshape(shape) / 8


def floats(*values):
    return np.array(values, np.float64)


def ints(*values):
    return np.array(values, np.int64)


def call(*args, **kwargs):
    return args, kwargs


LINE = floats(-INF, -1024, -30, -1, -0.125, 0, 0.125, 1, 30, 1024, INF, NAN)
LOGITS = floats([1024, -1024, 0], [0, -INF, 1], [-INF, -INF, -INF], [INF, 0, 1], [NAN, 0, 1])
ELEMENTWISE = [call(LINE), call(wave()), call(wave(0, 2))]
IMAGE, SIGNAL = wave(1, 2, 5, 4), wave(2, 2, 6)
QKV = wave(2, 2, 4), wave(2, 3, 4), wave(2, 3, 2)
MASK = np.array([[True, False, True], [False, False, False]])
SCORES, LABELS, WEIGHTS = wave(4, 3), ints(2, 0, 1, 2), floats(0.5, 1, 2)
SHARES = floats([0.25, 0.25, 0.5], [1, 0, 0], [0, 0.5, 0.5], [0.125, 0.75, 0.125])
POOLS = [
    call(IMAGE, 2),
    call(IMAGE[0], (3, 2), (1, 2)),
    call(IMAGE, 3, 2, 1),
    call(IMAGE, 2, ceil_mode=True),
    call(IMAGE, 3, 2, 1, ceil_mode=True),
    call(IMAGE, 2, 3, 1, ceil_mode=True),
    call(wave(1, 2, 2), 3, 2, ceil_mode=True),
    call(wave(0, 2, 4, 4), 2),
    call(LINE.reshape(1, 2, 6), (1, 2)),
]
EQUATIONS = {
    "ij,jk->ik": [(2, 3), (3, 2)],
    "ij,jk": [(2, 1), (3, 2)],
    "ba": [(2, 3)],
    "aB, Bc": [(2, 3), (3, 2)],
    "aB": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ji": [(2, 3, 2)],
    "iij,jkk->ik": [(2, 2, 3), (3, 2, 2)],
    "i,j": [(2,), (3,)],
    "i,i": [(3,), (3,)],
    ",i->i": [(), (3,)],
    "->": [()],
    "ij,kl->": [(2, 3), (2, 2)],
    "...ij,...jk->...ik": [(2, 1, 2, 3), (2, 3, 1)],
    "i...j,j...": [(2, 2, 3), (3, 2)],
    "...i->i": [(2, 2, 3)],
    "bi,bi->bi": [(1, 3), (2, 1)],
    "bi,oij,bj->bo": [(2, 3), (2, 3, 4), (2, 4)],
    "ab,cd,bc,da->": [(2, 3), (4, 2), (3, 4), (2, 2)],
    "i,i,i->i": [(3,), (1,), (3,)],
    "ik,kj->ij": [(2, 0), (0, 2)],
    "bi,bj->bij": [(0, 2), (1, 3)],
}

CALLS = {
    **dict.fromkeys(["relu", "sigmoid", "erf", "rsqrt"], ELEMENTWISE),
    "silu": [call(LINE[1:]), *ELEMENTWISE[1:]],  # At -inf, PyTorch gives NaN.
    "elu": [*ELEMENTWISE, call(LINE, 0.5)],
    "glu": [call(SCORES, axis=0), call(wave(3, 4)), call(wave(2, 0))],
    "normalize": [call(SCORES), call(SCORES, 1.0, 0), call(SCORES, INF), call(floats([0, 0]))],
    "swapaxes": [call(wave(2, 3, 2), 0, -1)],
    "masked_fill": [call(wave(2, 3), MASK, -INF), call(wave(3), MASK, 0.5)],
    "scatter": [
        call(SCORES, 1, ints([2, 0], [1, 2]), wave(3, 2)),
        call(SCORES, -2, ints([3, 0, 1]), 0.5),
    ],
    "interpolate": [
        *(call(IMAGE, size) for size in [(3, 7), 10, (5, 4)]),
        *(call(IMAGE, scale_factor=each) for each in [2, 1.7, (0.6, 2.5)]),
        call(SIGNAL, 4),
        call(wave(1, 1, 2, 2, 3), scale_factor=1.5),
        *(
            call(IMAGE, mode="bilinear", align_corners=aligned, **options)
            for aligned in (False, True)
            for options in ({"size": (3, 7)}, {"size": (1, 4)}, {"scale_factor": (1.7, 0.6)})
        ),
    ],
    "adaptive_avg_pool2d": [call(IMAGE, size) for size in [1, (3, 3), (7, None), (0, 2)]],
    "nll_loss": [
        call(SCORES, LABELS),
        call(SCORES, LABELS, WEIGHTS, ignore_index=0),
        call(wave(2, 3, 2), ints([0, -100], [2, 1]), WEIGHTS, reduction="none"),
        call(wave(3), np.array(1), reduction="sum"),
    ],
    "binary_cross_entropy_with_logits": [
        call(SCORES, SHARES),
        call(SCORES, SHARES, WEIGHTS, reduction="sum"),
        call(SCORES, SHARES, pos_weight=WEIGHTS, reduction="none"),
        call(floats(-1024, 1024, NAN), floats(1, 1, 0), reduction="none"),
    ],
    "leaky_relu": [*ELEMENTWISE, call(LINE, -2.0)],
    "softplus": [*ELEMENTWISE, call(LINE, 2.0, 1.0), call(LINE, -0.5)],
    "log_softmax": [call(SCORES, axis=0), call(LOGITS, axis=-1), call(wave(2, 0), axis=1)],
    "logsumexp": [
        call(LOGITS, axis=1),
        call(wave(2, 3, 2), axis=(0, 2), keepdims=True),
        call(wave(2, 0), axis=1),
    ],
    "rms_norm": [
        call(SCORES),
        call(SCORES, WEIGHTS, 0.5),
        call(floats([320, -320], [0, 0], [INF, 1])),
        call(wave(0, 3)),
    ],
    "batch_norm": [
        call(SCORES, wave(3), WEIGHTS),
        call(wave(2, 3, 1, 2), wave(3), WEIGHTS, wave(3), WEIGHTS, eps=0.5),
        call(wave(1, 3, 2), wave(3), WEIGHTS, bias=WEIGHTS),
        call(wave(0, 3, 2), wave(3), WEIGHTS),
        call(SCORES, None, None, training=True),
        call(wave(1, 3, 2, 2) * 256, wave(3), WEIGHTS, wave(3), WEIGHTS, True, 0.5, 0.25),
        call(wave(0, 3, 2), None, None, training=True),
    ],
    "group_norm": [
        call(SCORES, 1),
        call(wave(2, 4, 2), 2, wave(4), wave(4), 0.5),
        call(wave(1, 2, 2, 2) * 256, 2),
        call(wave(0, 4, 2), 2),
    ],
    "embedding": [
        call(ints([3, 0], [1, 1]), SCORES),
        call(np.array(2), SCORES),
        call(ints(), SCORES),
    ],
    "one_hot": [call(LABELS), call(ints([1], [0]), 3), call(np.array(1)), call(ints(), 2)],
    "scatter_add": [
        call(wave(3), 0, LABELS, wave(4)),
        call(SCORES, -1, ints([2, 2], [0, 1]), wave(3, 3)),
        call(SCORES, 0, ints([3, 0], [3, 1]), wave(2, 2)),
        call(wave(3), 0, ints(), wave(0)),
    ],
    "pad": [
        call(wave(2, 2), (1, 0, 0, 1)),
        call(wave(2, 3), (-1, 2), value=-INF),
        call(wave(0, 2), (0, 0, 1, 0), value=2.0),
        *(
            call(wave(1, 3, 3), widths, mode)
            for mode in ["reflect", "replicate", "circular"]
            for widths in [(2, 1), (0, 1, 1, 0)]
        ),
        call(wave(1, 4), (-1, 2), "reflect"),
        call(wave(1, 4), (2, -1), "replicate"),
    ],
    "einsum": [call(text, *(wave(*each) for each in shapes)) for text, shapes in EQUATIONS.items()],
    "conv1d": [
        call(SIGNAL, wave(2, 2, 3)),
        call(SIGNAL, wave(2, 2, 3), wave(2), 2, 3, 2),
        call(SIGNAL[0], wave(4, 1, 2), wave(4), padding="same", groups=2),
        call(SIGNAL[0], wave(1, 2, 4), padding="same", dilation=3),
        call(SIGNAL, wave(1, 2, 2), stride=(4,), padding="valid"),
        call(wave(0, 2, 6), wave(2, 2, 3)),
        call(LINE[None], wave(1, 1, 2), padding=1),
    ],
    "conv2d": [
        call(IMAGE, wave(2, 2, 3, 3), wave(2)),
        call(wave(2, 2, 3, 3), wave(2, 2, 1, 1), stride=2),
        call(IMAGE, wave(1, 2, 2, 3), None, (2, 1), (1, 2), (1, 2)),
        call(IMAGE[0], wave(1, 2, 2, 4), padding="same", dilation=(3, 1)),
        call(IMAGE, wave(4, 1, 3, 2), wave(4), stride=2, groups=2),
        call(wave(1, 4, 2, 3), wave(2, 2, 2, 2), padding="valid", groups=2),
        call(wave(0, 2, 4, 4), wave(3, 2, 2, 2)),
    ],
    "max_pool2d": [*POOLS, call(IMAGE, 2, 1, 1, (2, 3)), call(IMAGE - 4, 3, 2, 1)],
    "avg_pool2d": [
        *POOLS,
        call(IMAGE, 3, 2, 1, count_include_pad=False),
        call(IMAGE, 3, 2, 1, True, False),
        call(IMAGE, 2, divisor_override=3),
    ],
    "scaled_dot_product_attention": [
        call(*QKV),
        call(*QKV, is_causal=True),
        call(wave(4, 2), wave(2, 2), wave(2, 3), is_causal=True),
        call(*QKV, MASK),
        call(*QKV, np.where(MASK, wave(2, 3), -INF)),
        call(*QKV, MASK[:, None]),
        call(*QKV, scale=4096.0),
        call(*QKV, scale=0.0),
        call(wave(1, 4, 2, 4), wave(1, 2, 3, 4), wave(1, 2, 3, 2), enable_gqa=True),
        call(wave(2, 2, 1, 4), wave(2, 1, 3, 4), wave(2, 1, 3, 2)),
        call(wave(2, 4), wave(0, 4), wave(0, 2)),
        call(wave(0, 4), wave(3, 4), wave(3, 2)),
    ],
    "cross_entropy": [
        *(
            call(SCORES, target, weight, reduction=reduction, **options)
            for target, options in [
                (LABELS, {}),
                (LABELS, {"ignore_index": 0, "label_smoothing": 0.25}),
                (SHARES, {}),
                (SHARES, {"label_smoothing": 0.25}),
            ]
            for weight, reduction in [(None, "sum"), (WEIGHTS, "mean"), (WEIGHTS, "none")]
        ),
        call(wave(3), np.array(1), WEIGHTS, reduction="none"),
        call(wave(3), np.array(-100), reduction="none"),
        call(wave(3), SHARES[0]),
        call(wave(2, 3, 2), ints([0, -100], [2, 1]), WEIGHTS, label_smoothing=0.5),
        call(wave(2, 3, 2), abs(wave(2, 3, 2))),
        call(SCORES, ints(-100, -100, -100, -100)),
        call(LOGITS, ints(1, 0, 0, 1, -100), reduction="none"),
        call(LOGITS[:2], ints(1, 0), reduction="none", label_smoothing=1.0),
        call(LOGITS[:2], SHARES[:2], reduction="none", label_smoothing=0.25),
        call(wave(0, 3), ints()),
        call(wave(0, 3), ints(), reduction="sum"),
    ],
    "mse_loss": [
        *(call(SCORES, SHARES, reduction=each) for each in ["none", "mean", "sum"]),
        call(floats(320, 0, 0, 0), floats(0, 0, 0, 0)),
        call(wave(), wave() + 1),
        call(wave(0), wave(0)),
    ],
    "l1_loss": [
        *(call(SCORES, SHARES, reduction=each) for each in ["none", "mean", "sum"]),
        *(call(SCORES, -SCORES, reduction=each, weight=SHARES) for each in ["none", "mean", "sum"]),
        call(floats(INF, 1, INF, NAN), floats(0, -INF, INF, 0), reduction="none"),
        call(wave(), wave() + 1),
        call(wave(0), wave(0)),
        call(wave(0), wave(0), reduction="sum"),
        call(wave(0), wave(0), weight=wave(0)),
    ],
    "huber_loss": [
        *(call(SCORES, SHARES, each) for each in ["none", "mean", "sum"]),
        *(call(SCORES, -SCORES, each, 1.5, SHARES) for each in ["none", "mean", "sum"]),
        call(floats(-1, 0.5, 0, INF, NAN), floats(0, 0, 0, 0, 0), "none", delta=0.5),
        call(floats(320, INF), floats(0, 0), "none", delta=INF),
        call(wave(), wave() + 1),
        call(wave(0), wave(0)),
    ],
    "kl_div": [
        *(
            call(SCORES, SHARES, reduction=reduction, log_target=log_target)
            for reduction in ["none", "mean", "sum", "batchmean"]
            for log_target in [False, True]
        ),
        call(floats(-1, -1, -INF, NAN), floats(0, -1, 0.5, 0), reduction="none"),
        call(wave(3), SHARES, reduction="batchmean"),
        call(wave(), abs(wave()), reduction="batchmean"),
        call(wave(0, 3), wave(0, 3), reduction="batchmean"),
        call(wave(3, 0), wave(3, 0), reduction="batchmean"),
    ],
}
CASES = {f"{op}-{i}": (op, *each) for op, calls in CALLS.items() for i, each in enumerate(calls)}


def by_torch(op, args, kwargs):
    """PyTorch's result, as an array."""
    import torch

    def converted(value):
        return torch.tensor(value) if isinstance(value, np.ndarray | np.generic) else value

    names = {"axis": "dim", "keepdims": "keepdim"}
    kwargs = {names.get(key, key): converted(value) for key, value in kwargs.items()}
    if op == "rms_norm":  # PyTorch is told the axes, by their sizes.
        args = (args[0], args[0].shape[-1:], *args[1:])
    function = getattr(torch.nn.functional, op, None) or getattr(torch, op)
    return function(*map(converted, args), **kwargs).numpy()


def write():
    import torch

    rows = {
        "source": f"torch {torch.__version__}, in float64, by python tests/support/network_cases.py"
    }
    for name, case in CASES.items():
        result = by_torch(*case)
        rows[name] = [result.shape, [float(f"{each:.12g}") for each in result.flat]]
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    (Path(__file__).parents[1] / "data" / "networks.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    write()
