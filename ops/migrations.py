"""Opens the pickles of earlier releases, which name classes by their old modules."""

from typing import Any

from ops import attributes, device


class _DeviceEnum:
    """Stands for the enum ``ops.attributes.Device``.

    Depending on Python's version, a member was pickled as ``Device("cpu")`` or as
    ``getattr(Device, "CPU")``. Both forms give today's device.
    """

    CPU = device.CPU

    def __new__(cls, name: str) -> Any:
        return device.Device(name)


vars(attributes)["Device"] = _DeviceEnum
