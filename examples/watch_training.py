"""Train a small attention model in float16 until it fails, then audit and tune the failed step.

The model learns to look up a value by its key. As the learning rate warms up, its attention scores
keep growing, as they do in large models with no norm on their queries and keys, and they overflow.
It needs the `torch` extra, and downloads nothing.
"""

import tempfile
from pathlib import Path

import torch
from torch import nn

import pynative as pn

WIDTH, PAIRS, MAX_STEPS = 32, 8, 2000


class Scores(nn.Module):
    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        return queries @ keys.mT / WIDTH**0.5


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.scores = Scores()

    def forward(self, wanted: torch.Tensor, keys: torch.Tensor, values: torch.Tensor):
        return self.scores(self.query(wanted), self.key(keys)).softmax(-1) @ values


class Lookup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.keys, self.values = nn.Embedding(WIDTH, WIDTH), nn.Embedding(WIDTH, WIDTH)
        self.attention, self.head = Attention(), nn.Linear(WIDTH, WIDTH)

    def forward(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """The logits of the value that belongs to each key."""
        embedded = self.keys(keys)
        return self.head(self.attention(embedded, embedded, self.values(values)))


def new_model() -> Lookup:
    torch.manual_seed(0)
    return Lookup()


def train(model: Lookup, steps: int) -> int:
    """An ordinary mixed-precision loop. It returns how many steps had a finite loss."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 200)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for step in range(steps):
        keys, values = torch.rand(16, WIDTH).argsort()[:, :PAIRS], torch.randint(WIDTH, (16, PAIRS))
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.cross_entropy(model(keys, values).mT, values)
        if not loss.isfinite():
            return step
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        warm_up.step()
    return steps


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path, model = Path(folder, "failure.pt"), new_model()
        pn.torch.watch(model, path)  # The only line that the real run needs.
        failed_at = train(model, MAX_STEPS)
        print(f"The loss stayed finite for {failed_at} steps.")

        step = pn.torch.replay(Lookup(), path)  # This could be on another machine.
    print(f"\nThe audit:\n{pn.audit(step)}")
    policy = pn.tune_autocast(step)
    print(f"\nThe fix:\n{policy}")

    model = new_model()
    pn.torch.apply(model, policy)
    finite_steps = train(model, 2 * failed_at)
    print(f"With that policy, the same training runs {finite_steps} of {2 * failed_at} steps.")


if __name__ == "__main__":
    main()
