"""`pn.quantize`, against torchao, Transformer Engine and gfloat."""

import itertools

import numpy as np
import pytest
from recipe_cases import DATA, generated, our_name

import pynative as pn
from ops.extensions import compiled
from ops.recipes import E2M1, E2M3, E4M3, E5M2, RECIPES, Quantization

ELEMENTS = {each.name: each for each in (E4M3, E5M2, E2M3, E2M1)}


def floats(values):
    return np.array(values, object).astype(np.float32)


def quantized(x, name, axis=-1):
    return pn.quantize(pn.asarray(x), name, axis).numpy()


@pytest.mark.parametrize("case", DATA["elements"], ids=lambda x: f"{x['format']} {x['case']}")
def test_elements_round_to_even_and_saturate(case):
    expected = floats(case["values"])
    x, is_finite = floats(case.get("input", case["values"])), np.isfinite(expected)
    np.testing.assert_array_equal(ELEMENTS[case["format"]].round(x[is_finite]), expected[is_finite])


@pytest.mark.parametrize("case", DATA["blocks"], ids=lambda x: f"{x['format']} {x['case']}")
def test_blocks(case):
    x, name = floats(case["input"]), our_name(case["format"])
    role = {"e5m2": "gradient", "128x128": "weight"}.get(
        case["format"].partition(" ")[2].split(" ")[0]
    )
    found = Quantization(RECIPES[name], role, 1)(x) if role else quantized(x, name)
    if np.isfinite(x).all():
        np.testing.assert_allclose(found, floats(case["values"]), rtol=1e-6)
    else:
        assert np.isnan(found[~np.isfinite(x).all(1)]).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", RECIPES)
def test_a_block_that_is_not_finite_becomes_nan_and_spoils_only_a_tensors_scale(name, bad):
    x, expected = generated(0, 3, 300), np.zeros((3, 300), bool)
    x[1, 256] = bad
    if name in ("fp8", "nvfp4"):
        expected[:] = True
    else:
        expected[1, slice(None) if name == "fp8_row" else slice(256, 256 + RECIPES[name].block)] = 1
    np.testing.assert_array_equal(np.isnan(quantized(x, name)), expected)


@pytest.mark.parametrize("name", RECIPES)
def test_any_axis_and_layout_gives_the_same_values_and_a_ragged_tail_is_a_short_block(name):
    x = generated(1, 600, 150).reshape(4, 150, 150)  # It is rounded in several parts.
    x[2] = 0
    padded = np.pad(x, [(0, 0), (0, 0), (0, 106)])
    expected = quantized(padded, name)[..., :150]
    assert not expected[2].any() and 0 < np.linalg.norm(expected - x) < 0.25 * np.linalg.norm(x)
    np.testing.assert_array_equal(quantized(x, name), expected)
    np.testing.assert_array_equal(quantized(x[::-1], name), expected[::-1])
    for axis in (0, 1):
        for moved in (np.moveaxis(x, 2, axis), np.moveaxis(x, 2, axis).copy()):
            np.testing.assert_array_equal(
                np.moveaxis(quantized(moved, name, axis), axis, 2), expected
            )
    assert quantized(x[:0], name).shape == (0, 150, 150)


@pytest.mark.parametrize("shape", [(130, 260), (1, 200), (200, 1)])
def test_a_weights_tiles_are_the_same_along_either_axis(shape):
    x = generated(2, *shape)
    expected = np.empty_like(x)
    for i, j in np.ndindex(2, 3):
        tile = np.s_[128 * i : 128 * (i + 1), 128 * j : 128 * (j + 1)]
        expected[tile] = quantized(x[tile].ravel(), "fp8_row").reshape(x[tile].shape)
    for axis in (0, 1):
        quantization = Quantization(RECIPES["fp8_block"], "weight", axis)
        np.testing.assert_array_equal(quantization(x), expected)
        np.testing.assert_array_equal(quantization(x.T), expected.T)


@pytest.mark.parametrize("dtype", [pn.float16, pn.float64])
def test_it_keeps_the_dtype_and_passes_the_gradient_through(dtype):
    x = pn.asarray([6.0, 0.7, -2.4], dtype=dtype)
    with pn.autocast(pn.float16, level="all"):
        result = pn.quantize(x, "mxfp4")
    assert (result.dtype, result.tolist()) == (dtype, [6, 0.5, -2])
    assert pn.grad(lambda x: pn.sum(pn.quantize(x, "mxfp4") ** 2))(x).tolist() == [12, 1, -4]


def test_bad_arguments():
    with pytest.raises(pn.DispatchError, match=r"quantize: recipe must be .*'nvfp4', not 'int4'"):
        pn.quantize(pn.ones(2), "int4")
    with pytest.raises(pn.DispatchError, match="axis"):
        pn.quantize(pn.ones(2), "fp8", 1)
    with pytest.raises(pn.DispatchError, match="must be a float"):
        pn.quantize(pn.arange(2), "fp8")


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("size", [0, 1e-20, 0.37, 1e30])
@pytest.mark.parametrize("order", "CF")
def test_the_compact_form_has_the_rounded_values(name, size, order):
    pytest.importorskip("ml_dtypes")
    rng = np.random.default_rng(0)
    x = size * rng.normal(size=(150, 37)) * 10 ** rng.uniform(-4, 0, (150, 37))
    x, quantization = np.asarray(x, np.float32, order), Quantization(RECIPES[name], "weight", 0)
    matrix, scale = quantization.compact(x)
    assert (matrix.itemsize, matrix.flags.forc) == (2, True)
    np.testing.assert_allclose(matrix.astype(np.float32) * scale, quantization(x), rtol=3e-7)


@pytest.mark.skipif(compiled is None, reason="The kernel is in C.")
@pytest.mark.parametrize("order", "CF")
def test_a_row_times_a_bfloat16_matrix(order):
    pytest.importorskip("ml_dtypes")
    rng = np.random.default_rng(0)
    for rows, columns in itertools.product([0, 1, 3, 16, 37], [0, 1, 5, 8, 35]):
        x, matrix = rng.integers(-9, 9, (1, rows)), rng.integers(-9, 9, (rows, columns))
        operands = x.astype(np.float32), matrix.astype(pn.bfloat16.dtype, order)
        np.testing.assert_array_equal(compiled.row_product(*operands), x @ matrix)
    with pytest.raises(ValueError, match="one row of 37"):
        compiled.row_product(operands[0][:, 1:], operands[1])
    with pytest.raises(TypeError, match="contiguous"):
        compiled.row_product(operands[0], operands[1][:, ::2])


needs_checksum = pytest.mark.skipif(
    not (compiled and compiled.checksum_of(b"")), reason="The checksum needs the C, and AVX2."
)


@needs_checksum
def test_the_checksum_sees_each_byte_and_the_order_of_words():
    data = np.random.default_rng(0).integers(0, 256, 600, np.uint8)
    changed = [data ^ (np.arange(600) == i).astype(np.uint8) for i in range(600)]
    swapped = np.concatenate([data[64:128], data[:64], data[128:]])
    assert (
        len({compiled.checksum_of(each) for each in [data, data.copy(), *changed, swapped]}) == 602
    )
    x = generated(0, 64, 64)
    assert compiled.checksum_of(x) != compiled.checksum_of(-x)


@needs_checksum
@pytest.mark.parametrize("off_diagonal", [0, -1])
def test_the_checksum_sees_every_swap_of_rows_in_a_regular_matrix(off_diagonal):
    matrix, checksums = np.where(np.eye(64), 1, off_diagonal).astype(np.float32), set()
    for i, j in [(0, 0), *itertools.combinations(range(64), 2)]:
        swapped = matrix.copy()
        swapped[[i, j]] = matrix[[j, i]]
        checksums.add(compiled.checksum_of(swapped))
    assert len(checksums) == 1 + 64 * 63 // 2


@pytest.mark.skipif(compiled is None, reason="The kernels are not compiled.")
@pytest.mark.parametrize("name", RECIPES)
def test_the_compiled_kernels_give_the_bits_of_their_references(name, monkeypatch):
    bits = np.random.default_rng(0).integers(0, 0x7F000000, (3, 260), np.uint32)
    arrays = [generated(4, 131, 260), bits.view(np.float32), generated(5, 4, 260) * 1e-38]
    calls = [(Quantization(RECIPES[name], "weight", axis), x) for x in arrays for axis in (0, 1)]
    found = [quantization(x) for quantization, x in calls]
    monkeypatch.setattr("ops.recipes.compiled", None)
    for (quantization, x), each in zip(calls, found, strict=True):
        assert quantization(x).tobytes() == each.tobytes()
