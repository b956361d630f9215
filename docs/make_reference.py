"""Write docs/ops.md and the hints of docs/porting.md: `python docs/make_reference.py`."""

import inspect
from pathlib import Path

import ops
from ops import library, migration_hints
from pynative.backend.dask import LOWERING_RULES

DOCS = Path(__file__).parent
MARK = "<!-- From here on, generated from ops/migration_hints.py by docs/make_reference.py. -->"

# One task of these ops holds a whole lookup table, or the axes that index arrays select from.
GATHER_SOMETIMES = (
    "getitem",
    "setitem",
    "add_at",
    "take",
    "embedding",
    "one_hot",
    "searchsorted",
    "isin",
)

HEAD = """# Op reference

`python docs/make_reference.py` generates this page from the registry. Each op is available as
`pn.<name>`, with these exceptions. `getitem`, `setitem` and `assign_*` implement Python's
operators. `add_at`, `label_residuals`, `*_backward` and `*_windows` exist for gradient rules to
call. `pn.batch_norm` calls `update_running_stats`
[in training](tensors.md#training-with-batch_norm).

The Rules column lists the following for each op:

- The dtypes that the op's main [dtype group](dtypes.md#promotion) may have after promotion, unless
  the op accepts every dtype.
- "ints to float", if the op casts ints and bools to the default float dtype.
- The op's [autocast rule](mixed-precision.md#rules-and-levels).
- "view", if the result may share memory with the first input.
- "gathers", if the op may need a whole array in one task on
  [Dask](devices.md#what-each-task-holds-in-memory).
- "grad", if the op has a [gradient rule](gradients.md#rules).
- The aliases that `pn.run_op` accepts for the op.
"""


def gathers(op):
    if op.name.endswith("_format"):  # Formats raise an error on Dask.
        return False
    return op.name in GATHER_SOMETIMES or not (
        op.elementwise or op.whole_axes or op.name in LOWERING_RULES
    )


def row(op):
    parameters = [each.replace(annotation=each.empty) for each in op.signature.parameters.values()]
    facts = [
        ", ".join(each.name for each in op.dtypes),
        "ints to float" if op.promote == "to_float" else "",
        op.autocast,
        "view" if op.view else "",
        "gathers" if gathers(op) else "",
        "grad" if any(op.grad_rules.values()) else "",
        ", ".join(f"`{each}`" for each in op.aliases),
    ]
    doc = " ".join(op.doc.split())
    for mark in "\\*|_<":
        doc = doc.replace(mark, f"\\{mark}")
    return (
        f"| `{op.name}{inspect.Signature(parameters)}` | {doc} | {'; '.join(filter(None, facts))} |"
    )


def reference():
    sections = [HEAD]
    for name, family in inspect.getmembers(library, inspect.ismodule):
        if name.startswith("_"):
            continue
        source = inspect.getsource(family)
        defined = [
            op
            for variable, op in sorted(vars(family).items())
            if isinstance(op, ops.OpDef)
            and (f"def {variable}(" in source or f"\n{variable} = " in source)
        ]
        summary = family.__doc__.splitlines()[0].replace("``", "`")
        rows = ["| Op | Result | Rules |", "|---|---|---|", *map(row, defined), ""]
        sections += [f"## {name.replace('_', ' ').capitalize()}\n", f"{summary}\n", "\n".join(rows)]
    return "\n".join(sections)


def spellings():
    sections = []
    for title, group in {
        **migration_hints.ATTRIBUTES,
        "Keywords": migration_hints.KEYWORDS,
    }.items():
        rows = [f"| `{x.theirs}` | {x.ours and f'`{x.ours}`'} | {x.note} |" for x in group]
        sections += [
            f"### {title}\n",
            "| Other framework | pynative | Note |",
            "|---|---|---|",
            *rows,
            "",
        ]
    return "\n".join(sections)


def porting():
    """The page's existing text down to MARK, followed by the generated tables."""
    prose, mark, _ = (DOCS / "porting.md").read_text(encoding="utf-8").partition(MARK)
    return f"{prose}{mark}\n\n{spellings()}"


if __name__ == "__main__":
    for name, text in {"ops.md": reference(), "porting.md": porting()}.items():
        (DOCS / name).write_text(text, encoding="utf-8")
