"""Writes the source of an op's entry: the function that callers call, and that replays plans.

An entry is ``backend.run`` unrolled for one signature, as attrs unrolls ``__init__``. It holds no
rule: it looks a plan up, and where there is none it calls the pipeline. Once an op has been
called, ``inspect.getsource(function.__code__)`` shows its entry.

The only text of the user's in it is the names of parameters, which ``Arg`` has checked.
"""

import inspect
from typing import Any

from ops.args import REQUIRED, Arg
from ops.op_def import AnyOp
from pynative.plan.calling import takes_all_by_position

_Kind = inspect._ParameterKind

# A `$` starts one of our own names. It becomes a prefix that no parameter starts with.
_TEMPLATE = """\
def entry({parameters}):
    $mode = $current_mode()
    try:
        {reads}
    except $Exception:  # The pipeline reads what has no key, or says what is wrong with it.
        return $first_call(None, ({given}){surplus})
    {refuse_surplus}
    try:
        $plan = $plans[$mode.key]{lookups}
    except $KeyError:
        $plan = None
    if $plan is None:
        $key = ($mode.key, {keys})
        $plan = $mode.key and $replan($key, ({values}), ({planned}))
        if $plan is None:
            return $first_call($key, ({given}))
    try:
        {unpack}
        {call}
        if {needs_finish}:
            return $plan.finish($result, ({values}))
    except $Exception as $error:
        $fail($error, $mode, ({given}))
    {cleanup}
    $tensor = $new_object($Tensor)
    $tensor._data = $result
    $tensor._spec = $plan.spec
    $tensor._master = None
    return $tensor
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
        unpack.append(f"{_commas(f'$in_{name}' for name in op.planned)} = $plan.attributes")
    for arg in op.args:
        name = arg.name
        if arg.input:
            constants[f"default_{name}"] = arg.default
            reads += _read_input(arg)
            keys.append(f"$key_{name}")
            data = (
                f"$data_{name}" if arg.many or arg.input.reads == "index" else f"$in_{name}._data"
            )
            value = f"{data} if $load_{name} is None else $load_{name}($in_{name})"
        elif name in op.planned:
            # A bool equals an int, so at most one of the two may stand for itself in a key.
            constants[f"plain_{name}"] = {bool if bool in arg.check.exact else int, str, type(None)}
            reads += _read_attribute(name)
            keys.append(f"$key_{name}")
            value = f"$in_{name}"
        else:
            constants |= {f"exact_{name}": arg.check.exact, f"check_{name}": arg.check}
            value = f"{name} if $type({name}) in $exact_{name} else $check_{name}({name!r}, {name})"
            if arg.default is REQUIRED:
                reads += [f"if {name} is $ABSENT:", "    raise $Exception"]
            else:
                default = constants[f"default_{name}"] = arg.check(name, arg.default)
                fresh = f"$default_{name}"
                if default is not arg.default:  # Checking made a copy, which a kernel may change.
                    fresh = f"$check_{name}({name!r}, {fresh})"
                value = f"{fresh} if {name} is $ABSENT else {value}"
        keyword = "" if takes_all_by_position(op) else f"{name}="
        star = {_Kind.VAR_POSITIONAL: "*", _Kind.KEYWORD_ONLY: keyword}.get(arg.kind, "")
        arguments.append(f"{star}({value})")

    given = _commas(arg.name for arg in op.args)
    values = _commas(f"$in_{arg.name}" for arg in op.inputs)
    needs_finish = "$plan.spec is None"
    if op.view:  # Its result may be the first input itself, or a view of a Parameter.
        first = f"$in_{op.inputs[0].name}"
        needs_finish += f" or $result is {first}._data or {first}._master is not None"
    call = _call(op, given, ", ".join(arguments))
    extra = "()" if any(arg.variadic for arg in op.args) else "$extra"
    surplus = "" if strict_signature else f", {extra}, $unknown"
    refusal = f"if {extra} or $unknown:\n        return $first_call(None, ({given}){surplus})"
    may_be_kept = " or ".join(
        "True" if arg.many or arg.optional else f"$in_{arg.name}._master is not None"
        for arg in op.inputs
        if arg.input and arg.input.write
    )
    source = _TEMPLATE.format(
        parameters=", ".join(_parameters(op, strict_signature)),
        reads="\n        ".join(reads) or "pass",
        keys=_commas(keys),
        lookups="".join(f"[{key}]" for key in keys),
        given=given,
        surplus=surplus,
        refuse_surplus=refusal if surplus else "",
        values=values,
        planned=_commas(op.planned),
        unpack="\n        ".join(unpack),
        call="\n        ".join(call),
        needs_finish=needs_finish,
        cleanup=f"finally:\n        if {may_be_kept}:\n            $after_write($op, ({values}))"
        if op.writes
        else "",
    )
    prefix = "_"
    while any(arg.name.startswith(prefix) for arg in op.args):
        prefix += "_"
    return source.replace("$", prefix), prefix, constants


def _call(op: AnyOp, given: str, arguments: str) -> list[str]:
    """Lines that run the kernel."""
    if not op.builtin:
        return [
            f"$result = $run_users_kernel(($rebuild, $mode, ({given})), $plan.kernel, {arguments})"
        ]
    if op.moves or (op.view and not op.writes):  # It computes nothing, so it cannot warn.
        return [f"$result = $plan.kernel({arguments})"]
    return [
        "try:",
        f"    $result = $run_quietly($plan.kernel, {arguments})",
        "except $RuntimeError:  # Another thread is in the shared context.",
        f"    $result = $quiet().run($plan.kernel, {arguments})",
    ]


def _commas(names: Any) -> str:
    return " ".join(f"{name}," for name in names)


def _read_input(arg: Arg) -> list[str]:
    """Lines that set an input's key, and its value as ``implicit_cast`` would leave it."""
    name = given = arg.name
    if arg.default is not REQUIRED:
        given = f"$default_{name} if {name} is $ABSENT else {name}"
    both = f"$in_{name}, $key_{name}"
    if arg.many:
        return [f"{both}, $data_{name} = $keyed_members({given})"]
    if arg.input and arg.input.reads == "index":
        return [
            f"if $type({name}) is $int:",
            f"    {both} = ({name},), $int",
            "else:",
            f"    {both} = $keyed_index({given})",
            f"$data_{name} = $in_{name}",
        ]
    return [
        f"if $type({name}) is $Tensor or $type({name}) is $Parameter:",
        f"    {both} = {name}, {name}._spec.key",
        f"elif $type({name}) in $NUMBERS:",
        f"    {both} = {name}, $type({name})",
        "else:",
        f"    {both} = $keyed_operand({given})",
    ]


def _read_attribute(name: str) -> list[str]:
    """Lines that set a planned attribute's key. The usual values are their own keys."""
    return [
        f"$key_{name} = {name}",
        f"if {name} is not $ABSENT and $type({name}) not in $plain_{name}:",
        f"    for $member in {name} if $type({name}) is $tuple else (None,):",
        "        if $type($member) is not $int:",
        f"            $key_{name} = $attribute_key({name})",
        "            break",
    ]


def _parameters(op: AnyOp, strict_signature: bool) -> list[str]:
    if strict_signature:
        return [arg.name for arg in op.args]
    by_kind: dict[_Kind, list[str]] = {kind: [] for kind in _Kind}
    for arg in op.args:
        by_kind[arg.kind].append(f"*{arg.name}" if arg.variadic else f"{arg.name}=$ABSENT")
    if by_kind[_Kind.POSITIONAL_ONLY]:
        by_kind[_Kind.POSITIONAL_ONLY].append("/")
    return [
        *by_kind[_Kind.POSITIONAL_ONLY],
        *by_kind[_Kind.POSITIONAL_OR_KEYWORD],
        *(by_kind[_Kind.VAR_POSITIONAL] or ["*$extra"]),
        *by_kind[_Kind.KEYWORD_ONLY],
        "**$unknown",
    ]
