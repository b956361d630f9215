"""Write docs/ops.md and the spellings of docs/porting.md: `python docs/make_reference.py`."""

import inspect
from pathlib import Path

import ops
from ops import habits, library
from pynative.backend.dask import TECHNIQUES

DOCS = Path(__file__).parent
MARK = "<!-- From here on, generated from ops/habits.py by docs/make_reference.py. -->"

# These hold whole a table, or what arrays of indices reach.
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

Generated from the registry by `python docs/make_reference.py`. Each op is `pn.<name>`, but for
`getitem`, `setitem` and `assign_*`, which stand behind operators, and `add_at`, `label_residuals`
and `*_windows`, which gradient rules call. An op is listed with

- the dtypes that its main group may have after promotion, if not all, and "ints to float" if it
  takes ints and bools to the default float;
- its [autocast rule](mixed-precision.md#rules-and-levels);
- "view" if its result may share the memory of its first input;
- "gathers" if on [Dask](devices.md#what-is-held-whole) it may need a whole array in one task;
- "grad" if it has a [gradient rule](gradients.md#rules);
- the other names that `pn.run_op` knows it by.
"""


def gathers(op):
    if op.name.endswith("_format"):  # They are refused.
        return False
    return op.name in GATHER_SOMETIMES or not (
        op.elementwise or op.whole_axes or op.name in TECHNIQUES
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
    for name in library.__all__:
        family = getattr(library, name)
        source = inspect.getsource(family)
        defined = [
            op
            for variable, op in sorted(vars(family).items())
            if isinstance(op, ops.OpDef)
            and (f"def {variable}(" in source or f"\n{variable} = " in source)
        ]
        summary = family.__doc__.splitlines()[0].replace("``", "`")
        rows = ["| Op | Gives | Rules |", "|---|---|---|", *map(row, defined), ""]
        sections += [f"## {name.replace('_', ' ').capitalize()}\n", f"{summary}\n", "\n".join(rows)]
    return "\n".join(sections)


def spellings():
    sections = []
    for title, group in {**habits.ATTRIBUTES, "Keywords": habits.KEYWORDS}.items():
        rows = [f"| `{x.theirs}` | {x.ours and f'`{x.ours}`'} | {x.note} |" for x in group]
        sections += [f"### {title}\n", "| Habit | Here | Note |", "|---|---|---|", *rows, ""]
    return "\n".join(sections)


def porting():
    """The page as it is down to its mark, and the tables below that."""
    prose, mark, _ = (DOCS / "porting.md").read_text(encoding="utf-8").partition(MARK)
    return f"{prose}{mark}\n\n{spellings()}"


if __name__ == "__main__":
    for name, text in {"ops.md": reference(), "porting.md": porting()}.items():
        (DOCS / name).write_text(text, encoding="utf-8")
