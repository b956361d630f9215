"""``Tags``: what the library knows about one of its own ops, beyond the options of ``@op``."""

import enum
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import attrs

from ops.infer import broadcast, infer_predicate, infer_real_valued
from ops.work import MultiplyAdds


class Role(enum.Enum):
    """What an op does, where a tool must treat it specially. PyTorch's ops have roles too."""

    SUM = enum.auto()
    """It adds or subtracts its operands."""
    SUM_OVER_RANKS = enum.auto()
    """It is a collective that adds or averages the tensors of several processes."""
    CAST = enum.auto()
    REARRANGEMENT = enum.auto()
    """It gives a view of all the elements of its input, in the same dtype."""
    OVERWRITE = enum.auto()
    """It replaces the values of its first input, which it does not read."""
    CLIP = enum.auto()
    MINIMUM = enum.auto()
    MAXIMUM = enum.auto()
    ORDERING = enum.auto()
    """It compares two operands by size."""
    SELECTION = enum.auto()
    """It finds the extremes along an axis. An integer output holds their positions."""
    RECTIFIER = enum.auto()
    """As with a ReLU or max pooling, a tiny change of its input can switch its gradient."""
    SEED = enum.auto()
    """It makes the gradient that a backward pass starts from."""
    IMPORT = enum.auto()
    """It takes a tensor that was made outside any op."""
    DRAW = enum.auto()
    """It draws random real numbers."""
    UNINITIALIZED = enum.auto()
    OVERFLOW_CHECK = enum.auto()
    """A gradient scaler uses it to decide whether to skip a step."""


def roles_by_name(names: dict[Role, str]) -> dict[str, Role]:
    """Invert a table that lists the names of each role's ops."""
    return {name: role for role, text in names.items() for name in text.split()}


_BUILTIN_ROLES = roles_by_name(
    {
        Role.SUM: "add subtract assign_add assign_subtract",
        Role.CAST: "astype asarray",
        Role.OVERWRITE: "assign setitem",
        Role.CLIP: "clip",
        Role.MINIMUM: "minimum",
        Role.MAXIMUM: "maximum",
        Role.ORDERING: "greater greater_equal less less_equal",
        Role.SELECTION: "argmax argmin argsort max min top_k",
        Role.RECTIFIER: "leaky_relu max_pool2d relu",
        Role.SEED: "ones_like",
    }
)

# Besides these, an elementwise op has the tag `checks_sizes` if it takes any inputs that broadcast.
_BROADCASTING = (broadcast, infer_predicate, infer_real_valued)
_CHECK_SIZES = """
    all any argmax argmin argsort asarray astype broadcast_to concat count_nonzero cumulative_prod
    cumulative_sum embedding empty empty_like expand_dims flip full full_like getitem imag
    layer_norm linalg.outer linalg.vector_norm linear log_softmax logsumexp masked_fill matmul
    matrix_transpose max mean min moveaxis nonzero normalize ones ones_like permute_dims prod real
    reshape rms_norm scaled_dot_product_attention setitem softmax sort square squeeze stack std
    stop_gradient sum swapaxes take tril triu var vecdot zeros zeros_like
"""
_VARY_FOR_UNKNOWN_SIZES = """
    concat conj cumulative_prod cumulative_sum expm1 getitem log1p matmul max min reshape round sign
    square sum where
"""


@attrs.frozen(kw_only=True)
class Tags:
    """Facts that let the dispatcher skip a check or take a faster path. A user's op has none."""

    prevalidated: bool = False
    """Tests check the definition, so importing does not. Its ``infer`` accepts unknown sizes, its
    ``default_dtype`` ignores sizes, and its gradient rules give tensors that nobody else holds."""
    memory_safe: bool = False
    """The kernel writes and aliases only what the definition declares, and keeps no array. So its
    inputs need not be made read-only, and its outputs need not be checked for overlap."""
    numpy_kernel: bool = False
    """The kernel is a plain NumPy function that calls no op and returns ndarrays. It runs with
    floating-point errors ignored, and its exceptions are errors in the caller's arguments."""
    standard_name: bool = False
    """The op does what its name or alias means in the library, so code may choose it by name."""
    reproducible: bool = False
    """The result depends on the inputs alone, unless the op only draws random numbers, and the
    kernel makes no hidden cast. So a tool can run the kernel again in another precision."""

    role: Role | None = None
    product: bool = False
    """The gradient rules are matrix products too, and run in the dtype of the forward call."""
    multiply_adds: MultiplyAdds | None = None
    """Counts a call's work, for an op that does many multiply-adds for each element."""
    same_when_widened: bool = False
    """The op does not widen 16-bit floats, but would give the same values if it did."""
    variant: Callable[..., Any] | None = None
    """``variant(*input_specs, **attributes)`` may give a faster kernel for those specs and
    attributes. That kernel takes no keyword-only arguments, and gives the same bits."""
    checks_sizes: bool = False
    """Once ``infer`` has accepted some dtypes, ranks and attributes, the kernel raises an error for
    all the sizes above 0 that ``infer`` would refuse, before it writes anything. So a call with new
    sizes needs no inference. The sizes in an attribute named ``shape`` count too."""
    varies_for_unknown_sizes: bool = False
    """``variant`` also takes specs whose sizes are all None. Its kernel then checks sizes too."""

    internal: bool = False
    """The op reads or copies a tensor on behalf of ``Tensor``. It has no plan and no run-info."""
    external: bool = False
    """Another framework defines the op and makes its casts, so the op never has a plan."""
    hides_casts: bool = False
    """The ops inside the kernel are not seen, although autocast applies to them."""
    has_effects: bool = False
    """The op does more than compute tensors, as a collective or a print does. So no tool may run
    it again, and it may fill its results only when the program waits for them."""
    has_auxiliary_outputs: bool = False
    """The outputs after the first are statistics or indices, which few programs use."""
    part_of: str | None = None
    """For an external op, the composite op that it is a piece of."""
    arithmetic: Literal["cpu", "cuda"] | None = None
    """For an external op that computes, the device whose 16-bit kernel gives the result."""
    autocasts_to_float16: bool = False
    """Autocast runs the op in float16 even if it was asked for bfloat16, as in cuDNN's RNNs."""
    rounds_once_on_cuda: bool = False
    """The CPU's kernel runs, where CUDA's would compute in float32 and round once."""
    has_float32_statistics_on_cuda: bool = False
    """CUDA's kernel would not round the outputs after the first."""


@functools.cache
def _shared_tags(**more: Any) -> Tags:
    trust = ("prevalidated", "memory_safe", "numpy_kernel", "standard_name", "reproducible")
    facts: dict[str, Any] = dict.fromkeys(trust, True)
    return Tags(**facts, **more)


def builtin_tags(name: str, rules: Mapping[str, Any], **more: Any) -> Tags:
    """The tags of a built-in op, whose options are ``rules``."""
    is_in_place = name.startswith("assign_")
    broadcasts = rules.get("elementwise") and (is_in_place or rules["infer"] in _BROADCASTING)
    return _shared_tags(
        role=_BUILTIN_ROLES.get(name),
        checks_sizes=broadcasts or name in _CHECK_SIZES.split(),
        varies_for_unknown_sizes=name in _VARY_FOR_UNKNOWN_SIZES.split(),
        **more,
    )
