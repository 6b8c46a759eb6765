"""Files that are damaged, or hold what cannot be honoured."""

import random
import struct

import gguf
import numpy as np
import pytest

from meshwright.errors import LoadError
from meshwright.weights.gguf_file import read_header
from tests.gguf.editing import edited, opened
from tests.gguf.make_files import FILES, MODELS
from tests.gguf.vocabularies import BYTE_LEVEL, SENTENCEPIECE, with_vocabulary

WHOLE = (FILES / "llama.gguf").read_bytes()
ONES = np.ones(16, "f4")


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'.*reads only gemma2"),
        ({"general.type": "adapter"}, {}, "not a language model: its type is 'adapter'"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal is False, which .* not support"),
        ({"llama.pooling_type": 3}, {}, "llama.pooling_type is 3"),
        ({"llama.logit_scale": 0.5}, {}, "llama.logit_scale is 0.5"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "rope.scaling.type is 'dynamic'"),
        ({"llama.rope.scaling.attn_factor": 2.0}, {}, "rope.scaling.attn_factor is 2.0"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "there is a tensor rope_freqs.weight"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count is 4"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"head_count_kv is \[2, 1\]"),
        ({"llama.attention.head_count_kv": 4}, {}, r"attn_k.weight has shape \[16, 16\], .* \[32, 16\]"),
        ({"llama.attention.head_count": None}, {}, "llama.attention.head_count is missing"),
        ({"llama.block_count": 1}, {}, "it holds blk.1.*, and block_count is 1"),
        ({"llama.block_count": 2**30}, {}, "it has no blk.1073741823"),
        ({"llama.block_count": "2"}, {}, "block_count is '2', and not a size"),
        ({"llama.vocab_size": 33}, {}, "32 rows, and vocab_size is 33"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"tokenizer.ggml.eos_token_id": 32}, {}, "eos_token_id is 32, and not one of"),
        ({}, {"blk.1.ffn_norm.weight": None}, "it has no blk.1.ffn_norm.weight"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "there is a tensor blk.0.attn_q_norm.weight"),
        ({}, {"rope_freqs.weight": np.array([1, 4, 2, 4], "f4")}, "in another way than Llama 3"),
        ({}, {"rope_freqs.weight": np.zeros(4, "f4")}, "not positive"),
        (
            {},
            {"blk.0.ffn_up.weight": (np.zeros((12, 66), "u1"), gguf.GGMLQuantizationType.IQ2_XXS)},
            r"type IQ2_XXS \(such as blk.0.ffn_up.weight\).* It reads .*Q4_K",
        ),
    ],
)
def test_refused_when_the_config_is_read(tmp_path, keys, tensors, message):
    with pytest.raises(LoadError, match=message) as caught:
        opened(edited(tmp_path / "x.gguf", "llama", keys, tensors)).config()
    assert "x.gguf" in str(caught.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "only 0 bytes"),
        (b"<html>Not found</html>", "not a GGUF file"),
        (b"version https://git-lfs", "git lfs pull"),
        (b"GGUF\0\0\0\3" + WHOLE[8:], "big-endian"),
        (b"GGUF\1\0\0\0" + WHOLE[8:], "version 1"),
        (WHOLE[:8] + struct.pack("<Q", 2**62) + WHOLE[16:], "damaged: tensor .* of 4611686018427387904"),
        (WHOLE[:16] + struct.pack("<Q", 2**62) + WHOLE[24:], "damaged"),
        (WHOLE[:300], "runs past the end"),
        (WHOLE[:-40], "ends at byte .*, and the file has"),
        (WHOLE + bytes(64), "last 64 bytes belong to no tensor"),
        (WHOLE.replace(b"blk.1.ffn_up.bias", b"blk.0.ffn_up.bias"), "blk.0.ffn_up.bias twice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_damaged_file(tmp_path, data, message):
    (tmp_path / "x.gguf").write_bytes(data)
    with pytest.raises(LoadError, match=f"x.gguf.*{message}"):
        opened(tmp_path / "x.gguf").config()


@pytest.mark.parametrize("name", ["mixtral-Q4_K_M", "gpt2"])
def test_the_header_is_as_gguf_reads_it(name):
    header, reader = read_header(FILES / f"{name}.gguf"), gguf.GGUFReader(FILES / f"{name}.gguf")
    assert {key: (each.offset, each.shape[::-1], each.type_name) for key, each in header.tensors.items()} == {
        each.name: (each.data_offset, tuple(each.shape), each.tensor_type.name) for each in reader.tensors
    }
    for key, value in header.metadata.items():
        if not key.endswith("tags"):
            assert value == pytest.approx(reader.fields[key].contents())


def mutated(data, header_bytes, rng):
    data, at = bytearray(data), rng.randrange(header_bytes)
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 8] = struct.pack("<Q", rng.choice([0, 1, 2**31 - 1, 2**32, 2**63, 2**64 - 1]))
        case 2:
            data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        case _:
            data[at] ^= 1 << rng.randrange(8)
    return data


@pytest.mark.filterwarnings("ignore:.*does not say how")
@pytest.mark.parametrize("rounds", [25, pytest.param(800, marks=pytest.mark.exhaustive)])
def test_a_fuzzed_header_is_read_or_refused_by_a_check(tmp_path, rounds):
    rng = random.Random(rounds)
    files = [FILES / f"{name}.gguf" for name in MODELS if name != "mistral"]
    files += [
        with_vocabulary(tmp_path / f"{i}.gguf", each) for i, each in enumerate([BYTE_LEVEL, SENTENCEPIECE])
    ]
    for file in files:
        data, end = file.read_bytes(), min(each.offset for each in read_header(file).tensors.values())
        for index in range(rounds):
            (path := tmp_path / f"{file.stem}-{index}.gguf").write_bytes(mutated(data, end, rng))
            try:
                repository = opened(path)
                repository.config(), repository.generation_config(), repository.tokenizer()("hello")
            except LoadError as error:
                assert error.__cause__ is None and path.name in str(error)
            path.unlink()
