"""The names of the devices that a tensor can be on."""

from typing import Any

from ops.errors import DispatchValueError, listed, shown


class Device(str):
    """Where a tensor's data lives. There is one object for each device, and it equals its name."""

    __slots__ = ()

    def __new__(cls, name: object) -> "Device":
        if isinstance(name, str) and name in _DEVICES:
            return _DEVICES[name]
        known = listed(map(repr, _DEVICES), "and")
        raise DispatchValueError(f"{shown(name)} is not a device. There are {known}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (str(self),)


_DEVICES: dict[str, Device] = {}


def add_device(name: str) -> Device:
    """Make a name known as a device."""
    return _DEVICES.setdefault(name, str.__new__(Device, name))


CPU = add_device("cpu")
META = add_device("meta")
DASK = add_device("dask")
