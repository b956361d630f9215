"""What wrapping and auditing cost on transformers' own models.

Run as `python benchmarks/pytorch_models.py`, with the `bench` extra installed.
"""

import resource
from functools import partial
from timeit import Timer

import torch
import transformers
from threadpoolctl import threadpool_limits
from timing import interleaved, machine, table

import pynative as pn

GPT2 = "distilbert/distilgpt2"


def tokens(count):
    return torch.randint(1000, 20000, (1, count))


MODELS = {
    "distilbert, 128 tokens": ("distilbert/distilbert-base-uncased", "AutoModel", tokens(128)),
    "distilgpt2, 32 tokens": (GPT2, "AutoModelForCausalLM", tokens(32)),
    "distilgpt2, 128 tokens": (GPT2, "AutoModelForCausalLM", tokens(128)),
    "ViT, one image": (
        "google/vit-base-patch16-224",
        "AutoModelForImageClassification",
        torch.rand(1, 3, 224, 224) * 2 - 1,
    ),
}


def recorded(run):
    with pn.record():
        run()


def in_float16(run):
    with pn.autocast(pn.float16):
        return run()


def training_step() -> str:
    """It comes first, as the peak is that of the whole process."""
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(GPT2).train(), tokens(32)
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", 1024)

    def step():
        scaler.scale(model(ids, labels=ids).loss).backward()
        scaler.step(optimizer)
        scaler.update()

    seconds = Timer(lambda: in_float16(partial(pn.audit, pn.torch.wrap(model, step)))).timeit(1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6  # Linux gives kilobytes.
    return f"An audited training step of distilgpt2 on 32 tokens: {seconds:.0f} s, {peak:.1f} GB."


def forward_pass(label, name, kind, x):
    model = getattr(transformers, kind).from_pretrained(name)
    wrapped = partial(pn.torch.wrap(model), x)
    work = {
        "torch": partial(model, x),
        "wrapped": wrapped,
        "recorded": partial(recorded, wrapped),
        "float16": partial(in_float16, wrapped),
        "audit": partial(in_float16, partial(pn.audit, model, x)),
    }
    torch_time, *ours = interleaved(
        {key: Timer(run) for key, run in work.items()}, rounds=5
    ).values()
    return [label, f"{torch_time * 1e3:.0f}", *(f"{each / torch_time:.2f}" for each in ours)]


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        training = training_step()
        rows = [forward_pass(label, *each) for label, each in MODELS.items()]
    header = ["Forward pass", "Torch, ms", "Wrapped", "Recorded", "In float16", "Audited"]
    print(machine("numpy", "torch", "transformers"), table(header, rows), training, sep="\n\n")


if __name__ == "__main__":
    main()
