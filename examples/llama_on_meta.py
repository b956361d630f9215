"""Record the casts of a transformer of 7 billion parameters, with no weights in memory.

On the meta device a tensor has a shape and a dtype, and no data. The sizes are Llama 2 7B's.

python examples/llama_on_meta.py
"""

import pynative as pn

LAYERS, WIDTH, HEADS, HIDDEN, VOCABULARY = 32, 4096, 32, 11008, 32000
HEAD_SIZE = WIDTH // HEADS


def make_weights() -> dict[str, pn.Parameter]:
    """Every weight by name, on the default device. A dense layer's is (out, in)."""
    layer = {
        "attention_norm": (WIDTH,),
        **dict.fromkeys(("query", "key", "value", "output"), (WIDTH, WIDTH)),
        "mlp_norm": (WIDTH,),
        "gate": (HIDDEN, WIDTH),
        "up": (HIDDEN, WIDTH),
        "down": (WIDTH, HIDDEN),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    shapes |= {"embedding": (VOCABULARY, WIDTH), "norm": (WIDTH,), "head": (VOCABULARY, WIDTH)}
    return {name: pn.Parameter(pn.empty(shape), name=name) for name, shape in shapes.items()}


def rotate(x: pn.Tensor, angles: pn.Tensor) -> pn.Tensor:
    """Rotary position embedding."""
    first, second = pn.split(x, 2, axis=-1)
    cos, sin = pn.cos(angles), pn.sin(angles)
    return pn.concat([first * cos - second * sin, second * cos + first * sin], axis=-1)


def layer(x: pn.Tensor, angles: pn.Tensor, weights: dict[str, pn.Parameter], i: int) -> pn.Tensor:
    def weight(name: str) -> pn.Parameter:
        return weights[f"layers.{i}.{name}"]

    def heads(h: pn.Tensor) -> pn.Tensor:
        return h.reshape(-1, HEADS, HEAD_SIZE).transpose(1, 0, 2)

    h = pn.rms_norm(x, weight("attention_norm"))
    query = rotate(heads(pn.linear(h, weight("query"))), angles)
    key = rotate(heads(pn.linear(h, weight("key"))), angles)
    value = heads(pn.linear(h, weight("value")))
    attended = pn.scaled_dot_product_attention(query, key, value, is_causal=True)
    x = x + pn.linear(attended.transpose(1, 0, 2).reshape(-1, WIDTH), weight("output"))

    h = pn.rms_norm(x, weight("mlp_norm"))
    gated = pn.silu(pn.linear(h, weight("gate"))) * pn.linear(h, weight("up"))
    return x + pn.linear(gated, weight("down"))


def forward(tokens: pn.Tensor, weights: dict[str, pn.Parameter]) -> pn.Tensor:
    frequencies = 10000.0 ** (pn.arange(0, HEAD_SIZE, 2) / -HEAD_SIZE)
    angles = pn.arange(len(tokens))[:, None] * frequencies
    x = pn.embedding(tokens, weights["embedding"])
    for i in range(LAYERS):
        with pn.scope(f"layers.{i}"):
            x = layer(x, angles, weights, i)
    return pn.linear(pn.rms_norm(x, weights["norm"]), weights["head"])


def main() -> None:
    with pn.device("meta"):
        weights = make_weights()
        tokens = pn.zeros(2048, dtype=pn.int64)
        with pn.autocast(pn.float16), pn.record() as calls:
            logits = forward(tokens, weights)
    casts = calls.casts()
    print(f"{sum(each.size for each in weights.values()):,} parameters give {logits.spec}")
    print(f"in {len(calls):,} calls, with {sum(row.count for row in casts):,} casts:\n")
    print(casts)


if __name__ == "__main__":
    main()
