"""The file that holds a failed step: writing it whole, and reading it without running code."""

import functools
import os
import pickle
import zipfile
from typing import IO, Any, TypedDict

import torch

from ops.errors import DispatchTypeError, DispatchValueError, shown
from pynative.torch.watching.calls import SavedCall
from pynative.tree import tree_map
from pynative.writing import replacing

FORMAT, VERSION = "pynative.torch.watch", 1


class SavedStep(TypedDict):
    """The file's contents, beside ``"format"`` and ``"version"``."""

    step: int
    cause: str
    message: str
    can_recur: bool
    """Whether the calls made the inf or the NaN themselves, so that a replay should fail too."""
    weights: dict[str, torch.Tensor]
    trainable: list[str]
    buffers: dict[str, torch.Tensor]
    calls: list[SavedCall]


def check_model_and_path(tool: str, model: object, path: object) -> None:
    """Check the types of the two arguments that ``watch`` and ``replay`` both take."""
    if not isinstance(model, torch.nn.Module):
        raise DispatchTypeError(f"{tool}: model must be a torch.nn.Module, not {shown(model)}.")
    if not isinstance(path, str | os.PathLike):
        raise DispatchTypeError(f"{tool}: path must be a string or a path, not {shown(path)}.")


def write_step(path: str | os.PathLike[str], step: SavedStep) -> None:
    """Write a step, with its tensors on the CPU."""
    copies: dict[int, torch.Tensor] = {}

    def on_cpu(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:  # Tied weights stay one tensor.
            copy = value.detach().cpu()
            copies[id(value)] = (
                copy if type(copy) is torch.Tensor else copy.as_subclass(torch.Tensor)
            )
        return copies[id(value)]

    contents = {"format": FORMAT, "version": VERSION, **tree_map(on_cpu, step, dicts=True)}
    with replacing(path) as stream:
        writer = _DeferringWriter(stream)
        torch.save(contents, writer)
        if writer.error is not None:
            raise writer.error


class _DeferringWriter:
    """Keeps a write's error for later. Inside ``torch.save``, it would lose its cause."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, data: bytes) -> None:
        try:
            if self.error is None:
                self._stream.write(data)
        except OSError as error:
            self.error = error

    def flush(self) -> None:
        """Do nothing, since the stream is flushed when it is closed."""


def read_step(path: str | os.PathLike[str]) -> SavedStep:
    """Read a step, or raise an error that says what is wrong with the file."""
    file_error = functools.partial(_file_error, os.fspath(path))
    foreign = "is not a file that pn.torch.watch wrote"
    with open(path, "rb") as stream:  # noqa: PTH123
        if not b"PK\x03\x04".startswith(stream.read(4)):
            raise file_error(foreign)
        try:
            damaged_part = zipfile.ZipFile(stream).testzip()  # torch.load checks no checksum.
        except (zipfile.BadZipFile, OSError, EOFError, NotImplementedError, ValueError):
            raise file_error("is truncated or damaged") from None
        if damaged_part is not None:
            raise file_error("is damaged: a checksum is wrong")
        stream.seek(0)
        try:
            contents = torch.load(stream, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError):
            raise file_error(foreign) from None
    if not isinstance(contents, dict) or contents.get("format") != FORMAT:
        raise file_error(foreign)
    if contents.get("version") != VERSION:
        version = contents.get("version")
        raise file_error(f"has version {version!r} of its format, which needs a newer pynative")
    if missing := sorted(SavedStep.__required_keys__ - contents.keys()):
        raise file_error(f"is damaged: it has no {missing[0]!r}")
    return contents  # type: ignore[return-value]


def _file_error(path: str, problem: str) -> DispatchValueError:
    return DispatchValueError(f"replay: {path!r} {problem}.")
