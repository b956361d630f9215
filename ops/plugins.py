"""Importing the modules that installed packages list as defining ops."""

import functools
from typing import NamedTuple

from ops.errors import reraise_if_from_signal

ENTRY_POINT_GROUP = "pynative.ops"


class BrokenPlugin(NamedTuple):
    """An entry point whose import failed."""

    message: str
    error: BaseException


@functools.cache
def load_plugins() -> tuple[BrokenPlugin, ...]:
    """Import every plug-in, once, and return those that failed."""
    from importlib.metadata import entry_points  # This import is slow, so it waits.

    broken = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except (Exception, SystemExit) as error:
            reraise_if_from_signal(error)
            package = entry.dist.name if entry.dist else entry.name
            message = (
                f"The plug-in {entry.name} = {entry.value!r}, of the package {package}, cannot be "
                f"imported: {error!r}. Fix that package, or uninstall it."
            )
            broken.append(BrokenPlugin(message, error))
    return tuple(broken)
