"""Graph Engine's names and numbers for dtypes and formats, and the maps to and from ours.

The maps from ours are the counterpart of MindSpore's ``GeTypesConvert``.
"""

import enum
import numbers
from typing import TypeVar

from ops import formats
from ops.dtype import ALL_DTYPES, Float, Int, Number, TypeId, UInt, as_generic
from ops.errors import DispatchTypeError, DispatchValueError, shown, suggest

__all__ = [
    "DataType",
    "Format",
    "ProtoDataType",
    "data_type",
    "format_of",
    "from_data_type",
    "from_proto_data_type",
    "proto_data_type",
    "tiling_format",
]


class DataType(enum.IntEnum):
    """``ge::DataType``, the numbers of GE's C++ API."""

    DT_FLOAT = 0
    DT_FLOAT16 = 1
    DT_INT8 = 2
    DT_INT32 = 3
    DT_UINT8 = 4
    DT_INT16 = 6
    DT_UINT16 = 7
    DT_UINT32 = 8
    DT_INT64 = 9
    DT_UINT64 = 10
    DT_DOUBLE = 11
    DT_BOOL = 12
    DT_STRING = 13
    DT_DUAL_SUB_INT8 = 14
    DT_DUAL_SUB_UINT8 = 15
    DT_COMPLEX64 = 16
    DT_COMPLEX128 = 17
    DT_QINT8 = 18
    DT_QINT16 = 19
    DT_QINT32 = 20
    DT_QUINT8 = 21
    DT_QUINT16 = 22
    DT_RESOURCE = 23
    DT_STRING_REF = 24
    DT_DUAL = 25
    DT_VARIANT = 26
    DT_BF16 = 27
    DT_UNDEFINED = 28
    DT_INT4 = 29
    DT_UINT1 = 30
    DT_INT2 = 31
    DT_UINT2 = 32
    DT_COMPLEX32 = 33
    DT_HIFLOAT8 = 34
    DT_FLOAT8_E5M2 = 35
    DT_FLOAT8_E4M3FN = 36
    DT_FLOAT8_E8M0 = 37
    DT_FLOAT6_E3M2 = 38
    DT_FLOAT6_E2M3 = 39
    DT_FLOAT4_E2M1 = 40
    DT_FLOAT4_E1M2 = 41
    DT_HIFLOAT4 = 42


class ProtoDataType(enum.IntEnum):
    """``ge::proto::DataType``: the same names, with the numbers of a serialised graph."""

    DT_UNDEFINED = 0
    DT_FLOAT = 1
    DT_FLOAT16 = 2
    DT_INT8 = 3
    DT_UINT8 = 4
    DT_INT16 = 5
    DT_UINT16 = 6
    DT_INT32 = 7
    DT_INT64 = 8
    DT_UINT32 = 9
    DT_UINT64 = 10
    DT_BOOL = 11
    DT_DOUBLE = 12
    DT_STRING = 13
    DT_DUAL_SUB_INT8 = 14
    DT_DUAL_SUB_UINT8 = 15
    DT_COMPLEX64 = 16
    DT_COMPLEX128 = 17
    DT_QINT8 = 18
    DT_QINT16 = 19
    DT_QINT32 = 20
    DT_QUINT8 = 21
    DT_QUINT16 = 22
    DT_RESOURCE = 23
    DT_STRING_REF = 24
    DT_DUAL = 25
    DT_VARIANT = 26
    DT_BF16 = 27
    DT_INT4 = 28
    DT_UINT1 = 29
    DT_INT2 = 30
    DT_UINT2 = 31
    DT_COMPLEX32 = 32
    DT_HIFLOAT8 = 33
    DT_FLOAT8_E5M2 = 34
    DT_FLOAT8_E4M3FN = 35
    DT_FLOAT8_E8M0 = 36
    DT_FLOAT6_E3M2 = 37
    DT_FLOAT6_E2M3 = 38
    DT_FLOAT4_E2M1 = 39
    DT_FLOAT4_E1M2 = 40
    DT_HIFLOAT4 = 41


class Format(enum.IntEnum):
    """``ge::Format``."""

    FORMAT_NCHW = 0
    FORMAT_NHWC = 1
    FORMAT_ND = 2
    FORMAT_NC1HWC0 = 3
    FORMAT_FRACTAL_Z = 4
    FORMAT_NC1C0HWPAD = 5
    FORMAT_NHWC1C0 = 6
    FORMAT_FSR_NCHW = 7
    FORMAT_FRACTAL_DECONV = 8
    FORMAT_C1HWNC0 = 9
    FORMAT_FRACTAL_DECONV_TRANSPOSE = 10
    FORMAT_FRACTAL_DECONV_SP_STRIDE_TRANS = 11
    FORMAT_NC1HWC0_C04 = 12
    FORMAT_FRACTAL_Z_C04 = 13
    FORMAT_CHWN = 14
    FORMAT_FRACTAL_DECONV_SP_STRIDE8_TRANS = 15
    FORMAT_HWCN = 16
    FORMAT_NC1KHKWHWC0 = 17
    FORMAT_BN_WEIGHT = 18
    FORMAT_FILTER_HWCK = 19
    FORMAT_HASHTABLE_LOOKUP_LOOKUPS = 20
    FORMAT_HASHTABLE_LOOKUP_KEYS = 21
    FORMAT_HASHTABLE_LOOKUP_VALUE = 22
    FORMAT_HASHTABLE_LOOKUP_OUTPUT = 23
    FORMAT_HASHTABLE_LOOKUP_HITS = 24
    FORMAT_C1HWNCoC0 = 25
    FORMAT_MD = 26
    FORMAT_NDHWC = 27
    FORMAT_FRACTAL_ZZ = 28
    FORMAT_FRACTAL_NZ = 29
    FORMAT_NCDHW = 30
    FORMAT_DHWCN = 31
    FORMAT_NDC1HWC0 = 32
    FORMAT_FRACTAL_Z_3D = 33
    FORMAT_CN = 34
    FORMAT_NC = 35
    FORMAT_DHWNC = 36
    FORMAT_FRACTAL_Z_3D_TRANSPOSE = 37
    FORMAT_FRACTAL_ZN_LSTM = 38
    FORMAT_FRACTAL_Z_G = 39
    FORMAT_RESERVED = 40
    FORMAT_ALL = 41
    FORMAT_NULL = 42
    FORMAT_ND_RNN_BIAS = 43
    FORMAT_FRACTAL_ZN_RNN = 44
    FORMAT_NYUV = 45
    FORMAT_NYUV_A = 46
    FORMAT_NCL = 47
    FORMAT_FRACTAL_Z_WINO = 48
    FORMAT_C1HWC0 = 49
    FORMAT_FRACTAL_NZ_C0_16 = 50
    FORMAT_FRACTAL_NZ_C0_32 = 51
    FORMAT_FRACTAL_NZ_C0_2 = 52
    FORMAT_FRACTAL_NZ_C0_4 = 53
    FORMAT_FRACTAL_NZ_C0_8 = 54


_IRREGULAR_NAMES = {"float32": "FLOAT", "float64": "DOUBLE", "bfloat16": "BF16"}
_DTYPE_BY_GE_NAME: dict[str, Number | TypeId] = {
    **{f"DT_{_IRREGULAR_NAMES.get(each.name, each.name.upper())}": each for each in ALL_DTYPES},
    "DT_STRING": TypeId.kObjectTypeString,
    "DT_UNDEFINED": TypeId.kTypeUnknown,
}
_GE_NAME_BY_DTYPE = {ours: name for name, ours in _DTYPE_BY_GE_NAME.items()}
_GE_NAME_BY_DTYPE |= {family(): _GE_NAME_BY_DTYPE[family(32)] for family in (Int, UInt, Float)}

# Every other serial string is the member's name without its prefix.
_SERIAL_STRINGS = {
    Format.FORMAT_FRACTAL_DECONV_SP_STRIDE8_TRANS: "DECONV_SP_STRIDE8_TRANS",
    Format.FORMAT_HASHTABLE_LOOKUP_LOOKUPS: "LOOKUP_LOOKUPS",
    Format.FORMAT_HASHTABLE_LOOKUP_KEYS: "LOOKUP_KEYS",
    Format.FORMAT_HASHTABLE_LOOKUP_VALUE: "LOOKUP_VALUE",
    Format.FORMAT_HASHTABLE_LOOKUP_OUTPUT: "LOOKUP_OUTPUT",
    Format.FORMAT_HASHTABLE_LOOKUP_HITS: "LOOKUP_HITS",
}
_RESERVED = (Format.FORMAT_RESERVED, Format.FORMAT_FRACTAL_ZZ)  # GE writes the latter "RESERVED".

_Enum = TypeVar("_Enum", bound=enum.IntEnum)


def data_type(dtype: object) -> DataType:
    """``ge::DataType`` for a dtype or a TypeId. The generic Int, UInt and Float are 32-bit.

    MindSpore's ``GeTypesConvert::TransTypeIdToGeDataType``.
    """
    return DataType[_ge_name_of(dtype)]


def proto_data_type(dtype: object) -> ProtoDataType:
    """Like ``data_type``, for ``ge::proto::DataType``.

    MindSpore's ``GeTypesConvert::GetGeDataType``.
    """
    return ProtoDataType[_ge_name_of(dtype)]


def from_data_type(value: DataType | int | str) -> Number | TypeId:
    """The dtype for a ``DataType``, its number or its name. String and undefined give a TypeId."""
    return _dtype_of(_as_member(DataType, value))


def from_proto_data_type(value: ProtoDataType | int | str) -> Number | TypeId:
    """Like ``from_data_type``, for a ``ProtoDataType``."""
    return _dtype_of(_as_member(ProtoDataType, value))


def format_of(format: formats.Format | str, rank: int | None) -> Format:
    """GE's format for ours. The default is NCHW at rank 4, and ND at any other or unknown rank.

    MindSpore's ``GeTypesConvert::GetGeFormat``.
    """
    ours = formats.as_format(format)
    if rank is not None:
        if isinstance(rank, bool) or not isinstance(rank, numbers.Integral):
            raise DispatchTypeError(f"rank must be an int or None, not {shown(rank)}.")
        if rank < 0:
            raise DispatchValueError(f"rank must be 0 or more, not {shown(rank)}.")
    if ours is formats.Format.DEFAULT:
        return Format.FORMAT_NCHW if rank == 4 else Format.FORMAT_ND
    return Format[f"FORMAT_{ours.value}"]


def tiling_format(ge_format: Format | int | str) -> str:
    """The serial string of a GE ``Format``, given as a member, its number or its name.

    MindSpore's ``GeTypesConvert::GetGeTilingFormat``.
    """
    member = _as_member(Format, ge_format)
    if member in _RESERVED:
        raise DispatchValueError(f"{member.name} is reserved in GE, so it has no tiling format.")
    return _SERIAL_STRINGS.get(member, member.name.removeprefix("FORMAT_"))


def _ge_name_of(dtype: object) -> str:
    ours = dtype if isinstance(dtype, TypeId) and dtype in _GE_NAME_BY_DTYPE else as_generic(dtype)
    if ours not in _GE_NAME_BY_DTYPE:
        raise DispatchTypeError(f"{ours!r} has no GE data type. Use a dtype with a width.")
    return _GE_NAME_BY_DTYPE[ours]


def _dtype_of(member: enum.IntEnum) -> Number | TypeId:
    if member.name not in _DTYPE_BY_GE_NAME:
        raise DispatchValueError(f"GE's {member.name} has no dtype here.")
    return _DTYPE_BY_GE_NAME[member.name]


def _as_member(kind: type[_Enum], value: object) -> _Enum:
    """A member of ``kind``. One of another enum is refused: its number means something else."""
    if isinstance(value, kind):
        return value
    if isinstance(value, bool | enum.Enum) or not isinstance(value, numbers.Integral | str):
        if isinstance(value, enum.Enum):
            given = f"{type(value).__name__}.{value.name}"
        else:
            given = shown(value)
        raise DispatchTypeError(
            f"expected a ge.{kind.__name__}, its number or its name, not {given}."
        )
    try:
        return kind[value] if isinstance(value, str) else kind(int(value))
    except (KeyError, ValueError):
        hint = suggest(value, kind.__members__) if isinstance(value, str) else ""
        raise DispatchValueError(f"{shown(value)} is not a ge.{kind.__name__}.{hint}") from None
