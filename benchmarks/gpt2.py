"""A GPT-2 forward pass through the dispatcher, beside the same code on bare NumPy.

Run as `python benchmarks/gpt2.py [--model NAME_OR_FOLDER]`, with the `bench` extra installed.
"""

import math
from contextlib import nullcontext
from functools import partial
from timeit import Timer
from types import SimpleNamespace

import numpy as np
from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, model_from_arguments, table

# For each pass, the tokens already in the KV cache and the tokens that it takes.
PASSES = {
    "prompt of 16 tokens": (0, 16),
    "prompt of 128 tokens": (0, 128),
    "1 token after 128": (128, 1),
}


def linear(x, weight, bias=None):
    return x @ weight.T if bias is None else x @ weight.T + bias


def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, weight, bias, eps):
    x = x - x.mean(axis=-1, keepdims=True)
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * weight + bias


def gelu(x, approximate):
    # x**3 would call pow, which is many times slower and would flatter the dispatcher.
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


# Stands in for `pn` in a second copy of the example.
BARE = SimpleNamespace(
    **{name: getattr(np, name) for name in ["arange", "asarray", "concat", "permute_dims"]},
    **{name: getattr(np, name) for name in ["reshape", "split", "take", "where"]},
    linear=linear,
    softmax=softmax,
    layer_norm=layer_norm,
    gelu=gelu,
    scope=nullcontext,
)


def forward(model, ids, cache):
    return model(ids, dict(cache))  # A copy, so that every round starts from the same cache.


def main() -> None:
    example, bare = load_example("gpt2"), load_example("gpt2")
    bare.pn = BARE
    ours = model_from_arguments(example, __doc__)
    # Both models read the same memory, so neither is favoured by the processor's caches.
    arrays = {name: weight.numpy() for name, weight in ours.weights.items()}
    models = {"NumPy": bare.GPT2(ours.config, arrays), "pynative": ours}

    rng = np.random.default_rng(0)
    rows = []
    with threadpool_limits(1):
        for label, (past, new) in PASSES.items():
            ids = rng.integers(ours.config.vocab_size, size=past + new).tolist()
            passes = {}
            for name, model in models.items():
                cache = {}
                if past:
                    model(ids[:past], cache)
                passes[name] = partial(forward, model, ids[past:], cache)
            np.testing.assert_allclose(
                passes["pynative"]().numpy(), passes["NumPy"](), atol=1e-3, strict=True
            )
            times = interleaved({name: Timer(run) for name, run in passes.items()}, rounds=20)
            figures = [f"{times[name] * 1e3:.1f}" for name in models]
            rows.append([label, *figures, f"{times['pynative'] / times['NumPy']:.2f}"])

    header = ["Forward pass", *(f"{name}, ms" for name in models), "pynative / NumPy"]
    print(machine("numpy"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
