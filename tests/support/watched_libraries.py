"""Failing runs under Trainer, Accelerate, Lightning and DDP, for the tests of `pn.torch.watch`.

`python watched_libraries.py` runs the libraries, and `python watched_libraries.py RANK` one of two
ranks. Each check fails by an assertion. The files go into the current folder.
"""

import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from watched_runs import Net, at, bits, gradient_bits, mean_square, replayed, saved, seeded, train

import pynative as pn


class Spike(nn.Module):
    """The identity, whose gradient is NaN in the call with the number `failing`."""

    def __init__(self, failing):
        super().__init__()
        self.failing = failing
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls += 1
        return x + 0 * (0 * x + (self.calls != self.failing)).sqrt()


def local_gradients(model):
    """A list that gets the bits of each gradient as it is stored, by the weight's position."""
    found = [None] * len(gradient_bits(model))
    for i, weight in enumerate(model.parameters()):
        if weight.requires_grad:
            weight.register_post_accumulate_grad_hook(
                lambda weight, i=i: found.__setitem__(i, bits(weight.grad))
            )
    return found


def assert_failure(make, path, step, gradients, scope):
    assert saved(path) == (step, "backward"), saved(path)
    report = pn.audit(pn.torch.replay(fresh := seeded(make, seed=1), path))
    assert report.culprit.scope == scope, report
    pn.torch.replay(fresh, path)()
    assert gradient_bits(fresh) == gradients


def trainer_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    def make():
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
        model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
        first = model.model.layers[0]
        first.post_attention_layernorm = nn.Sequential(first.post_attention_layernorm, Spike(4))
        lora = LoraConfig(r=2, lora_dropout=0.2, target_modules=["v_proj"], task_type="CAUSAL_LM")
        return get_peft_model(model, lora)

    model, options = seeded(make), {"report_to": "none", "save_strategy": "no", "use_cpu": True}
    gradients = local_gradients(model)
    arguments = TrainingArguments(".", max_steps=4, bf16=True, learning_rate=0.01, **options)
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(32, (32, 6))]
    with pn.torch.watch(model, "trainer.pt"):
        Trainer(model, arguments, train_dataset=dataset).train()
    scope = "base_model.model.model.layers.0.post_attention_layernorm.1"
    assert_failure(make, "trainer.pt", 3, gradients, scope)


def spiked_net(failing=4):
    model = Net(reentrant=False)
    model.norm = nn.Sequential(model.norm, Spike(failing))
    return model


def accelerate_loop():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator, model = Accelerator(mixed_precision="bf16", cpu=True), seeded(spiked_net)
    gradients = local_gradients(model)
    with pn.torch.watch(model, "accelerate.pt"):
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for _ in range(4):
            accelerator.backward(mean_square(model(torch.randn(6, 8))))
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    assert_failure(spiked_net, "accelerate.pt", 3, gradients, "norm.1")


def lightning_module(rank=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.head = spiked_net(), nn.Linear(4, 1)

        def training_step(self, batch, index):
            return mean_square(self.head(self.net(batch).tanh()))

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    model, options = seeded(Module), {"logger": False, "enable_checkpointing": False}
    gradients, path = local_gradients(model), "lightning.pt"
    if rank is not None:
        options |= {"strategy": "ddp", "devices": 2}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=4, precision="bf16-mixed", **options)
    with pn.torch.watch(model, path):
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(64, 8), batch_size=6))
    path = path if rank is None else f"lightning.rank{rank}.pt"
    assert_failure(Module, path, 3, gradients, "net.norm.1")


def two_ranks(rank):
    def ddp():
        model = nn.parallel.DistributedDataParallel(seeded())
        torch.manual_seed(rank)
        return model

    # Only rank 1 overflows in step 1, yet both ranks skip that step.
    options = {"dtype": torch.float16, "set_to_none": False}
    change = at(1, keep=0.0) if rank == 1 else None
    expected = train(ddp(), 3, change, scaler=torch.amp.GradScaler("cpu", 8.0), **options)
    with pn.torch.watch(model := ddp(), "ddp.pt"):
        found = train(model, 3, change, scaler=torch.amp.GradScaler("cpu", 8.0), **options)
        assert found == expected and not os.path.exists(f"ddp.rank{rank}.pt")  # noqa: PTH110
        log = train(model, 2, change, **options)
    path = f"ddp.rank{rank}.pt"
    assert saved(path) == (4, "backward"), saved(path)
    assert replayed(Net, path)[0] == log[1][0]
    assert ("other ranks" in torch.load(path)["message"]) == (rank == 0)
    culprit = pn.audit(pn.torch.replay(Net(), path)).culprit
    assert rank == 0 or culprit.scope == "root"


def main(rank=None):
    if rank is None:
        trainer_with_lora(), accelerate_loop(), lightning_module()
    else:
        store, timeout = dist.FileStore("store", 2), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_PORT": "1"}  # The group exists already.
        two_ranks(rank), lightning_module(rank)
    print("All checks passed.", flush=True)
    os._exit(0)  # Gloo's threads may abort a process that is shutting down.


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
