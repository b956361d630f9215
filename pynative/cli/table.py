"""``pynative table``: promotion tables, and the cells in which two differ."""

import itertools

from ops.dtype import DTYPES, Kind, Number
from ops.errors import DispatchError
from ops.promotion import RULE_SETS, RuleSet
from ops.spec import TensorSpec, spec_of, weak_spec
from pynative.cli.names import rules_named
from pynative.cli.usage import Parser
from pynative.debug.tables import table

_TENSORS = [spec_of(None, dtype) for dtype in DTYPES]
_NUMBERS = [weak_spec(kind) for kind in Kind]


def run(parser: Parser, words: list[str]) -> int:
    """Print one table, or the differences between two tables."""
    parser.add_argument(
        "rules", metavar="RULES", nargs="?", default="default", help=", ".join(RULE_SETS)
    )
    parser.add_argument(
        "--diff", metavar="OTHER", help="list the pairs that OTHER treats differently"
    )
    options = parser.read(words)
    rules = rules_named(options.rules)
    print(_grid(rules) if options.diff is None else _differences(rules, rules_named(options.diff)))
    return 0


def _promoted(rules: RuleSet, *pair: TensorSpec) -> Number | None:
    try:
        return rules.promote(pair)
    except DispatchError:
        return None


def _grid(rules: RuleSet) -> str:
    header = [rules.name, *(each.dump_text.lower() for each in DTYPES), "True", "1", "1.0", "1j"]
    rows = []
    for a in _TENSORS:
        results = [_promoted(rules, a, b) for b in (*_TENSORS, *_NUMBERS)]
        rows.append([a.dtype, *(each.dump_text.lower() if each else "-" for each in results)])
    notes = ["The last four columns are Python numbers. A dash is an error."]
    if rules.zero_dim_yields:
        notes.append("A 0-d tensor gives way to an n-d tensor of its own kind or a higher one.")
    return "\n".join([table(header, rows), "", *notes])


def _differences(first: RuleSet, second: RuleSet) -> str:
    def outcomes(a: TensorSpec, b: TensorSpec) -> list[Number | None]:
        return [_promoted(rules, a, b) for rules in (first, second)]

    pairs = [
        *itertools.combinations_with_replacement(_TENSORS, 2),
        *itertools.product(_TENSORS, _NUMBERS),
        *itertools.combinations_with_replacement(_NUMBERS, 2),
    ]
    for a, b in itertools.product(_TENSORS, repeat=2):
        zero_dim = b.with_shape(())
        if outcomes(a, zero_dim) != outcomes(a, b):  # Otherwise the n-d pair covers it.
            pairs.append((a, zero_dim))
    rows = [
        (_label(a), _label(b), *(each or "refused" for each in results))
        for a, b in pairs
        if len(set(results := outcomes(a, b))) > 1
    ]
    if not rows:
        return f"{first.name} and {second.name} promote every pair alike."
    return table(("a", "b", first.name, second.name), rows)


def _label(spec: TensorSpec) -> str:
    return str(spec) if spec.weak else f"{'0-d ' if spec.shape == () else ''}{spec.dtype}"
