"""Reading a model's files, from a folder or from the Hugging Face hub."""

import sys
from pathlib import Path

import numpy as np

try:
    from huggingface_hub import hf_hub_download
    from safetensors import SafetensorError
    from safetensors.numpy import load_file
    from tokenizers import CompiledTokenizer, Tokenizer
except ImportError as error:
    sys.exit(f'{error}\nThis example needs the "examples" extra: pip install -e ".[examples]"')


def locate(source: str, filename: str) -> Path:
    """One file of a model, from a folder or else from the Hugging Face hub."""
    if Path(source).is_dir():
        path = Path(source, filename)
        if not path.is_file():
            raise ValueError(f"the folder {source} has no {filename}")
        return path
    try:
        return Path(hf_hub_download(source, filename))
    except (OSError, ValueError) as error:
        raise ValueError(
            f"{source} is not a folder, and its {filename} did not come from the hub: {error}"
        ) from error


def load_weights(source: str) -> dict[str, np.ndarray]:
    path = locate(source, "model.safetensors")
    try:
        return load_file(path)
    except (SafetensorError, TypeError) as error:
        raise ValueError(f"cannot read the weights in {path}: {error}") from error


def load_tokenizer(source: str) -> CompiledTokenizer:
    path = locate(source, "tokenizer.json")
    try:
        return Tokenizer.from_file(str(path)).compile()
    except ValueError as error:
        raise ValueError(f"cannot read the tokenizer in {path}: {error}") from error
