"""What `pn.torch.watch` adds to a training step.

Run as `python benchmarks/watch.py`, with the `bench` extra installed.
"""

import copy
import tempfile
from pathlib import Path
from timeit import Timer

import torch
import transformers
from timing import interleaved, machine, table

import pynative as pn


def tiny_llama():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def step_of(model, ids):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-6)

    def step():
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def row(name, model, shape, rounds, path):
    ids, watched = torch.randint(256, shape), copy.deepcopy(model)
    timers = {"plain": Timer(step_of(model, ids)), "watched": Timer(step_of(watched, ids))}
    with pn.torch.watch(watched, path):
        times = interleaved(timers, rounds=rounds)
    assert not path.exists()
    label = f"{name}, {shape[0]} by {shape[1]} tokens"
    return [label, f"{times['plain'] * 1e3:.1f}", f"{times['watched'] / times['plain']:.2f}"]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "failure.pt")
        rows = [
            row("A Llama of 2 layers and width 64", tiny_llama(), (2, 16), 300, path),
            row("The same", tiny_llama(), (4, 64), 200, path),
            row("distilgpt2", distilgpt2(), (2, 64), 10, path),
        ]
    print(machine("torch", "transformers"))
    print(table(["A step with AdamW", "Plain, ms", "Watched / plain"], rows))


if __name__ == "__main__":
    main()
