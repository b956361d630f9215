"""examples/t5_overflow.py on the real checkpoints: `pytest -m download`."""

import functools

import numpy as np
import pytest
from helpers import reference

import pynative as pn

pytest.importorskip("huggingface_hub")
pytest.importorskip("safetensors")
pytest.importorskip("tokenizers")

import t5_overflow

pytestmark = pytest.mark.download
CASES = reference("t5_encoder")["cases"]
IDS = next(case["input_ids"] for case in CASES if case["prompt"] == t5_overflow.DEFAULT_PROMPT)
load = functools.cache(t5_overflow.load_encoder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['model']} {case['prompt'][:9]}")
def test_float32_matches_transformers(case):
    result = load(case["model"])(case["input_ids"]).numpy()
    np.testing.assert_allclose(result[:, :8], case["fp32_encoder_output_first8"], atol=1e-4, rtol=0)


def test_flan_overflows_in_block_6_and_two_layers_mend_it():
    encoder = load("google/flan-t5-small")
    wo = "encoder.block.{}.layer.1.DenseReluDense.wo".format
    with pn.autocast(pn.float16):
        culprit = pn.audit(encoder, IDS).culprit
    assert (culprit.scope, culprit.op_name, culprit.index) == (wo(6), "linear", (1, 6))
    assert culprit.magnitude == pytest.approx(201_597.75, rel=1e-3)
    policy, exact = pn.tune_autocast(encoder, IDS), encoder(IDS)
    assert (policy.keep_float32, policy.rules) == ((wo(6), wo(7)), {})
    with policy:
        mended = encoder(IDS)
    assert t5_overflow.error(mended, exact) < 1e-3


def test_t5_small_fails_only_with_a_naive_norm():
    with pn.autocast(pn.float16):
        assert pn.audit(load("google-t5/t5-small"), IDS).culprit is None
    with pn.autocast(pn.float16, level="all"):
        culprit = pn.audit(load("google-t5/t5-small", naive_norm=True), IDS).culprit
    assert (culprit.op_name, culprit.scope) == ("multiply", "encoder.block.0.layer.0.layer_norm")
