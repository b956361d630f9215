"""Check gpt2.py against Transformers' own GPT-2, then plant a wrong epsilon and find it.

It needs the `examples` and `torch` extras and transformers, and downloads distilgpt2 (350 MB).
"""

import argparse
import sys
from collections.abc import Sequence

import attrs
import gpt2
import torch
import transformers
from checkpoints import load_tokenizer

import pynative as pn


def show_comparisons(reference: torch.nn.Module, port: gpt2.GPT2, tokens: Sequence[int]) -> None:
    def compared_with(port: gpt2.GPT2) -> object:
        return pn.compare(
            lambda tokens: reference(torch.tensor([tokens])).logits,
            lambda tokens: port.head(port.hidden_states(tokens, {})),
            tokens,
        )

    print(f"The port as it is:\n{compared_with(port)}")
    wrong = attrs.evolve(port, config=attrs.evolve(port.config, layer_norm_epsilon=1e-6))
    print(f"\nWith an epsilon of 1e-6 in place of 1e-5:\n{compared_with(wrong)}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="In 1969, the first astronauts landed on the")
    parser.add_argument(
        "--model", default=gpt2.DEFAULT_MODEL, help="a name on the hub, or a folder"
    )
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        port, tokenizer = gpt2.load_model(args.model), load_tokenizer(args.model)
        reference = transformers.GPT2LMHeadModel.from_pretrained(args.model)
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    show_comparisons(reference, port, tokenizer.encode(args.prompt).ids)


if __name__ == "__main__":
    main()
