"""Layouts put each element where Huawei's converters, or the documented index maps, put it."""

import hashlib
import math

import numpy as np
import pytest
from helpers import DTYPES, check, numpy_dtype, ones, reference, refused

import pynative as pn

LAYOUTS = reference("layouts")
IDENTITIES = ["DefaultFormat", "ND", "NCHW", "NCDHW"]
RANK_4 = ["NHWC", "HWCN", "NC1HWC0", "NC1HWC0_C04", "FRACTAL_Z", "FRACTAL_Z_C04", "C1HWNCoC0"]
RANK_5 = ["NDHWC", "DHWCN", "DHWNC", "NDC1HWC0", "FRACTAL_Z_3D"]
FREE_C0 = {"NC1HWC0", "NDC1HWC0", "C1HWNCoC0"}
FREE_C0 |= {"FRACTAL_NZ", "FRACTAL_Z", "FRACTAL_Z_C04", "FRACTAL_Z_3D"}


def name_of(row):
    return f"{row['format']}-{row['host_format']}-{row['dtype']}-{row['host_shape']}"


def logical_values(row):
    host = np.arange(math.prod(row["host_shape"]))
    host = (host % row["modulus"] if row["modulus"] else host) + 1
    if row["dtype"] == "bfloat16":  # The vectors truncate, where a cast would round.
        host = (host.astype("f4").view("u4") >> 16).astype("u2").view(numpy_dtype("bfloat16"))
    host = host.astype(numpy_dtype(row["dtype"])).reshape(row["host_shape"])
    axes = row["host_format"]
    if axes in ("ND", "NCHW", "NCDHW"):
        return host
    return host.transpose([axes.index(axis) for axis in "NCDHW" if axis in axes])


@pytest.mark.parametrize("row", LAYOUTS["vectors"], ids=name_of)
def test_vector(row, twice):
    values = logical_values(row)
    settings = {name: row[name] for name in ("c0", "groups") if name in row}
    buffer = pn.to_format(values, row["format"], **settings).device_array()
    assert (list(buffer.shape), buffer.dtype) == (row["device_shape"], values.dtype)
    assert hashlib.sha256(buffer.tobytes()).hexdigest() == row["sha256"]
    if "values" in row:
        assert buffer.ravel().tolist() == row["values"]
    for dump in (buffer, buffer.ravel()):
        check(pn.from_format(dump, row["format"], values.shape, **settings), row["dtype"], values)


@pytest.mark.parametrize("row", LAYOUTS["shape_only"], ids=name_of)
def test_device_shape(row):
    spec = pn.TensorSpec(row["host_shape"], row["dtype"], row["format"])
    assert list(spec.device_shape) == row["device_shape"]


def up(size, tile):
    return -(-size // tile)


def cell_of(format, shape, index, c0, groups):
    """Where the index maps of docs/formats.md put elements, with no reshape or transpose."""
    if format in IDENTITIES:
        return index
    if format == "FRACTAL_NZ":
        *outer, i, j = index if len(index) > 1 else (0, *index)
        return (*outer, j // c0, i // 16, i % 16, j % c0)
    if format == "FRACTAL_ZN_LSTM":
        n, c = index[:2]
        hidden = shape[0] // 4
        inputs = shape[1] - hidden
        c = np.where(c < inputs, c, 16 * up(inputs, 16) + c - inputs)
        n = n // hidden * 16 * up(hidden, 16) + n % hidden
        return c // 16, n // 16, n % 16, c % 16
    rank = 4 if format in RANK_4 else 5
    if len(shape) < rank:
        shape, index = (1, *shape, *[1] * rank)[:rank], (0, *index, *[0] * rank)[:rank]
    (N, C, *_, H, W), (n, c, *_, h, w), d = shape, index, index[2]
    if format == "FRACTAL_Z":
        P = N // groups
        E = min(groups, math.lcm(c0 // math.gcd(C, c0), 16 // math.gcd(P, 16)))
        g = n // P
        c, n = g % E * C + c, g % E * P + n % P
        return ((g // E * up(E * C, c0) + c // c0) * H + h) * W + w, n // 16, n % 16, c % c0
    q = (h * W + w) * 4 + c
    return {
        "NHWC": (n, h, w, c),
        "HWCN": (h, w, c, n),
        "NDHWC": (n, d, h, w, c),
        "DHWCN": (d, h, w, c, n),
        "DHWNC": (d, h, w, n, c),
        "NC1HWC0": (n, c // c0, h, w, c % c0),
        "NC1HWC0_C04": (n, c // 4, h, w, c % 4),
        "NDC1HWC0": (n, d, c // c0, h, w, c % c0),
        "C1HWNCoC0": (c // c0, h, w, n, c % c0, c % c0),
        "FRACTAL_Z_3D": (((d * up(C, c0) + c // c0) * H + h) * W + w, n // 16, n % 16, c % c0),
        "FRACTAL_Z_C04": (q // c0, n // 16, n % 16, q % c0),
    }[format]


def random_case(rng, format):
    """A shape that the format takes, and its groups."""
    wide, narrow = [0, 1, 2, 3, 5, 15, 16, 17, 32, 35], [0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    n, c = rng.choice(wide, 2).tolist()
    d, h, w = rng.choice(narrow, 3).tolist()
    if format == "FRACTAL_ZN_LSTM":
        return (4 * n, c + n, 1, 1)[: rng.choice([2, 4])], 1
    if format == "FRACTAL_NZ":
        return (h, w, n, c)[rng.integers(4) :], 1
    if format == "FRACTAL_Z" and rng.random() < 0.5:
        groups = int(rng.choice([2, 3, 5, 20]))
        return (groups * (n % 9), c % 9, h, w), groups
    c = c % 5 if format == "FRACTAL_Z_C04" else c
    full = (n, c, h, w) if format in RANK_4 else (n, c, d, h, w)
    return (full if rng.random() < 0.7 else full[1 : rng.integers(1, len(full) + 1)]), 1


@pytest.mark.parametrize("format", [*IDENTITIES, *RANK_4, *RANK_5, "FRACTAL_NZ", "FRACTAL_ZN_LSTM"])
@pytest.mark.slow
def test_random_tensors_follow_the_index_map_and_come_back_bit_for_bit(format):
    rng = np.random.default_rng(list(format.encode()))
    for name in DTYPES * 5:
        dtype, (shape, groups) = numpy_dtype(name), random_case(rng, format)
        c0 = [None, None, 1, 8, 5][rng.integers(5)] if format in FREE_C0 else None
        bits = rng.integers(2 if name == "bool" else 256, size=math.prod(shape) * dtype.itemsize)
        values = bits.astype("u1").view(dtype).reshape(shape)
        if rng.random() < 0.3:
            values = values.copy(order="F")
        case = (name, shape, c0, groups)

        x = pn.to_format(values, format, c0, groups)
        buffer = x.device_array()
        expected = np.zeros(pn.TensorSpec(shape, name, format, c0, groups).device_shape, dtype)
        if values.size:
            width = c0 or (32 if dtype.itemsize == 1 else 16)
            expected[cell_of(format, shape, tuple(np.indices(shape)), width, groups)] = values
        assert (buffer.shape, buffer.tobytes()) == (expected.shape, expected.tobytes()), case

        for y in (x, pn.from_format(expected.ravel(), format, shape, c0, groups)):
            assert (y.shape, y.numpy().shape, y.numpy().dtype) == (shape, shape, dtype), case
            assert y.numpy().tobytes() == values.tobytes(), case


@pytest.mark.parametrize("format", [*IDENTITIES, *RANK_4, *RANK_5])
def test_a_0d_tensor_comes_back(format, twice):
    x = pn.to_format(np.array(7, np.int16), format)
    check(x, "int16", 7)
    assert x.item() == x.device_array().ravel()[0] == x.device_array().sum() == 7


@pytest.mark.parametrize(
    ("shape", "format", "settings", "words"),
    [
        *[((1,) * 5, format, {}, ["rank 4", "5"]) for format in RANK_4],
        *[((1,) * 6, format, {}, ["rank 5", "6"]) for format in RANK_5],
        ((), "FRACTAL_NZ", {}, ["rank", "0"]),
        ((2, 5, 1, 1), "FRACTAL_Z_C04", {}, ["at most 4", "5"]),
        ((8, 3, 1, 1), "FRACTAL_Z", {"groups": 3}, ["divide", "3", "8"]),
        ((8, 3, 1, 1), "FRACTAL_Z", {"groups": 0}, ["groups", "0"]),
        ((8, 3), "FRACTAL_NZ", {"groups": 2}, ["groups", "2"]),
        ((8, 3), "FRACTAL_NZ", {"c0": 0}, ["c0", "0"]),
        ((8, 3), "NHWC", {"c0": 16}, ["c0"]),
        ((8, 3), "NC1HWC0_C04", {"c0": 16}, ["c0", "4"]),
        ((6, 8), "FRACTAL_ZN_LSTM", {}, ["4 * hidden"]),
        ((8, 1), "FRACTAL_ZN_LSTM", {}, ["input + hidden"]),
        ((8, 4, 2, 1), "FRACTAL_ZN_LSTM", {}, ["H and W"]),
        ((1, 1, 2, 2), "NC1KHKWHWC0", {}, ["no public definition"]),
    ],
)
def test_what_a_format_cannot_take_is_refused(shape, format, settings, words, twice):
    with refused(ValueError, "to_format", format, *words):
        pn.to_format(ones(shape), format, **settings)
    with refused(ValueError, "from_format", format, *words):
        pn.from_format(ones(256), format, shape, **settings)
    with refused(ValueError, format, *words):
        pn.TensorSpec(shape, pn.float32, format, **settings)


@pytest.mark.parametrize("shape", [(1535,), (17, 35), (2, 3, 16, 16), ()])
def test_a_buffer_of_the_wrong_shape_is_refused(shape, twice):
    with refused(ValueError, "[3, 2, 16, 16]", "1536"):
        pn.from_format(ones(shape), "FRACTAL_NZ", (17, 35))
