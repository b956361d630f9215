"""A port of Transformers' Llama with other names and fused projections, and bugs to plant in it."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional

BUGGY_LAYER = 1


def tiny_llama(dtype, attention="sdpa", layers=3):
    """A Llama whose weights are large enough for attention and the norms to matter."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        attn_implementation=attention,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model.to(dtype)


class Norm(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gain, self.bug = nn.Parameter(source.weight.detach().clone()), bug

    def forward(self, x):
        eps = 1e-5 if self.bug == "epsilon" else 1e-6
        wide = x.float()
        if self.bug == "centred norm":
            wide = wide - wide.mean(-1, keepdim=True)
        return (wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype) * self.gain


def linear_of(*sources, transposed=False):
    weight = torch.cat([each.weight.detach() for each in sources])
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(weight.T.contiguous() if transposed else weight)
    return layer


class Attention(nn.Module):
    def __init__(self, source, frequencies, bug):
        super().__init__()
        self.qkv = linear_of(source.q_proj, source.k_proj, source.v_proj)
        self.out = linear_of(source.o_proj, transposed=bug == "transposed weight")
        self.drop = nn.Dropout(0.1 * (bug == "dropout"))
        self.register_buffer("frequencies", frequencies)
        self.bug = bug

    def rotated(self, x, positions):
        frequencies = self.frequencies
        if frequencies is None or self.bug == "rotary base":
            base = 50_000 if self.bug == "rotary base" else 10_000
            frequencies = base ** (-torch.arange(0, 16, 2) / 16)
        angles = positions[:, None] * frequencies.float()
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = (
            (x[..., ::2], x[..., 1::2]) if self.bug == "rotary pairs" else x.chunk(2, -1)
        )
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)

    def forward(self, x, start, cache):
        batch, length, width = x.shape
        q, k, v = self.qkv(x).view(batch, length, -1, 16).transpose(1, 2).split([4, 2, 2], 1)
        positions = torch.arange(start, start + length)
        key_positions = positions.clamp(max=8) if self.bug == "late positions" else positions
        q, k = (
            self.rotated(q, positions + (self.bug == "positions")),
            self.rotated(k, key_positions),
        )
        if self in cache:
            k, v = (torch.cat(pair, 2) for pair in zip(cache[self], (k, v), strict=True))
        cache[self] = k, v
        if self.bug == "order of heads":
            k, v = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1)
        else:
            k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        scores = q @ k.mT / math.sqrt(width if self.bug == "scale" else 16)
        distances = positions[:, None] - torch.arange(k.shape[2])
        hidden = distances < -(self.bug == "mask")
        hidden = hidden | (distances > 8) if self.bug == "window" else hidden
        weights = scores.masked_fill(hidden, -math.inf).float().softmax(-1).to(x.dtype)
        return self.drop(self.out((weights @ v).transpose(1, 2).reshape(x.shape)))


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, has_wrong_gradient):
        ctx.save_for_backward(x)
        ctx.has_wrong_gradient = has_wrong_gradient
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        gate = x.sigmoid()
        return g * gate * (1 + x * (1 if ctx.has_wrong_gradient else 1 - gate)), None


class FeedForward(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.gate_up = linear_of(source.gate_proj, source.up_proj)
        self.down, self.bug = linear_of(source.down_proj), bug

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        if self.bug == "swapped halves":
            gate, up = up, gate
        if self.bug == "activation":
            return self.down(functional.gelu(gate) * up)
        return self.down(Silu.apply(gate, self.bug == "backward formula") * up)


class Block(nn.Module):
    def __init__(self, source, frequencies, bug):
        super().__init__()
        self.norm1, self.bug = Norm(source.input_layernorm, bug), bug
        self.attention = Attention(source.self_attn, frequencies, bug)
        self.norm2 = Norm(source.post_attention_layernorm, None)
        self.ffn = FeedForward(source.mlp, bug)

    def forward(self, x, start, cache):
        middle = x + self.attention(self.norm1(x), start, cache)
        return (middle.detach() if self.bug == "detached" else middle) + self.ffn(
            self.norm2(middle)
        )


class Port(nn.Module):
    """With `own_tables`, it computes its rotary frequencies, where Transformers stores them."""

    def __init__(self, source, bug=None, own_tables=False):
        super().__init__()
        frequencies = None if own_tables else source.model.rotary_emb.inv_freq.clone()
        self.tokens = nn.Embedding.from_pretrained(source.model.embed_tokens.weight.clone(), False)
        self.blocks = nn.ModuleList(
            Block(layer, frequencies, bug if i == BUGGY_LAYER else None)
            for i, layer in enumerate(source.model.layers)
        )
        self.final, self.head = Norm(source.model.norm, None), linear_of(source.lm_head)

    def forward(self, ids, start=0, cache=None):
        x, cache = self.tokens(ids), {} if cache is None else cache
        for block in self.blocks:
            x = block(x, start, cache)
        return self.head(self.final(x))

    def decode(self, ids):
        """The same logits from a prompt of 4 tokens, and then one token at a time."""
        cache = {}
        steps = [self(ids[:, :4], 0, cache)]
        steps += [self(ids[:, i : i + 1], i, cache) for i in range(4, ids.shape[1])]
        return torch.cat(steps, 1)
