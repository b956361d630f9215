"""Writing a file whole or not at all."""

import os
from pathlib import Path


def write_whole(path: str | os.PathLike[str], data: bytes) -> None:
    """Write beside the file and rename, so that a failure leaves the old one as it was."""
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
