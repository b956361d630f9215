"""Autocast's copies of tensors.

Autograd needs each cast to be an op of its own, but in a run-info it is a decision about an input.
So a cast is made unseen, and its storage remembers its source, which the ops that use it show.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pynative.tensor import Tensor
from pynative.torch.calls import NameOf, operand_for
from pynative.torch.storages import (
    OUR_DTYPES,
    TORCH_DTYPES,
    Block,
    CastOf,
    block_of,
    known_block,
    why_not_followed,
)


class Casts:
    """The casts of one wrapped call. ``show(source, cast)`` reports one as a call of its own."""

    def __init__(self, name_of: NameOf, show: Callable[[Tensor, torch.Tensor], None]) -> None:
        self._name_of, self._show = name_of, show
        self.is_casting = False
        self._kept: dict[int, dict[object, tuple[Any, ...]]] = {}
        """Parameters' casts, by storage and by use. Each holds the objects whose ids are keys."""
        self._copies: weakref.WeakKeyDictionary[Block, weakref.WeakSet[Block]]
        self._copies = weakref.WeakKeyDictionary()

    def make(self, tensor: torch.Tensor, dtype: Any, reason: str, is_observed: bool) -> Any:
        """A tensor in another dtype. A Parameter's is made once, as in torch's autocast."""
        if why_not_followed(tensor):
            return tensor.to(dtype)
        if not isinstance(tensor, torch.nn.Parameter) or not torch.is_autocast_cache_enabled():
            return self._new(tensor, dtype, reason, is_observed)
        storage = tensor.untyped_storage()
        kept = self._kept.setdefault(id(storage), {})
        has_grad = tensor.requires_grad and torch.is_grad_enabled()
        key = (id(tensor), dtype, reason, is_observed, has_grad, torch.is_inference_mode_enabled())
        if key not in kept:
            kept[key] = self._new(tensor, dtype, reason, is_observed), tensor, storage
        return kept[key][0]

    def _new(self, tensor: torch.Tensor, dtype: Any, reason: str, is_observed: bool) -> Any:
        if is_observed and not _is_dense(tensor):
            tensor = tensor.clone()  # Now it lies in memory as its cast will.
        with self._unseen():
            cast = tensor.to(dtype)
        if is_observed:
            source = operand_for(tensor, self._name_of)
            if source._master is not None and source._master.name:
                reason = f"Parameter {source._master.name!r}, {reason}"
            block_of(cast).cast_of = CastOf(source, OUR_DTYPES[dtype], reason)
            self._copies.setdefault(block_of(tensor), weakref.WeakSet()).add(block_of(cast))
        return cast

    def stands_in(self, tensor: torch.Tensor) -> bool:
        """Whether a tensor is a cast, or a view of one, that run-infos show as its source."""
        block = known_block(tensor)
        return block is not None and block.cast_of is not None

    def before_write(self, targets: Iterable[torch.Tensor]) -> None:
        """Once a tensor or its cast is written, neither stands for the other."""
        for target in targets:
            if why_not_followed(target):
                continue
            self._kept.pop(id(target.untyped_storage()), None)
            if block := known_block(target):
                for each in [block, *self._copies.pop(block, ())]:
                    self._detach_from_source(each)

    def before_leaving(self, tensors: Iterable[torch.Tensor]) -> None:
        """An op may return its input, and a cast that the user's code holds is a tensor itself."""
        for tensor in tensors:
            if not why_not_followed(tensor) and (block := known_block(tensor)):
                self._detach_from_source(block)

    def _detach_from_source(self, block: Block) -> None:
        cast_of, block.cast_of, storage = block.cast_of, None, block.storage()
        if cast_of is not None and storage is not None:
            data = cast_of.source._data
            strides = [each // data.itemsize for each in data.strides]
            with self._unseen():
                cast = torch.empty(0, dtype=TORCH_DTYPES[cast_of.dtype], device="cpu")
                cast.set_(storage, 0, data.shape, strides)
            self._show(cast_of.source, cast)

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        try:
            self.is_casting = True
            yield
        finally:
            self.is_casting = False

    def release(self) -> None:
        """Drop the Parameters' casts."""
        self._kept.clear()


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one stretch of memory, in any order of the axes."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True
