"""The Number hierarchy, TypeId and the ways to name a dtype."""

import copy
import enum
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ALL_DTYPES, DTYPES, check, f32, numpy_dtype, reference, refused

import pynative as pn
from ops import Bool, Complex, Float, Int, Number, TypeId, UInt

REFERENCE = reference("dtypes")
KINDS = {
    "bool": Bool,
    "int": Int,
    "uint": UInt,
    "float": Float,
    "bfloat": Float,
    "complex": Complex,
}
# Where we differ from MindSpore on purpose.
OURS = {
    "bfloat16": {"generic_type_id": 41},
    "complex64": {"dump_text": "C64"},
    "complex128": {"dump_text": "C128"},
}


@pytest.mark.parametrize("name", ALL_DTYPES)
def test_ids_and_spellings(name):
    row = dict(zip(REFERENCE["columns"], REFERENCE["dtypes"][name], strict=True))
    row |= OURS.get(name, {})
    dtype = getattr(pn, name)
    assert dtype.name == str(dtype) == name
    assert (dtype.label, dtype.dump_text, dtype.nbits) == (
        row["str"],
        row["dump_text"],
        row["bits"],
    )
    assert dtype.type_id is TypeId(row["type_id"])
    assert dtype.type_id.name == f"kNumberType{row['str']}"
    assert dtype.generic_type_id is TypeId(row["generic_type_id"])


@pytest.mark.parametrize("name", ALL_DTYPES)
def test_each_dtype_has_one_kind(name):
    dtype = getattr(pn, name)
    assert isinstance(dtype, Number)
    kinds = {kind for kind in KINDS.values() if isinstance(dtype, kind)}
    assert kinds == {KINDS[name.rstrip("0123456789")]}


def test_a_kind_and_a_width_make_a_dtype():
    made = [Int(32), UInt(8), Float(16), Complex(128)]
    assert made == [pn.int32, pn.uint8, pn.float16, pn.complex128]
    assert hash(Int(32)) == hash(pn.int32)
    assert len({getattr(pn, name) for name in ALL_DTYPES}) == 15


def test_generics_are_not_concrete():
    assert Int() == Int()
    assert len({Number(), Int(), UInt(), Float(), Complex(), pn.int32, pn.float32}) == 7
    with refused((TypeError, ValueError), "astype", "dtype"):
        pn.astype(f32([1]), Float())


@pytest.mark.parametrize(("kind", "bits"), [(Int, 7), (UInt, 128), (Float, 8), (Complex, 32)])
def test_an_unknown_width_is_refused(kind, bits):
    with pytest.raises(ValueError, match=str(bits)):
        kind(bits)


@pytest.mark.parametrize("dtype", [*(getattr(pn, name) for name in ALL_DTYPES), Int(), Number()])
def test_pickle_and_deepcopy(dtype):
    for clone in [pickle.loads(pickle.dumps(dtype)), copy.deepcopy(dtype)]:
        assert clone == dtype
        assert hash(clone) == hash(dtype)


def test_type_id_is_a_plain_enum():
    assert issubclass(TypeId, enum.Enum)
    assert not issubclass(TypeId, int)


@pytest.mark.parametrize("name", DTYPES)
def test_every_way_to_name_a_dtype(name, twice):
    dtype = getattr(pn, name)
    for spelling in [dtype, name, dtype.type_id, numpy_dtype(name), numpy_dtype(name).type]:
        check(pn.astype(f32([1]), spelling), name, [1])
        check(pn.Tensor([1], dtype=spelling), name, [1])


@pytest.mark.parametrize("python_type", [bool, int, float, complex])
def test_python_types_mean_what_they_do_in_numpy(python_type, twice):
    check(pn.zeros(1, dtype=python_type), np.dtype(python_type).name, [0])


@pytest.mark.parametrize("target", ["float33", 43, None, str, np.dtype("U1"), "datetime64", [1]])
def test_what_is_no_dtype_is_refused(target, twice):
    with refused((TypeError, ValueError), "astype", "dtype"):
        pn.astype(f32([1]), target)


WITHOUT_THE_EXTRA = """
import sys
sys.modules["ml_dtypes"] = None
import pynative as pn
print(pn.result_type(pn.bfloat16, pn.int8))
print(pn.explain(pn.exp, pn.TensorSpec((2,), pn.bfloat16)).out_specs[0].dtype)
pn.zeros(2, dtype=pn.bfloat16)
"""


def test_bfloat16_without_its_extra():
    command = [sys.executable, "-c", WITHOUT_THE_EXTRA]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.stdout.split() == ["bfloat16", "bfloat16"]
    assert "bf16 extra" in run.stderr


@pytest.mark.parametrize("name", ["bool", "int8", "uint64", "float16", "float32", "complex64"])
def test_a_dtype_equals_numpys_either_way_round(name):
    ours = getattr(pn, name)
    for theirs in (np.dtype(name), np.dtype(name).type):
        assert (ours == theirs, theirs == ours, ours != theirs) == (True, True, False)
    for other in (np.int16, np.dtype("int16"), pn.int16, np.floating, float, name, None):
        assert (ours == other, ours != other) == (False, True)
