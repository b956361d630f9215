"""The cost of a recipe and of `pn.sensitivity`, in plain float32 passes of distilgpt2."""

import timeit

import torch
import transformers
from timing import interleaved, load_example, machine, table

import pynative as pn

TOKENS, STEPS = 256, 12


def ratios(plain, *others, rounds=3):
    timers = {str(i): timeit.Timer(each) for i, each in enumerate((plain, *others))}
    base, *times = interleaved(timers, rounds=rounds).values()
    return [f"{each / base:.2f}" for each in times]


def under(dtype, name, run):
    """Each call opens its own autocast, and so quantises every weight anew."""
    return pn.autocast(dtype, recipe=name)(run)


def costs(whole, decoding, dtype, name):
    """`whole` and `decoding` each hold a plain function, and the same for use under a recipe."""
    row = ratios(whole[0], under(dtype, name, whole[1]))
    with pn.autocast(dtype, recipe=name):  # The weights are quantised once, before the timing.
        return row + ratios(pn.autocast(None)(decoding[0]), decoding[1], rounds=5)


def torch_runs(model, ids):
    def decode(forward):
        cache = transformers.DynamicCache()
        for token in ids[0, :STEPS]:
            forward(token.view(1, 1), cache=cache)

    wrapped = pn.torch.wrap(model)
    return (lambda: model(ids), lambda: wrapped(ids)), (
        lambda: decode(model),
        lambda: decode(wrapped),
    )


def our_runs(model, ids):
    def whole():
        return {"logits": model.head(model.hidden_states(ids, {}))}

    def decode():
        cache = {}
        for token in ids[:STEPS]:
            model([token], cache)

    return (whole, whole), (decode, decode)


def main() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    gpt2 = load_example("gpt2")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(gpt2.DEFAULT_MODEL)
    ids = torch.randint(1000, 20000, (1, TOKENS), generator=torch.Generator().manual_seed(0))
    libraries = {
        "torch": torch_runs(theirs, ids),
        "pynative": our_runs(gpt2.load_model(gpt2.DEFAULT_MODEL), ids[0].tolist()),
    }
    print(machine("torch", "transformers"), end="\n\n")
    settings = [(pn.float32, x) for x in ("fp8", "fp8_row", "fp8_block", "mxfp4", "nvfp4")]
    for library, (whole, decoding) in libraries.items():
        rows = [
            [f"{name}, {dtype}", *costs(whole, decoding, dtype, name)]
            for dtype, name in [*settings, (pn.bfloat16, "mxfp4")]
        ]
        print(table([f"On {library}'s ops", f"{TOKENS} tokens", "One at a time"], rows))
        (ratio,) = ratios(whole[0], lambda run=whole[0]: pn.sensitivity(run, recipe="mxfp4"))
        print(f"\npn.sensitivity takes {ratio} passes.\n", flush=True)


if __name__ == "__main__":
    main()
