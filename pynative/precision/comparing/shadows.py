"""The float64 run: each op again, on the shadows of its floats and on its real integers."""

from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from ops.casting import cast
from ops.dtype import FLOATS, Kind, Number, float32, float64, real_part
from pynative.precision.adapters import RerunError, rerun
from pynative.precision.measures import shapes_of, values_of
from pynative.precision.shadow import ShadowStorage, ShadowTable, widened_copy, write_values
from pynative.run_info import FrontendOpRunInfo, Operand
from pynative.storage import Storage
from pynative.tensor import Tensor, wrap

_WIDENED_AT_ONCE = 2**20  # Elements.
_PRODUCTS = {
    "aten.mm": ("mat2", 1, None),
    "aten.addmm": ("mat2", 1, "self"),
    "matmul": ("x2", 1, None),
    "linear": ("weight", 0, "bias"),
}
"""For each product: its second factor, that one's axis of the result's columns, and its bias."""


def is_floating(tensor: Tensor) -> bool:
    """Whether a tensor holds real or complex floats."""
    return tensor.dtype.category >= Kind.FLOAT


def least_precise(dtypes: Iterable[Number]) -> Number:
    """Return the float with the fewest digits among some dtypes."""
    floats = [each for each in map(real_part, dtypes) if each in FLOATS]
    return max(floats, key=lambda each: FLOATS[each].eps)


class _Shadowed(ShadowStorage[str]):
    def __init__(self, storage: Storage, tensor: Tensor, wide: Number) -> None:
        super().__init__(storage, tensor, wide)
        self.is_exported = False
        self.rounded_to: Number | None = None
        """The float64 run rounds this weight at each use, so that no wide copy of it is kept."""


class Shadows:
    """The float64 values of a run's live tensors. A tensor with no shadow has its real values."""

    def __init__(self) -> None:
        self.storages = ShadowTable(_Shadowed, float64)

    def is_as_real(self, tensor: Tensor) -> bool:
        """Whether a tensor has its real values in the float64 run."""
        storage = self.storages.find(tensor) if is_floating(tensor) else None
        return storage is None or (storage.reference is None and storage.rounded_to is None)

    def of(self, tensor: Tensor) -> Tensor:
        """Return a tensor's values in the float64 run."""
        if not is_floating(tensor):
            return tensor
        storage = self.storages.find(tensor)
        if storage is not None and storage.reference is None and storage.rounded_to is not None:
            tensor = widened_copy(tensor, storage.rounded_to)
            return widened_copy(tensor, float64)
        return self.storages.in_run(tensor)

    def before_write(self, target: Tensor) -> Tensor:
        """Return what the float64 run should write into. Call this before the real kernel."""
        if not is_floating(target):
            return widened_copy(target, target.dtype)
        storage = self.storages.of(target)
        shadow = storage.ensure_reference()
        if storage.rounded_to is not None:
            shadow[...], storage.rounded_to = cast(shadow, storage.rounded_to), None
        return storage.view(shadow, target)

    def after_write(self, target: Tensor, has_rerun: bool) -> None:
        """Note that an op has written floats. Without a rerun, the shadow takes the real values."""
        storage = self.storages.of(target)
        for shadow in (storage.last_seen, None if has_rerun else storage.reference):
            if shadow is not None:
                write_values(storage.view(shadow, target), values_of(target))

    def take_external_writes(self, tensor: Tensor) -> bool:
        """Copy what NumPy has written into a tensor to its shadow, and say if there was any."""
        storage = self.storages.find(tensor)
        return storage is not None and storage.sync_external_writes(tensor)

    def store(self, tensor: Tensor, values: Tensor, is_unshared: bool = False) -> None:
        """Give a floating tensor its values in the float64 run. Unshared values are not copied."""
        storage, data = self.storages.of(tensor), values._data
        is_alike = data.flags.c_contiguous and tensor._data.flags.c_contiguous
        is_whole = storage.is_covered_by(tensor) and values.dtype is storage.wide
        if is_unshared and is_alike and is_whole:
            storage.reference = data.reshape(-1)
        else:
            write_values(storage.view(storage.reference_for(tensor), tensor), values_of(values))

    def drop(self, tensor: Tensor) -> None:
        """Free the shadow of a tensor that has its real values in the float64 run."""
        storage = self.storages.find(tensor)
        if storage is not None and storage.is_covered_by(tensor) and not storage.is_exported:
            storage.reference = None

    def rerun(self, info: FrontendOpRunInfo, targets: dict[Operand, Tensor]) -> list[Tensor]:
        """Return a call's outputs in float64, and write ``targets``. This may raise RerunError."""
        tensors = [each for each in info.operands if isinstance(each.value, Tensor)]
        if not targets and (matrix := _large_matrix(info)) is not None:
            return [self._product_in_blocks(info, tensors, matrix)]
        values: dict[Operand, Any] = {
            each: targets[each] if each in targets else self.of(each.value) for each in tensors
        }
        if not any(is_floating(x.value) for x in tensors) and any(map(is_floating, info.outputs)):
            info = _with_float64_default(info, values)
        outputs = rerun(info, values, self.storages.widen)
        if shapes_of(outputs) != shapes_of(info.outputs):
            raise RerunError("gives another shape in float64")
        return outputs

    def _product_in_blocks(
        self, info: FrontendOpRunInfo, tensors: list[Operand], matrix: Operand
    ) -> Tensor:
        """Widen one block of a matrix at a time, so that no float64 copy of it all is made."""
        (output,), (_, axis, bias) = info.outputs, _PRODUCTS[info.op_name]
        columns = output.shape[-1]
        values = {each: self.of(each.value) for each in tensors if each is not matrix}
        product = np.empty(output.shape, self.storages.widen(output.dtype).dtype)
        width = max(_WIDENED_AT_ONCE * columns // matrix.value.size, 1)
        for start in range(0, columns, width):
            part = slice(start, start + width)
            block = {matrix: self.of(wrap(matrix.value._data[part if axis == 0 else (..., part)]))}
            for each, value in values.items():
                is_split = each.name == bias and value.shape[-1:] == (columns,)
                block[each] = wrap(value._data[..., part]) if is_split else value
            product[..., part] = rerun(info, block, self.storages.widen)[0]._data
        return wrap(product)


def _large_matrix(info: FrontendOpRunInfo) -> Operand | None:
    """Return a product's second factor, if it is as large as a vocabulary's."""
    if info.op_name not in _PRODUCTS or not info.op_def.tags.standard_name or info.has_formats:
        return None
    matrix = next(each for each in info.operands if each.name == _PRODUCTS[info.op_name][0])
    return matrix if matrix.given.ndim == 2 and matrix.value.size > 4 * _WIDENED_AT_ONCE else None


def _with_float64_default(info: FrontendOpRunInfo, values: dict[Operand, Any]) -> FrontendOpRunInfo:
    """An op that makes floats from no floats, such as ``arange(8) / 3``, would choose float32."""
    if "dtype" in info.attrs:
        return attrs.evolve(info, attrs=info.attrs | {"dtype": info.attrs["dtype"] or float32})
    for each in info.operands:
        is_number = not isinstance(each.value, Tensor)
        if each.input_rule.group is not None and not (is_number and info.op_def.tags.external):
            data = np.asarray(each.value) if is_number else values_of(each.value)
            values[each] = Tensor(data.astype(np.promote_types(data.dtype, np.float64)))
    return info
