"""Registers an op with ``torch.library``, and gives it the signature that it has here."""

import functools
import itertools
import pickle
import re
import threading
import uuid
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ops.binding import bind
from ops.errors import DefinitionError, DispatchTypeError, errors_of, shown
from ops.op_def import AnyOp, OpDef
from ops.out_type import TENSOR
from ops.registry import get_op_def, in_force
from pynative.context import current_settings
from pynative.defining import function
from pynative.foreign import WAY_TO_TORCH
from pynative.settings import AutocastPolicy
from pynative.tensor import Tensor
from pynative.torch import private
from pynative.torch.bridge import current_bridge
from pynative.torch.cuda_marks import is_marked
from pynative.torch.definitions import EXPORTED_NAMES
from pynative.torch.export import autograd, kernels
from pynative.torch.export.schema import (
    CACHE_KEY,
    NUMBERS,
    OpSchema,
    Values,
    returns_target,
    schema_of_op,
)
from pynative.torch.storages import OUR_DTYPES

_NAMESPACE = "pynative"
_WITH_NUMBERS, _BACKWARD = "_with_numbers", "_backward"
_AUTOCAST_KEYS = {"cpu": private.Key.AutocastCPU, "cuda": private.Key.AutocastCUDA}
_RUNS_ON_CPU = torch.Tag.cudagraph_unsafe  # A CUDA graph cannot replay a NumPy kernel.
_NUMBER_DTYPES = {
    bool: torch.bool,
    int: torch.int64,
    float: torch.float64,
    complex: torch.complex128,
}

_library = torch.library.Library(_NAMESPACE, "FRAGMENT")
_exported: dict[AnyOp, "ExportedOp"] = {}
_lock = threading.RLock()


def custom_op(op: Any) -> Callable[..., Any]:
    """Return an op as a ``torch.library`` custom op, which takes and returns torch's tensors.

    ``op`` is an op's function, name or ``OpDef``. The schema, the fake kernel, the gradient, the
    autocast rule and the mutated arguments all come from the definition.
    """
    with errors_of("custom_op"):
        op_def = get_op_def(op)
    with _lock, errors_of(f"custom_op: {op_def.name}"):
        if op_def not in _exported:
            _exported[op_def] = ExportedOp(schema_of_op(op_def))
        return _exported[op_def]


class _ForwardOp(private.CustomOpDef):
    """One of torch's ops, with its kernels for real tensors, fake ones, autograd and autocast."""

    def __init__(self, name: str, schema: OpSchema, backward: Any) -> None:
        tags = [_RUNS_ON_CPU, *([torch.Tag.nondeterministic_seeded] if schema.op.random else [])]
        run = _kernel(kernels.run, schema)
        super().__init__(_NAMESPACE, name, schema.text, run, tags)
        self.overload = overload = getattr(torch.ops.pynative, name).default
        self.register_kernel(None, run)
        self.register_fake(_kernel(kernels.run_fake, schema))
        # Torch's own kernel for autograd cannot differentiate a write, and ignores forward mode.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Warning only once for all operators")
            kernel = _kernel(autograd.differentiate, schema, overload, backward)
            _library.impl(name, kernel, "Autograd", allow_override=True)
        for device, key in _AUTOCAST_KEYS.items():
            _library.impl(name, _kernel(_autocast, schema, overload, device), key.name)
        EXPORTED_NAMES[f"{_NAMESPACE}.{name}"] = schema.op.name

    def register_autograd(self, *args: Any, **kwargs: Any) -> NoReturn:
        """An exported op has its gradient already."""
        raise DefinitionError(f"the gradient of {self.overload} comes from the op's grad= rules.")


class ExportedOp(_ForwardOp):
    """What ``custom_op`` returns. ``torch.compile`` traces its ``__call__``."""

    def __init__(self, schema: OpSchema) -> None:
        op, name = schema.op, _free_name(schema.op)
        for arg in op.args:
            if not arg.name.isascii():
                raise DefinitionError(f"torch takes only ASCII names, and {arg.name} is not one.")
        backward = _backward_op(name + _BACKWARD, schema.for_backward())
        super().__init__(name, schema, backward)
        self._with_numbers = _ForwardOp(name + _WITH_NUMBERS, schema.with_numbers(), backward)
        self.__doc__, self.__signature__ = op.doc, op.signature
        self._op, self._arguments = op, {each.name: each for each in schema.arguments}
        for field, member in vars(OpDef).items():
            if isinstance(member, functools.cached_property):  # The compiler cannot fill these.
                getattr(op, field)
        self._cache_key = uuid.uuid4().hex
        self._returns_target = returns_target(op)
        out_type = op.out_type
        self._container = None if out_type is None or out_type is TENSOR else out_type.container

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        op = self._op
        values: Values = {}
        is_number: list[bool] = []
        for arg, value in zip(op.args, bind(op, args, kwargs), strict=True):
            if arg.name not in self._arguments:
                if value is not None:
                    raise DispatchTypeError(f"{op.name}: in torch it takes no {arg.name}.")
            elif not arg.input:
                argument = self._arguments[arg.name]
                is_default = value is arg.default
                values[arg.name] = (
                    argument.default if is_default else argument.encode(op.name, value)
                )
            elif value is None and arg.optional:
                values[arg.name] = None
            else:
                members = self._members(arg, value)
                is_number += [type(each) in _NUMBER_DTYPES for each in members]
                tensors = [self._as_tensor(arg, each) for each in members]
                values[arg.name] = tensors if arg.many else tensors[0]
        if torch.compiler.is_dynamo_compiling():
            values[CACHE_KEY] = self._cache_key
        if any(is_number):
            values[NUMBERS] = [i for i, each in enumerate(is_number) if each]
        result = (self._with_numbers if any(is_number) else self).overload(**values)
        if self._returns_target:
            return values[op.inputs[0].name]
        return result if self._container is None else autograd.in_container(self._container, result)

    def __deepcopy__(self, memo: Any) -> "ExportedOp":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that holds the op pickles the op's function, and loading exports it again."""
        if in_force(self._op) is not self._op:
            raise pickle.PicklingError(
                f"{self._op.name}: this export is not of the op that is registered under that name."
            )
        return custom_op, (function(self._op),)

    def _members(self, arg: Any, value: Any) -> Any:
        if arg.many and not isinstance(value, (list, tuple)):
            raise DispatchTypeError(
                f"{self._op.name}: {arg.name} must be a list or tuple of tensors, not "
                f"{shown(value)}."
            )
        return value if arg.many else [value]

    def _as_tensor(self, arg: Any, value: Any) -> torch.Tensor:
        """A schema's input must be a tensor, so a number travels as a 0-d tensor."""
        if isinstance(value, (torch.Tensor, torch.fx.Proxy)):
            return value
        if type(value) in _NUMBER_DTYPES and not arg.input.write:
            return torch.scalar_tensor(value, dtype=_NUMBER_DTYPES[type(value)], device="cpu")
        wanted = "a torch tensor" if arg.input.write else "a torch tensor or a Python number"
        hint = f"\n{WAY_TO_TORCH}" if isinstance(value, Tensor) else ""
        raise DispatchTypeError(
            f"{self._op.name}: {arg.name} must be {wanted}, not {shown(value)}.{hint}"
        )


def _free_name(op: AnyOp) -> str:
    """A name is never registered again, since compiled code may rely on the op that has it."""
    stem = "__".join(re.sub(r"\W", "_", x, flags=re.ASCII).strip("_") for x in op.name.split("."))
    stem = stem if stem[:1].isalpha() else f"op{stem}"
    names = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
    suffixes = ("", _WITH_NUMBERS, _BACKWARD)
    return next(x for x in names if not any(hasattr(torch.ops.pynative, x + y) for y in suffixes))


def _kernel(body: Callable[..., Any], schema: OpSchema, *more: Any) -> Callable[..., Any]:
    """A kernel for torch's dispatcher, which calls ``body(schema, *more, values)``."""

    @private.never_compiled
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return body(schema, *more, schema.bind(args, kwargs))

    return kernel


def _backward_op(name: str, schema: OpSchema) -> Any:
    op = torch.library.custom_op(
        f"{_NAMESPACE}::{name}",
        _kernel(autograd.run_backward, schema),
        mutates_args=(),
        schema=schema.text,
        tags=[_RUNS_ON_CPU],
    )
    op.register_fake(_kernel(autograd.run_fake_backward, schema))
    op.register_autograd(functools.partial(autograd.reject_second_derivative, schema.op))
    return op


def _autocast(schema: OpSchema, overload: Any, device: str, values: Values) -> Any:
    """The op's kernel for autocast. As in torch, float64 is never cast."""
    policy, bridge = AutocastPolicy(OUR_DTYPES[torch.get_autocast_dtype(device)]), current_bridge()
    if bridge is not None and (ours := current_settings().autocast) is not None:
        policy = AutocastPolicy(policy.dtype, ours.level, ours.rules)
    tensors = [tensor for _, tensor in schema.inputs_in(values)]
    dtypes = kernels.autocast_dtypes(schema, values, policy)
    if device == "cpu" and bridge is not None and any(map(is_marked, tensors)):
        dtypes = [None] * len(tensors)  # They are on the emulated GPU.
    with private.excluding(private.KeySet(_AUTOCAST_KEYS[device])):
        casts = [
            each if dtype is None or each.dtype is torch.float64 else each.to(dtype)
            for each, dtype in zip(tensors, dtypes, strict=True)
        ]
        return overload(**schema.with_inputs(values, casts))
