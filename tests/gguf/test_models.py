"""Files that llama.cpp made, against the models that they were made from."""

import math

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from meshwright.weights.quantized.source import QuantizedSource
from meshwright.weights.safetensors_file import Stored
from meshwright.weights.sources import select
from tests.gguf.editing import edited, logits_of, opened, unsplit, values_of
from tests.gguf.make_files import FILES, MODELS, QUANTIZED
from tests.hf.tiny import on_ranks

LOGITS = load_file(FILES / "logits.safetensors")
CLOSE = {"atol": 5e-5, "rtol": 1e-4}
OPTIONS = {"gemma2": {"attn_implementation": "eager"}}
"""In earlier versions of transformers, the usual attention does not cap its scores."""


def file_of(name):
    return FILES / ("mistral-00002-of-00003.gguf" if name == "mistral" else f"{name}.gguf")


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_the_logits_of_its_original(name):
    assert_close(logits_of(unsplit(file_of(name), **OPTIONS.get(name, {}))), LOGITS[name], **CLOSE)


@pytest.mark.grid(keep="llama$")
@pytest.mark.parametrize("name", MODELS)
def test_split_over_ranks(name):
    for logits in on_ranks(2, file_of(name), logits_of, strategy="tensor", **OPTIONS.get(name, {})):
        assert_close(logits, LOGITS[name], **CLOSE)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_tensors_stay_quantized_and_have_the_values_that_gguf_gives(name, tmp_path):
    dense = opened(edited(tmp_path / "dense.gguf", name, tensors=values_of(name))).tensors()
    sources = opened(file_of(name)).tensors()
    for key, source in sources.items():
        assert_close(source.read({}), dense[key].read({}), msg=key)
        if key.endswith(("q_proj.weight", "gate_up_proj", "down_proj")):
            assert isinstance(source, QuantizedSource), key


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_file_split_over_ranks(name, tmp_path):
    expected = logits_of(unsplit(edited(tmp_path / "dense.gguf", name, tensors=values_of(name))))
    for logits in on_ranks(2, file_of(name), logits_of, strategy="tensor", dtype="float32"):
        assert_close(logits, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["llama-fused", "gpt2", "gpt-oss"])
def test_a_part_of_a_reordered_matrix_is_read_without_the_rest(name, monkeypatch):
    sizes, read = [], Stored.read
    monkeypatch.setattr(
        Stored, "read", lambda self, part: sizes.append(self.shape_of(part)) or read(self, part)
    )
    for key, source in opened(file_of(name)).tensors().items():
        whole = source.read({})
        for dim, size in enumerate(source.shape):
            sizes.clear()
            selection = {dim: [(0, 1), (size - 1, 1)]}
            part = source.read(selection)
            assert part.is_contiguous() and torch.equal(part, select(whole, selection)), key
            assert sum(map(math.prod, sizes)) <= part.numel(), key


def test_the_dtype_is_that_of_the_matrices(tmp_path):
    assert opened(file_of("llama")).config().dtype == torch.float32
    assert opened(file_of("mixtral-Q4_K_M")).config().dtype is None
    for kind, dtype in (("F16", torch.float16), ("BF16", torch.bfloat16)):
        kind, values = gguf.GGMLQuantizationType[kind], values_of("llama")
        narrow = {key: (gguf.quantize(each, kind), kind) for key, each in values.items() if each.ndim == 2}
        file = edited(tmp_path / f"{kind.name}.gguf", tensors=narrow)
        assert opened(file).config().dtype == dtype
        assert_close(logits_of(unsplit(file)), LOGITS["llama"], atol=0.15, rtol=0)


@pytest.mark.parametrize("context", [512, 8192, 131072])
@pytest.mark.parametrize(("factor", "low", "high"), [(32, 1, 4), (8, 1, 1.01), (16, 2, 32)])
def test_llama3_factors_give_the_same_frequencies(tmp_path, context, factor, low, high):
    plain = 5e5 ** -(np.arange(4) / 4)
    kept = np.clip((8192 * plain / (2 * np.pi) - low) / (high - low), 0, 1)
    expected = plain * ((1 - kept) / factor + kept)
    keys = {"llama.rope.freq_base": 5e5, "llama.context_length": context}
    file = edited(tmp_path / "x.gguf", "llama", keys, {"rope_freqs.weight": (plain / expected).astype("f4")})
    assert_close(unsplit(file).model.rotary_emb.inv_freq, torch.tensor(expected).float(), atol=0, rtol=2e-5)


def test_experts_that_are_stored_one_by_one(tmp_path):
    stacks = {key: each for key, each in values_of("mixtral").items() if "_exps" in key}
    single = {key.replace("_exps", f".{i}"): each for key in stacks for i, each in enumerate(stacks[key])}
    file = edited(tmp_path / "x.gguf", "mixtral", tensors=dict.fromkeys(stacks) | single)
    assert_close(logits_of(unsplit(file)), LOGITS["mixtral"], **CLOSE)


def test_a_llama_without_a_bias_after_attention(tmp_path):
    names = [f"blk.{index}.attn_output.bias" for index in range(2)]
    without = edited(tmp_path / "a.gguf", tensors=dict.fromkeys(names))
    zeros = edited(tmp_path / "b.gguf", tensors=dict.fromkeys(names, np.zeros(16, "f4")))
    assert_close(logits_of(unsplit(without)), logits_of(unsplit(zeros)))


def test_sizes_that_a_file_does_not_state_are_those_of_its_tensors(tmp_path):
    needed = ("embedding_length", "head_count", "block_count", "freq_base", "epsilon")
    file = edited(tmp_path / "x.gguf", keep=lambda key: key.endswith(needed))
    assert_close(logits_of(unsplit(file)), LOGITS["llama"], **CLOSE)


def test_settings_that_no_key_holds_or_few_files_have(tmp_path):
    file = edited(tmp_path / "a.gguf", "mixtral", {"llama.attention.sliding_window": 7})
    assert opened(file).config().sliding_window == 7
    file = edited(tmp_path / "b.gguf", "gemma2", {"gemma2.attention.sliding_window_pattern": [False, True]})
    assert opened(file).config().layer_types == ["full_attention", "sliding_attention"]
    first = {key: each for key, each in values_of("gemma2").items() if key.startswith("blk.0.")}
    deep = {key.replace(".0.", f".{index}."): first[key] for key in first for index in range(46)}
    file = edited(tmp_path / "c.gguf", "gemma2", {"gemma2.block_count": 46}, deep)
    assert opened(file).config().query_pre_attn_scalar == 16 // 4


@pytest.mark.exhaustive
def test_gguf_file_is_as_in_transformers(tmp_path):
    ignored = [key for key in values_of("llama") if key.endswith(("bias", "rope_freqs.weight"))]
    edited(tmp_path / "x.gguf", tensors=dict.fromkeys(ignored))
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="x.gguf").eval()
    assert_close(logits_of(unsplit(tmp_path, gguf_file="x.gguf")), logits_of(plain))
