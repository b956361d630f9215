"""The audit's verdicts on the first 2,000 random programs, as data/verdicts.txt stores them.

`python tests/support/pinned_verdicts.py` prints each verdict that has changed, and fails if there
is one. After a change that is meant to alter verdicts, `--write` stores the new ones.

A line holds the seed, the autocast dtype, the verdict, and the counts of findings, harmful findings
and gaps. If there is a culprit, its kind, op, scope and argument follow, with "-" for none.
"""

import sys
from pathlib import Path

from random_programs import LOWS, Program, verdict_of

import pynative as pn

FILE = Path(__file__).parents[1] / "data" / "verdicts.txt"
COUNT = 2000


def audit_line(seed):
    program = Program(seed)
    with pn.autocast(program.low, level=program.level):
        report = pn.audit(program, *program.inputs())
    harmful = sum(finding.harmful for finding in report.findings)
    fields = [seed, program.low, verdict_of(report), len(report.findings), harmful]
    fields.append(len(report.gaps))
    if culprit := report.culprit:
        fields += [culprit.kind.name, culprit.op_name, culprit.scope or "-", culprit.arg or "-"]
    return " ".join(map(str, fields))


def changed_verdicts(seeds):
    """The pinned line and today's line, for each seed at which the two differ.

    Without ml_dtypes, the programs that were pinned in bfloat16 are left out.
    """
    pinned = FILE.read_text().splitlines()
    runnable = [seed for seed in seeds if pinned[seed].split()[1] in LOWS]
    pairs = [(pinned[seed], audit_line(seed)) for seed in runnable]
    return [(before, now) for before, now in pairs if before != now]


if __name__ == "__main__":
    assert "bfloat16" in LOWS, "Install the bf16 extra, which a third of the programs need."
    if sys.argv[1:] == ["--write"]:
        FILE.write_text("".join(f"{audit_line(seed)}\n" for seed in range(COUNT)))
    else:
        changes = changed_verdicts(range(COUNT))
        for before, now in changes:
            print(f"pinned: {before}\nnow:    {now}")
        print(f"{len(changes):,} of {COUNT:,} verdicts have changed.")
        sys.exit(1 if changes else 0)
