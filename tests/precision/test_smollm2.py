"""The audit and the tuner on HuggingFaceTB/SmolLM2-135M-Instruct: `pytest -m download`."""

import functools
import json

import numpy as np
import pytest

import pynative as pn

pytest.importorskip("huggingface_hub")
pytest.importorskip("ml_dtypes")  # The checkpoint is in bfloat16.
pytest.importorskip("safetensors")
pytest.importorskip("tokenizers")

from checkpoints import load_tokenizer, locate

pytestmark = pytest.mark.download
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is the city of"
OTHERS = [
    "def fibonacci(n):\n    return",
    "Once upon a time, in a village by the sea, there lived",
    "1, 1, 2, 3, 5, 8, 13,",
    "<|im_start|>user\nWhat is gravity?<|im_end|>\n<|im_start|>assistant\n",
    "Guten Morgen! Wie geht es dir heute?",
]


@functools.cache
def checkpoint():
    arrays = pn.load(locate(MODEL, "model.safetensors"))
    weights = {name: pn.Parameter(array, pn.float32, name) for name, array in arrays.items()}
    config = json.loads(locate(MODEL, "config.json").read_text(encoding="utf-8"))
    return config, weights, load_tokenizer(MODEL)


def encode(prompt):
    return checkpoint()[2].encode(prompt).ids


def written_out_norm(x, weight, eps):
    return x * pn.rsqrt(pn.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def logits(ids, rms_norm=written_out_norm):
    config, weights, _ = checkpoint()
    heads, size = config["num_attention_heads"], 64
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    angles = np.tile(np.arange(len(ids))[:, None] * frequencies, 2)
    cos, sin = pn.Tensor(np.cos(angles), pn.float32), pn.Tensor(np.sin(angles), pn.float32)

    def module(name, op, x, *attributes):
        with pn.scope(name):
            return op(x, weights[f"model.{name}.weight"], *attributes)

    def by_head(name, x):
        y = module(name, pn.linear, x).reshape(len(ids), -1, size).transpose(1, 0, 2)
        return pn.repeat(y, heads // len(y), axis=0)

    def rotated(x):
        first, second = pn.split(x, 2, axis=-1)
        return x * cos + pn.concat([-second, first], axis=-1) * sin

    x, eps = pn.embedding(ids, weights["model.embed_tokens.weight"]), config["rms_norm_eps"]
    for layer in (f"layers.{i}" for i in range(config["num_hidden_layers"])):
        h = module(f"{layer}.input_layernorm", rms_norm, x, eps)
        q, k, v = (by_head(f"{layer}.self_attn.{name}_proj", h) for name in "qkv")
        with pn.scope(f"{layer}.self_attn"):
            h = pn.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        h = h.transpose(1, 0, 2).reshape(len(ids), -1)
        x = x + module(f"{layer}.self_attn.o_proj", pn.linear, h)
        h = module(f"{layer}.post_attention_layernorm", rms_norm, x, eps)
        gate, up = (module(f"{layer}.mlp.{name}_proj", pn.linear, h) for name in ("gate", "up"))
        x = x + module(f"{layer}.mlp.down_proj", pn.linear, pn.silu(gate) * up)
    x = module("norm", rms_norm, x, eps)
    with pn.scope("lm_head"):
        return pn.linear(x, weights["model.embed_tokens.weight"])


def test_the_model_is_the_real_one():
    assert encode(f"{PROMPT} Paris")[-1] == int(pn.argmax(logits(encode(PROMPT))[-1]))


@pytest.mark.parametrize("tokens", [slice(None), -1], ids=["all logits", "the last token's"])
def test_a_cure_from_one_input_holds_on_five_others(tokens):
    ids = encode(PROMPT)
    policy = pn.tune_autocast(lambda: logits(ids)[tokens], level="all")
    assert len(ids) == 8
    assert len(policy.keep_float32) + len(policy.rules) <= 4
    for other in map(encode, OTHERS):
        true = logits(other)[tokens].numpy()
        with policy:
            found = logits(other)[tokens].numpy()
        assert np.linalg.norm(found - true) < 0.02 * np.linalg.norm(true)


def test_only_the_written_out_norm_has_a_culprit():
    with pn.autocast(pn.float16):
        report = pn.audit(logits, encode(PROMPT), pn.rms_norm)
    assert (report.ok, report.gaps) == (True, ())
    with pn.autocast(pn.float16, level="all"):
        culprit = pn.audit(logits, encode(PROMPT)).culprit
    assert (culprit.kind, culprit.op_name, culprit.scope[-4:]) == ("overflow", "multiply", "norm")
