"""The pairs. Each family takes a dtype and a bug or None, and gives two functions and an input."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from timing import load_example
from torch import nn

import pynative as pn
from planted.llama_port import Port, tiny_llama

gpt2 = load_example("gpt2")


class Sides(NamedTuple):
    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    x: torch.Tensor
    modules: tuple[Any, Any] = (None, None)
    """The two torch models, for the comparison of equally named modules."""


def tokens(rows=1, length=14):
    return torch.randperm(512, generator=torch.Generator().manual_seed(1))[: rows * length].view(
        rows, length
    )


def logits_of(model):
    return lambda ids: model(ids).logits


def edited(model, bug):
    """Transformers' own Llama, with a bug in its second layer."""
    layer = model.model.layers[1]
    if bug == "epsilon":
        layer.post_attention_layernorm.variance_epsilon = 1e-5
    elif bug == "activation":
        layer.mlp.act_fn = nn.GELU()
    elif bug == "scale":
        layer.self_attn.scaling *= 1.05
    elif bug == "transposed weight":
        layer.self_attn.q_proj.weight.data = layer.self_attn.q_proj.weight.T.contiguous()
    elif bug == "dropout":
        layer.self_attn.train().attention_dropout = 0.1
    elif bug == "another layer's weight":
        layer.mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return model


def eager_against_sdpa(dtype, bug):
    models = tiny_llama(dtype), edited(tiny_llama(dtype, "eager"), bug)
    return Sides(*map(logits_of, models), tokens(), models)


def against_float32(dtype, bug):
    models = tiny_llama(torch.float32), edited(tiny_llama(dtype), bug)
    return Sides(*map(logits_of, models), tokens(), models)


def port(dtype, bug, own_tables=False):
    reference = tiny_llama(dtype)
    candidate = Port(reference, bug, own_tables)
    return Sides(logits_of(reference), candidate, tokens(2), (reference, candidate))


def port_with_own_tables(dtype, bug):
    return port(dtype, bug, own_tables=True)


def padded(model):
    """Run the row in a batch, padded on the left, beside a longer row."""

    def run(ids):
        batch = torch.cat([nn.functional.pad(ids, (5, 0)), tokens(2, 19)[1:]])
        mask = torch.ones_like(batch)
        mask[0, :5] = 0
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return model(batch, attention_mask=mask, position_ids=positions).logits[0, 5:]

    return run


def row_against_padded_batch(dtype, bug):
    models = tiny_llama(dtype), edited(tiny_llama(dtype), bug)
    return Sides(logits_of(models[0]), padded(models[1]), tokens(), models)


def padded_batch_against_row(dtype, bug):
    models = tiny_llama(dtype), edited(tiny_llama(dtype), bug)
    return Sides(padded(models[0]), logits_of(models[1]), tokens(), models)


def full_pass_against_cache(dtype, bug):
    models = Port(tiny_llama(dtype)), Port(tiny_llama(dtype), bug)
    return Sides(models[0], models[1].decode, tokens(), models)


def cache_against_full_pass(dtype, bug):
    models = Port(tiny_llama(dtype)), Port(tiny_llama(dtype), bug)
    return Sides(models[0].decode, models[1], tokens(), models)


def gradients(dtype, bug):
    def of(forward, weights):
        def run(ids):
            loss = nn.functional.cross_entropy(forward(ids)[0, :-1].float(), ids[0, 1:])
            return torch.autograd.grad(loss, weights)

        return run

    theirs = tiny_llama(dtype)
    ours = Port(theirs, bug)
    first = theirs.model.embed_tokens.weight, theirs.model.layers[0].mlp.down_proj.weight
    second = ours.tokens.weight, ours.blocks[0].ffn.down.weight
    return Sides(of(logits_of(theirs), first), of(ours, second), tokens(), (theirs, ours))


def folded_batch_norm(dtype, bug):
    torch.manual_seed(0)
    stages = [
        nn.Sequential(nn.Conv2d(size, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU())
        for size in (3, 12, 12)
    ]
    model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(48, 10)).eval()
    for _, norm, _ in stages:
        for each in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            nn.init.uniform_(each, 0.05, 0.5)
    folded = copy.deepcopy(model)
    for i, (conv, norm, _) in enumerate(folded[:3]):
        norm.eps = 1e-3 if (i, bug) == (1, "epsilon") else norm.eps
        norm.running_mean *= (i, bug) != (1, "no mean")
        conv.padding_mode = "reflect" if (i, bug) == (1, "padding") else "zeros"
        folded[i][0], folded[i][1] = nn.utils.fuse_conv_bn_eval(conv, norm), nn.Identity()
    models = model.to(dtype), folded.to(dtype)
    return Sides(*models, torch.randn(2, 3, 12, 12).to(dtype), models)


class BuggyGPT2(gpt2.GPT2):
    bug = None

    def norm(self, x, name):
        if (name, self.bug) != ("h.1.ln_2", "epsilon"):
            return super().norm(x, name)
        with pn.scope("ln_2"):
            weights = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
            return pn.layer_norm(x, *weights, eps=1e-6)

    def mlp(self, x, block):
        if (block, self.bug) != ("h.1", "activation"):
            return super().mlp(x, block)
        with pn.scope("mlp"):
            return self.dense(pn.gelu(self.dense(x, "h.1.mlp.c_fc")), "h.1.mlp.c_proj")

    def attention(self, x, block, visible, cache):
        is_wrong = (block, self.bug) == ("h.1", "mask")
        return super().attention(x, block, visible.T if is_wrong else visible, cache)


def our_ops_against_torchs(dtype, bug):
    torch.manual_seed(0)
    sizes = {"n_layer": 3, "n_head": 4, "n_embd": 48, "n_positions": 32, "vocab_size": 512}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, bos_token_id=0, eos_token_id=0)
    theirs = transformers.GPT2LMHeadModel(config).eval().to(dtype)
    weights = dict(theirs.transformer.state_dict())
    if bug == "transposed weight":
        weights["h.1.attn.c_proj.weight"] = weights["h.1.attn.c_proj.weight"].T.contiguous()
    if bug == "positions":
        weights["wpe.weight"] = weights["wpe.weight"].roll(-1, 0)
    weights = {name: pn.Parameter(x.float(), dtype, name=name) for name, x in weights.items()}
    ours = type("GPT2", (BuggyGPT2,), {"bug": bug})(gpt2.Config(**sizes), weights)
    candidate = lambda ids: ours.head(ours.hidden_states(ids[0].tolist(), {}))  # noqa: E731
    return Sides(logits_of(theirs), candidate, tokens())


LAYER, ATTENTION, FFN = "model.layers.1.", "blocks.1.attention", "blocks.1.ffn"
EDITS = {
    "epsilon": LAYER + "post_attention_layernorm",
    "activation": LAYER + "mlp",
    "scale": LAYER + "self_attn",
    "transposed weight": LAYER + "self_attn.q_proj",
    "dropout": LAYER + "self_attn",
    "another layer's weight": LAYER + "mlp.up_proj",
}
PORTED = {
    **dict.fromkeys(["epsilon", "centred norm"], "blocks.1.norm1"),
    **dict.fromkeys(["scale", "mask", "rotary pairs", "rotary base", "positions"], ATTENTION),
    "order of heads": ATTENTION,
    "transposed weight": ATTENTION + ".out",
    "dropout": ATTENTION + ".drop",
    **dict.fromkeys(["activation", "swapped halves"], FFN),
}
LATE = {"late positions": ATTENTION, "window": ATTENTION, "epsilon": "blocks.1.norm1"}


def some(bugs, *names):
    return {name: bugs[name] for name in names}


BUGS = {
    eager_against_sdpa: EDITS,
    against_float32: some(EDITS, "epsilon", "scale"),
    port: PORTED,
    port_with_own_tables: some(PORTED, "scale", "rotary pairs", "activation"),
    row_against_padded_batch: some(EDITS, "epsilon", "scale"),
    padded_batch_against_row: some(EDITS, "epsilon", "scale"),
    full_pass_against_cache: LATE,
    cache_against_full_pass: LATE,
    gradients: {"backward formula": FFN, "detached": "blocks.1", "scale": ATTENTION},
    folded_batch_norm: dict.fromkeys(["epsilon", "no mean", "padding"], "1.0"),
    our_ops_against_torchs: {
        "epsilon": "h.1.ln_2",
        "activation": "h.1.mlp",
        "mask": "h.1.attn",
        "transposed weight": "h.1.attn.c_proj",
        "positions": "embed",
    },
}
"""For each family, its bugs, and the module in the candidate that has each."""


def is_in(scope, module):
    """Whether a scope is a module or lies inside it."""
    return f"{scope}.".startswith(f"{module}.")
