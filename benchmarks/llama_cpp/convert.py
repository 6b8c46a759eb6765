"""Writes a Llama with bfloat16 weights as a GGUF file without a tokenizer, in bfloat16 or float32.

    python convert.py FOLDER TYPE PATH

TYPE may also be one of llama.cpp's quantized types, such as Q4_0, which its own quantizer then makes.
"""

import ctypes
import json
import sys
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import safetensors

SILENT = llama_cpp.llama_log_callback(lambda *_: None)


def interleaved(weight, heads):
    """llama.cpp rotates neighbours, where transformers rotates the halves of a head."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def quantize(folder, kind, path):
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    llama_cpp.llama_log_set(SILENT, None)
    with tempfile.NamedTemporaryFile(suffix=".gguf") as dense:
        convert(folder, "bfloat16", dense.name)
        assert not llama_cpp.llama_model_quantize(dense.name.encode(), path.encode(), ctypes.byref(settings))


def convert(folder, dtype, path):
    if dtype.startswith("Q"):
        quantize(folder, dtype, path)
        return
    config = json.loads(Path(folder, "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in safetensors.deserialize(Path(folder, "model.safetensors").read_bytes()):
        assert stored["dtype"] == "BF16", f"{name} is not in bfloat16"
        bits = np.frombuffer(stored["data"], np.uint16).reshape(stored["shape"])
        if count := heads.get(name.split(".")[-2]):
            bits = interleaved(bits, count)
        own = names.get_name(name, try_suffixes=[".weight"])
        if dtype == "float32" or bits.ndim == 1:  # it takes the weights of norms in float32 only
            writer.add_tensor(own, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            writer.add_tensor(own, bits.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(*sys.argv[1:])
