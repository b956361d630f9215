"""Writes the source of an op's entry: the function that callers call, and that replays plans.

An entry is ``backend.run`` unrolled for one signature, as attrs unrolls ``__init__``. It holds no
rule: it looks a plan up, and where there is none it calls the pipeline. For ``sum`` it reads:

    def entry(x=_ABSENT, /, *_extra, axis=_ABSENT, dtype=_ABSENT, keepdims=_ABSENT, **_unknown):
        _given = (x, axis, dtype, keepdims)
        ...
        _plan = _plans.get(_key)
        if _plan is None or _extra or _unknown:
            return _miss(_key, _given, _extra, _unknown)
        ...
        return _plan.finish(_result, _values)

The only text of the user's in it is the names of parameters, which ``Arg`` has checked.
"""

import inspect
from typing import Any

from ops.args import REQUIRED, Arg
from ops.op_def import AnyOp

_Kind = inspect._ParameterKind

# A `$` starts one of our own names. It becomes a prefix that no parameter starts with.
_TEMPLATE = """\
def entry({parameters}):
    $given = ({names})
    $mode = $current_mode()
    try:
        {read_inputs}
        $key = ($mode.key, {keys})
    except $Exception:  # The pipeline reads what has no key, or says what is wrong with it.
        $key = None
    $plan = $plans.get($key)
    if $plan is None{or_surplus}:
        return $miss($key, $given{surplus})
    $values = ({inputs})
    try:
        {unpack}
        $result = {call}
        return $plan.finish($result, $values)
    except $Exception as $error:
        $fail($error, $mode, $given)
        raise
    {cleanup}
"""


def entry_source(op: AnyOp, *, strict_signature: bool) -> tuple[str, str, dict[str, Any]]:
    """The source, the prefix of its own names, and the constants that it names.

    Unless ``strict_signature``, it takes any arguments, so that the pipeline can refuse them.
    """
    constants: dict[str, Any] = {}
    reads, keys, unpack, arguments = [], [], [], []
    if op.inputs:
        unpack.append(f"{_commas(f'$load_{arg.name}' for arg in op.inputs)} = $plan.loaders")
    if op.planned:
        unpack.append(f"{_commas(op.planned)} = $plan.attributes")
    for arg in op.args:
        name = value = arg.name
        if arg.input:
            constants[f"default_{name}"] = arg.default
            reads += _read_input(arg)
            keys.append(f"$key_{name}")
            value = f"{name}._data if $load_{name} is None else $load_{name}({name})"
        elif name in op.planned:
            # A bool equals an int, so at most one of the two may stand for itself in a key.
            plain = {bool if bool in arg.check.exact else int, str, type(None)}
            constants[f"plain_{name}"] = plain
            keys.append(
                f"{name} if {name} is $ABSENT or $type({name}) in $plain_{name} "
                f"else $attribute_key({name})"
            )
        else:
            constants |= {f"exact_{name}": arg.check.exact, f"check_{name}": arg.check}
            value = f"{name} if $type({name}) in $exact_{name} else $check_{name}({name!r}, {name})"
            if arg.default is REQUIRED:
                keys.append(f"{name} is $ABSENT")
            else:
                constants[f"default_{name}"] = arg.check(name, arg.default)
                value = f"$default_{name} if {name} is $ABSENT else {value}"
        star = {_Kind.VAR_POSITIONAL: "*", _Kind.KEYWORD_ONLY: f"{name}="}.get(arg.kind, "")
        arguments.append(f"\n            {star}({value}),")

    if not op.builtin:
        runner = "$run_users_kernel(($rebuild, $mode, $given), $plan.kernel,"
    elif op.view and not op.writes:
        runner = "$plan.kernel("  # A view computes nothing, so it has no warnings to silence.
    else:
        runner = "$quiet().run($plan.kernel,"
    extra = "()" if any(arg.variadic for arg in op.args) else "$extra"
    source = _TEMPLATE.format(
        parameters=", ".join(_parameters(op, strict_signature)),
        names=_commas(arg.name for arg in op.args),
        read_inputs="\n        ".join(reads),
        keys=", ".join(keys),
        or_surplus="" if strict_signature else f" or {extra} or $unknown",
        surplus="" if strict_signature else f", {extra}, $unknown",
        inputs=_commas(arg.name for arg in op.inputs),
        unpack="\n        ".join(unpack),
        call=f"{runner}{''.join(arguments)}\n        )",
        cleanup="finally:\n        $after_write($op, $values)" if op.writes else "",
    )
    prefix = "_"
    while any(arg.name.startswith(prefix) for arg in op.args):
        prefix += "_"
    return source.replace("$", prefix), prefix, constants


def _commas(names: Any) -> str:
    return " ".join(f"{name}," for name in names)


def _read_input(arg: Arg) -> list[str]:
    """Lines that set ``$key_<name>``, and leave the input as ``implicit_cast`` would."""
    name, both = arg.name, f"{arg.name}, $key_{arg.name}"
    lines = [f"if {name} is $ABSENT:", f"    {name} = $default_{name}"] * (
        arg.default is not REQUIRED
    )
    if arg.input and arg.input.reads == "index":
        return [*lines, f"{both} = $keyed_index({name})"]
    if arg.many:
        return [*lines, f"{both} = $keyed_members({name})"]
    return [
        *lines,
        f"if $isinstance({name}, $Tensor):",
        f"    $key_{name} = {name}._spec.key",
        "else:",
        f"    {both} = $keyed_operand({name})",
    ]


def _parameters(op: AnyOp, strict_signature: bool) -> list[str]:
    if strict_signature:
        return [arg.name for arg in op.args]
    by_kind: dict[_Kind, list[str]] = {kind: [] for kind in _Kind}
    for arg in op.args:
        by_kind[arg.kind].append(f"*{arg.name}" if arg.variadic else f"{arg.name}=$ABSENT")
    return [
        *by_kind[_Kind.POSITIONAL_ONLY],
        *["/"] * bool(by_kind[_Kind.POSITIONAL_ONLY]),
        *by_kind[_Kind.POSITIONAL_OR_KEYWORD],
        *(by_kind[_Kind.VAR_POSITIONAL] or ["*$extra"]),
        *by_kind[_Kind.KEYWORD_ONLY],
        "**$unknown",
    ]
