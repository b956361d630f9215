"""The rule sets, cell by cell against tables measured on other frameworks."""

import itertools

import numpy as np
import pytest
from helpers import (
    ALL_DTYPES,
    DTYPES,
    boolean,
    check,
    dtype_or_none,
    f16,
    f32,
    f64,
    i8,
    i32,
    i64,
    numpy_dtype,
    ones,
    reference,
    refused,
    u8,
    u64,
)

import pynative as pn

PROMOTION, WRITES = reference("promotion"), reference("inplace")
SCALARS = {"py_bool": True, "py_int": 1, "py_float": 1.0, "py_complex": 1 + 0j}
WIDE_UINTS = {"uint16", "uint32", "uint64"}


def cells(table, columns):
    return {
        (row, column): "complex64" if result == "complex32" else result
        for row, results in table.items()
        for column, result in zip(columns, results, strict=True)
    }


def measured(framework, prefix=""):
    tables = PROMOTION[framework]
    return cells(tables[f"{prefix}tensor_tensor"], ALL_DTYPES) | cells(
        tables[f"{prefix}tensor_scalar"], SCALARS
    )


MINDSPORE = measured("mindspore")
STANDARD = cells(PROMOTION["array_api_strict"]["tensor_tensor"], ALL_DTYPES)
TORCH = measured("torch", "rule_")


def default_cell(a, b):
    if MINDSPORE[a, b]:
        return MINDSPORE[a, b]
    if b in SCALARS:  # Weak scalars that MindSpore refuses behave as torch's do.
        return TORCH[a, b]
    inexact = [name for name in (a, b) if "float" in name or "complex" in name]
    return STANDARD[a, b] or (inexact[0] if inexact else None)


DEFAULT = {pair: default_cell(*pair) for pair in MINDSPORE}
TABLES = {
    "default": DEFAULT,
    "mindspore": MINDSPORE,
    "strict": {(a, b): c if a == b or b in SCALARS else None for (a, b), c in DEFAULT.items()},
    "torch": TORCH,
    "numpy": measured("numpy"),
}
RULE_SETS = list(TABLES)


def operand(name):
    return SCALARS[name] if name in SCALARS else ones(2, name)


def with_data(table):
    return {pair: cell for pair, cell in table.items() if set(pair) <= {*DTYPES, *SCALARS}}


@pytest.mark.parametrize("rules", RULE_SETS)
def test_result_type(rules):
    table, kinds = TABLES[rules], {name: getattr(pn, name) for name in ALL_DTYPES} | SCALARS
    with pn.promotion(rules):
        assert {
            (a, b): dtype_or_none(pn.result_type, kinds[a], kinds[b]) for a, b in table
        } == table
        assert {
            (a, b): dtype_or_none(pn.result_type, kinds[b], kinds[a]) for a, b in table
        } == table


@pytest.mark.parametrize("rules", RULE_SETS)
def test_add(rules, twice):
    table = with_data(TABLES[rules])
    with pn.promotion(rules):
        assert {(a, b): dtype_or_none(pn.add, operand(a), operand(b)) for a, b in table} == table
        assert {(a, b): dtype_or_none(pn.add, operand(b), operand(a)) for a, b in table} == table


def test_default_refuses_only_uint64_with_a_signed_int():
    errors = {frozenset(pair) for pair, cell in DEFAULT.items() if cell is None}
    assert errors == {frozenset({"uint64", f"int{bits}"}) for bits in (8, 16, 32, 64)}


@pytest.mark.parametrize("rules", RULE_SETS)
def test_two_scalars(rules, twice):
    source = PROMOTION[rules if rules in PROMOTION else "torch"]
    table = cells(source["scalar_scalar"], SCALARS)
    with pn.promotion(rules):
        found = {(a, b): dtype_or_none(pn.add, SCALARS[f"py_{a}"], SCALARS[b]) for a, b in table}
    assert found == table


@pytest.mark.parametrize("rules", RULE_SETS)
def test_only_torch_has_a_rule_for_0d(rules, twice):
    table = {pair: cell for pair, cell in TABLES[rules].items() if pair[1] not in SCALARS}
    if rules == "torch":
        differs = PROMOTION["torch"]["nd_0d_differs"]
        table |= {(a, b): c and c.replace("complex32", "complex64") for a, b, c in differs}
        # These rows were measured by running add, which has no kernel for a wide uint.
        table = {(a, b): c for (a, b), c in table.items() if a not in WIDE_UINTS or c}
    table = with_data(table)
    with pn.promotion(rules):
        assert {(a, b): dtype_or_none(pn.add, ones(2, a), ones((), b)) for a, b in table} == table


def write_table(rules):
    """Target and value, to the target's dtype or None for an error."""
    if rules == "mindspore":
        return cells(WRITES["mindspore"], WRITES["columns"])
    if rules == "torch":
        result, why = (cells(WRITES["torch"][key], WRITES["columns"]) for key in ("result", "why"))
        return {(a, b): a if why[a, b] == "kernel" else cell for (a, b), cell in result.items()}
    if rules == "numpy":
        # ml_dtypes calls any cast to bfloat16 "same_kind", even from complex: ask of float16.
        alike = {name: name.replace("bfloat", "float") for name in ALL_DTYPES}
        return {
            (a, b): a if np.can_cast(alike[cell], alike[a], "same_kind") else None
            for (a, b), cell in TABLES["numpy"].items()
        }
    return {(a, b): a if cell == a else None for (a, b), cell in TABLES[rules].items()}


@pytest.mark.parametrize("rules", RULE_SETS)
@pytest.mark.parametrize("op", ["assign", "assign_add"])
def test_writes(rules, op, twice):
    def write(a, b):
        target = pn.Tensor(np.zeros(2, numpy_dtype(a)))
        allowed = dtype_or_none(lambda: (pn.run_op(op, target, operand(b)), target)[1])
        assert target.tolist() == [1 if allowed else 0] * 2
        return allowed

    table = with_data(write_table(rules))
    with pn.promotion(rules):
        assert {pair: write(*pair) for pair in table} == table


@pytest.mark.parametrize("rules", RULE_SETS)
def test_order_never_matters(rules):
    kinds = [getattr(pn, name) for name in ALL_DTYPES] + list(SCALARS.values())
    with pn.promotion(rules):
        for group in itertools.combinations(kinds, 3):
            found = {dtype_or_none(pn.result_type, *p) for p in itertools.permutations(group)}
            assert len(found) == 1, group


def test_the_highest_kind_goes_first():
    assert pn.result_type(pn.uint64, pn.int8, pn.float16) == pn.float16
    assert pn.result_type(pn.bool, 1, pn.int8) == pn.int8


@pytest.mark.parametrize("rules", RULE_SETS)
def test_the_default_float(rules, twice):
    default = "float64" if rules == "numpy" else "float32"
    with pn.promotion(rules):
        check(pn.asarray([1.5]), default, [1.5])
        check(pn.Tensor(1.5), default, 1.5)
        check(pn.asarray([1]), "int64", [1])
        check(pn.asarray(np.ones(1)), "float64", [1])
        check(pn.zeros(1), default, [0])
        check(pn.sqrt(i8([4])), default, [2])
        check(pn.sqrt(boolean([True])), default, [1])
        check(f32([8]) / np.sqrt(64), default, [1])


def test_a_wider_float_enters_a_narrower_one_in_two_ways(twice):
    x = f16([1, 1])
    with refused(TypeError, "float16", "float32"):
        x += f32([1])
    x[0] = f64(0.1)
    check(x, "float16", [np.float16(0.1), 1])
    x = f16([1])
    with pn.autocast(pn.float16):
        x += f32([2**-11 + 2**-22])  # Rounded first, it would be a tie that goes back to 1.
    check(x, "float16", [1 + 2**-10])


def test_neither_way_changes_kind(twice):
    x = i32([1])
    with refused(TypeError, "int32"):
        x[0] = 2.5
    with pn.autocast(pn.float16), refused(TypeError, "int32"):
        x += f32([1])
    check(x, "int32", [1])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_an_ints_range_is_checked_on_every_call(dtype, twice):
    limits, x = np.iinfo(dtype), pn.Tensor(np.zeros(1, dtype))
    for fits, too_far in [(limits.max, limits.max + 1), (limits.min, limits.min - 1)]:
        assert (x + fits).tolist() == [fits]
        for op in ["add", "maximum", "bitwise_or", "assign", "assign_add"]:
            with refused(OverflowError, op, str(too_far), dtype):
                pn.run_op(op, x, too_far)
        with refused(OverflowError, str(too_far)):
            x[0] = too_far
        with refused(OverflowError, str(too_far)):
            pn.where(boolean([True]), too_far, x)
        with refused(OverflowError, str(too_far)):
            pn.full(1, too_far, dtype=dtype)
    check(x, dtype, [0])


def test_comparisons_with_ints_are_exact(twice):
    check(u8([255]) == -1, "bool", [False])
    check(u8([0]) > -1, "bool", [True])
    check(u64([2**64 - 1]) < 2**64, "bool", [True])
    check(i64([2**53 + 1]) == 2**53, "bool", [False])
    check(pn.less(-(10**30), i8([-128])), "bool", [True])
    check(boolean([True]) < 2**70, "bool", [True])


def test_clip_bounds_saturate(twice):
    check(pn.clip(u8([0, 255]), -1, 256), "uint8", [0, 255])
    check(pn.clip(i8([0]), min=1000), "int8", [127])


def test_an_unknown_rule_set_lists_the_known():
    with pytest.raises(ValueError, match="mindspore"):
        pn.promotion("jax")
