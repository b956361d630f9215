"""The bridge, which receives torch's ops above and below autograd."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ops.dtype import float16, float32
from ops.tags import Role
from pynative.context import current_context, emit
from pynative.events import Cleanups, MemoryFreed, TrackingLost
from pynative.layer_recipes import LayerRecipes
from pynative.settings import AutocastPolicy
from pynative.tensor import Tensor
from pynative.torch import amp, autocasting, cuda_marks, effects, lists, private, rollback
from pynative.torch.autocast_key import AutocastKernels, cpu_autocast_ops
from pynative.torch.calls import TorchCall, name_storage
from pynative.torch.casts import CastTracker
from pynative.torch.cuda_kernels import CudaKernels
from pynative.torch.definitions import Schema, op_for, schema_for
from pynative.torch.eager import run_eagerly
from pynative.torch.escapes import EscapeReporter, wants_reads
from pynative.torch.kept_modules import ScriptPatterns, call_under_policy
from pynative.torch.module_paths import ModulePaths
from pynative.torch.patches import Patch
from pynative.torch.recipes import QuantizedProduct, Weights
from pynative.torch.sites import OpSite, SiteResolver, note_forward_call
from pynative.torch.storages import (
    TORCH_HALVES,
    find_torch_storage,
    forget_memory,
    local_part,
    tensor_over,
    tensors_in,
    why_untracked,
)


class _ThisThread(threading.local):
    bridge: "Bridge | None" = None


_this_thread = _ThisThread()


def current_bridge() -> "Bridge | None":
    """Return this thread's bridge, if it has one."""
    return _this_thread.bridge


def _is_intercepted() -> bool:
    """Whether any interceptor may want torch's ops."""
    interceptors = current_context().stack.with_process_wide().interceptors
    return any(each.sees_external_ops for each in interceptors)


class Bridge(private.TorchDispatchMode):
    """One thread's outermost wrapped call. ``cleanups`` undo all of its changes to torch."""

    supports_higher_order_operators = True

    def __init__(self, cleanups: Cleanups, script: ScriptPatterns | None = None) -> None:
        super().__init__()
        self.script = script
        self.sites = SiteResolver(ModulePaths(is_script=script is not None))
        self.escapes = EscapeReporter(self._name_of)
        self._casts = CastTracker(self._name_of, self._show_cast)
        self._amp = amp.Watcher(lambda: self.sites.here().policy is not None, self._casts.release)
        self._cuda_kernels = CudaKernels()
        self._cleanups = cleanups
        self.emulates_cuda = self._has_key = self._has_had_recipe = False
        self._weights = Weights()
        self._is_in_call = script is not None
        self._has_had_policy = False
        """Whether this call has run under ``pn.autocast``. Its backward pass may come later."""
        self._policy_depth = 0
        """How many of torch's autocasts were open just inside the innermost ``pn.autocast``."""
        self.keeps_modules = False
        """Whether the script, or some autocast in this call, has had ``keep_float32`` patterns."""
        if script is not None and script.patterns:
            _MODULE_CALLS.install(cleanups)
            self.keeps_modules = True
        self._enclosing_op: tuple[Schema, OpSite] | None = None
        """The op on autocast's lists whose inner ops are running."""
        self.next_product: QuantizedProduct | None = None
        """If this is set, it replaces the kernel of the next ``mm`` or ``addmm``."""
        self._next_node = private.next_node_number()
        """Autograd's node count at the last check. The count changes when an op creates a node."""
        cleanups.append(functools.partial(self._close, private.count_dispatch_modes()))
        _this_thread.bridge = self
        _RESIZES.install(cleanups)
        run_eagerly(cleanups)
        private.push_dispatch_mode(self)

    def _close(self, modes_before: int) -> None:
        while private.count_dispatch_modes() > modes_before:
            private.pop_dispatch_mode(None)
        _this_thread.bridge = None
        self._casts.release()
        self._cuda_kernels.release()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch would import its compiler, which takes seconds.

    def _name_of(self, tensor: torch.Tensor) -> str | None:
        return self.sites.name_of(tensor)

    def _set_until(self, cleanups: Cleanups, **values: Any) -> None:
        before = {name: getattr(self, name) for name in values}
        cleanups.append(functools.partial(self.__dict__.update, before))
        self.__dict__.update(values)

    def begin_call(self, cleanups: Cleanups) -> None:
        """Start an outermost wrapped call afresh, since ``emulate_cuda`` may hold many of them."""
        if not self._is_in_call:
            sites, has_policy = SiteResolver(ModulePaths(is_script=False)), self._policy_depth > 0
            self._set_until(cleanups, _is_in_call=True, sites=sites, _has_had_policy=has_policy)

    def emulate_cuda(self, cleanups: Cleanups) -> None:
        """Treat the marked tensors as CUDA's, until ``cleanups`` are called."""
        self._enable_key(AutocastPolicy(float16))
        self._set_until(cleanups, emulates_cuda=True)

    def _enable_key(self, policy: AutocastPolicy) -> None:
        if not self._has_key:  # The key stays on, as a checkpoint may rerun a forward pass.
            _KERNELS.enable(self._cleanups)
            self._has_key = True
        _KERNELS.register(policy)
        self.watch_amp()

    def watch_amp(self) -> None:
        """Watch the program's own autocasts and scalers, for as long as the bridge lasts."""
        self._amp.install(self._cleanups)

    def use_sites(self, sites: SiteResolver, cleanups: Cleanups) -> None:
        """Give modules the paths of an earlier wrapped call, until ``cleanups`` are called."""
        self._set_until(cleanups, sites=sites)

    def enter_autocast(self, policy: AutocastPolicy | None, cleanups: Cleanups) -> None:
        """Apply an ``autocast`` to torch's ops, until ``cleanups`` are called."""
        if policy is not None:
            self._enable_key(policy)
            self._has_had_policy = True
            if policy.keep_float32 and not self.keeps_modules:
                _MODULE_CALLS.install(self._cleanups)
                self.keeps_modules = True
            if policy.recipes is not None:
                self._prepare_recipes(policy, policy.recipes, cleanups)
        cleanups.append(self._casts.release)
        autocasting.set_torch_flags(policy, cleanups)
        self._set_until(cleanups, _policy_depth=autocasting.nesting_depth())

    def _prepare_recipes(
        self, policy: AutocastPolicy, recipes: LayerRecipes, cleanups: Cleanups
    ) -> None:
        self._has_had_recipe = True
        if recipes.is_open:  # Registering them for each token would take as long as the token.
            _KERNELS.keep_registered(recipes.cleanups)
        if policy.dtype is float32:  # Torch's autocast is off, which would allow the fused layers.
            mode = _KeepsLayersUnfused()
            cleanups.append(functools.partial(private.remove_function_mode, mode))
            private.insert_function_mode(mode)

    def above_autograd(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call an op that autocast may cast."""
        site, is_intercepted, outer = self.sites.here(), _is_intercepted(), self._enclosing_op

        def make_cast(tensor: torch.Tensor, dtype: Any, name: str, reason: str) -> Any:
            cast = self._casts.make(tensor, dtype, reason, is_intercepted)
            self._note_node(site, schema.name, name)
            return cast

        try:
            self._enclosing_op = schema, site
            with private.without_function_modes():
                where = site, self._policy_depth, self.emulates_cuda
                result = autocasting.call_with_casts(
                    schema, args, kwargs, make_cast, _run_product, self._weights, *where
                )
                if is_intercepted:
                    self._casts.before_return(tensors_in(result))
            return result
        finally:
            self._enclosing_op = outer

    @private.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Call an op below autograd."""
        kwargs = kwargs or {}
        if self.emulates_cuda and kwargs.get("pin_memory"):  # From a hook, with function modes off.
            kwargs = kwargs | {"pin_memory": False}
        with private.without_function_modes():
            result = self._dispatch(func, types, args, kwargs)
            if self.emulates_cuda and result is not NotImplemented:
                _pass_on_marks(func, [*args, *kwargs.values()], result)
            return result

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._casts.is_casting:
            return func(*args, **kwargs)
        if not isinstance(func, private.OpOverload):
            self._report_gap(f"{func} runs ops of its own", [*args, *kwargs.values()])
            return func(*args, **kwargs)
        if types and self._lets_subclass_run(types, args):
            return NotImplemented
        schema = schema_for(func)
        if func.namespace == "fsdp":  # These kernels only call ATen's ops to copy tensors.
            return effects.run_under(self, func, args, kwargs)
        if schema.is_composite and not any(map(why_untracked, tensors_in(args))):
            return self._decompose(schema, args, kwargs)
        result = self._call(schema, args, kwargs)
        if self._has_had_recipe:
            self._weights.note_call(schema, args, result)
        return result

    def _lets_subclass_run(self, types: Any, args: Any) -> bool:
        """A DTensor handles an op first, and its ops on this rank's data then come back here."""
        wrappers = private.distributed_wrappers()
        if not any(each in wrappers for each in types):
            return False
        for tensor in tensors_in(args):
            if type(tensor) in wrappers and not why_untracked(local_part(tensor)):
                name_storage(tensor, self._name_of)
        return True

    def before_resize(self, storage: torch.UntypedStorage, size: int) -> None:
        """Let go of memory that is about to move, or to be freed, as FSDP frees weights."""
        if storage.device.type != "cpu" or storage.nbytes() in (0, size):
            return
        with private.without_function_modes():
            tensor = self._casts.tensor_over_all(storage)
            self._casts.before_write([tensor])
            if size == 0 and effects.is_distributed() and find_torch_storage(tensor):
                emit(MemoryFreed(tensor_over(tensor)))
                forget_memory(tensor)

    def _decompose(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        """Decompose a composite op for autocast. Such ops arrive whole only in inference mode."""
        is_cast = self._enclosing_op is not None or schema in cpu_autocast_ops()
        try:
            private.push_dispatch_mode(self)
            with contextlib.nullcontext() if is_cast else private.with_callers_keys():
                return private.decompose(schema.func, args, kwargs)
        finally:
            private.pop_dispatch_mode(None)

    def _call(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Any:
        kernel, quantized = self._kernel_for(schema, args, kwargs), None
        if self.next_product is not None and schema.stem in ("mm", "addmm"):
            quantized, self.next_product = self.next_product, None
            kernel = functools.partial(quantized.multiply, *args, **kwargs)
        values = schema.bind(args, kwargs)
        if schema.stem.startswith("resize"):  # A resize may move the values, which ends tracking.
            self._casts.before_write(args[:1])
            self.escapes.read(args[0])
        elif written := schema.written_in(values):
            self._casts.before_write(tensors_in([values[i] for i in written]))

        is_intercepted = _is_intercepted()
        if is_intercepted and self._is_unwanted_view(schema, values):
            is_intercepted = False
        has_new_node = private.next_node_number() != self._next_node
        if not has_new_node and not is_intercepted:
            return kernel()
        site = self._enclosing_op[1] if self._enclosing_op else self.sites.here()
        part_of = self._enclosing_op[0].name if self._enclosing_op else None
        if lists.ROLES.get(schema.stem) is Role.CAST:
            part_of = part_of or self.escapes.casts_are_for
        if has_new_node:
            self._note_forward(schema, values, site, part_of)
        if not is_intercepted:
            return kernel()
        self._note_training_state(values)
        is_cuda = schema.differs_on_cuda and self.runs_as_on_cuda(args, kwargs)
        call = TorchCall(schema, values, kernel, self.sites.name_of, is_cuda, quantized)
        return self._intercept(call, site, part_of)

    def _is_unwanted_view(self, schema: Schema, values: list[Any]) -> bool:
        """Half of a model's ops are views, so find early on that no interceptor wants this one."""
        if not schema.is_view or why_untracked(values[0]) or private.running_node() is not None:
            return False
        if current_context().stack.chain_for(op_for(schema, values, None, False)) is not None:
            return False
        if not self._casts.is_hidden_cast(values[0]):
            name_storage(values[0], self._name_of)  # A later op may get only the nameless view.
        return True

    def runs_as_on_cuda(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether a call's 16-bit arithmetic is CUDA's, and not the CPU's."""
        is_emulated = self.emulates_cuda and cuda_marks.any_marked([*args, *kwargs.values()])
        return self._has_had_policy or is_emulated

    def _kernel_for(self, schema: Schema, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any]:
        if schema.differs_on_cuda and self.runs_as_on_cuda(args, kwargs):
            return functools.partial(self._cuda_kernels.run, schema, args, kwargs)
        kernel = functools.partial(schema.func, *args, **kwargs)
        if not schema.stem and not schema.has_effects and wants_reads():
            kernel = functools.partial(effects.run_custom_op, schema.func, args, kwargs)
        if not schema.stem or schema.stem in lists.FUSED:
            return functools.partial(autocasting.run_under_autocast, kernel)
        return kernel

    def _intercept(self, call: TorchCall, site: OpSite, part_of: str | None) -> Any:
        schema, values = call.schema, call.values
        if not self._can_track(schema, values):
            return call.kernel()
        if schema.is_view and self._casts.is_hidden_cast(values[0]):
            return call.kernel()
        if schema.stem == "_to_copy" and str(values[schema.positions["device"]]) == "meta":
            return call.kernel()  # It reads nothing, and is often given uninitialised memory.
        result = call.run(site, part_of)
        if not self._can_track(schema, [result]) and not schema.has_effects:
            self.escapes.read(values)
        return result

    def _note_training_state(self, values: list[Any]) -> None:
        node = private.running_node()
        if hasattr(node, "variable"):  # This node stores a leaf's gradient.
            self.escapes.note_leaf(node.variable)
            rollback.announce_gradient(node.variable)
        for value in values:
            if isinstance(value, torch.Generator):
                rollback.announce_generator(value)

    def _note_forward(
        self, schema: Schema, values: list[Any], site: OpSite, part_of: str | None
    ) -> None:
        """Note a node's forward call. With gradients off, it is a custom ``Function``'s node."""
        names = [
            argument.name
            for argument, value in zip(schema.arguments, values, strict=True)
            if any(each.requires_grad for each in tensors_in(value))
        ]
        if names or not torch.is_grad_enabled():
            self._note_node(site, part_of or schema.name, names[0] if len(names) == 1 else None)

    def _note_node(self, site: OpSite, op_name: str, arg: str | None) -> None:
        if private.next_node_number() != self._next_node:
            self._next_node = private.next_node_number()
            note_forward_call(site, op_name, arg)

    def _can_track(self, schema: Schema, values: list[Any]) -> bool:
        """Whether the tensors can be tracked. If not, torch runs the op and an audit has a gap."""
        tensors = list(tensors_in(values))
        untracked = [(each, why) for each in tensors if (why := why_untracked(each))]
        if not untracked:
            return True
        if effects.is_distributed() and all(_is_bookkeeping(each) for each, _ in untracked):
            return False
        # Libraries create and initialise a model on meta before they load its weights.
        computes = not schema.is_view and not schema.written and not lists.only_creates(schema.stem)
        is_low = schema.stem in lists.PRODUCTS or any(x.dtype in TORCH_HALVES for x in tensors)
        if why := next(
            (why for x, why in untracked if not x.is_meta or (computes and is_low)), None
        ):
            self._report_gap(f"{schema.name} works on {why}", tensors)
        return False

    def _report_gap(self, reason: str, inputs: list[Any]) -> None:
        emit(TrackingLost(reason))
        self.escapes.read(inputs)

    def _show_cast(self, source: Tensor, cast: torch.Tensor) -> None:
        if _is_intercepted():
            schema = schema_for(torch.ops.aten._to_copy.default)
            values = schema.bind([source], {"dtype": cast.dtype})
            call = TorchCall(schema, values, lambda: cast, self.sites.name_of)
            call.run(self.sites.here(), None)


class _KeepsLayersUnfused(TorchFunctionMode):
    """Under any function mode, torch's transformer layers call their linear layers one by one."""

    @private.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _run_product(quantized: QuantizedProduct, *args: torch.Tensor, **factors: Any) -> Any:
    """Call a quantised product as an op. A backward pass may come after the bridge has closed."""
    bridge = _this_thread.bridge
    with autocasting.without_autocast(), private.without_function_modes():
        if bridge is None or not private.has_dispatch_mode(bridge):
            return quantized.multiply(*args, **factors)
        try:
            bridge.next_product = quantized
            return (torch.mm if len(args) == 2 else torch.addmm)(*args, **factors)
        finally:
            bridge.next_product = None


def _is_bookkeeping(tensor: torch.Tensor) -> bool:
    """DTensor infers shapes on fake tensors, and a collective wraps its result until the wait."""
    return private.is_fake(tensor) or not why_untracked(local_part(tensor))


def _resize_storage(storage: torch.UntypedStorage, size: int) -> Any:
    if _this_thread.bridge is not None:
        _this_thread.bridge.before_resize(storage, size)
    return super(torch.UntypedStorage, storage).resize_(size)


def _pass_on_marks(func: Any, inputs: list[Any], result: Any) -> None:
    """Autograd's formulas fill new tensors in place, and those have no mark yet."""
    schema = schema_for(func) if isinstance(func, private.OpOverload) else None
    cuda_marks.pass_on_marks(schema.stem if schema else "", inputs, result)
    is_filled = schema is not None and schema.written == (0,) and schema.stem != "copy"
    if is_filled and private.running_node() is not None and cuda_marks.any_marked(inputs):
        cuda_marks.set_marks(tensors_in(inputs[0]), True)


@private.never_compiled
def _above_autograd(schema: Schema, /, *args: Any, **kwargs: Any) -> Any:
    bridge = _this_thread.bridge
    if bridge is None:  # One of torch's own threads has inherited the key.
        return autocasting.call_without_casts(schema, args, kwargs)
    return bridge.above_autograd(schema, args, kwargs)


def _call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module, in float32 if a pattern keeps it so."""
    bridge = _this_thread.bridge
    if bridge is None or not bridge.keeps_modules:
        return private.call_module(module, *args, **kwargs)
    site = bridge.sites.here(module)
    if bridge.script is not None and bridge.script.keeps(site.scope):
        return bridge.script.call(module, args, kwargs)
    return call_under_policy(module, site, args, kwargs)


_KERNELS = AutocastKernels(_above_autograd)
_RESIZES = Patch(torch.UntypedStorage, "resize_", _resize_storage)
_MODULE_CALLS = Patch(torch.nn.Module, private.call_module.__name__, _call_module)
