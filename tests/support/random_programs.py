"""Random small programs, to hold the audit's verdict and the tuner's policy to real runs.

`python tests/support/random_programs.py 10000` prints the counts for that many, and any failure.
"""

import contextlib
import copy
import io
import random
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from typing import Annotated, Any

import numpy as np

import pynative as pn
from ops import Array, In, Input, broadcast

TOLERANCES = {"float16": 0.01, "bfloat16": 0.05}
LOWS = ["float16", "float16", "bfloat16" if find_spec("ml_dtypes") else "float16"]
CONSTANTS = [0.5, 2.0, 3.0, 40.0, 300.0, 1e-3, 1e-5]


@pn.op(infer=broadcast)
def numpy_norm(x: In) -> Array:
    with np.errstate(all="ignore"):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + x.dtype.type(1e-3))


@pn.op
def blend_into(x: Annotated[Any, Input(write=True, group=None)], y: In) -> None:
    with np.errstate(all="ignore"):
        x[...] = 0.5 * x + y


@pn.op
def gram(x: In) -> Array:
    return (pn.asarray(x) @ pn.asarray(x).T).numpy().astype(x.dtype)


def written(write):
    def step(a, b, c, reads):
        write(a, b, c)
        return a

    return step


def masked_sum(a, b, c, reads):
    chosen = a[b < c]
    reads.append(len(chosen))
    return a + pn.sum(chosen)


def branch(a, b, c, reads):
    reads.append(bool(pn.max(a) > c))
    return b * 2 if reads[-1] else -b


def read(a, b, c, reads):
    reads.append(float(a[1, 2]))
    return a


# Each takes two 4 by 4 tensors, a constant and the list of what the program has read.
STEPS = [
    *[lambda a, b, c, reads: a @ b] * 3,
    lambda a, b, c, reads: a * b,
    lambda a, b, c, reads: a + b,
    lambda a, b, c, reads: a - b,
    lambda a, b, c, reads: a * c,
    lambda a, b, c, reads: a - c,
    lambda a, b, c, reads: a / (pn.abs(b) + c),
    lambda a, b, c, reads: pn.tanh(a),
    lambda a, b, c, reads: pn.cos(a),
    lambda a, b, c, reads: pn.softmax(a),
    lambda a, b, c, reads: pn.log(pn.abs(a) + 1e-12),
    lambda a, b, c, reads: pn.clip(a, -c, c),
    lambda a, b, c, reads: a * pn.rsqrt(pn.mean(a * a, axis=-1, keepdims=True) + 1e-3),
    lambda a, b, c, reads: pn.Tensor(a, b.dtype),
    lambda a, b, c, reads: pn.concat([a[:2], b[2:]]),
    lambda a, b, c, reads: copy.deepcopy(a),
    lambda a, b, c, reads: a.T,
    lambda a, b, c, reads: a[::-1],
    lambda a, b, c, reads: a[1] + b,
    lambda a, b, c, reads: pn.where(a > c, a, b),
    lambda a, b, c, reads: pn.softmax(pn.where(pn.eye(4) > 0, -1e9, a)),
    lambda a, b, c, reads: a[pn.argmax(b, axis=1)],
    lambda a, b, c, reads: numpy_norm(a),
    lambda a, b, c, reads: gram(a),
    written(lambda a, b, c: a.__iadd__(b)),
    written(lambda a, b, c: a[1:3].__imul__(c)),
    written(lambda a, b, c: a.T[0].__isub__(c)),
    written(lambda a, b, c: a.__setitem__(2, b[:, 1])),
    written(lambda a, b, c: a.__setitem__(b > c, 1.0)),
    written(lambda a, b, c: blend_into(a, b.copy())),
    masked_sum,
    branch,
    read,
]


class Program:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.low, self.level = rng.choice(LOWS), rng.choice(["auto", "all"])
        scales = [[[rng.choice([1, 1, 30, 300, 300, 1e-3])]] for _ in range(3)]
        self.data = (np.random.default_rng(seed).normal(size=(3, 4, 4)) * scales).astype("f4")
        self.steps = []
        for i in range(rng.randint(2, 12)):
            recent = 2 + i if rng.random() < 0.7 else rng.randrange(3 + i)
            scope = rng.choice([None, f"layers.{i}.a", f"layers.{i}.b"])
            operands = (recent, rng.randrange(3 + i), rng.choice(CONSTANTS))
            self.steps.append((rng.choice(STEPS), operands, scope))

    def inputs(self):
        return [pn.Tensor(self.data[0]), pn.Tensor(self.data[1]), pn.Parameter(self.data[2])]

    def __call__(self, *inputs):
        tensors, reads = list(inputs), []
        for step, (a, b, c), scope in self.steps:
            with pn.scope(scope) if scope else contextlib.nullcontext():
                tensors.append(step(tensors[a], tensors[b], c, reads))
        return tensors[-1], reads

    def run(self, scope):
        """What it returns and reads, and apart from those, how it leaves and changes its inputs."""
        inputs = self.inputs()
        with scope:
            last, reads = self(*inputs)
        returned = [last.numpy().astype("f8"), *(np.array(float(each)) for each in reads)]
        left = np.array([each.numpy() for each in inputs], "f8")
        return returned, [*left, *(left - self.data)], [not isinstance(x, float) for x in reads]


def l2_error(x, true):
    finite = np.isfinite(x) & np.isfinite(true)
    if not np.array_equal(x[~finite], true[~finite], equal_nan=True):
        return np.inf
    gap, size = np.linalg.norm(x[finite] - true[finite]), np.linalg.norm(true[finite])
    return gap / size if gap else 0.0


def is_close(x, true, tolerance):
    """Each element is near, by its own size or by a small one among the others."""
    sizes = np.abs(true[np.isfinite(true)])
    small = np.quantile(sizes, 0.25) if sizes.size else 0
    return np.allclose(x, true, rtol=tolerance, atol=tolerance * small, equal_nan=True)


def verdict_of(report):
    return "clean" if report.ok else "culprit" if report.culprit else "inconclusive"


def check(seed):
    """How the real runs compare, the verdict, what the tuner did, and any problems."""
    program = Program(seed)
    low, tolerance = pn.autocast(program.low, level=program.level), TOLERANCES[program.low]
    true_returned, true_left, is_count = program.run(pn.autocast(None))
    returned, left, _ = program.run(low)
    pairs = list(zip([*returned, *left], [*true_returned, *true_left], strict=True))
    counts = [pair for pair, is_one in zip(pairs[1:], is_count, strict=False) if is_one]
    with np.errstate(all="ignore"):
        # A change below float32's own rounding is noise, in either run.
        is_noise = [
            np.abs(x).max() < 1e-5 * np.abs(program.data[i]).max()
            for i, x in enumerate(true_left[3:])
        ]
        judged = pairs[:-3] + [
            pair for pair, noise in zip(pairs[-3:], is_noise, strict=True) if not noise
        ]
        if any(x != true for x, true in counts) or any(
            l2_error(*x) > 2 * tolerance for x in judged
        ):
            runs = "differ"
        elif all(is_close(*pair, tolerance / 3) for pair in pairs):
            runs = "agree"
        else:
            runs = "between"
    with low:
        report = pn.audit(program, *program.inputs())
    verdict = verdict_of(report)
    problems = []
    if (runs, verdict) in (("differ", "clean"), ("agree", "culprit")):
        problems.append(f"the runs {runs}, and the audit says: {report}")

    try:
        with contextlib.redirect_stderr(io.StringIO()):
            options = {"dtype": program.low, "level": program.level, "rtol": tolerance}
            policy = pn.tune_autocast(program, *program.inputs(), **options)
    except ValueError as error:
        if all(np.isfinite(each).all() for each in true_returned):
            problems.append(f"the tuner refuses: {error}")
        return runs, verdict, "refused", problems
    with np.errstate(all="ignore"):
        error = max(map(l2_error, program.run(policy)[0], true_returned))
    if not error <= tolerance * 1.001:
        problems.append(f"{policy} leaves an error of {error}")
    return (
        runs,
        verdict,
        "kept some" if policy.rules or policy.keep_float32 else "kept nothing",
        problems,
    )


if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    verdicts, policies = Counter(), Counter()
    with ProcessPoolExecutor() as pool:
        for seed, (runs, verdict, policy, problems) in zip(
            seeds, pool.map(check, seeds, chunksize=50), strict=True
        ):
            verdicts[runs, verdict] += 1
            policies[policy] += 1
            for problem in problems:
                print(f"Seed {seed}: {problem}")
    print(*(f"{runs}, {verdict}: {n}" for (runs, verdict), n in sorted(verdicts.items())), sep="\n")
    print(dict(policies))
