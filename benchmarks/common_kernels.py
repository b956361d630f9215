"""Kernels in three dtypes, beside PyTorch. Run as `python benchmarks/common_kernels.py`."""

import argparse
import math
import statistics
from timeit import Timer

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

DTYPES = ["float32", "float16", "bfloat16"]
# Ours, and PyTorch's. `other` is float16 for a float32 x, and else float32.
KERNELS = {
    "cast": ("pn.astype(x, other)", "x.to(other)"),
    "add": ("x + y", "x + y"),
    "scalar multiply": ("x * 0.3", "x * 0.3"),
    "relu": ("pn.relu(x)", "torch.relu(x)"),
    "exp": ("pn.exp(x)", "torch.exp(x)"),
    "sigmoid": ("pn.sigmoid(x)", "torch.sigmoid(x)"),
    "erf": ("pn.erf(x)", "torch.erf(x)"),
    "gelu": ("pn.gelu(x)", "F.gelu(x)"),
    "silu": ("pn.silu(x)", "F.silu(x)"),
    "softmax": ("pn.softmax(x)", "torch.softmax(x, -1)"),
    "layer_norm": ("pn.layer_norm(x, w, b)", "F.layer_norm(x, w.shape, w, b)"),
    "rms_norm": ("pn.rms_norm(x, w, 1e-6)", "F.rms_norm(x, w.shape, w, 1e-6)"),
    "row sum": ("pn.sum(x, axis=-1)", "torch.sum(x, -1)"),
    "max": ("pn.max(x, axis=-1)", "torch.amax(x, -1)"),
    "sort": ("pn.sort(x)", "torch.sort(x).values"),
    "top_k": ("pn.top_k(x, 10).values", "torch.topk(x, 10).values"),
    "causal attention": (
        "pn.scaled_dot_product_attention(q, k, v, is_causal=True)",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    ),
    "cross_entropy": ("pn.cross_entropy(x, labels)", "F.cross_entropy(x, labels)"),
}


def namespaces(size: int, width: int, dtype: str) -> list[dict[str, object]]:
    """Ours and PyTorch's. x has rows of `width`, and q has heads of up to 500 by 64."""
    rng, rows = np.random.default_rng(0), max(size // width, 1)
    length = min(size // 64, 500)
    heads = (1, size // (64 * length), length, 64)
    shapes = {"x": (rows, width), "y": (rows, width), "w": width, "b": width}
    shapes |= dict.fromkeys("qkv", heads)
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    labels = rng.integers(width, size=rows)
    other = "float16" if dtype == "float32" else "float32"
    ours = {name: pn.Tensor(x, dtype) for name, x in arrays.items()}
    theirs = {name: torch.tensor(x, dtype=getattr(torch, dtype)) for name, x in arrays.items()}
    ours |= {"pn": pn, "labels": pn.asarray(labels), "other": getattr(pn, other)}
    theirs |= {"torch": torch, "F": torch.nn.functional}
    theirs |= {"labels": torch.tensor(labels), "other": getattr(torch, other)}
    return [ours, theirs]


def ratio(calls: tuple[str, str], spaces: list[dict[str, object]], rounds: int) -> float:
    """Our time over PyTorch's, for calls that are first seen to agree."""
    ours = eval(calls[0], spaces[0])
    # Computed from float32 copies, as PyTorch's float16 loss overflows on many rows.
    widened = {
        name: x.float() if torch.is_tensor(x) and x.is_floating_point() else x
        for name, x in spaces[1].items()
    }
    theirs = eval(calls[1], widened)
    np.testing.assert_allclose(ours.astype(pn.float32), theirs.float(), rtol=0.03, atol=0.03)
    timers = [Timer(call, globals=space) for call, space in zip(calls, spaces, strict=True)]
    times = interleaved({"ours": timers[0], "theirs": timers[1]}, rounds=rounds)
    return times["ours"] / times["theirs"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs="+", default=[4_000, 300_000, 4_000_000])
    parser.add_argument("--width", type=int, default=500, help="the length of a row")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(machine("numpy", "torch"))
    for size in options.sizes:
        rounds = max(4, 10_000 // math.isqrt(max(size, 300_000)))
        columns = []
        with threadpool_limits(1), torch.inference_mode():
            for dtype in DTYPES:
                spaces = namespaces(size, options.width, dtype)
                ratios = [ratio(calls, spaces, rounds) for calls in KERNELS.values()]
                summary = statistics.geometric_mean(ratios), max(ratios)
                columns.append([f"{x:.2f}" for x in (*ratios, *summary)])
        rows = list(zip([*KERNELS, "geometric mean", "worst"], *columns, strict=True))
        print(f"\n{table([f'{size:,} elements', *DTYPES], rows)}")


if __name__ == "__main__":
    main()
