"""Promises that hold for every built-in, tried on awkward values in the shapes of its samples."""

import numpy as np
import pytest
from helpers import HALVES, numpy_dtype, reference
from samples import SAMPLES, split_sample

import ops
import pynative as pn

ORDINARY = [0.1, -0.7, 1, 2.5, 3.3, -11.7, 300, 6e4, 1e-4, 0.0, -0.0]
EXTREME = [*ORDINARY, np.nan, np.inf, -np.inf, 3e38, 1e-40]
LISTS = reference("amp")["mindspore"]
LIST_RULES = {"auto_white": "low", "auto_black": "float32", "auto_promote": "follow"}
# The primitives on those lists that an op stands for without having the alias.
UNALIASED = {
    "vecdot": "Dot",
    "linalg.vector_norm": "Norm",
    "linalg.matrix_norm": "Norm",
    "conv_transpose2d": "Conv2DTranspose",
    "einsum": "Einsum",
    "layer_norm": "LayerNorm",
    "batch_norm": "BatchNorm",
    "group_norm": "GroupNorm",
    "l1_loss": "L1LossExt",
    "kl_div": "KLDivLoss",
    "nll_loss": "NLLLoss",
    "linalg.cross": "Cross",
}
NOT_ROUNDED = {"nextafter", "nan_to_num"}


def with_floats(value, change):
    """A sample with each of its real float arrays changed, and the other arrays copied."""
    if isinstance(value, np.ndarray):
        return change(value) if value.dtype.kind in "fV" else value.copy()
    if isinstance(value, list | tuple):
        return type(value)(with_floats(item, change) for item in value)
    if isinstance(value, dict):
        return {key: with_floats(item, change) for key, item in value.items()}
    return value


def variants(name, dtype):
    """The op's samples in a dtype: as they are, then with ordinary and with extreme values."""
    rng = np.random.default_rng(0)
    for sample in SAMPLES[name]:
        for values in [None, ORDINARY, ORDINARY, EXTREME, EXTREME]:

            def change(x, values=values):
                with np.errstate(all="ignore"):
                    return np.array(rng.choice(values, x.shape) if values else x).astype(dtype)

            yield with_floats(sample, change)


def outputs(name, sample):
    """The call's results as arrays, or None if it refuses these values in its own words."""
    args, kwargs = split_sample(with_floats(sample, np.copy))
    try:
        result = pn.run_op(name, *args, **kwargs)
    except pn.DispatchError as error:
        if error.__cause__ is not None:
            raise
        return None
    results = () if result is None else result if isinstance(result, tuple) else (result,)
    return [each.numpy() for each in results]


@pytest.mark.parametrize("half", HALVES)
@pytest.mark.parametrize("name", sorted(set(SAMPLES) - NOT_ROUNDED))
def test_halves_are_float32_rounded_once(name, half):
    dtype = numpy_dtype(half)
    for sample in variants(name, dtype):
        found = outputs(name, sample)
        wide = outputs(name, with_floats(sample, lambda x: x.astype(np.float32)))
        assert (found is None) == (wide is None), sample
        for result, expected in zip(found or (), wide or (), strict=True):
            if result.dtype == dtype:
                with np.errstate(all="ignore"):
                    result, expected = result.astype("f4"), expected.astype(dtype).astype("f4")
            np.testing.assert_array_equal(result, expected, err_msg=repr(sample), strict=True)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.slow
def test_numpys_error_state_changes_nothing(name):
    for dtype in ["float16", "float32", "complex64"]:
        for sample in variants(name, dtype):
            with np.errstate(all="raise"):
                found = outputs(name, sample)
            np.testing.assert_equal(found, outputs(name, sample))


@pytest.mark.parametrize("name", SAMPLES)
def test_any_axis_may_be_empty(name):
    """The call is refused in the op's own words, or its results have the predicted shapes."""
    for sample in SAMPLES[name]:
        for key in [np.s_[..., :0], np.s_[:0, ...]]:
            empty = with_floats(sample, lambda x, key=key: x[key] if x.ndim else x)
            if (found := outputs(name, empty)) is None:
                continue
            args, kwargs = split_sample(empty)
            for spec, result in zip(
                pn.explain(name, *args, **kwargs).out_specs, found, strict=True
            ):
                assert all(n in (None, m) for n, m in zip(spec.shape, result.shape, strict=True))


def test_autocast_rules_follow_mindspores_lists():
    listed = {name: rule for key, rule in LIST_RULES.items() for name in LISTS[key]}
    expected = {
        name: listed[primitive]
        for name in SAMPLES
        for primitive in [*ops.get_op_def(name).aliases, UNALIASED.get(name)]
        if primitive in listed
    }
    assert len(expected) > 30
    assert {name: ops.get_op_def(name).autocast for name in expected} == expected


def test_no_elementwise_op_is_cast_unless_listed():
    listed = {*LISTS["auto_white"], *LISTS["auto_black"]}
    for op in map(ops.get_op_def, SAMPLES):
        if op.elementwise and op.autocast in ("low", "float32"):
            assert listed.intersection(op.aliases), op.name
