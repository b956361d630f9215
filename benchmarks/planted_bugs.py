"""How often `pn.compare` locates a planted bug, beside a threshold on equally named modules.

Run as `python benchmarks/planted_bugs.py`, with the `bench` extra installed.
"""

import argparse
from collections import Counter

import torch
from planted.pairs import BUGS, is_in
from timing import table

import pynative as pn

THRESHOLDS = {torch.float32: 1e-5, torch.bfloat16: 5e-2}


def outputs_by_name(function, model, x):
    """The first tensor that each module gives in its first call, in the order of the run."""
    outputs = {}

    def note(name, output):
        output = output[0] if isinstance(output, tuple) else output
        if isinstance(output, torch.Tensor):
            outputs.setdefault(name, output.detach().double())

    named = model.named_modules()
    hooks = [m.register_forward_hook(lambda _, a, y, name=name: note(name, y)) for name, m in named]
    function(x)
    for hook in hooks:
        hook.remove()
    return outputs


def first_over_threshold(sides, dtype):
    """The usual method: the first module of the same name and shape whose outputs are far apart."""
    if sides.modules[0] is None:
        return None
    pairs = zip(sides[:2], sides.modules, strict=True)
    expected, found = (outputs_by_name(function, model, sides.x) for function, model in pairs)
    for name, output in found.items():
        is_comparable = name in expected and expected[name].shape == output.shape
        if is_comparable and (output - expected[name]).norm() > THRESHOLDS[dtype] * output.norm():
            return name
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--verbose", action="store_true", help="print each miss and false alarm")
    options, rows, totals = parser.parse_args(), [], {dtype: Counter() for dtype in THRESHOLDS}
    for family, bugs in BUGS.items():
        row = [family.__name__.replace("_", " ")]
        for dtype, total in totals.items():
            counts = Counter(bugs=len(bugs), pairs=1)
            for bug, module in {None: None, **bugs}.items():
                sides = family(dtype, bug)
                result, named = pn.compare(*sides[:3]), first_over_threshold(sides, dtype)
                if bug is None:
                    is_right = result.ok
                    counts.update(alarms=not is_right, plain_alarms=named is not None)
                else:
                    is_right = result.verdict == "different" and is_in(result.culprit.scope, module)
                    counts.update(located=is_right, plain=is_in(named, module))
                if options.verbose and not is_right:
                    print(f"{row[0]}, {dtype}, {bug or 'no bug'}:\n{result}\n")
            row += [f"{counts['located']:d} of {len(bugs)}", f"{counts['plain']:d}"]
            total.update(counts)
        rows.append(row)
    print(table(["Located", "float32", "threshold", "bfloat16", "threshold"], rows))
    for dtype, total in totals.items():
        print(
            f"In {dtype}, pn.compare locates {total['located']} of {total['bugs']} bugs, with "
            f"{total['alarms']:d} false alarms in {total['pairs']} correct pairs. The threshold "
            f"locates {total['plain']}, with {total['plain_alarms']:d} false alarms."
        )


if __name__ == "__main__":
    main()
