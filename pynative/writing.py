"""Writing a file whole or not at all."""

import os
from pathlib import Path

from ops.errors import DispatchTypeError, DispatchValueError, listed, shown


def checked_suffix(path: object, *allowed: str) -> str:
    """The ending of a path to save to, in lower case."""
    if not isinstance(path, str | os.PathLike):
        raise DispatchTypeError(f"save: path must be a string or a path, not {shown(path)}.")
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        raise DispatchValueError(f"save: path must end in {listed(allowed)}, not {str(path)!r}.")
    return suffix


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the file and rename, so that a failure leaves the old one as it was."""
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device is not replaced.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    scratch = target.with_name(f".{os.urandom(8).hex()}.part")
    try:
        scratch.write_bytes(data)
        if target.is_file():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        if scratch.exists():
            scratch.unlink()
