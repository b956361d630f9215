"""Audit and fix transformers' own T5 encoder, which returns NaN under torch.autocast in float16.

It needs the `torch` extra and transformers, and downloads google/flan-t5-small (310 MB).
"""

import argparse
from collections.abc import Sequence

import torch
import transformers

import pynative as pn

DEFAULT_MODEL = "google/flan-t5-small"
DEFAULT_PROMPT = "Answer the question: What is the capital of France?"


def error_in_float16(model: torch.nn.Module, ids: torch.Tensor) -> float:
    """In plain PyTorch, against float32."""
    true = model(ids).last_hidden_state
    with torch.autocast("cpu", torch.float16):
        result = model(ids).last_hidden_state
    return ((result - true).norm() / true.norm()).item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default=DEFAULT_PROMPT)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--snippet", action="store_true", help="print the policy as torch code")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    try:
        model = transformers.T5EncoderModel.from_pretrained(args.model, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    except OSError as problem:
        parser.exit(1, f"{parser.prog}: error: {problem}\n")
    ids = tokenizer(args.prompt, return_tensors="pt").input_ids

    print(f"Under torch.autocast the relative error is {error_in_float16(model, ids):.2g}.")
    with pn.autocast(pn.float16):
        print(f"\nThe audit:\n{pn.audit(model, ids)}")

    policy = pn.tune_autocast(model, ids)
    pn.torch.apply(model, policy)
    print(f"\nThe fix:\n{pn.torch.snippet(policy) if args.snippet else policy}")
    print(f"Under torch.autocast the relative error is now {error_in_float16(model, ids):.2g}.")


if __name__ == "__main__":
    main()
