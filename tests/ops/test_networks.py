"""The network ops give what PyTorch gives, and refuse bad arguments in their own words."""

import numpy as np
import pytest
from helpers import HALVES, check, f32, i8, ones, reference, refused, tensor, u8
from network_cases import CASES, IMAGE, LABELS, MASK, QKV, SCORES, SHARES, by_torch, ints, wave

import pynative as pn

STORED = reference("networks")
# Relative and absolute. A 16-bit result is computed in float32 and rounded once.
TOLERANCES = {
    "float64": (1e-11, 1e-13),
    "float32": (1e-5, 1e-6),
    "float16": (2**-11 * 1.01, 1e-6),
    "bfloat16": (2**-8 * 1.01, 1e-6),
}


def ours(op, args, kwargs, dtype):
    def converted(value):
        is_float = isinstance(value, np.ndarray | np.generic) and value.dtype.kind == "f"
        return tensor(value, dtype) if is_float else value

    return getattr(pn, op)(*map(converted, args), **{k: converted(v) for k, v in kwargs.items()})


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_stored_pytorch_values(name, dtype, twice):
    shape, values = STORED[name]
    rtol, atol = TOLERANCES[dtype]
    result = ours(*CASES[name], dtype)
    dtype = "int64" if name.startswith("one_hot") else dtype
    check(result, dtype, np.reshape(values, shape), rtol=rtol, atol=atol)


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("name", CASES)
def test_live_pytorch_values(name):
    pytest.importorskip("torch")
    expected = by_torch(*CASES[name])
    check(ours(*CASES[name], "float64"), expected.dtype.name, expected, rtol=1e-12, atol=1e-13)


def test_every_stored_value_has_a_case():
    assert list(STORED) == ["source", *CASES]


BAD_CALLS = [
    ("conv2d", (IMAGE, wave(2, 3, 2, 2)), {}, "channels of x"),
    ("conv2d", (IMAGE, wave(2, 2, 9, 2)), {}, "x has size 5"),
    ("conv2d", (IMAGE, wave(2, 2, 2, 2), wave(3)), {}, "bias"),
    *(
        ("conv2d", (IMAGE, wave(2, 2, 2, 2)), {name: value}, name)
        for name, values in {
            "stride": [0, (), (1, 1, 1)],
            "padding": [-1, "full", 2**30],
            "dilation": [0],
            "groups": [0, 3],
        }.items()
        for value in values
    ),
    ("conv1d", (wave(2, 6), wave(1, 2, 2)), {"stride": 2, "padding": "same"}, "stride"),
    ("max_pool2d", (IMAGE, 0), {}, "kernel_size"),
    ("max_pool2d", (IMAGE, 2, 0), {}, "stride"),
    ("max_pool2d", (IMAGE, 2), {"padding": 2}, "padding"),
    ("max_pool2d", (SCORES, 2), {}, "x must have rank"),
    ("avg_pool2d", (IMAGE, 2), {"divisor_override": 0}, "divisor_override"),
    ("avg_pool2d", (IMAGE, 2), {"divisor_override": 10**400}, "divisor_override"),
    ("cross_entropy", (SCORES, LABELS), {"label_smoothing": 2.0}, "label_smoothing"),
    ("cross_entropy", (SCORES, LABELS), {"reduction": "average"}, "reduction"),
    ("cross_entropy", (SCORES, SHARES), {"ignore_index": 1}, "ignore_index"),
    ("cross_entropy", (SCORES, wave(4)), {}, "target of float64"),
    ("cross_entropy", (SCORES, LABELS, wave(2)), {}, "length of weight"),
    ("mse_loss", (wave(2), wave(3)), {}, "target"),
    ("l1_loss", (SCORES, SHARES), {"weight": wave(3)}, "x and weight"),
    ("l1_loss", (SCORES, SHARES), {"reduction": "batchmean"}, "reduction"),
    ("huber_loss", (SCORES, SHARES), {"weight": wave(1, 3)}, "x and weight"),
    *(("huber_loss", (SCORES, SHARES), {"delta": each}, "delta") for each in (0, -1, np.nan)),
    ("kl_div", (wave(2), wave(3)), {}, "target"),
    ("batch_norm", (SCORES, None, wave(3)), {}, "or neither"),
    ("batch_norm", (wave(1, 3, 1), None, None), {}, "more than 1 value per channel"),
    ("batch_norm", (SCORES, None, None), {"eps": 0}, "eps must be above 0"),
    ("one_hot", (LABELS, -2), {}, "num_classes"),
    ("embedding", (LABELS, wave(3)), {}, "weight must have rank 2"),
    ("scatter_add", (wave(3), 1, LABELS, wave(4)), {}, "axis 1"),
    ("scatter_add", (wave(3), 0, LABELS, wave(1)), {}, "longer than src"),
    ("einsum", ("ij",), {}, "equation"),
    ("einsum", ("i.j", SCORES), {}, "equation"),
    ("einsum", ("ij->k", SCORES), {}, "equation"),
    ("einsum", ("ii", SCORES), {}, "'i' in operands[0]"),
    ("einsum", ("ij,jk", SCORES, SCORES), {}, "'j' in operands"),
    ("einsum", ("...i,...i", SCORES, wave(2, 3)), {}, "'...' in operands"),
    ("scaled_dot_product_attention", (wave(3, 2, 4), *QKV[1:]), {"enable_gqa": True}, "2 heads"),
    ("glu", (SCORES,), {}, "cannot be halved"),
    ("interpolate", (IMAGE,), {}, "one of size and scale_factor"),
    ("interpolate", (IMAGE, (1, 2, 3)), {}, "size"),
    ("interpolate", (IMAGE,), {"scale_factor": 0.01}, "empty"),
    ("interpolate", (IMAGE, 2), {"align_corners": True}, "align_corners"),
    ("interpolate", (IMAGE[0], 2), {"mode": "bilinear"}, "rank 4"),
    ("adaptive_avg_pool2d", (IMAGE, -1), {}, "output_size"),
    ("binary_cross_entropy_with_logits", (wave(4, 1), wave(4)), {}, "x and target"),
    ("masked_fill", (wave(2, 3), MASK, wave(3)), {}, "value must have rank 0"),
    ("scaled_dot_product_attention", (*QKV, MASK.T), {}, "attn_mask has shape"),
    ("group_norm", (SCORES, 2), {}, "num_groups"),
    ("batch_norm", (SCORES, wave(2), wave(3)), {}, "length of running_mean"),
    ("rms_norm", (SCORES, (3,)), {}, "x and weight"),
    ("layer_norm", (SCORES, (3,)), {}, "x and weight"),
    ("logsumexp", (SCORES, 2), {}, "axis 2"),
]


@pytest.mark.parametrize("run", [pn.run_op, pn.explain], ids=["call", "prediction"])
@pytest.mark.parametrize(("op", "args", "kwargs", "words"), BAD_CALLS)
def test_a_bad_argument_is_named(run, op, args, kwargs, words, twice):
    with refused(ValueError, op, words):
        run(op, *args, **kwargs)


@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_bounds_is_named(index, twice):
    for name, call in {
        "indices": lambda: pn.embedding(ints(index), wave(3, 2)),
        "x": lambda: pn.one_hot(ints(index), 3),
        "index": lambda: pn.scatter_add(wave(3), 0, ints(index), wave(1)),
        "target": lambda: pn.cross_entropy(wave(1, 3), ints(index)),
    }.items():
        with refused(IndexError, f"{name} has the index {index}"):
            call()


def test_a_masked_term_of_a_loss_is_zero_even_if_it_is_infinite():
    """PyTorch gives NaN for each of these."""
    x = f32([-np.inf, -2])
    check(pn.l1_loss(x, 0, weight=f32([0, 1])), "float32", 2)
    check(pn.huber_loss(x, 0, "sum", weight=f32([0, 1])), "float32", 1.5)
    check(pn.kl_div(x, f32([0, 1]), reduction="none"), "float32", [0, 2])
    loss, (g_x, g_target) = pn.value_and_grad(pn.kl_div, (0, 1))(
        x, f32([-np.inf, 0]), reduction="sum", log_target=True
    )
    assert (loss.item(), g_x.tolist(), g_target.tolist()) == (2, [0, -1], [0, 3])


def test_small_ints_do_not_wrap(twice):
    check(pn.mse_loss(u8([0]), u8([255])), "float32", 255**2)
    check(pn.l1_loss(u8([0]), u8([255])), "float32", 255)
    check(pn.avg_pool2d(u8([[[255, 255]]]), (1, 2)), "float32", [[[255]]])
    check(pn.max_pool2d(i8([[[-128, -7]]]), 2, padding=1), "int8", [[[-128, -7]]])
    check(pn.one_hot(u8([255])), "int64", [[0] * 255 + [1]])
    with refused(IndexError, "156"):  # As a uint8, the default ignore_index of -100 is 156.
        pn.cross_entropy(wave(1, 3), u8([156]))


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_sums_do_not_stall(dtype, twice):
    x, first = ones(4096, dtype), np.zeros(4096, np.int64)
    check(pn.scatter_add(tensor([0], dtype), 0, first, x), dtype, [4096])
    check(pn.einsum("i->", x), dtype, 4096)
    check(pn.conv1d(x[None], x[None, None]), dtype, [[4096]])
    check(pn.avg_pool2d(x[None, None], (1, 4096)), dtype, [[[1]]])
    check(pn.mse_loss(x, 0, reduction="sum"), dtype, 4096)
    check(pn.scaled_dot_product_attention(x[:1, None], x[:, None], x[:, None]), dtype, [[1]])


def test_long_float32_sums_keep_their_digits():
    tenths = np.full((2**18, 2), 0.1, np.float32)
    check(pn.einsum("ij->j", tenths), "float32", [2**18 / 10] * 2, rtol=1e-5)
    check(pn.avg_pool2d(tenths.reshape(2, 512, 512), 512), "float32", [[[0.1]]] * 2, rtol=2e-5)


def test_attention_scales_before_it_multiplies(twice):
    huge = f32([[1e19] * 4])  # The dot product is beyond float32, and half of it is not.
    check(pn.scaled_dot_product_attention(huge, huge, f32([[3]])), "float32", [[3]])


def test_einsum_takes_more_axes_than_there_are_letters():
    x = np.full((1,) * 60, 3.0)
    check(pn.einsum("...,...", x, x), "float64", x * x)


@pytest.mark.parametrize("equation", ["ij", "ji", "ii->i"])
def test_einsum_gives_a_copy(equation, twice):
    x = ones((2, 2))
    pn.einsum(equation, x)[...] = 0
    check(x, "float32", np.ones((2, 2)))
