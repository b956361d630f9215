"""Convolution and pooling, with their gradients, against loops over every window in float64.

Float32 runs in the C kernels if they are built, and float64 in the NumPy kernels.
"""

import itertools
from math import inf, nan

import numpy as np
import pytest
from helpers import check, f32, peak_of, refused

import pynative as pn
from ops import extensions

FLOATS = ["float32", "float64"]
UNIT = (1, 1, 1, 0, 0, 0)


def integers(rng, *shape):
    """Small integers. Their sums are exact in any order, and their maxima have ties."""
    return rng.integers(-3, 4, shape).astype(float)


def with_gradients(function, dtype, g, *arrays):
    out, pullback = pn.vjp(function, *(pn.Tensor(each, dtype) for each in arrays))
    return out, *pullback(pn.Tensor(g, dtype))


def taps_inside(size, positions, kernel, stride, padding, dilation):
    """For each position of a window, the taps that are inside the image, with their places."""
    for position in np.ndindex(*positions):
        start = np.multiply(position, stride) - padding
        places = {tap: tuple(start + np.multiply(tap, dilation)) for tap in np.ndindex(*kernel)}
        yield (
            position,
            {
                tap: (i, j)
                for tap, (i, j) in places.items()
                if 0 <= i < size[0] and 0 <= j < size[1]
            },
        )


def convolution_by_loops(x, w, g, groups, *steps):
    out, g_x, g_w = map(np.zeros_like, (g, x, w))
    xs, gs, outs, g_xs = (a.reshape(len(a), groups, -1, *a.shape[2:]) for a in (x, g, out, g_x))
    ws, g_ws = (a.reshape(groups, -1, *a.shape[1:]) for a in (w, g_w))
    for position, taps in taps_inside(x.shape[2:], g.shape[2:], w.shape[2:], *steps):
        for tap, place in taps.items():
            own_x, own_w, own_g = xs[(..., *place)], ws[(..., *tap)], gs[(..., *position)]
            outs[(..., *position)] += np.einsum("ngi,goi->ngo", own_x, own_w)
            g_xs[(..., *place)] += np.einsum("ngo,goi->ngi", own_g, own_w)
            g_ws[(..., *tap)] += np.einsum("ngo,ngi->goi", own_g, own_x)
    return out, g_x, g_w


def check_convolution(rng, size, kernel, channels, stride, padding, dilation):
    batch, groups, inputs, outputs = channels
    x, w = (
        integers(rng, batch, groups * inputs, *size),
        integers(rng, groups * outputs, inputs, *kernel),
    )

    def convolve(x, w):
        return pn.conv2d(x, w, None, stride, padding, dilation, groups)

    g = integers(rng, *convolve(x, w).shape)
    expected = convolution_by_loops(x, w, g, groups, stride, padding, dilation)
    for dtype in FLOATS:
        for found, wanted in zip(with_gradients(convolve, dtype, g, x, w), expected, strict=True):
            check(found, dtype, wanted)


def pair(rng, least, most):
    return tuple(rng.integers(least, most + 1, 2).tolist())


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(i, marks=pytest.mark.slow) for i in range(6, 120))]
)
def test_random_convolutions(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # Tiles then cut the groups, the channels, the taps and the positions.
        for name, most in {"_SCRATCH": 200, "_WIDE": 8, "_POSITIONS": 30}.items():
            limit = int(rng.integers(1, most))
            monkeypatch.setattr(f"ops.library._convolution_kernels.{name}", limit)
    kernel, stride, dilation = pair(rng, 1, 3), pair(rng, 1, 1 + seed % 3), pair(rng, 1, 2)
    channels = [(2, 3, 1, 1), (3, 2, 2, 3), (2, 2, 5, 4), (1, 1, 20, 1), (3, 1, 1, 20)][seed % 5]
    check_convolution(rng, pair(rng, 5, 9), kernel, channels, stride, pair(rng, 0, 3), dilation)


@pytest.mark.parametrize(
    ("size", "kernel", "channels", "stride", "padding"),
    [
        ((2, 3), (1, 1), (3, 2, 5, 4), 1, 0),  # Pointwise.
        ((2, 3), (1, 1), (1, 2, 5, 4), 1, 0),
        ((3, 3), (1, 1), (1, 1, 5, 4), 2, 1),  # It keeps the size, but is not pointwise.
        ((3, 4), (3, 3), (2, 1, 5, 4), 1, 1),  # The rows of a tap are copied in one go.
        ((1, 73), (1, 70), (1, 1, 1, 1), 1, 0),  # More taps than a partial sum has.
        ((2, 2), (1, 1), (1, 1, 1, 1), 10**5, 0),  # It has too many phases for the direct loop.
    ],
)
def test_special_convolutions(size, kernel, channels, stride, padding):
    check_convolution(np.random.default_rng(0), size, kernel, channels, stride, padding, 1)


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int32"])
@pytest.mark.parametrize(("inputs", "outputs"), [(2, 1), (1, 2)])
def test_long_filters_with_groups_stride_and_padding(dtype, inputs, outputs):
    rng = np.random.default_rng(0)
    x, w = integers(rng, 2, 2, inputs, 300), integers(rng, 2, outputs, inputs, 260)
    w = w * 1j if dtype == "complex128" else w
    padded = np.pad(x, [(0, 0), (0, 0), (0, 0), (5, 5)])
    sums = [np.einsum("ngik,goik->ngo", padded[..., i : i + 260], w) for i in range(0, 51, 3)]
    x, w = pn.Tensor(x.reshape(2, -1, 300), dtype), pn.Tensor(w.reshape(-1, inputs, 260), dtype)
    check(pn.conv1d(x, w, None, 3, 5, groups=2), dtype, np.stack(sums, -1).reshape(2, -1, 17))


def test_a_long_filter_is_accurate():
    rng = np.random.default_rng(0)
    x, w, g = (rng.random(size, np.float32).astype(float) for size in (3400, 1001, 2400))
    found = with_gradients(pn.conv1d, "float32", g[None], x[None], w[None, None])
    expected = np.correlate(x, w)[None], np.convolve(g, w)[None], np.correlate(x, g)[None, None]
    for ours, theirs in zip(found, expected, strict=True):
        check(ours, "float32", theirs, rtol=4e-7 if extensions.compiled else 1e-5)


def test_an_infinity_reaches_only_the_gradients_that_it_is_a_factor_of():
    ones = np.ones((1, 1, 2, 2))
    x = np.ones((1, 1, 3, 3))
    w = np.array([[[[inf, 1], [1, 1]]]])
    g_x = with_gradients(pn.conv2d, "float32", ones, x, w)[1]
    check(g_x, "float32", [[[[inf, inf, 1], [inf, inf, 2], [1, 2, 1]]]])
    x[..., 0, 2] = inf
    check(with_gradients(pn.conv2d, "float32", ones, x, ones)[2], "float32", [[[[4, inf], [4, 4]]]])


@pytest.mark.parametrize(
    "call",
    [
        lambda x, w: pn.conv2d(x, w, padding=1),
        lambda x, w: pn.conv2d(x, w[:, :1], groups=6),
        lambda x, w: pn.conv_transpose2d(x, w, stride=2),
        lambda x, w: pn.avg_pool2d(x, 3, 1),
        lambda x, w: pn.adaptive_avg_pool2d(x, 1),
    ],
)
def test_an_image_has_the_same_bits_alone_and_in_any_layout(call):
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(5, 6, 7, 9), (6, 6, 3, 3)])
    expected = call(x, w).numpy()
    unaligned = np.frombuffer(b"_" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for other in (np.asfortranarray(x), unaligned):
        check(call(other, np.asfortranarray(w)), "float32", expected)
    check(call(x[3], w), "float32", expected[3])


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(i, marks=pytest.mark.slow) for i in range(6, 120))]
)
def test_random_poolings(seed):
    rng = np.random.default_rng(seed)
    kernel, stride, ceil_mode = pair(rng, 1, 4), pair(rng, 1, 3), bool(seed % 2)
    padding = tuple(int(rng.integers(size // 2 + 1)) for size in kernel)
    x = integers(rng, 2, *pair(rng, 7, 11))
    dilation = pair(rng, 1, 2)

    def maximum(x):
        return pn.max_pool2d(x, kernel, stride, padding, dilation, ceil_mode)

    def average(x):
        return pn.avg_pool2d(x, kernel, stride, padding, ceil_mode, count_include_pad=False)

    special = np.where(rng.random(x.shape) < 0.2, rng.choice([nan, inf, -inf, -0.0], x.shape), x)
    for function, images, steps in [(maximum, special, dilation), (average, x, 1)]:
        g = integers(rng, *function(images).shape)
        out, g_x = np.zeros_like(g), np.zeros_like(x)
        windows = taps_inside(x.shape[1:], g.shape[1:], kernel, stride, padding, steps)
        for channel, (position, taps) in itertools.product(range(2), windows):
            places, at = list(taps.values()), (channel, *position)
            values = [images[channel][place] for place in places]
            out[at] = np.max(values) if function is maximum else np.mean(values)
            chosen = [places[np.argmax(values)]] if function is maximum else places
            for place in chosen:
                g_x[channel][place] += g[at] / len(chosen)
        for dtype in FLOATS:
            found = with_gradients(function, dtype, g, images)
            check(found[0], dtype, out, atol=1e-6)
            check(found[1], dtype, g_x, atol=2e-6)


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gradient_of_a_maximum_never_goes_to_padding(dtype):
    x = np.full((1, 1, 2), -inf)
    found = with_gradients(lambda x: pn.max_pool2d(x, (1, 3), 1, (0, 1)), dtype, [[[1, 2]]], x)
    check(found[1], dtype, [[[3, 0]]])
    # This window's two taps lie on either side of the image.
    found = with_gradients(lambda x: pn.max_pool2d(x, 2, 1, 1, 2), dtype, [[[1]]], [[[5]]])
    check(found[0], dtype, [[[-inf]]])
    check(found[1], dtype, [[[0]]])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("sizes", [(1, 1), (3, 4), (7, 1)])
def test_adaptive_pooling(dtype, sizes):
    rng = np.random.default_rng(0)
    x, g = integers(rng, 2, 5, 7), integers(rng, 2, *sizes)
    down, across = (np.zeros(shape) for shape in zip(sizes, x.shape[1:], strict=True))
    for matrix in (down, across):
        new, old = matrix.shape
        for i, row in enumerate(matrix):
            row[i * old // new : int(np.ceil((i + 1) * old / new))] = 1
            row /= row.sum()
    out, g_x = with_gradients(lambda x: pn.adaptive_avg_pool2d(x, sizes), dtype, g, x)
    check(out, dtype, down @ x @ across.T, atol=1e-6)
    check(g_x, dtype, down.T @ g @ across, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pn.max_pool2d(x, 9, 1),
        lambda x: pn.avg_pool2d(x, 9, 1),
        lambda x: pn.adaptive_avg_pool2d(x, 60),
        lambda x: pn.conv2d(x, x[0, :, None, :9, :9], groups=16),
        lambda x: pn.conv2d(x, x[..., :9, :9]),
        lambda x: pn.conv_transpose2d(x, x[0, :, None, :9, :9]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
def test_a_gradient_takes_about_the_memory_of_its_forward_call(call, dtype):
    x = pn.ones((1, 16, 80, 80), dtype=dtype)
    size = x.numpy().nbytes  # All the windows together take 65 times as much.
    peak = peak_of(lambda: pn.grad(lambda x: pn.sum(call(x)))(x))
    assert peak < 1.5 * peak_of(lambda: call(x)) + 12 * size < 25 * size


def test_a_backward_op_refuses_a_gradient_of_the_wrong_shape():
    x, g = pn.ones((1, 2, 3, 3)), pn.ones((1, 2, 3, 2))
    with refused(ValueError, "gradient must have the size"):
        pn.run_op("conv2d_weight_backward", g, x, (UNIT, UNIT))
    with refused(ValueError, "groups must divide"):
        pn.run_op("conv2d_weight_backward", x, x, (UNIT, UNIT), 3)
    with refused(ValueError, "sizes of gradient"):
        pn.run_op("max_pool2d_backward", g, x, (UNIT, UNIT))
    with refused(ValueError, "sizes of gradient"):
        pn.run_op("avg_pool2d_backward", g, (3, 3), 1)
    with refused(ValueError, "empty image"):
        pn.run_op("adaptive_avg_pool2d_backward", f32([[[1]]]), (0, 3))


@pytest.mark.skipif(extensions.compiled is None, reason="the C kernels are not in use")
def test_the_c_functions_check_their_arguments():
    c, windows = extensions.compiled, (UNIT, UNIT)
    x, columns = np.ones((1, 1, 2, 2), np.float32), np.ones((1, 1, 1, 2, 2), np.float32)
    read_only, bins = np.broadcast_to(x, x.shape), np.array([[0, 1, 1, 1], [1, 1, 1, 1]])
    for function, *arguments in [
        (c.gather_windows, x.astype(float), columns, windows),
        (c.gather_windows, x.mT, columns, windows),
        (c.gather_windows, x, columns, ((2, 1, 1, 0, 0, 0), UNIT)),
        (c.gather_windows, x, columns, ((1, 0, 1, 0, 0, 0), UNIT)),
        (c.gather_windows, x, columns, ((1, 2**62, 1, 0, 0, 0), UNIT)),
        (c.scatter_windows, read_only, columns, windows),
        (c.convolve_directly, x, x, x.copy(), windows, 2),
        (c.max_pool, x, x.copy(), bins, bins + 1),
        (c.average_pool, x, x.copy(), bins, bins[:1]),
        (c.max_pool_backward, x.copy(), x, bins, bins, x[:, :, :1]),
        (c.exponentiate_scores, x.mT, None),
        (c.exponentiate_scores, x.copy(), -1),
        (c.differentiate_softmax, x.copy(), x, x.copy()),
    ]:
        with pytest.raises(ValueError, match=r"wrong|fit|range|shapes|batches|negative"):
            function(*arguments)


def test_the_second_derivative_of_max_pooling_never_chooses_padding():
    x = pn.asarray([[[-np.inf, -np.inf], [-np.inf, 1.0]]])
    _, pullback = pn.vjp(lambda x: pn.max_pool2d(x, 2, stride=2, padding=1), x)
    weights = pn.asarray([[[1.0, 2.0], [3.0, 4.0]]])
    # Each window holds one element of x, so the pullback is the identity.
    assert pullback(weights)[0].tolist() == weights.tolist()
    second = pn.grad(lambda g: pn.sum(pullback(g)[0] * weights))(pn.ones((1, 2, 2)))
    assert second.tolist() == weights.tolist()
