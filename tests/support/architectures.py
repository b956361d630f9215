"""Tiny random models of many kinds, each with its inputs."""

import torch
import transformers as hf
from torch import nn

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
SIZES |= {"num_hidden_layers": 2}
TOKENS = {"vocab_size": 99, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}


def ids():
    return torch.randint(3, 99, (2, 7))


def text():
    mask = torch.ones(2, 7, dtype=torch.long)
    mask[1, 5:] = 0
    return {"input_ids": ids(), "attention_mask": mask}


def images():
    return torch.randn(4, 3, 32, 32)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.merge = self.block(3, 8), self.block(8, 16), self.block(16, 8)
        self.up = nn.ConvTranspose2d(16, 8, 2, stride=2)
        self.out = nn.Conv2d(8, 2, 1)

    @staticmethod
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1)
        return nn.Sequential(
            convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True), nn.Dropout2d(0.1)
        )

    def forward(self, x):
        skip = self.down(x)
        low = self.up(self.bottom(nn.functional.max_pool2d(skip, 2)))
        return self.out(self.merge(torch.cat([skip, low], dim=1)))


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 64}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **TOKENS,
        d_model=32,
        num_mel_bins=8,
        max_source_positions=10,
        max_target_positions=24,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        dropout=0.1,
    )
    inputs = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": ids()}
    return hf.WhisperForConditionalGeneration(config), inputs


def t5():
    config = hf.T5Config(
        **TOKENS, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config), {**text(), "decoder_input_ids": ids()}


DECODER = {**SIZES, **TOKENS, "num_key_value_heads": 2, "attention_dropout": 0.1}
BUILDERS = {
    "bert": lambda: (hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=99)), text()),
    "gpt2": lambda: (
        hf.GPT2LMHeadModel(hf.GPT2Config(**TOKENS, n_embd=32, n_layer=2, n_head=4)),
        text(),
    ),
    "llama": lambda: (hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text()),
    "t5": t5,
    "mixtral": lambda: (
        hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER, num_local_experts=4)),
        text(),
    ),
    "whisper": whisper,
    "vit": lambda: (
        hf.ViTForImageClassification(
            hf.ViTConfig(**SIZES, image_size=32, patch_size=8, hidden_dropout_prob=0.1)
        ),
        {"pixel_values": images()},
    ),
    "resnet": lambda: (
        hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
        ),
        {"pixel_values": images()},
    ),
    "lstm": lambda: (nn.LSTM(8, 16, num_layers=2, dropout=0.1), {"input": torch.randn(5, 3, 8)}),
    "encoder_layer": lambda: (
        nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
        {"src": torch.randn(2, 7, 32)},
    ),
    "unet": lambda: (UNet(), {"x": images()}),
}


def build(name):
    """The same model and inputs each time."""
    torch.manual_seed(0)
    return BUILDERS[name]()


def main_output(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def loss_of(model, inputs):
    out = main_output(model(**inputs)).float().flatten(0, -2)
    return nn.functional.cross_entropy(out, torch.arange(len(out)) % out.shape[-1])
