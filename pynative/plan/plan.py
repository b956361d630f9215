"""``Plan``: the decisions for one call signature, and the steps that follow from them."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from attrs import field

from ops.device import Device
from ops.op_def import AnyOp
from ops.out_type import ANY, TENSOR, OutType
from ops.spec import TensorSpec
from pynative.plan import loading
from pynative.plan.inputs import InputCasts, OperandCasts, operands_in
from pynative.plan.numpy_call import NumpyCall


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
    is_taped: bool = False
    """Whether it tells the mode's tapes of each call."""
    recipe: Any = field(default=None, init=False, repr=False)
    """How to differentiate the call: a ``grad.steps.Recipe``, which the first tape sets."""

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
    casts_in_kernel: bool = field(init=False, repr=False)
    """Whether the op's kernel is wrapped in one that casts the tensors, a block at a time."""
    is_simple: bool = field(init=False, repr=False)
    """Whether the kernel is trusted, takes no keywords and writes nothing."""
    needs_quiet: bool = field(init=False, repr=False)
    """Whether to silence floating-point warnings around the kernel."""
    finish: Callable[["Plan", Any, Sequence[Any]], Any] = field(init=False, repr=False)
    """From the kernel's result and the caller's values to what the caller gets."""
    out_spec: TensorSpec = field(init=False, repr=False)
    """The spec of the one output. It is set only where ``finish`` is ``finish_plain``."""
    out_dtype: Any = field(init=False, repr=False)
    """Its dtype as NumPy has it, if the kernel is trusted too. Else None."""
    is_view: bool = field(init=False, repr=False)
    """A copy of ``op.view``, which is quicker to read here."""

    @property
    def operands(self) -> list[OperandCasts]:
        """The casts of each tensor and number, those in sequences and indices too."""
        return list(operands_in(self.casts))

    @property
    def has_known_shapes(self) -> bool:
        """Whether every size of every output is predicted."""
        specs = self.out_specs
        return specs is not None and all(x.shape is not None and None not in x.shape for x in specs)

    @property
    def gives_one_tensor(self) -> bool:
        """Whether the result is predicted to be a tensor, and not a sequence of them."""
        return self.out_type is TENSOR or (self.out_type is ANY and len(self.out_specs or ()) == 1)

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

    @property
    def gives_back_input(self) -> bool:
        """Whether the result is the first input itself: a write's, or that of a needless cast."""
        if not self.gives_view:
            return False
        op = self.op
        if op.writes and op.trusted:
            return True
        return (op.writes or op.any_format) and self.out_specs == self.input_specs[:1]

    def on_numpy(self) -> NumpyCall:
        """A picklable function that does the whole call on ndarrays, or on blocks of them."""
        return NumpyCall(self)
