"""The results of CUDA's 16-bit kernels, computed on the CPU.

A CUDA kernel loads 16-bit elements, computes in float32 with any Python numbers in float32 too, and
rounds once as it stores. Many of the CPU's kernels instead keep sums and numbers in 16 bits, and
some are missing. So the CPU's float32 kernel runs on copies of the inputs, and its results are
rounded. ``lists.py`` has the exceptions, and ``atomics.py`` has the sums that round many times.
"""

import weakref
from typing import Any

import torch

from pynative.torch import atomics, cuda_marks, lists, private
from pynative.torch.definitions import Schema
from pynative.torch.storages import TORCH_HALVES, tensors_in, why_untracked
from pynative.tree import tree_leaves, tree_map

_WIDENED_AT_ONCE = 2**20  # Elements of a matrix, which then stay in the processor's cache.


class CudaKernels:
    """Runs the ops of one wrapped call as CUDA would."""

    def __init__(self) -> None:
        self._statistics: weakref.WeakValueDictionary[tuple[int, Any], torch.Tensor]
        self._statistics = weakref.WeakValueDictionary()
        """The float32 statistics that norms have saved, by ``id`` and the CPU's dtype for them."""

    def release(self) -> None:
        """Round the saved statistics, since a backward pass may now use the CPU's own kernels."""
        for (_, dtype), tensor in list(self._statistics.items()):
            tensor.data = tensor.to(dtype)
        self._statistics.clear()

    def run(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an op for which ``differs_on_cuda`` is true."""
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not any(each.dtype in TORCH_HALVES for each in tensors):
            return schema.func(*args, **kwargs)
        if schema.stem.startswith(lists.MULTI_TENSOR) and (calls := _split(schema, args, kwargs)):
            results = [self.run(schema, each, kwargs) for each in calls]
            return None if results[0] is None else [each for (each,) in results]
        named = dict(zip(schema.positions, schema.bind(args, kwargs), strict=True))
        if schema.stem in lists.PRODUCTS and "out_dtype" in named and "out" not in named:
            factors = [each.float() for each in tensors]  # The CPU has no such overload.
            return schema.func.overloadpacket(*factors, **kwargs).to(named["out_dtype"])
        dtype = _dtype_to_round_to(schema, named, tensors)
        if dtype is None or _is_right_on_cpu(schema, named, tensors):
            return schema.func(*args, **kwargs)
        if _has_large_matrix(schema, named):
            return _product_by_columns(schema, args, kwargs, dtype)
        result = _run_in_float32(schema, args, kwargs, named, dtype)
        if schema.stem in lists.NORMS and any(each.requires_grad for each in tensors):
            is_mixed = any(each.dtype is torch.float32 for each in tensors)
            for each in () if is_mixed else result[1:3]:
                self._statistics[id(each), dtype] = each
        return result


def _split(schema: Schema, args: Any, kwargs: dict[str, Any]) -> list[list[Any]]:
    """Return the arguments of one call for each tensor in a list, as their dtypes may differ."""
    count = len(args[0])
    is_list = [
        name == "scalars" or (isinstance(value, list | tuple) and len(value) > 0)
        for name, value in zip(schema.positions, args, strict=False)
    ]
    pairs = list(zip(args, is_list, strict=True))
    is_regular = all(len(value) == count for value, is_split in pairs if is_split)
    has_one_result = len(private.schema_of(schema.func).returns) < 2
    if count < 2 or not is_regular or not has_one_result or "out" in kwargs:
        return []
    return [[x[i : i + 1] if is_split else x for x, is_split in pairs] for i in range(count)]


def _dtype_to_round_to(schema: Schema, named: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
    """Return the call's 16-bit dtype, or None if torch promotes the call further or rejects it."""
    if any(why_untracked(each) or each.is_complex() for each in tensors):
        return None
    if any(isinstance(each, complex) for each in named.values()):
        return None
    floats = [each for each in tensors if each.is_floating_point()]
    if _is_elementwise(schema):
        if any(each.dtype is not torch.bool for each in tensors if not each.is_floating_point()):
            return None  # Both devices round an integer tensor to 16 bits first.
        floats = [each for each in floats if each.ndim] or floats  # As in torch's promotion.
    dtypes = {each.dtype for each in floats}
    if schema.stem in lists.RESULT_DTYPES or schema.stem in lists.FUSED_OPTIMIZERS:
        dtypes.discard(torch.float32)
    dtypes.update(each for each in named.values() if isinstance(each, torch.dtype))
    return dtypes.pop() if len(dtypes) == 1 and dtypes <= set(TORCH_HALVES) else None


def _is_elementwise(schema: Schema) -> bool:
    return torch.Tag.pointwise in schema.func.tags or schema.stem.startswith("_foreach_")


def _is_right_on_cpu(schema: Schema, named: dict[str, Any], tensors: list[torch.Tensor]) -> bool:
    """Whether the CPU's kernel gives CUDA's result for these arguments, with no copies."""
    if schema.stem in lists.INDEXED_SUMS:
        return atomics.is_right_on_cpu(schema.stem, named)
    stem = schema.stem.removeprefix("_foreach_")
    if stem not in lists.ROUNDED_ONCE_ON_CPU or named.get("rounding_mode") is not None:
        return False
    # The CPU keeps a second factor or a divisor in float32 too.
    values = named["self"] if stem in ("div", "mul") else list(named.values())
    has_numbers = any(each != 1 for each in tree_leaves(values, (int, float)))
    return not has_numbers and all(each.dtype is tensors[0].dtype for each in tensors)


def _has_large_matrix(schema: Schema, named: dict[str, Any]) -> bool:
    """Whether the call is a product whose second factor is as large as a vocabulary's."""
    if schema.func not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        return False
    return bool(named["mat2"].ndim == 2 and named["mat2"].numel() > 4 * _WIDENED_AT_ONCE)


def _product_by_columns(schema: Schema, args: Any, kwargs: dict[str, Any], dtype: Any) -> Any:
    """Widen one block of the second factor at a time, so that no float32 copy of it all is made."""
    *biases, left, right = args
    left, width = left.float(), max(_WIDENED_AT_ONCE // len(right), 256)
    result = right.new_empty(len(left), right.shape[1], dtype=dtype)
    biases = [each.float().expand(result.shape) for each in biases]
    for start in range(0, right.shape[1], width):
        *own_biases, block, target = (x[:, start : start + width] for x in (*biases, right, result))
        target.copy_(schema.func(*own_biases, left, block.float(), **kwargs))
    return result


def _run_in_float32(
    schema: Schema, args: Any, kwargs: dict[str, Any], named: dict[str, Any], dtype: Any
) -> Any:
    """Run an op on float32 copies, and round what it writes and what it returns."""
    copies: dict[int, torch.Tensor] = {}

    def widen(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in TORCH_HALVES:
            if id(value) not in copies:
                copies[id(value)] = _widened(value)
            return copies[id(value)]
        if _is_scalar_on_device(value) and _is_elementwise(schema):
            return value.to(dtype).float()
        return torch.float32 if value is dtype else value

    result = schema.func(*tree_map(widen, args), **tree_map(widen, kwargs, dicts=True))
    if schema.stem in lists.INDEXED_SUMS:
        atomics.redo_sums(schema.stem, named, result)

    values, rounded = list(named.values()), {}
    for target in tensors_in([values[i] for i in schema.written_in(values)]):
        copy = widen(target)
        rounded[id(copy)] = target
        if copy is not target:
            if copy.shape != target.shape:  # The kernel has resized an `out=`.
                target.resize_as_(copy, memory_format=torch.preserve_format)
            target.copy_(copy)

    def narrow(value: Any, target: Any = dtype) -> Any:
        if id(value) in rounded:
            return rounded[id(value)]
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.to(target) if is_float else value

    if schema.stem not in lists.RESULT_DTYPES:
        return tree_map(narrow, result)
    models = dict(enumerate(named[name] for name in lists.RESULT_DTYPES[schema.stem]))
    dtypes = [getattr(models.get(i), "dtype", torch.float32) for i in range(len(result))]
    return tuple(map(narrow, result, dtypes))


def _is_scalar_on_device(value: Any) -> bool:
    """A kernel loads such a tensor in the call's dtype. One on the CPU is passed like a number."""
    is_scalar = isinstance(value, torch.Tensor) and not value.ndim and value.is_floating_point()
    return is_scalar and cuda_marks.is_marked(value)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor to float32. A broadcast axis stays one, as it affects the result's strides."""
    if 0 not in tensor.stride():
        return tensor.float()
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    return tensor[distinct].float().expand(tensor.shape)
