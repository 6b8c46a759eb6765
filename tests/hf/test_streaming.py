"""Streamed text adds up to the decoding of all tokens at once."""

import random

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from meshwright.hf.streaming import streamer_for

TEXT = "Größe , 你好 🙂 don't\n  stop ."


def byte_level():
    vocabulary = {each: index for index, each in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def byte_fallback():
    """As Llama 2 has it."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyz"]
    tokenizer = Tokenizer(
        models.BPE({each: index for index, each in enumerate(pieces)}, [], byte_fallback=True)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")


def streamed(tokenizer, ids, capsys):
    """What is written after each token, and at the end."""
    streamer, pieces = streamer_for(tokenizer), []
    streamer.put(torch.tensor([[1, 2, 3]]))
    for token in ids:
        streamer.put(torch.tensor([token]))
        pieces.append(capsys.readouterr().out)
    streamer.end()
    return [*pieces, capsys.readouterr().out]


@pytest.mark.parametrize("make", [byte_level, byte_fallback, ByT5Tokenizer])
def test_text_that_is_cut_off_anywhere(make, capsys):
    tokenizer = make()
    ids = tokenizer.encode(TEXT, add_special_tokens=False)
    for end in (0, 3, 5, len(ids)):
        own = [*ids[:end], tokenizer.eos_token_id]
        assert (
            "".join(streamed(tokenizer, own, capsys))
            == tokenizer.decode(own, skip_special_tokens=True) + "\n"
        )


def test_each_character_comes_with_its_last_token(capsys):
    tokenizer = byte_level()
    assert streamed(tokenizer, tokenizer.encode("aö b"), capsys) == ["a", "", "ö", " ", "b", "\n"]


def test_random_bytes_add_up(capsys):
    tokenizer, draw = byte_level(), random.Random(0)
    for _ in range(100):
        ids = draw.choices(range(len(tokenizer)), k=20)
        assert (
            "".join(streamed(tokenizer, ids, capsys))
            == tokenizer.decode(ids, skip_special_tokens=True) + "\n"
        )


def test_text_goes_on_after_a_stray_byte(capsys):
    tokenizer = byte_fallback()
    ids = tokenizer.convert_tokens_to_ids(["a", "<0x41>", "<0xFF>", "b", "c", "▁", "d"])
    assert streamed(tokenizer, ids, capsys) == [
        "a",
        "A",
        "",
        "\N{REPLACEMENT CHARACTER}b",
        "c",
        " ",
        "d",
        "\n",
    ]
