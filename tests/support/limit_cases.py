"""Calls past a limit. Run as a process, it prints those that are not refused quickly, in words."""

import numpy as np
from fuzzing import cap, containing_itself, doubled, nested, outcome, spread

import pynative as pn

X = pn.ones((2, 3))
IMAGE = pn.ones((1, 1, 4, 4))
DEEPEST = pn.ones((1,) * 64)
HUGE = spread(2**20, 2**20)  # Four terabytes, once it is written out.
COLUMN, ROW = spread(2**40, 1), spread(1, 2**40)
NAMES = globals() | {
    "np": np,
    "containing_itself": containing_itself,
    "doubled": doubled,
    "nested": nested,
}

# For the words of each error, the calls that must give it.
REFUSED = {
    "64": """
        pn.ones((1,) * 65); pn.reshape(DEEPEST, (1,) * 65); DEEPEST[None]; pn.expand_dims(DEEPEST)
        pn.stack([DEEPEST]); pn.tile(X, (1,) * 65); pn.broadcast_to(1, (1,) * 65)
        pn.one_hot(DEEPEST.astype("int8"), 2); pn.tensordot(DEEPEST, DEEPEST, axes=0)
        pn.meshgrid(*[pn.ones(1)] * 65); pn.TensorSpec((1,) * 65, "int8")
        pn.asarray(nested(65)); pn.Tensor(nested(10**5)); pn.asarray([DEEPEST])
        pn.asarray(containing_itself()); X + containing_itself(); X[containing_itself()]
    """,
    "ragged": "pn.asarray(containing_itself([1, 2, 3])); pn.asarray([[1, 1], doubled(60)])",
    "memory": """
        pn.zeros(2**40); pn.ones((2**31, 2**31)); pn.full(2**58, 1); pn.empty(10**30)
        pn.arange(2**40); pn.linspace(0, 1, 2**40); pn.eye(2**25); pn.one_hot([0], 2**40)
        pn.asarray(range(2**40)); pn.asarray(range(10**30)); pn.asarray(doubled(60))
        pn.asarray([range(2**20)] * 2**20); pn.asarray([HUGE, HUGE]); X + doubled(60)
        pn.Tensor(HUGE); pn.Parameter(HUGE, "float16"); HUGE + 1; HUGE.astype("int8"); HUGE.copy()
        pn.exp(HUGE.astype("float32", copy=False)); pn.softmax(HUGE); pn.sort(HUGE); pn.tril(HUGE)
        HUGE @ HUGE; COLUMN + ROW; COLUMN @ ROW; pn.where(True, COLUMN, ROW)
        pn.concat([HUGE, HUGE])
        pn.broadcast_arrays(COLUMN, ROW); pn.linalg.outer(ROW[0], ROW[0]); pn.cumulative_sum(ROW[0])
        pn.einsum("i,j,k->ijk", *[pn.ones(2**14)] * 3); pn.einsum("ab,cd->abcd", HUGE, HUGE)
        pn.meshgrid(*[pn.ones(2**10)] * 4); pn.meshgrid(*[pn.ones(2**10)] * 8)
        pn.conv2d(IMAGE, IMAGE, padding=2**20); pn.conv2d(IMAGE, IMAGE, padding=2**30)
        pn.max_pool2d(IMAGE, 2**30, padding=2**29); pn.avg_pool2d(IMAGE, 2**30, 1, 2**29)
        pn.pad(X, (0, 2**40)); pn.pad(X, (2**40,) * 4, "replicate"); pn.repeat(X, 2**40)
        pn.tile(X, (2**20, 2**20)); pn.fft.fft(X, n=2**40); pn.fft.fftn(X, s=(2**40, 2**40))
        pn.linalg.inv(HUGE); pn.linalg.matrix_power(HUGE, 2); pn.to_format(HUGE, "FRACTAL_NZ")
        pn.random.default_rng(0).normal(size=2**40); pn.broadcast_to(1, (2**40, 2**40))
    """,
    "1048576": "pn.split(pn.ones(0), 2**40); pn.unstack(COLUMN)",
    "range": "pn.ones(range(2**40)); pn.sum(X, axis=range(10**30))",
    "64 axes": "pn.TensorSpec(range(2**40), 'int8'); pn.TensorSpec(iter(int, 1), 'int8')",
}
# Huge arguments that ask for little work.
ANSWERED = """
    pn.linalg.matrix_power(pn.eye(2), 10**400); pn.roll(X, 10**400); pn.diff(X, n=10**400)
    pn.tril(X, k=10**400); pn.eye(2, k=10**400); X[: 10**400]; pn.asarray(nested(64)) + DEEPEST
    pn.explain(pn.matmul, HUGE, HUGE); pn.tile(pn.ones((0, 1)), (2**40, 1))
    pn.repeat(pn.ones(0), 2**40); pn.einsum(",".join("i" * 70), *[pn.ones(2)] * 70)
    pn.exp(spread(*[1] * 62, 2**9, 2**9, dtype="float16"))
"""


def sources(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split("; ")]


def faults():
    cases = [(source, words) for words, text in REFUSED.items() for source in sources(text)]
    for source, words in cases + [(source, None) for source in sources(ANSWERED)]:
        for _ in ("first call", "replay"):
            got = outcome(lambda source=source: eval(source, NAMES))
            is_refused = isinstance(got, pn.DispatchError) and words and words in str(got)
            if not (is_refused if words else not isinstance(got, BaseException)):
                yield f"{source}: {got if isinstance(got, BaseException) else 'a result'!r:.200}"
                break


if __name__ == "__main__":
    cap()
    for each in faults():
        print(each, flush=True)
