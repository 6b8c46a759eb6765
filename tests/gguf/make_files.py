"""Makes files/ with llama.cpp's converter and quantizer, and keeps the logits of the original models.

After `make bench` has built llama.cpp, run `python -m tests.gguf.make_files` in the repository's root.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

FILES = Path(__file__).parent / "files"
LLAMA = Path(__file__).parents[2] / ".venv-llama"
SOURCES = LLAMA / "source/vendor/llama.cpp"
IDS = torch.arange(40)[None] * 7 % 31
"""Longer than the windows, and than the context that Phi-3's short factors are for."""
KEPT = [0, 3, 20, 39]

SIZES = {"vocab_size": 32, "num_hidden_layers": 2, "max_position_embeddings": 128, "pad_token_id": None}
DECODER = SIZES | {
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-3,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
LOCAL_EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 8}
WIDE = {"hidden_size": 256, "intermediate_size": 32, "head_dim": 16, "num_hidden_layers": 1}


def rope(kind, theta=500.0, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **settings}}


STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = rope("llama3", 50.0, low_freq_factor=0.5, high_freq_factor=3.0, **STRETCHED)
LONG = rope("longrope", short_factor=[1.0, 1.2, 1.5], long_factor=[1.5, 3.0, 6.0], partial_rotary_factor=0.75)
GEMMA = {"query_pre_attn_scalar": 8, "sliding_window": 5}
GEMMA_ROPE = {
    "full_attention": rope("linear", factor=8.0)["rope_parameters"],
    "sliding_attention": rope("default", 30.0)["rope_parameters"],
}
MODELS = {
    "llama": ("llama", LLAMA3 | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama-fused": ("llama", rope("linear", factor=2.0) | {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", LOCAL_EXPERTS),
    "qwen2": ("qwen2", rope("yarn", beta_fast=4.0, beta_slow=0.5, **STRETCHED)),
    "qwen3": ("qwen3", rope("yarn", attention_factor=1.3, **STRETCHED) | {"tie_word_embeddings": True}),
    "qwen2moe": ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 10}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA_ROPE}),
    "phi3": (
        "phi3",
        LONG
        | {"num_attention_heads": 2, "num_key_value_heads": 1}
        | {"original_max_position_embeddings": 32, "sliding_window": 9},
    ),
    "gpt2": ("gpt2", {"n_embd": 12, "n_head": 2, "n_ctx": 128}),
    "gpt-oss": ("gpt_oss", LOCAL_EXPERTS | rope("yarn", truncate=False, **STRETCHED) | {"sliding_window": 5}),
}
QUANTIZED = {
    "mixtral-Q4_K_M": ("mixtral", LOCAL_EXPERTS | WIDE | {"num_local_experts": 2}),
    "gpt-oss-MXFP4_MOE": ("gpt_oss", LOCAL_EXPERTS | WIDE | {"hidden_size": 32}),
}
QUANTIZE = """
import ctypes, sys, llama_cpp
settings = llama_cpp.llama_model_quantize_default_params()
settings.ftype, settings.nthread = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + sys.argv[3]), 1
sys.exit(llama_cpp.llama_model_quantize(sys.argv[1].encode(), sys.argv[2].encode(), ctypes.byref(settings)))
"""


def original(kind, settings):
    torch.manual_seed(0)
    sizes = (SIZES if kind == "gpt2" else DECODER) | {"bos_token_id": None, "eos_token_id": None}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes | settings)).eval()
    with torch.no_grad():  # biases of zero and norms of one would hide mistakes
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * model.config.hidden_size**-0.5
    return model


def convert(model, path, **options):
    import gguf
    from conversion import get_model_class

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        counted = {"model": {"vocab": [""] * model.config.vocab_size}, "added_tokens": []}  # for Gemma 3
        Path(folder, "tokenizer.json").write_text(json.dumps(counted))
        kind = get_model_class(type(model).__name__)
        converter = kind(Path(folder), gguf.LlamaFileType.ALL_F32, path, model_name=path.stem, **options)

        def no_vocabulary():
            converter.gguf_writer.add_tokenizer_model("none")
            converter.gguf_writer.add_vocab_size(model.config.vocab_size)

        converter.set_vocab = no_vocabulary
        converter.write()


def main():
    sys.path[:0] = map(str, (SOURCES, SOURCES / "gguf-py", LLAMA / "source/for-converter"))
    logits = {}
    for name, (kind, settings) in MODELS.items():
        model = original(kind, settings)
        options = {"fuse_qkv": True} if "fused" in name else {}
        options |= {"split_max_tensors": 8} if name == "mistral" else {}
        convert(model, FILES / f"{name}.gguf", **options)
        with torch.no_grad():
            logits[name] = torch.cat([model(IDS[:, :4]).logits[0, -1:], model(IDS).logits[0, KEPT]])
    save_file(logits, FILES / "logits.safetensors")
    for name, (kind, settings) in QUANTIZED.items():
        with tempfile.TemporaryDirectory() as folder:
            convert(original(kind, settings), dense := Path(folder, f"{name}.gguf"))
            arguments = [dense, FILES / dense.name, name.rpartition("-")[2]]
            subprocess.run([LLAMA / "bin/python", "-c", QUANTIZE, *arguments], check=True)


if __name__ == "__main__":
    main()
