"""An ``OpDef`` for each of torch's ops, made from its schema. The kernel is torch's own."""

import functools
import inspect
import keyword
from collections.abc import Sequence
from typing import Annotated, Any

import attrs
import torch

from ops.args import MAIN_GROUP, REQUIRED, Arg, AutocastRule, Input
from ops.op_def import AnyOp, OpDef
from ops.tags import Role, Tags
from pynative.torch import effects, lists, private
from pynative.torch.storages import tensors_in
from pynative.torch.work import MULTIPLY_ADDS
from pynative.tree import tree_map

_BOUNDS = ("min", "max", "min_val", "max_val")
_NOT_PROMOTED = ("condition", "mask")

EXPORTED_NAMES: dict[str, str] = {}
"""For each op that ``custom_op`` has registered with torch, the name of our op."""


@attrs.frozen(eq=False)
class Schema:
    """The facts that are read once from one overload of one op."""

    func: Any
    name: str
    """A name such as ``aten.add_``."""
    stem: str
    """The key in ``lists.py``, such as ``add``. Empty for an op that is not ATen's."""
    arguments: tuple[Any, ...]
    positions: dict[str, int]
    defaults: tuple[tuple[str, Any], ...]
    """Each argument's name and default value, which are slow to read from ``arguments``."""
    written: tuple[int, ...]
    is_view: bool
    is_composite: bool
    has_effects: bool
    differs_on_cuda: bool
    """Whether CUDA's kernel may give another 16-bit result than the CPU's kernel."""

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Return one value for each argument. Torch omits the arguments that are at defaults."""
        return [*args, *(kwargs.get(*each) for each in self.defaults[len(args) :])]

    def written_in(self, values: list[Any]) -> tuple[int, ...]:
        """Return the positions of the arguments whose values this call writes."""
        if self.name == "c10d.broadcast_" and effects.is_source_of_broadcast(values):
            return ()
        undeclared = lists.UNDECLARED_WRITES.get(self.stem, ())
        if undeclared and values[self.positions["training"]]:
            return (*self.written, *(self.positions[each] for each in undeclared))
        return self.written


@functools.cache
def schema_for(func: Any) -> Schema:
    """Return the schema of an ``OpOverload``."""
    schema = private.schema_of(func)
    namespace, _, bare = schema.name.partition("::")
    stem = (bare if bare.endswith("__") else bare.removesuffix("_")) if namespace == "aten" else ""
    aliases = [each.alias_info for each in schema.arguments]
    written = tuple(i for i, each in enumerate(aliases) if each is not None and each.is_write)
    written = written or effects.undeclared_writes(schema)
    has_effects = effects.has_effects(func)
    is_view = bool(aliases) and aliases[0] is not None and not written and not has_effects
    changes_shape = torch.Tag.inplace_view in func.tags or stem == "set"  # These write no values.
    is_view = is_view or changes_shape or stem in lists.UNDECLARED_VIEWS
    has_results = bool(written) or any("Tensor" in str(each.type) for each in schema.returns)
    is_attention = any(each.name == "dropout_p" for each in schema.arguments)
    is_layer = is_attention or stem.startswith("rrelu")  # These draw, but mostly compute.
    is_draw = torch.Tag.nondeterministic_seeded in func.tags and not is_layer
    return Schema(
        func=func,
        name=f"{namespace}.{bare}",
        stem=stem,
        arguments=tuple(schema.arguments),
        positions={each.name: i for i, each in enumerate(schema.arguments)},
        defaults=tuple((each.name, each.default_value) for each in schema.arguments),
        written=() if changes_shape else written,
        is_view=is_view,
        is_composite=private.is_composite(func),
        has_effects=has_effects,
        differs_on_cuda=has_results and not (is_view or is_draw or lists.is_same_on_cuda(stem)),
    )


def op_for(schema: Schema, values: list[Any], part_of: str | None, is_cuda: bool) -> AnyOp:
    """Return the definition for one call, which may be part of an op on autocast's lists."""
    is_random = torch.Tag.nondeterministic_seeded in schema.func.tags
    if "dropout_p" in schema.positions:
        is_random = is_random and values[schema.positions["dropout_p"]] > 0
    # The kernel resizes an empty `out=`, so it is an output and not an input.
    fresh = tuple(
        i
        for i in schema.written
        if schema.arguments[i].is_out and not any(x.numel() for x in tensors_in(values[i]))
    )
    written = tuple(i for i in schema.written_in(values) if i not in fresh)
    reduce_op = schema.positions.get("reduce_op") if _is_collective(schema) else None
    is_sum = reduce_op is not None and effects.is_sum(values[reduce_op])
    return _definition(schema, written, fresh, is_random, is_sum, part_of, is_cuda)


def _is_collective(schema: Schema) -> bool:
    return schema.has_effects and schema.func.namespace in effects.COLLECTIVES


@functools.cache
def _definition(
    schema: Schema,
    written: tuple[int, ...],
    fresh: tuple[int, ...],
    is_random: bool,
    is_sum_over_ranks: bool,
    part_of: str | None,
    is_cuda: bool,
) -> AnyOp:
    stem = schema.stem
    args = [
        _arg(schema, i, None if i in fresh else _input_rule(schema, i, i in written))
        for i in range(len(schema.arguments))
    ]
    rule: AutocastRule | None = (
        "never" if stem in lists.DATA_MOVEMENT else lists.AUTOCAST_RULES.get(stem)
    )
    plain = stem.lstrip("_").removeprefix("native_")
    aliases = [plain, f"aten.{plain}", *lists.OUR_NAMES.get(stem, ())] if stem else []
    if schema.name in EXPORTED_NAMES:
        aliases.append(EXPORTED_NAMES[schema.name])
    if part_of is not None and not schema.is_view:
        aliases += [part_of, part_of.removeprefix("aten.")]
    # A custom op's kernel is unknown, and an op that both samples and computes cannot be rerun.
    is_known = stem not in ("", *lists.FUSED) and (not is_random or stem in lists.RANDOM_SAMPLERS)
    is_profiler = schema.func.namespace == "profiler"
    role = None if stem == "view" and "dtype" in schema.positions else lists.ROLES.get(stem)
    computes = schema.differs_on_cuda
    tags = Tags(
        prevalidated=True,
        standard_name=is_known,
        reproducible=is_known,
        role=Role.SUM_OVER_RANKS if is_sum_over_ranks else role,
        multiply_adds=MULTIPLY_ADDS.get(stem),
        external=True,
        hides_casts=not is_known and not _is_collective(schema) and not is_profiler,
        has_effects=schema.has_effects,
        has_auxiliary_outputs=True,
        part_of=part_of,
        arithmetic=("cuda" if is_cuda else "cpu") if computes else None,
        autocasts_to_float16=(part_of or "").removeprefix("aten.") in lists.RECURRENT,
        rounds_once_on_cuda=computes and not is_cuda and stem not in lists.INDEXED_SUMS,
        has_float32_statistics_on_cuda=stem in lists.NORMS,
    )
    return OpDef.with_tags(
        schema.name,
        args,
        functools.partial(_run, schema, written, fresh),
        tags=tags,
        returns=Any,
        aliases=[each for each in dict.fromkeys(aliases) if each != schema.name],
        promote="compare" if stem in lists.COMPARISONS else "same",
        autocast=None if written else rule,
        widen="scalars",
        view=schema.is_view,
        random=is_random or tags.role is Role.UNINITIALIZED,
        doc=str(private.schema_of(schema.func)),
    )


def _input_rule(schema: Schema, position: int, is_written: bool) -> Input | None:
    """Return None for an attribute. A number is an input unless it is an option like ``alpha``."""
    argument, stem = schema.arguments[position], schema.stem
    kind, name = str(argument.type), argument.name
    is_operand = not argument.has_default_value() or name in _BOUNDS
    if "Tensor" not in kind and not (kind in ("number", "Optional[number]") and is_operand):
        return None
    if kind == "List[Optional[Tensor]]":
        return Input(group=None, reads="index")
    is_pointwise = torch.Tag.pointwise in schema.func.tags and stem != "masked_fill"
    is_promoted = (is_pointwise or stem in ("cat", "stack")) and not argument.is_out
    is_template = stem.endswith("_like") or stem.startswith("new_") or stem == "is_same_size"
    is_overwritten = is_written and stem in lists.RANDOM_SAMPLERS
    is_unread = schema.has_effects and not effects.reads_values(schema.name, is_written)
    is_unread = is_unread or is_overwritten or (is_template and "Tensor" in kind)
    return Input(
        group=MAIN_GROUP if is_promoted and name not in _NOT_PROMOTED else None,
        write=is_written,
        reads="shape" if is_unread else "operand",
    )


def _arg(schema: Schema, position: int, rule: Input | None) -> Arg:
    argument = schema.arguments[position]
    annotation: Any = Any if rule is None else Annotated[Any, rule]
    if rule is not None and rule.reads != "index":
        is_list = "List" in str(argument.type)
        annotation = (Sequence[annotation] if is_list else annotation) | None
    kinds = inspect.Parameter
    return Arg(
        f"{argument.name}_" if keyword.iskeyword(argument.name) else argument.name,
        annotation,
        default=argument.default_value if argument.has_default_value() else REQUIRED,
        kind=kinds.KEYWORD_ONLY if argument.kwarg_only else kinds.POSITIONAL_OR_KEYWORD,
    )


def outputs_in(result: Any, written: list[Any]) -> list[torch.Tensor]:
    """Return the tensors that a call created, leaving out the written arguments it returns."""
    targets = set(map(id, tensors_in(written)))
    return [each for each in tensors_in(result) if id(each) not in targets]


def _run(
    schema: Schema, written: tuple[int, ...], fresh: tuple[int, ...], /, *args: Any, **kwargs: Any
) -> list[Any]:
    """Run the kernel on torch's tensors, and return those that it creates."""
    values = [*args, *kwargs.values()]
    for i in fresh:  # In a run-info, an empty `out=` is its dtype.
        values[i] = tree_map(lambda dtype: torch.empty(0, dtype=dtype), values[i])
    keywords = {
        name: value
        for (name, default), value in list(zip(schema.defaults, values, strict=True))[len(args) :]
        if isinstance(value, torch.Tensor) or value != default
    }
    if schema.stem:
        result = schema.func(*values[: len(args)], **keywords)
    else:
        result = effects.run_custom_op(schema.func, values[: len(args)], keywords, is_repeat=True)
    return outputs_in(result, [values[i] for i in written])
