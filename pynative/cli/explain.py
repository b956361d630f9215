"""``pynative explain``: the run-info of a call that is described by specs."""

import contextlib
import json
import math
from functools import partial
from typing import Any

from ops.args import Arg
from ops.dtype import float32
from ops.errors import DispatchError
from ops.hints import keyword_hint
from ops.op_def import AnyOp
from ops.spec import TensorSpec
from pynative.cli.importing import read_and_import
from pynative.cli.names import DTYPE_NAMES, dtype_named, op_named, rules_named
from pynative.cli.recipes import add_recipe_option, recipe_from, recipe_scope
from pynative.cli.syntax import Word, parse_call
from pynative.cli.usage import Parser, UsageError
from pynative.dispatch import explain
from pynative.run_info import FrontendOpRunInfo
from pynative.scopes import autocast, promotion
from pynative.tree import tree_map

JSON_VERSION = 1
_CONSTANTS = {"true": True, "false": False, "none": None, "inf": math.inf, "nan": math.nan}


def run(parser: Parser, words: list[str]) -> int:
    """Print the call's run-info, as text or as JSON."""
    parser.add_argument("op", metavar="OP", help="an op's name or alias")
    parser.add_argument(
        "args", metavar="ARG", nargs="*", default=[], help="int8[2,?], a literal or name=value"
    )
    parser.add_argument("--autocast", metavar="DTYPE", help="explain the call inside autocast")
    add_recipe_option(parser)
    parser.add_argument("--rules", default="default", help="the rule set that promotes dtypes")
    parser.add_argument("--ge", action="store_true", help="use Graph Engine's names in the text")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options = read_and_import(parser, words)
    if options.ge and options.json:
        raise UsageError("--ge is for the text. Drop it or --json.")

    op, rules = op_named(options.op), rules_named(options.rules)
    recipe = recipe_from(options.recipe)
    low = dtype_named(options.autocast) if options.autocast else float32 if recipe else None
    args, kwargs = _arguments(op, " ".join(options.args))
    with promotion(rules.name), recipe_scope(parser, autocast(low, recipe=recipe)):
        # An alias may take its arguments as MindSpore does.
        info = explain(options.op if options.op in op.aliases else op, *args, **kwargs)
    if options.json:
        print(
            json.dumps(
                _document(info, low.name if low else None) | ({"recipe": recipe} if recipe else {}),
                indent=2,
            )
        )
    else:  # The call has no source line, so leave its location out.
        print(info.render(ge=options.ge).replace(f" at {info.location}", "", 1))
    return 0


def _arguments(op: AnyOp, text: str) -> tuple[list[Any], dict[str, Any]]:
    args, named = parse_call(text)
    kwargs = {name if name in op.by_name else name.lower(): each for name, each in named.items()}
    if len(kwargs) < len(named):
        raise UsageError("a name is given twice, in two letter cases. Drop one.")
    for name in kwargs:
        if name not in op.by_name:
            hint = keyword_hint(op, name) or f" See 'pynative ops {op.name}'."
            raise UsageError(f"{op.name} has no parameter {name}.{hint}")
    rest = next((arg for arg in op.args if arg.variadic), None)
    parameters = [op.args[i] if i < op.positional else rest for i in range(len(args))]
    return (
        [tree_map(partial(_resolved, arg), x) for arg, x in zip(parameters, args, strict=True)],
        {name: tree_map(partial(_resolved, op.by_name[name]), x) for name, x in kwargs.items()},
    )


def _resolved(arg: Arg | None, value: Any) -> Any:
    """Resolve a bare word to the type that its parameter takes."""
    if not isinstance(value, Word):
        return value
    word = value.text.lower()
    if arg and arg.input:
        return _CONSTANTS[word] if word in _CONSTANTS else TensorSpec(None, dtype_named(word))
    readings: list[Any] = [table[word] for table in (_CONSTANTS, DTYPE_NAMES) if word in table]
    readings += [value.text, word]
    for reading in readings:
        with contextlib.suppress(DispatchError):
            return arg.check(arg.name, reading) if arg else reading
    return readings[0]  # The pipeline will report the bad value.


def _document(info: FrontendOpRunInfo, low: str | None) -> dict[str, Any]:
    outputs = info.out_specs
    return {
        "version": JSON_VERSION,
        "op": info.op_name,
        "rules": info.rules,
        "autocast": low,
        "inputs": [
            {"name": each.name, "given": _spec(each.given), "spec": _spec(each.spec)}
            for each in info.operands
        ],
        "attrs": {name: tree_map(_plain, value) for name, value in info.attrs.items()},
        "casts": [
            {name: str(value) for name, value in cast._asdict().items()} for cast in info.casts
        ],
        "out_type": info.out_type and str(info.out_type),
        "outputs": None if outputs is None else list(map(_spec, outputs)),
    }


def _spec(spec: TensorSpec) -> dict[str, Any]:
    fields = ("dtype", "shape", "weak", "format", "device_shape", "c0", "groups", "device")
    return {name: tree_map(_plain, getattr(spec, name)) for name in fields}


def _plain(value: Any) -> Any:
    """Convert values that JSON cannot hold to text: dtypes, complex numbers, inf and NaN."""
    is_finite = isinstance(value, float) and math.isfinite(value)
    return value if is_finite or isinstance(value, int | None) else str(value)
