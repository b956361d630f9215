"""Writing a file whole or not at all."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from ops.errors import DispatchTypeError, DispatchValueError, listed, shown


def checked_suffix(path: object, *allowed: str) -> str:
    """The ending of a path to save to, in lower case. ``""`` allows a name with no suffix."""
    if not isinstance(path, str | os.PathLike):
        raise DispatchTypeError(f"save: path must be a string or a path, not {shown(path)}.")
    suffix = Path(path).suffix.lower()
    if suffix not in allowed:
        raise DispatchValueError(f"save: path must {suffix_rule(allowed)}, not {str(path)!r}.")
    return suffix


def suffix_rule(allowed: Sequence[str]) -> str:
    """``end in .npy or .bin``, for an error message."""
    rule = f"end in {listed(each for each in allowed if each)}"
    return f"{rule}, or have no suffix" if "" in allowed else rule


def check_can_write(path: str | os.PathLike[str]) -> None:
    """Raise the error that a later write to this path would meet, as far as that is known now."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if name.endswith(("/", os.sep)) or target.is_dir():
        raise IsADirectoryError(errno.EISDIR, "This is a folder. Name a file inside it", name)
    if not target.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "The folder of this file does not exist", name)
    # A rename would ignore the protection of a file that exists.
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), name)


def write_whole(path: str | os.PathLike[str], data: bytes | Iterable[bytes]) -> None:
    """Write a file, so that a failure leaves the old file as it was."""
    with replacing(path) as stream:
        stream.writelines([data] if isinstance(data, bytes) else data)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a new file beside the path, and rename it to the path if the block succeeds."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        with Path(path).open("wb") as stream:  # A pipe or a device is not replaced.
            yield stream
        return
    check_can_write(path)
    old = target.stat() if target.exists() else None

    scratch = target.with_name(f".{os.urandom(8).hex()}.part")
    # Whoever opens the scratch file while it is empty can read it later, so it starts private.
    mode = old.st_mode & stat.S_IRWXU if old else 0o666
    try:
        with open(scratch, "xb", opener=lambda file, flags: os.open(file, flags, mode)) as stream:
            if old and os.name == "posix":
                _copy_permissions(old, stream.fileno())
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        scratch.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, scratch, str(scratch)):
            raise type(error)(error.errno, error.strerror, name) from None
        raise  # It is about another file, such as one that a Dask tensor reads.
    finally:
        if scratch.exists():
            scratch.unlink()


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    """Give an open file the old file's mode, and its owner and group where the system allows."""
    for owner, group in [(-1, old.st_gid), (old.st_uid, -1)]:
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(descriptor).st_gid != old.st_gid:  # Another group must not gain access.
        mode = (mode & ~stat.S_IRWXG) | (mode & stat.S_IRWXO) << 3
    os.fchmod(descriptor, mode)
