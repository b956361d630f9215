"""What `pn.compare` costs on SmolLM2-135M, and how that grows with the run.

Run as `python benchmarks/compare.py`, with the `bench` extra installed.
"""

import resource
import tempfile
import time
import tracemalloc
from pathlib import Path

import torch
import transformers
from planted.llama_port import Port, tiny_llama
from timing import machine, table

import pynative as pn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(call, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def smollm2() -> str:
    """Eager against sdpa attention in float32, on 64 tokens: correct, and with a wrong epsilon."""
    load = transformers.AutoModelForCausalLM.from_pretrained
    models = [load(SMOLLM2, dtype="float32", attn_implementation=x) for x in ("sdpa", "eager")]
    ids = torch.randint(1000, 20000, (1, 64))

    def timed(expected):
        plain = compared = float("inf")
        for _ in range(3):
            plain = min(plain, seconds(lambda: [each(ids) for each in models], 2))
            start, result = time.perf_counter(), pn.compare(*models, ids)
            compared = min(compared, time.perf_counter() - start)
        assert result.verdict == expected, result
        return f"{compared:.1f} s, or {compared / plain:.1f} times the two plain passes"

    correct = timed("rounding")
    models[1].model.layers[3].input_layernorm.variance_epsilon = 1e-2
    wrong = timed("different")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux gives kilobytes.
    with tempfile.TemporaryDirectory() as folder:
        with pn.record(values=True) as calls:
            pn.torch.wrap(models[1])(ids)
        calls.save(path := Path(folder, "run.safetensors"))
        size = path.stat().st_size / 1e6
    return (
        f"SmolLM2 on 64 tokens takes {correct}. With a bug to locate it takes {wrong}. The process "
        f"peaks at {peak:.2f} GB, and a saved run takes {size:.1f} MB."
    )


def cost(layers: int, rows: int, length: int) -> tuple[float, float]:
    reference = tiny_llama(torch.float32, layers=layers)
    candidate, ids = Port(reference, "scale"), torch.randint(512, (rows, length))

    def compare():
        assert pn.compare(reference, candidate, ids).verdict == "different"

    duration = seconds(compare, 2)
    tracemalloc.start()
    compare()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return duration, peak


def growth() -> str:
    base = cost(3, 4, 32)
    runs = {"10 times the tokens": cost(3, 40, 32), "10 times the ops": cost(30, 4, 32)}
    rows = [
        [name, *(f"{x / y:.1f}" for x, y in zip(each, base, strict=True))]
        for name, each in runs.items()
    ]
    return table(["A small Llama against its port", "Time", "Memory, by tracemalloc"], rows)


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        print(machine("torch", "transformers"), smollm2(), growth(), sep="\n\n")


if __name__ == "__main__":
    main()
