"""Lists the weights that products take without a recipe, outside the layers given None."""

from pynative.layer_recipes import LayerRecipes
from pynative.run_info import FrontendOpRunInfo
from pynative.storage import Storage, find_storage, storage_of
from pynative.tensor import Tensor
from pynative.weak import WeakTable

_LAYER_OPS = ("linear", "matmul", "aten.mm", "aten.addmm")


class LeftOut:
    """Follows each weight through the ops that prepare it, as in ``(w * mask).T``."""

    def __init__(self, recipes: LayerRecipes) -> None:
        self._recipes = recipes
        self._computed: WeakTable[Storage, list[str]] = WeakTable()
        """For the memory of a tensor that no input has gone into, the names of its weights."""
        self.names: dict[str, None] = {}

    def note_call(self, info: FrontendOpRunInfo) -> None:
        """Note a call that has finished."""
        op = info.op_def
        tensors = [each.value for each in info.operands if isinstance(each.value, Tensor)]
        sources = [self._weights_in(each, info) for each in tensors]
        names = list(dict.fromkeys(name for each in sources if each for name in each))
        if not names or op.view:
            return
        if None not in sources:
            self._computed.update((storage_of(each._data), names) for each in info.outputs)
            return
        is_product = op.autocast == "low" or op.tags.multiply_adds is not None
        is_kept = info.scope in self._recipes.kept and op.name in _LAYER_OPS
        if (is_product or op.name == "aten._grouped_mm") and not (info.quantizations or is_kept):
            self.names.update((f"{name} ({op.tags.part_of or op.name})", None) for name in names)

    def _weights_in(self, tensor: Tensor, info: FrontendOpRunInfo) -> list[str] | None:
        """Return None for a tensor that an input may have gone into. A bias is no weight."""
        if (parameter := tensor._storage) is not None:
            return [parameter.name or f"a Parameter at {info.location}"] if tensor.ndim > 1 else []
        storage = find_storage(tensor._data)
        is_buffer = storage is not None and storage.name is not None
        return [] if is_buffer or tensor.ndim == 0 else self._computed.get(storage)
