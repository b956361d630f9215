import numpy as np

from .arrays import bools, floats

CLASSES = np.array([2, 0])
WINDOWS = ((2, 2, 1, 1, 1, 0), (2, 1, 2, 0, 0, 0))
PLACES = np.array([[1, 0, 1], [1, 1, 0]])

SAMPLES = {
    "softmax": [(floats(2, 3),), (floats(2, 3), {"axis": 0})],
    "quantize": [(floats(2, 3), "mxfp4"), (floats(2, 3), "fp8_row", {"axis": 0})],
    "layer_norm": [(floats(2, 3),), (floats(2, 3), floats(3), floats(3), {"eps": 1e-3})],
    "gelu": [(floats(2, 3),), (floats(3), {"approximate": "tanh"})],
    "linear": [(floats(2, 3), floats(4, 3)), (floats(2, 2, 3), floats(4, 3), floats(4))],
    "relu": [(floats(2, 3),)],
    "leaky_relu": [(floats(2, 3),), (floats(3), 0.2)],
    "sigmoid": [(floats(2, 3),)],
    "silu": [(floats(2, 3),)],
    "softplus": [(floats(2, 3),), (floats(3), {"beta": 2.0, "threshold": 1.0})],
    "log_softmax": [(floats(2, 3),), (floats(2, 3), {"axis": 0})],
    "logsumexp": [(floats(2, 3),), (floats(2, 3), {"axis": 1, "keepdims": True})],
    "rms_norm": [(floats(2, 3),), (floats(2, 3), floats(3), {"eps": 1e-3})],
    "batch_norm": [
        (floats(2, 3), floats(3), abs(floats(3))),
        (floats(2, 3, 2), floats(3), abs(floats(3)), floats(3), floats(3), {"eps": 1e-3}),
        (floats(4, 3), None, None),
        (floats(2, 3, 2), None, None, floats(3), floats(3), {"eps": 1e-3}),
    ],
    "update_running_stats": [
        (floats(3), floats(3), floats(4, 3)),
        (floats(3), floats(3), floats(2, 3, 2), {"momentum": 0.5}),
    ],
    "group_norm": [(floats(2, 3), 1), (floats(2, 4, 3), 2, floats(4), floats(4))],
    "embedding": [(PLACES, floats(2, 3))],
    "one_hot": [(CLASSES,), (PLACES, 4)],
    "scatter_add": [(floats(2, 3), 0, PLACES, floats(2, 3))],
    "einsum": [
        ("ij,jk->ik", floats(2, 3), floats(3, 2)),
        ("ii", floats(3, 3)),
        ("...i,i,j->...j", floats(2, 3), floats(3), floats(2)),
    ],
    "conv1d": [
        (floats(2, 2, 5), floats(3, 2, 2)),
        (floats(2, 5), floats(4, 1, 2), floats(4), {"padding": "same", "groups": 2}),
    ],
    "conv2d": [
        (floats(2, 2, 4, 4), floats(3, 2, 2, 2), floats(3)),
        (floats(2, 5, 4), floats(2, 1, 2, 2), None, (2, 1), 1, 2, 2),
    ],
    "conv_transpose2d": [
        (floats(2, 2, 3, 2), floats(2, 3, 2, 2), floats(3)),
        (floats(2, 3, 2), floats(2, 1, 2, 3), None, (2, 1), 1, 1, 2, 2),
    ],
    "unfold_windows": [(floats(2, 4, 3), WINDOWS)],
    "fold_windows": [(floats(2, 4, 3, 1), WINDOWS, (4, 3))],
    "conv2d_weight_backward": [(floats(2, 4, 3, 1), floats(2, 2, 4, 3), WINDOWS, 2)],
    "max_pool2d_backward": [(floats(2, 3, 1), floats(2, 4, 3), WINDOWS)],
    "avg_pool2d_backward": [(floats(2, 3, 2), (5, 4), (3, 2), 2, (1, 0))],
    "adaptive_avg_pool2d_backward": [(floats(2, 2, 2), (3, 5)), (floats(1, 2, 1, 1), (2, 3))],
    "max_pool2d": [
        (floats(1, 2, 4, 4), 2),
        (floats(2, 5, 4), (3, 2), {"stride": 2, "padding": 1, "ceil_mode": True}),
    ],
    "avg_pool2d": [
        (floats(1, 2, 4, 4), 2),
        (floats(2, 5, 4), (3, 2), {"stride": 2, "padding": 1, "count_include_pad": False}),
    ],
    "scaled_dot_product_attention": [
        (floats(2, 2, 3), floats(2, 3, 3), floats(2, 3, 2), {"is_causal": True}),
        (floats(2, 3), floats(3, 3), floats(3, 2), bools(2, 3)),
        (floats(2, 3), floats(3, 3), floats(3, 2), floats(3), {"scale": 0.5}),
        (
            *(floats(4, 2, 3), floats(2, 3, 3), floats(1, 3, 2), bools(2, 3)),
            {"is_causal": True, "enable_gqa": True},
        ),
    ],
    "attention_backward": [
        (floats(2, 2, 2), floats(2, 2, 3) / 8, floats(2, 3, 3), floats(3, 2), {"is_causal": True}),
        (
            *(floats(4, 2, 2), floats(4, 2, 3), floats(2, 3, 3), floats(1, 3, 2), floats(2, 3)),
            {"enable_gqa": True, "scale": 0.1, "output_mask": (False, True, False, True)},
        ),
    ],
    "cross_entropy": [
        (floats(2, 3), CLASSES),
        (floats(2, 3), CLASSES, floats(3), {"ignore_index": 0, "label_smoothing": 0.1}),
        (floats(2, 3), floats(2, 3), {"reduction": "none"}),
    ],
    "label_residuals": [(floats(2, 3), CLASSES, -100, True), (floats(2, 3), CLASSES, 0, False)],
    "relu_backward": [(floats(2, 3), floats(2, 3)), (floats(3), floats(2, 1) - 1)],
    "sigmoid_backward": [(floats(2, 3), floats(2, 3)), (floats(3), floats(2, 1))],
    "silu_backward": [(floats(2, 3), floats(2, 3)), (floats(3), floats(2, 1) - 3)],
    "gelu_backward": [(floats(2, 3), floats(2, 3) - 2, "none"), (floats(3), floats(2, 1), "tanh")],
    "softmax_backward": [(floats(2, 3), floats(2, 3), -1), (floats(2, 3), floats(2, 3), 0)],
    "log_softmax_backward": [(floats(2, 3), floats(2, 3) - 3, -1), (floats(2, 3), floats(2, 3), 0)],
    "norm_backward": [
        (floats(2, 3), floats(2, 3), floats(3), 0.1, True),
        (4 - floats(2, 3), floats(2, 3), None, 1e-5, False),
    ],
    "nll_loss": [
        (floats(2, 3), CLASSES),
        (floats(2, 3), CLASSES, floats(3), {"ignore_index": 0}),
        (floats(2, 2, 3), PLACES, floats(2), {"reduction": "none"}),
    ],
    "binary_cross_entropy_with_logits": [
        (floats(2, 3), floats(2, 3)),
        (floats(2, 3), floats(2, 3), floats(2, 1), {"pos_weight": floats(3), "reduction": "none"}),
    ],
    "elu": [(floats(2, 3),), (floats(3) - 3, 0.5)],
    "glu": [(floats(3, 4),), (floats(2, 3), 0)],
    "normalize": [(floats(2, 3),), (floats(2, 3), 1.0, 0), (floats(2, 3), {"eps": 100.0})],
    "scatter": [(floats(2, 3), 0, PLACES, floats(2, 4)), (floats(2, 3), -1, PLACES[:1], 1)],
    "masked_fill": [(floats(2, 3), bools(3), 1), (floats(3), bools(2, 1), floats())],
    "nan_to_num": [(floats(2, 3),), (floats(3), 1.0, 2.0, 3.0)],
    "isclose": [(floats(2, 3), floats(3)), (floats(3), floats(), {"atol": 2.0})],
    "allclose": [(floats(2, 3), floats(3)), (floats(3), floats(3))],
    "interpolate": [
        (floats(2, 2, 3), 5),
        (floats(1, 2, 3, 2), (4, 3), {"mode": "bilinear"}),
        (floats(2, 1, 3, 2), {"scale_factor": 1.5, "mode": "bilinear", "align_corners": True}),
    ],
    "adaptive_avg_pool2d": [(floats(2, 2, 5, 3), 2), (floats(2, 3, 2), (4, None))],
    "mse_loss": [(floats(2, 3), floats(2, 3)), (floats(2, 3), floats(3), {"reduction": "none"})],
    "l1_loss": [
        (floats(2, 3), floats(3) / 2),
        (floats(3), floats(2, 3) / 2, {"weight": floats(3)}),
        (floats(2, 3), floats(3) / 2, {"weight": floats(2, 3), "reduction": "none"}),
    ],
    "huber_loss": [
        (floats(2, 3), floats(3) / 2),
        (floats(3), floats(2, 3) / 2, "mean", 2.0, floats(3)),
        (floats(2, 3), floats(3) / 2, {"reduction": "none", "delta": 0.5}),
    ],
    "kl_div": [
        (-floats(2, 3), floats(2, 3), {"reduction": "batchmean"}),
        (-floats(2, 3), floats(3)),
        (-floats(3), floats(2, 3) / 4, {"reduction": "none", "log_target": True}),
    ],
}
