"""The names of the memory formats that a tensor can have."""

import enum

from ops.errors import DispatchValueError, shown, suggest


class Format(enum.StrEnum):
    """How a tensor's elements lie in its buffer. The values are MindSpore's strings."""

    DEFAULT = "DefaultFormat"
    ND = "ND"
    NCHW = "NCHW"
    NCDHW = "NCDHW"
    NHWC = "NHWC"
    HWCN = "HWCN"
    NDHWC = "NDHWC"
    DHWCN = "DHWCN"
    DHWNC = "DHWNC"
    NC1HWC0 = "NC1HWC0"
    NC1HWC0_C04 = "NC1HWC0_C04"
    NDC1HWC0 = "NDC1HWC0"
    C1HWNCoC0 = "C1HWNCoC0"
    FRACTAL_NZ = "FRACTAL_NZ"
    FRACTAL_Z = "FRACTAL_Z"
    FRACTAL_Z_C04 = "FRACTAL_Z_C04"
    FRACTAL_Z_3D = "FRACTAL_Z_3D"
    FRACTAL_ZN_LSTM = "FRACTAL_ZN_LSTM"
    NC1KHKWHWC0 = "NC1KHKWHWC0"


_BY_NAME = {name.lower(): each for each in Format for name in (each.name, each.value)}


def as_format(value: object) -> Format:
    """The format for an enum member or a name, in any letter case."""
    if isinstance(value, str) and value.lower() in _BY_NAME:
        return _BY_NAME[value.lower()]
    hint = suggest(value, [each.value for each in Format]) if isinstance(value, str) else ""
    raise DispatchValueError(f"{shown(value)} is not a format.{hint}")
