"""Run a language model in each scaled format, find the layers that 4 bits hurt, and plan a mix.

It needs the `torch` extra and transformers, and downloads distilgpt2 (350 MB).
"""

import argparse
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers

import pynative as pn

DEFAULT_MODEL = "distilbert/distilgpt2"
RECIPES = (
    *("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp8_floor"),
    *("mxfp6", "mxfp6_floor", "nvfp4", "mxfp4", "mxfp4_floor"),
)
Recipe = str | Mapping[str, str | None]

TEXT = """\
The river rises in the hills to the north of the town, and for most of the year it is no wider
than a country road. In spring, when the snow melts, it can carry whole trees past the old mill.
The first bridge was built of wood, and it was swept away three times before the council agreed
to pay for stone. Farmers brought their grain across it every autumn, and the market that grew
up at its foot is still held on Saturday mornings. When the railway came, trade moved to the
other side of the valley. Many of the warehouses stood empty for decades, until young families
began to turn them into homes. Today the town is known for its school of music, which draws
students from all over the world. On summer evenings you can hear them practise through the open
windows, while children fish from the bank and visitors wait for a table at the only restaurant.
The mayor says that the greatest problem is no longer the water, but the price of a house. A new
plan would add four hundred flats near the station, although some residents fear that the roads
cannot take any more traffic. A vote is expected before the end of the year, and both sides have
promised to accept the result."""
HELD_OUT = """\
A computer stores each number in a fixed amount of memory, so most results have to be rounded.
For many years this did not matter much, because the errors were far smaller than those of the
measurements. That changed when engineers began to train very large models, whose cost depends
on how many bits must be moved. My grandmother, who worked in a bank, never trusted a sum that
she had not checked by hand. She kept a pencil behind her ear and a list of every mistake that
the machines had made. When I told her what I do for a living, she laughed and asked whether
anyone would notice if the answers were wrong. It is a better question than it sounds. Doctors,
pilots and judges all rely on tools that they cannot inspect, and they learn from experience
when to be careful. The team won the second game by two goals, after losing its captain to an
injury in the first half. Police said on Monday that nobody had been arrested, and that the
investigation would continue. To make the soup, cut the onions into thin slices and cook them
slowly in butter until they are soft and brown. Then add the stock, a little salt and a glass of
white wine, and leave the pot on the stove for an hour."""


def all_but_head(name: str) -> dict[str, str | None]:
    """The head would cause most of the damage, so it is usual to leave it alone."""
    return {"lm_head": None, "*": name}


@torch.no_grad()
def kl_under(model: torch.nn.Module, ids: torch.Tensor, recipe: Recipe) -> float:
    """The KL divergence of the next token's distribution from float32's, for an average token."""
    clean = model(ids).logits.log_softmax(-1)
    with pn.autocast(pn.float32, recipe=recipe):
        quantized = pn.torch.wrap(model)(ids).logits.log_softmax(-1)
    return float((clean.exp() * (clean - quantized)).sum(-1).mean())


def rank_correlation(model: torch.nn.Module, ids: torch.Tensor, table: Any) -> float:
    """How well the table's order agrees with the measured divergence of each layer alone."""
    alone = torch.tensor([kl_under(model, ids, {x.scope: x.recipe}) for x in table.layers])
    ranks = alone.argsort(descending=True).argsort()
    return float(torch.corrcoef(torch.stack([ranks, torch.arange(len(ranks))]))[0, 1])


def first_and_last_higher(table: Any) -> Recipe:
    """The rule of thumb: the first block and the last one get 8 bits."""
    blocks = {m[0]: int(m[1]) for x in table.layers if (m := re.match(r".*?\.(\d+)\b", x.scope))}
    ends = min(blocks, key=blocks.__getitem__), max(blocks, key=blocks.__getitem__)
    return {**dict.fromkeys(ends, "mxfp8"), **all_but_head("mxfp4")}


def show(model: torch.nn.Module, ids: torch.Tensor, held_out: torch.Tensor, checks: bool) -> None:
    print("The KL divergence from float32, with every layer but the head quantised:")
    for name in RECIPES:
        print(f"  {name:12} {kl_under(model, ids, all_but_head(name)):.4f}", flush=True)

    table = pn.sensitivity(model, ids, recipe=all_but_head("mxfp4"))
    plan = table.plan(bits=5.5)
    print(f"\n{table}\n\nWith 5.5 bits for an average weight, these layers get mxfp8:")
    print("\n".join(f"  {scope}" for scope, name in plan.items() if name == "mxfp8"))

    print("\nThe KL divergence on another text:")
    for label, recipe in [
        ("mxfp4", all_but_head("mxfp4")),
        ("the first and last blocks in mxfp8", first_and_last_higher(table)),
        ("the plan", plan),
    ]:
        print(f"  {label:36} {kl_under(model, held_out, recipe):.4f}")
    if checks:
        correlation = rank_correlation(model, ids, table)
        print(f"\nThe shares have a rank correlation of {correlation:.2f} with each layer alone.")


def load(name: str) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    """A model, and the tokens of the two texts."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids, held_out = (
        torch.tensor([tokenizer.encode(" ".join(x.split()))]) for x in (TEXT, HELD_OUT)
    )
    return model, ids, held_out


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--check", action="store_true", help="also measure each layer alone")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded = load(args.model)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    show(*loaded, checks=args.check)


if __name__ == "__main__":
    main()
