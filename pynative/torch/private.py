"""Every private name of torch that the bridge uses. They are all looked up at import."""

import pkgutil
import sys
import traceback
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

_TESTED = "2.9, 2.13 and 2.14"


def _find(path: str, start: Any = None) -> Any:
    try:
        return pkgutil.resolve_name(path) if start is None else getattr(start, path)
    except (AttributeError, ImportError):
        raise ImportError(
            f"pn.torch needs {path}, which torch {torch.__version__} does not have. "
            f"It is tested with torch {_TESTED}."
        ) from None


# The stacks of modes. A mode's own `with` also sets flags for the whole process.
TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
push_dispatch_mode = _find("torch._C:_push_on_torch_dispatch_stack")
pop_dispatch_mode = _find("torch._C:_pop_torch_dispatch_stack")
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
_dispatch_mode_at = _find("torch._C:_get_dispatch_stack_at")
_push_function_mode = _find("torch._C:_push_on_torch_function_stack")
_pop_function_mode = _find("torch._C:_pop_torch_function_stack")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack")
without_function_modes = _find("torch._C:DisableTorchFunction")
_find("torch._tensor:has_torch_function_unary")
_find("torch.autograd:has_torch_function")
BACKWARD_CALLS_MODES = "has_torch_function" in torch.autograd.backward.__code__.co_names
"""False in torch 2.9, where only ``Tensor.backward`` and ``torch.autograd.grad`` call them."""

# Dispatch keys, which each thread includes or excludes for itself.
Key = _find("torch._C:DispatchKey")
KeySet = _find("torch._C:DispatchKeySet")
excluding = _find("torch._C:_ExcludeDispatchKeyGuard")
is_excluded = _find("torch._C:_dispatch_tls_is_dispatch_key_excluded")
set_excluded = _find("torch._C:_dispatch_tls_set_dispatch_key_excluded")
set_included = _find("torch._C:_dispatch_tls_set_dispatch_key_included")
with_callers_keys = _find("torch._C:_RestorePythonTLSSnapshot")
ops_with_kernel_for = _find("torch._C:_dispatch_get_registrations_for_dispatch_key")
all_op_names = _find("torch._C:_dispatch_get_all_op_names")
unregister = _find("torch.library:Library._destroy")

# Autograd numbers its nodes in the order that the forward pass makes them.
running_node = _find("torch._C:_current_autograd_node")
next_node_number = _find("torch._C:_autograd._get_sequence_nr")

# The frames that say where an op is.
call_module = _find("torch.nn:Module._call_impl")
MODULE_CALL = call_module.__code__
BACKWARD_CALL = _find("torch.autograd.graph:_engine_run_backward").__code__
OPTIMIZER_CALL = _find("torch.optim:Optimizer.profile_hook_step")(_find).__code__

# What runs compiled code, or needs the compiler.
HigherOrderOp = _find("torch._ops:HigherOrderOperator")
pytree = _find("torch.utils._pytree")
COMPILER = "torch._dynamo"
COMPILERS_MODE_CHECK = (
    _find("torch.utils._python_dispatch"),
    "is_in_any_mode_without_ignore_compile_internals",
)
COMPILED_CHILD = "_orig_mod"
"""The name under which the result of ``torch.compile`` holds the original module."""

# What autocast and the emulation of CUDA have to rewrite.
AMP_CASTS = [
    (_find(module), _find(f"{module}:_cast").__name__)
    for module in ("torch.amp.autocast_mode", "torch._library.custom_ops", "torch.library")
]
parse_to = _find("torch._C:_nn._parse_to")
device_constructors = _find("torch.utils._device:_device_constructors")
_DeviceContext = _find("torch.utils._device:DeviceContext")
_default_device_state = _find("torch:_GLOBAL_DEVICE_CONTEXT")
DETERMINISM_CHECKS = _find("torch.utils.checkpoint:_allowed_determinism_checks_to_fns")
CHECKPOINT_DEVICE_TYPE = _find("torch.utils.checkpoint:DefaultDeviceType"), "_default_device_type"
LOCATION_REGISTRY = torch.serialization, "_package_registry"
STORAGE_MOVE = torch.storage, "_to"
MATH_ATTENTION_SWITCH = torch._C, "_set_sdp_use_math"
CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame")
GLOBAL_HOOK_CHECK = torch.nn.modules.module, "_has_any_global_hook"
for _owner, _name in (
    *(CHECKPOINT_DEVICE_TYPE, LOCATION_REGISTRY, STORAGE_MOVE),
    *(MATH_ATTENTION_SWITCH, GLOBAL_HOOK_CHECK, COMPILERS_MODE_CHECK),
):
    _find(_name, _owner)
jit_optimizes = _find("torch._C:_get_graph_executor_optimize")
set_jit_optimization = _find("torch._C:_set_graph_executor_optimize")
has_real_gpu = torch.cuda.is_available

# What an exported op is made of.
CustomOpDef = _find("torch._library.custom_ops:CustomOpDef")
parse_schema = _find("torch._C:parse_schema")
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
is_in_torch_func = _find("torch._C:_are_functorch_transforms_active")

OpOverload = _find("torch._ops:OpOverload")
_has_kernel = _find("torch._C:_dispatch_has_kernel")
_has_kernel_for = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
is_functorch_wrapper = _find("torch._C:_functorch.is_functorch_wrapped_tensor")
unwrap_functorch = _find("torch._C:_functorch.get_unwrapped")
has_storage = _find("torch._C:_has_storage")
is_zero_tensor = _find("torch:Tensor._is_zerotensor")  # As in forward-mode gradients.
_FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
_frames = _find("torch._C:_dynamo.eval_frame")
_SKIP = _find("_FrameAction", _frames).SKIP
_SKIP_ALL = _find("_FrameExecStrategy", _frames)(_SKIP, _SKIP)
_set_strategy = _find("set_code_exec_strategy", _frames)
_find("torch:Tensor._base")
_find("torch:Tensor._version")
_find("torch:UntypedStorage._cdata")
_storage_at = _find("torch:UntypedStorage._new_with_weak_ptr")
for _name in ("_buffers", "_modules", "_parameters"):
    _find(_name, torch.nn.Module())
_find("_device", torch.amp.GradScaler("cpu"))
for _name in ("_schema", "_op_dk"):
    _find(_name, torch.ops.aten.add.Tensor)


def never_compiled(function: F) -> F:
    """Keep ``torch.compile`` out of a function and its callees, without importing the compiler."""
    _set_strategy(function.__code__, _SKIP_ALL)
    return function


def compiler_stance() -> tuple[Any, str]:
    """Import the compiler, and say where it keeps what ``torch.compiler.set_stance`` sets."""
    _find(f"{COMPILER}.eval_frame:_stance.stance")
    return _find(f"{COMPILER}.eval_frame"), "_stance"


def call_past_modes(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call ``backward`` or ``grad`` with the modes left on, but without offering the call to them.

    Newer versions of torch have ``redispatch_function`` for this.
    """
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    copy = FunctionType(func.__code__, func.__globals__ | checks, argdefs=func.__defaults__)
    copy.__kwdefaults__ = func.__kwdefaults__
    return copy(*args, **kwargs)


def has_dispatch_mode(mode: Any) -> bool:
    """Whether a mode is on the stack. It is not while it runs a kernel."""
    return any(_dispatch_mode_at(i) is mode for i in range(count_dispatch_modes()))


def insert_function_mode(mode: Any) -> None:
    """Put a mode beneath all others, but above a default device's, which must stay the lowest."""
    modes = _function_modes()
    position = sum(isinstance(each, _DeviceContext) for each in modes)
    _set_function_modes([*modes[:position], mode, *modes[position:]])


def remove_function_mode(mode: Any) -> None:
    """Take a mode off the stack, wherever it is."""
    _set_function_modes([each for each in _function_modes() if each is not mode])


def _set_function_modes(modes: list[Any]) -> None:
    try:
        _replace_function_modes(modes)
    except BaseException:  # An interrupt must not lose the modes of other code.
        _replace_function_modes(modes)
        raise


def _replace_function_modes(modes: list[Any]) -> None:
    for _ in _function_modes():
        _pop_function_mode()
    for each in modes:
        _push_function_mode(each)


def dereference(reference: Any) -> Any:
    """Follow a weak reference to a storage.

    In torch 2.9 the Python object alone does not hold the memory, which another thread may be
    freeing. So torch's own weak pointer takes hold of it.
    """
    storage = reference()
    return None if storage is None else _storage_at(storage._cdata)


def default_device() -> Any:
    """Return the device of ``with torch.device(...)`` or ``set_default_device``, or None."""
    return next((x.device for x in _function_modes() if isinstance(x, _DeviceContext)), None)


def set_default_device(device: Any) -> None:
    """Like torch's function. After that is given None, ``get_default_device`` raises in 2.9."""
    torch.set_default_device(device)
    if device is None:
        del _default_device_state.device_context


def device_of_scaler(scaler: Any) -> str:
    """Return the type of device that a ``GradScaler`` is for."""
    return str(scaler._device)


def call_cuda_autocast_kernel(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call the kernel that an op has for CUDA's autocast."""
    return func._op_dk(Key.AutocastCUDA, *args, **kwargs)


def buffers_of(module: Any) -> dict[str, Any]:
    """Return a module's own buffers by name."""
    return module._buffers  # type: ignore[no-any-return]


def parameters_of(module: Any) -> dict[str, Any]:
    """Return the dict in which a module keeps its own parameters."""
    return module._parameters  # type: ignore[no-any-return]


def children_of(module: Any) -> dict[str, Any]:
    """Return a module's children by name. A module that is not initialised yet has none."""
    children = vars(module).get("_modules", {})
    return {name: child for name, child in children.items() if child is not None}


def base_of(tensor: Any) -> Any:
    """Return the tensor that a tensor is a view of, or None."""
    return tensor._base


def was_written(tensor: Any) -> bool:
    """Whether an op has written to a tensor since it was made."""
    return bool(tensor._version)


def schema_of(func: Any) -> Any:
    """Return an op's ``FunctionSchema``."""
    return func._schema


def number_of(node: Any) -> int:
    """Return an autograd node's sequence number."""
    return int(node._sequence_nr())


def is_composite(func: Any) -> bool:
    """Whether an op has no kernel of its own, and only calls other ops."""
    name = func.name()
    if not _has_kernel(name) or not _has_kernel_for(name, Key.CompositeImplicitAutograd):
        return False
    return not any(_has_kernel_for(name, key) for key in (Key.CPU, Key.CompositeExplicitAutograd))


def is_registered_as_effectful(func: Any) -> bool:
    """Whether ``register_effect``, or its private forerunner, was called for an op."""
    effects = _find("torch._higher_order_ops.effects")
    if hasattr(effects, "SIDE_EFFECTS"):  # Before torch 2.10.
        return func in effects.SIDE_EFFECTS
    return _find("_get_effect", effects)(func) is not None


def distributed_wrappers() -> dict[type, str]:
    """Return torch.distributed's subclasses in use, with the attribute that holds the data."""
    wrappers = [
        ("torch.distributed.tensor", "DTensor", "_local_tensor"),
        ("torch.distributed._functional_collectives", "AsyncCollectiveTensor", "elem"),
    ]
    found = [(getattr(sys.modules.get(path), name, None), data) for path, name, data in wrappers]
    return {kind: data for kind, data in found if kind is not None}


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a ``FakeTensor``, which has a shape and no values."""
    return isinstance(tensor, _FakeTensor)


def is_recomputing() -> bool:
    """Whether a checkpoint, eager or compiled, is running part of the forward pass again."""
    frames = traceback.walk_stack(None) if running_node() is not None else ()
    modules = ("torch.utils.checkpoint", "torch._prims.rng_prims")
    return any(frame.f_globals.get("__name__") in modules for frame, _ in frames)


def example_of(size: Any) -> Any:
    """Return a symbolic size's value in the traced call, or None if that value depends on data."""
    return size.node.hint if isinstance(size, torch.SymInt) else size


def call_cpu_kernel(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call an op's kernel directly, past the dispatch modes, which then get the ops inside it."""
    keys = KeySet(Key.CPU)
    if _has_kernel_for(func.name(), Key.BackendSelect):  # The op takes a device and no tensor.
        keys = keys | KeySet(Key.BackendSelect)
    return func.redispatch(keys, *args, **kwargs)


def decompose(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a composite op's body. ``func.decompose`` may choose a body meant for tracing."""
    return func._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)
