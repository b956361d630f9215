"""``Plan``: the decisions for one call signature, and the steps that follow from them."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import attrs
from attrs import field

from ops.binding import bind
from ops.device import CPU, Device
from ops.dtype import HALVES
from ops.op_def import AnyOp
from ops.out_type import OutType
from ops.registry import get_op_def
from ops.spec import TensorSpec, spec_of
from pynative.backend import BACKENDS
from pynative.backend.converting import rounding_to
from pynative.backend.relayout import writing_through
from pynative.plan import loading, results
from pynative.plan.inputs import InputCasts, OperandCasts, operands_in
from pynative.plan.running import run_plan
from pynative.tensor import Tensor, wrap


@attrs.define(eq=False, weakref_slot=False)
class Plan:
    """The cached decisions for one call signature: device, casts, attributes and output specs."""

    op: AnyOp
    device: Device
    casts: tuple[InputCasts, ...]
    """For each of the op's inputs."""
    input_specs: tuple[Any, ...]
    """For each of the op's inputs, its spec after the casts, as ``infer`` got it."""
    attributes: dict[str, Any]
    """The planned attributes, checked. The others come with each call."""
    out_type: OutType | None
    out_specs: tuple[TensorSpec, ...] | None

    # The steps that `run_plan` takes. `prepare` derives them from the fields above.

    arguments: list[Any] = field(init=False, repr=False)
    """The kernel's arguments: the planned attributes, with gaps for the loaders to fill."""
    loaders: tuple[tuple[int, loading.Loader], ...] = field(init=False, repr=False)
    """Each gap's position, and the function from the caller's value to what the kernel gets."""
    keywords: tuple[str, ...] = field(init=False, repr=False)
    """The names of the last arguments, which go by keyword."""
    kernel: Callable[..., Any] = field(init=False, repr=False)
    is_backends_kernel: bool = field(init=False, repr=False)
    """Whether the kernel is the backend's, which casts and rounds by itself, or the op's."""
    is_simple: bool = field(init=False, repr=False)
    """Whether the kernel is trusted, takes no keywords and writes nothing."""
    needs_quiet: bool = field(init=False, repr=False)
    """Whether to silence floating-point warnings around the kernel."""
    finish: Callable[["Plan", Any, Sequence[Any]], Any] = field(init=False, repr=False)
    """From the kernel's result and the caller's values to what the caller gets."""
    out_spec: TensorSpec = field(init=False, repr=False)
    """The one output's, where ``finish`` is ``finish_plain``."""
    out_dtype: Any = field(init=False, repr=False)
    """Its dtype as NumPy has it, if the kernel is trusted too. Else None."""
    is_view: bool = field(init=False, repr=False)

    def prepare(self, similar: "Plan | None" = None) -> "Plan":
        """Derive the steps. A ``similar`` plan has the same casts, and lends its loaders."""
        op = self.op
        backends_kernel = BACKENDS[self.device].kernel(self)
        self.is_backends_kernel = backends_kernel is not None
        if similar and similar.is_backends_kernel == self.is_backends_kernel:
            self.loaders = similar.loaders
        else:
            self.loaders = loading.loaders(self)
        self.arguments = [None] * len(op.args)
        for position in op.planned_positions:
            self.arguments[position] = self.attributes[op.args[position].name]
        self.keywords = op.keyword_only
        self.kernel = backends_kernel or self._own_kernel()
        if op.is_variadic:
            self.kernel = _spreading_last(self.kernel)
        self.is_simple = op.trusted and not self.keywords and not op.writes
        # A view computes nothing, and a cast is quiet by itself. A user's kernel may warn.
        self.needs_quiet = op.trusted and (op.writes or not op.view)
        self.is_view, self.finish, self.out_dtype = op.view, results.finish, None
        if self.out_specs and results.is_plain(self):
            self.finish, self.out_spec = results.finish_plain, self.out_specs[0]
            dtype = self.out_spec.dtype
            self.out_dtype = dtype.dtype if op.trusted else None
            if dtype in HALVES and self._is_widened():  # Quicker here than in `finish`.
                self.kernel = rounding_to(dtype, self.kernel)
        return self

    def _own_kernel(self) -> Callable[..., Any]:
        """The op's kernel or its variant. The keywords that it does not need are dropped."""
        op = self.op
        variant: Callable[..., Any] | None = None
        if op.variant and self.input_specs:
            variant = op.variant(*self.input_specs, **self.attributes)
        while self.keywords and (variant or self._ends_in_default()):
            self.arguments.pop()
            self.keywords = self.keywords[:-1]
        if op.writes and any(each.layouts for each in self.operands):
            return writing_through(op.kernel)
        return variant or op.kernel

    def _ends_in_default(self) -> bool:
        is_planned = self.op.trusted and self.keywords[-1] in self.attributes
        return is_planned and self.arguments[-1] is self.op.defaults[len(self.arguments) - 1]

    def _is_widened(self) -> bool:
        """Whether a built-in's own kernel computes a new 16-bit result in float32."""
        op = self.op
        if not op.trusted or not op.widen or op.writes or self.is_backends_kernel:
            return False
        return op.widen is True or any(each.kind == "number" for each in self.operands)

    @property
    def operands(self) -> list[OperandCasts]:
        """The casts of each tensor and number, those in sequences and indices too."""
        return list(operands_in(self.casts))

    @property
    def gives_view(self) -> bool:
        """Whether the outputs share the first input's memory, as far as specs can tell."""
        op = self.op
        if not op.view or not self.out_specs:
            return False
        first, *others = self.operands
        if op.writes:
            return True
        is_converted = len(first.dtypes) > 1 or first.device is not self.device
        changes_dtype = self.out_specs[0].dtype is not first.dtypes[0]
        gathers = op.indexes and bool(others)
        return not (is_converted or changes_dtype or gathers or self.attributes.get("copy"))

    def on_numpy(self) -> "NumpyCall":
        """A picklable function that does the whole call on ndarrays, or on blocks of them."""
        casts = tuple(map(_from_cpu, self.casts))
        out_specs = self.out_specs and tuple(map(_of_any_shape, self.out_specs))
        return NumpyCall(
            Plan(self.op, CPU, casts, (), self.attributes, self.out_type, out_specs).prepare()
        )


def _spreading_last(kernel: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: kernel(*args[:-1], *args[-1], **kwargs)


def _from_cpu(casts: Any) -> Any:
    if isinstance(casts, tuple):
        return tuple(map(_from_cpu, casts))
    if casts is None:
        return None
    layouts: Any = casts.layouts and tuple(each.with_device(CPU) for each in casts.layouts)
    return attrs.evolve(casts, device=CPU, layouts=layouts)


def _of_any_shape(spec: TensorSpec) -> TensorSpec:
    return spec.with_device(CPU) if spec.layout else spec_of(None, spec.dtype)


@attrs.frozen
class NumpyCall:
    """A plan for the CPU as a function from ndarrays to ndarrays, with the op's signature."""

    plan: Plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        plan = self.plan
        values = bind(plan.op, args, kwargs)
        for position, casts in zip(plan.op.input_positions, plan.casts, strict=True):
            values[position] = _as_tensors(values[position], casts)
        result = run_plan(plan, values)
        if plan.out_type is None or not isinstance(result, Tensor | list | tuple):
            return result
        return result._data if isinstance(result, Tensor) else tuple(x._data for x in result)

    def __reduce__(self) -> tuple[Any, ...]:
        plan = self.plan
        module = None if plan.op.trusted else getattr(plan.op.kernel, "__module__", None)
        decisions = (plan.casts, (), plan.attributes, plan.out_type, plan.out_specs)
        return _numpy_call, (module, plan.op.name, decisions)


def _numpy_call(module: str | None, op_name: str, decisions: tuple[Any, ...]) -> NumpyCall:
    if module is not None:
        importlib.import_module(module)  # That registers a user's op.
    return NumpyCall(Plan(get_op_def(op_name), CPU, *decisions).prepare())


def _as_tensors(value: Any, casts: InputCasts) -> Any:
    if isinstance(casts, tuple):
        return tuple(map(_as_tensors, value, casts))
    if casts is None or casts.kind != "tensor":
        return value
    return wrap(value, casts.layouts[0] if casts.layouts else None)
