"""Tiny models in float64 and without dropout, each with batches that have a loss."""

import torch
import transformers
from torch import nn

from tests.hf.tiny import VOCABULARY, tiny_config
from tests.training import small
from tests.training.small import Small

CAUSAL = ("llama", "qwen3", "gpt2", "gpt_neox", "phi3", "mixtral")
NAMES = (*CAUSAL, "bert", "t5", "whisper", "vit", "resnet", "encoder")
SIZES = {"hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 3, "num_hidden_layers": 2}


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(12, 3, 10, dropout=0.0, batch_first=True)
        self.body = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, x, y):
        return nn.functional.mse_loss(self.body(x), y)


def build(name, seed=0):
    torch.manual_seed(seed)
    if name in ("encoder", "small"):
        model = Encoder() if name == "encoder" else Small()
    else:
        kind, config = _config(name)
        for key, value in vars(config).items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
        model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    with torch.no_grad():  # biases of zero and norms of one would hide mistakes
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.double().train()


def _config(name):
    text = {"vocab_size": VOCABULARY, "pad_token_id": 0, "decoder_start_token_id": 1, "use_cache": False}
    if name in CAUSAL:
        experts = {"experts_implementation": "batched_mm"} if name == "mixtral" else {}
        options = {
            "num_hidden_layers": 2,
            "use_cache": False,
            "tie_word_embeddings": name in ("gpt2", "qwen3"),
        }
        return "CausalLM", tiny_config(name, **options, **experts)
    if name == "bert":
        return "MaskedLM", transformers.BertConfig(**SIZES, vocab_size=VOCABULARY, max_position_embeddings=16)
    if name == "t5":
        return "Seq2SeqLM", transformers.T5Config(
            d_model=24, d_kv=4, d_ff=20, num_layers=2, num_heads=3, **text
        )
    if name == "whisper":
        sizes = {"ffn_dim": 20, "layers": 1, "attention_heads": 3}
        sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
        config = transformers.WhisperConfig(
            d_model=24, num_mel_bins=4, max_source_positions=5, **sizes, **text
        )
        return "SpeechSeq2Seq", config
    labels = {"num_labels": 5, "problem_type": "single_label_classification"}
    if name == "vit":
        return "ImageClassification", transformers.ViTConfig(**SIZES, image_size=8, patch_size=4, **labels)
    config = transformers.ResNetConfig(embedding_size=6, hidden_sizes=[8, 12], depths=[1, 1], **labels)
    return "ImageClassification", config


def batch(name, step=0, rows=5, length=6):
    random = torch.Generator().manual_seed(step)

    def floats(*shape):
        return torch.randn(rows, *shape, generator=random, dtype=torch.float64)

    if name == "encoder":
        return {"x": floats(length, 12), "y": floats(length, 12)}
    if name in ("vit", "resnet"):
        side = 8 if name == "vit" else 16
        return {"pixel_values": floats(3, side, side), "labels": torch.randint(5, (rows,), generator=random)}
    call = small.batch(step, rows, length)
    if name == "whisper":
        return {"input_features": floats(4, 10), "labels": call["labels"]}
    return call if name == "small" else call | {"attention_mask": (call["labels"] >= 0).long()}


def batches(name):
    return [batch(name, step, *shape) for step, shape in enumerate(small.SHAPES)]
