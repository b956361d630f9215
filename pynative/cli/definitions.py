"""``pynative ops``: list the registered ops, or show one definition."""

import contextlib
import sys

from ops.args import ANY_FORMAT, Input
from ops.dtype import Number
from ops.errors import listed
from ops.formats import Format
from ops.op_def import AnyOp
from ops.registry import list_ops, registered_ops
from pynative.cli.importing import read_and_import
from pynative.cli.names import op_named
from pynative.cli.usage import Parser
from pynative.debug.tables import table


def run(parser: Parser, words: list[str]) -> int:
    """Print a row for every op, or one op's full definition."""
    parser.add_argument("name", metavar="NAME", nargs="?", help="an op's name or alias")
    name = read_and_import(parser, words).name
    if name is not None:
        print(_definition(op_named(name)))
        return 0
    try:
        with contextlib.redirect_stdout(sys.stderr):
            list_ops()  # This loads the plug-ins.
    finally:  # A broken plug-in hides none of the other ops.
        print(_listing())
    return 0


def _listing() -> str:
    rows = [(op.name, op.promote, op.autocast, ", ".join(op.aliases)) for op in registered_ops()]
    return table(("op", "promote", "autocast", "aliases"), rows)


def _definition(op: AnyOp) -> str:
    traits = [
        name
        for name in ("elementwise", "whole_axes", "view", "widen", "narrows", "random")
        if getattr(op, name)
    ]
    rows = [
        *((arg.name, _input(arg.input)) for arg in op.args if arg.input),
        *((arg.name, arg.check.expected) for arg in op.attributes),
        ("returns", str(op.out_type)),
        ("aliases", ", ".join(op.aliases)),
        ("dtypes", _accepted(op.dtypes) or "any"),
        ("promote", op.promote),
        ("autocast", str(op.autocast)),
        ("traits", ", ".join(traits)),
    ]
    width = max(len(name) for name, _ in rows)
    fields = "\n".join(f"  {name:{width}}  {text}" for name, text in rows if text)
    return "\n\n".join(filter(None, (f"{op.name}{op.signature}", op.doc, fields)))


def _input(mark: Input) -> str:
    facts = (
        f"input in dtype group {mark.group}" if mark.group else "input",
        _accepted(mark.dtypes),
        mark.write and "written",
        mark.contiguous and "contiguous",
        mark.autocast and f"autocast {mark.autocast}",
        mark.format != Format.DEFAULT
        and ("in any format" if mark.format == ANY_FORMAT else f"in {mark.format}"),
    )
    return "; ".join(fact for fact in facts if fact)


def _accepted(dtypes: tuple[Number, ...]) -> str:
    names = [each.name if each.nbits else f"any {each.name}" for each in dtypes]
    return listed(names) if names else ""
