"""Stage 3: bring each dtype group to one dtype, and each input to its format and device."""

from ops.args import ANY_FORMAT, MAIN_GROUP
from ops.casting import check_keeps_imaginary
from ops.dtype import FLOAT8, Kind, Number, accepts, bool_, holds_every
from ops.errors import DispatchError, DispatchTypeError, DispatchValueError, listed, reworded
from ops.formats import Format
from ops.spec import TensorSpec, spec_of
from pynative.pipeline.placement import place
from pynative.run_info import Cast, FrontendOpRunInfo, Operand
from pynative.settings import Settings

_PLAIN = Format.DEFAULT
_WORDS = {
    "int": "a signed int",
    "uint": "an unsigned int",
    "float": "a float",
    "complex": "a complex",
}


def signature_cast(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Promote each group, check that the op accepts the outcome, and settle ``dtype=None``.

    MindSpore's ``SetImplicitCast``.
    """
    op = info.op_def
    groups: dict[object, list[Operand]] = {}
    data = []
    fills = []
    misplaced = []
    for operand in info.operands:
        if operand.spec.layout is not None or operand.input_rule.format is not _PLAIN:
            misplaced.append(operand)
        if operand.input_rule.reads == "data":
            data.append(operand)
        elif operand.input_rule.reads == "fill":
            fills.append(operand)
        else:
            groups.setdefault(operand.input_rule.group or operand, []).append(operand)

    for operand in info.operands:
        if operand.spec.dtype in FLOAT8:
            _check_takes_float8(info, operand)
    if op.builtin and settings.rules.needs_one_dtype(op.name, info.attrs):
        _check_one_dtype(info, settings)
    for name, members in groups.items():
        dtype = _cast_group(info, settings, members, name == MAIN_GROUP)
        if name == MAIN_GROUP:
            info.result_dtype = bool_ if op.promote == "compare" else dtype

    for operand in fills:
        _cast_fill(info, operand, info.result_dtype or operand.spec.dtype)
    if op.default_dtype and info.attrs["dtype"] is None:
        static = {name: info.attrs[name] for name in op.static_attributes}
        info.attrs["dtype"] = op.default_dtype(settings.rules, *info.inputs, **static)
    for operand in data:
        if operand.spec.weak:
            dtype = info.attrs.get("dtype") or settings.rules.default_dtype(
                operand.spec.dtype.category
            )
            check_keeps_imaginary(operand.name, operand.spec.dtype, dtype)
            operand.spec = spec_of((), dtype)
    for operand in misplaced:
        _convert_format(info, operand)
    place(info)


def _cast_fill(info: FrontendOpRunInfo, fill: Operand, dtype: Number) -> None:
    own = fill.spec.dtype
    check_keeps_imaginary(fill.name, own, dtype)
    if fill.spec.weak:
        is_float_for_ints = dtype.category is Kind.INT and own.category is Kind.FLOAT
        fill.spec = spec_of((), own if is_float_for_ints else dtype)
    elif own is not dtype and (dtype.category is not Kind.INT or holds_every(dtype, own)):
        info.add_cast(fill, "signature_cast", dtype, "it takes the dtype of what it fills")


def _check_takes_float8(info: FrontendOpRunInfo, operand: Operand) -> None:
    rule, dtype = operand.input_rule, operand.spec.dtype
    if dtype not in (*rule.dtypes, *(info.op_def.dtypes if rule.group == MAIN_GROUP else ())):
        hint = "" if info.op_def.builtin else " Or name it in the op's dtypes."
        raise DispatchTypeError(
            f"{operand.name} is {dtype}, which is for storage and not for arithmetic.\n"
            f"Cast it first, as in pn.astype({operand.name}, pn.float32).{hint}"
        )


def _check_one_dtype(info: FrontendOpRunInfo, settings: Settings) -> None:
    """Refuse the tensors of a product if their dtypes still differ after autocast's casts."""
    rules = settings.rules
    tensors = [each for each in info.operands if not each.spec.weak]
    for other in tensors[1:]:
        first, own = tensors[0], other.spec.dtype
        if other.name == "attn_mask" and accepts(rules.mask_dtypes, own):
            continue
        # The framework's autocast also casts floats that ours leaves for promotion, as in vecdot.
        is_left_by_autocast = other.name == "attn_mask" or info.op_def.autocast != "low"
        are_floats = own.category is first.spec.dtype.category is Kind.FLOAT
        if settings.autocast and is_left_by_autocast and are_floats:
            continue
        if own is not first.spec.dtype:
            raise DispatchTypeError(
                f"{_describe(first)} and {_describe(other)}, but the {rules.name} rules need one "
                "dtype here.\nCast one of them first, with pn.astype."
            )


def _convert_format(info: FrontendOpRunInfo, operand: Operand) -> None:
    """Give an input the format that the kernel asks for. A written one is converted back after."""
    have, wanted = operand.spec, operand.input_rule.format
    if wanted == ANY_FORMAT:
        return
    try:
        spec = TensorSpec(have.shape, have.dtype, wanted, device=have.device)
    except DispatchError as error:
        raise reworded(error, before=f"{operand.name} is {have}, but ") from None
    if have.same_layout(spec):
        return
    if info.op_def.view and info.attrs.get("copy") is False:
        raise DispatchValueError(
            f"copy is False, but {operand.name} in {have.format} needs a copy."
        )
    reason = f"{info.op_name} takes {'plain tensors' if spec.layout is None else spec.format}"
    if have.format is spec.format:
        reason += f" in one group, with tiles {spec.c0} wide"
    if operand.input_rule.write:
        reason += ", and the write goes back to the buffer"
    info.casts.append(Cast("signature_cast", operand.name, have.format, spec.format, reason))
    operand.spec = spec


def _cast_group(
    info: FrontendOpRunInfo, settings: Settings, members: list[Operand], is_main: bool
) -> Number:
    """Cast the members of a group to their one dtype. MindSpore's ``DoSignatureCast``."""
    op = info.op_def
    promoted = dtype = _promote(settings, members)
    if is_main and op.promote == "to_float" and dtype.category < Kind.FLOAT:
        dtype = settings.rules.default_float

    if is_main and op.dtypes and not accepts(op.dtypes, dtype):
        raise _not_accepted(members, dtype, op.dtypes)
    casts = []
    reasons: dict[Number, str] = {}  # By a member's dtype: there may be thousands of members.
    for member in members:
        if member.input_rule.dtypes and not accepts(member.input_rule.dtypes, dtype):
            raise _not_accepted(members, dtype, member.input_rule.dtypes)
        if member.spec.dtype is dtype and not member.spec.weak:
            continue
        if member.input_rule.write:
            _check_write(info, settings, member, members, dtype)
        elif member.spec.weak:
            casts.append((member, ""))
        elif dtype is promoted:
            own = member.spec.dtype
            if own not in reasons:
                reasons[own] = _why_promoted(members, own, dtype)
            casts.append((member, reasons[own]))
        else:
            casts.append((member, f"{op.name} takes ints and bools to the default float"))
    for member, reason in casts:
        if member.spec.weak:
            member.spec = spec_of((), dtype)
        else:
            info.add_cast(member, "signature_cast", dtype, reason)
    return dtype


def _promote(settings: Settings, members: list[Operand]) -> Number:
    dtype = members[0].spec.dtype
    for member in members:
        if member.spec.dtype is not dtype or member.spec.weak:
            return settings.rules.promote([m.spec for m in members], [m.name for m in members])
    return dtype


def _deciding_members(members: list[Operand], dtype: Number) -> list[Operand]:
    """The members that make a group ``dtype``: one that has it, else all of its kind."""
    having = [each for each in members if each.spec.dtype is dtype and not each.spec.weak]
    return having[:1] or [each for each in members if each.spec.dtype.category is dtype.category]


def _why_promoted(members: list[Operand], own: Number, dtype: Number) -> str:
    others = [each for each in members if each.spec.dtype is not own or each.spec.weak]
    names = [each.name for each in (_deciding_members(others, dtype) or others)[:3]]
    return f"shares a dtype group with {listed(names, 'and')}"


def _describe(operand: Operand) -> str:
    return f"{operand.name} is {f'a {operand.spec}' if operand.spec.weak else operand.spec.dtype}"


def _not_accepted(members: list[Operand], dtype: Number, accepted: tuple[Number, ...]) -> Exception:
    culprits = _deciding_members(members, dtype) or members
    came = listed(map(_describe, culprits[:3]), "and")
    if culprits[0].spec.dtype is not dtype and not culprits[0].spec.weak:
        came += f", which gives {dtype}"
    words = listed(_WORDS.get(each.name, each.name) for each in accepted)
    return DispatchTypeError(f"{came}, but it must be {words}.\nCast it first, with pn.astype.")


def _check_write(
    info: FrontendOpRunInfo,
    settings: Settings,
    target: Operand,
    members: list[Operand],
    dtype: Number,
) -> None:
    """A written input is never cast, so its group must fit it."""
    own = target.spec.dtype
    may_round = info.op_def.narrows or settings.autocast is not None
    are_floats = own.category is dtype.category and own.category >= Kind.FLOAT
    if settings.rules.can_write(dtype, own) or (may_round and are_floats):
        return
    others = _deciding_members([each for each in members if each is not target], dtype)
    because = f": {_describe(others[0])}" if others else ""
    advice = f"Cast the other side first, as in pn.astype(value, pn.{own}), or make a new tensor."
    if not others:
        advice = f"Make a new tensor, or cast {target.name} first."
    raise DispatchTypeError(
        f"cannot write {dtype} into {target.name}, which is {own}{because}.\n{advice}"
    )
