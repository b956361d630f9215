"""The Graph Engine maps agree with GE's own headers."""

import numpy as np
import pytest
from helpers import ALL_DTYPES, reference, refused

import ops
import pynative as pn
from ops import TypeId, ge

GE = reference("ge")
MAPS = [(ge.data_type, ge.from_data_type), (ge.proto_data_type, ge.from_proto_data_type)]


def test_enums_have_ges_names_and_numbers():
    assert dict(ge.DataType.__members__) == GE["data_type"]
    assert dict(ge.ProtoDataType.__members__) == GE["proto_data_type"]
    assert dict(ge.Format.__members__) == {name: row["value"] for name, row in GE["format"].items()}


@pytest.mark.parametrize("row", GE["dtypes"], ids=lambda row: row["name"])
def test_dtypes_map_both_ways(row):
    type_id = TypeId[row["mindspore_type"]]
    ours = getattr(pn, row["name"]) if row["name"] in ALL_DTYPES else type_id
    for (there, back), number in zip(MAPS, (row["ge_value"], row["proto_value"]), strict=True):
        assert there(ours) is there(type_id)
        assert (there(ours).name, there(ours)) == (row["ge_name"], number)
        for spelling in (there(ours), number, np.int32(number), row["ge_name"]):
            assert back(spelling) is ours


def test_any_spelling_of_a_dtype_serves():
    for spelling in ("float64", np.float64, np.dtype(">f8"), float):
        assert ge.data_type(spelling) is ge.DataType.DT_DOUBLE


@pytest.mark.parametrize(
    ("generic", "name"),
    [(pn.Int(), "DT_INT32"), (pn.UInt(), "DT_UINT32"), (pn.Float(), "DT_FLOAT")],
)
def test_generics_have_32_bits(generic, name):
    for spelling in (generic, generic.type_id):
        assert ge.data_type(spelling) is ge.DataType[name]
        assert ge.proto_data_type(spelling) is ge.ProtoDataType[name]


@pytest.mark.parametrize(("there", "back"), MAPS)
def test_types_without_a_counterpart_are_refused(there, back):
    for bad in (pn.Number(), pn.Complex(), "float33", None, 3, []):
        with refused(TypeError):
            there(bad)
    with refused(ValueError, "DT_QINT8"):
        back(18)
    with refused(ValueError, "999"):
        back(999)
    with refused(ValueError, "Did you mean", "DT_FLOAT"):
        back("DT_FLAOT")
    for bad in (None, 1.0, True, pn.float32):
        with refused(TypeError):
            back(bad)


def test_one_enum_is_not_read_with_the_numbers_of_another():
    with refused(TypeError, "ge.DataType", "ProtoDataType.DT_FLOAT"):
        ge.from_data_type(ge.ProtoDataType.DT_FLOAT)
    with refused(TypeError, "ge.ProtoDataType"):
        ge.from_proto_data_type(ge.DataType.DT_FLOAT)
    with refused(TypeError, "ge.Format"):
        ge.tiling_format(ge.DataType.DT_FLOAT)


def test_there_are_the_19_formats():
    assert sorted(ops.Format) == sorted(row["mindspore_string"] for row in GE["formats"])


@pytest.mark.parametrize("row", GE["formats"], ids=lambda row: row["mindspore_string"])
def test_format_of(row):
    name = row["mindspore_string"]
    for rank in (0, 2, 4, 5, None):
        expected = row if rank == 4 else row.get("when_rank_is_not_4", row)
        for spelling in (name, name.lower(), ops.Format(name)):
            found = ge.format_of(spelling, rank)
            assert (found.name, found) == (expected["ge_name"], expected["ge_value"])
            assert ge.tiling_format(found) == expected["serial_string"]


def test_format_of_refuses_bad_input():
    with refused(ValueError, "FRACTAL_NZ"):
        ge.format_of("FRACTAL_ZN", 2)
    with refused(ValueError, "rank", "-1"):
        ge.format_of("ND", -1)
    with refused(TypeError, "rank"):
        ge.format_of("ND", (2, 3))


def test_tiling_format():
    for name, row in GE["format"].items():
        if "RESERVED" in row["serial_string"]:
            with refused(ValueError, name, "reserved"):
                ge.tiling_format(row["value"])
        else:
            assert ge.tiling_format(row["value"]) == row["serial_string"]
    for unknown in (-1, 55, "FORMAT_NOPE"):
        with refused(ValueError, str(unknown)):
            ge.tiling_format(unknown)
