"""GPT-2 decoding, in float32 and under autocast, beside the same model's code on PyTorch.

Run as `python benchmarks/decoding.py`, with the `bench` extra installed.
"""

from contextlib import nullcontext
from functools import partial
from timeit import Timer
from types import SimpleNamespace

import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, load_example, machine, table
from torch.nn import functional

import pynative as pn

PROMPT, TOKENS = list(range(1000, 1016)), 32

# Stands in for `pn` in a second copy of the example.
TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ["all", "arange", "argmax", "asarray", "concat"]},
    **{name: getattr(torch, name) for name in ["isfinite", "reshape", "where"]},
    take=lambda x, indices, axis: x.index_select(axis, indices),
    split=lambda x, parts, axis: x.chunk(parts, axis),
    softmax=lambda x: x.softmax(-1),
    layer_norm=lambda x, weight, bias, eps: functional.layer_norm(
        x, x.shape[-1:], weight, bias, eps
    ),
    permute_dims=torch.permute,
    linear=functional.linear,
    gelu=functional.gelu,
    scope=nullcontext,
)


def decode(model, cache, scope, argmax):
    """The tokens after the prompt, one pass each."""
    cache, tokens = dict(cache), PROMPT[-1:]
    with scope():
        for _ in range(TOKENS):
            tokens.append(int(argmax(model(tokens[-1:], cache))))
    return tokens


def read_prompt(model, scope):
    """One pass over 128 tokens."""
    with scope():
        return model(list(range(1000, 1128)), {})


def main() -> None:
    example, theirs = load_example("gpt2"), load_example("gpt2")
    theirs.pn = TORCH
    ours = example.load_model(example.DEFAULT_MODEL)
    weights = {name: torch.from_dlpack(weight) for name, weight in ours.weights.items()}
    contenders = {
        "PyTorch, float32": (theirs.GPT2(ours.config, weights), torch.inference_mode, torch.argmax),
        "pynative, float32": (ours, nullcontext, pn.argmax),
        "pynative, autocast float16": (ours, partial(pn.autocast, pn.float16), pn.argmax),
    }
    torch.set_num_threads(1)
    runs, prompts = {}, {}
    # The casts of the weights last as long as the outermost autocast, as in a long generation.
    with threadpool_limits(1), pn.autocast(pn.float16), pn.autocast(None):
        for name, (model, scope, argmax) in contenders.items():
            cache = {}
            with scope():
                model(PROMPT[:-1], cache)
            runs[name] = partial(decode, model, cache, scope, argmax)
            prompts[name] = partial(read_prompt, model, scope)
        assert runs["PyTorch, float32"]() == runs["pynative, float32"]()
        times = interleaved({name: Timer(run) for name, run in runs.items()}, rounds=6)
        passes = interleaved({name: Timer(run) for name, run in prompts.items()}, rounds=20)
    rows = [
        [
            name,
            f"{TOKENS / seconds:.1f}",
            f"{seconds / times['PyTorch, float32']:.2f}",
            f"{passes[name] / passes['PyTorch, float32']:.2f}",
        ]
        for name, seconds in times.items()
    ]
    header = ["distilgpt2", "Tokens a second", "Decoding / PyTorch's", "128 tokens / PyTorch's"]
    print(machine("numpy", "torch"), table(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
