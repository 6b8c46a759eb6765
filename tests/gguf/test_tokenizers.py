from pathlib import Path

import pytest
from transformers import AutoTokenizer

from meshwright.errors import LoadError
from meshwright.hf.gguf.metadata import Metadata
from meshwright.hf.gguf.tokenizer import tokenizer_of
from meshwright.hf.gguf.vocabulary import Vocabulary
from meshwright.weights.gguf_file import read_header
from tests.gguf.editing import opened
from tests.gguf.make_files import FILES, SOURCES
from tests.gguf.vocabularies import BYTE_LEVEL, SENTENCEPIECE, with_vocabulary


@pytest.mark.parametrize(
    ("vocabulary", "changes", "text", "expected"),
    [
        (BYTE_LEVEL, {}, "hello he12<think>", "hell o Ġhe 1 2 <think>"),
        (BYTE_LEVEL, {"pre": "llama-bpe"}, "hello12", "<s> hello 12"),
        (BYTE_LEVEL, {"pre": "llama-bpe", "add_bos_token": False}, "he", "he"),
        (BYTE_LEVEL, {"pre": "gpt-2", "add_eos_token": True}, "12", "12 <|im_end|>"),
        (BYTE_LEVEL, {"pre": "smollm", "add_bos_token": True}, "12", "<s> 1 2"),
        (SENTENCEPIECE, {}, "hello é", "<s> ▁h el lo ▁ <0xC3> <0xA9>"),
        (SENTENCEPIECE, {"add_space_prefix": False, "add_bos_token": False}, "hello he", "h el lo ▁ he"),
    ],
)
def test_text_is_cut_as_the_keys_say(tmp_path, vocabulary, changes, text, expected):
    tokenizer = opened(with_vocabulary(tmp_path / "x.gguf", vocabulary, **changes)).tokenizer()
    tokenizer.save_pretrained(tmp_path / "saved")
    for each in (tokenizer, AutoTokenizer.from_pretrained(tmp_path / "saved")):
        ids = each(text)["input_ids"]
        assert each.convert_ids_to_tokens(ids) == expected.split()
        assert each.decode(ids, skip_special_tokens=True) == text
        assert len(each) == 32


def test_the_chat_template_and_the_tokens_that_end_a_reply(tmp_path):
    repository = opened(with_vocabulary(tmp_path / "a.gguf", BYTE_LEVEL, eot_token_id=4))
    chat = [{"role": "user", "content": "he"}]
    assert repository.tokenizer().apply_chat_template(chat)["input_ids"] == [0, 12, 2]
    assert repository.generation_config().eos_token_id == [2, 4, 1, 3]
    assert opened(FILES / "llama.gguf").generation_config().eos_token_id is None
    tokens = ["<|end|>", "<|call|>", "<|return|>", *BYTE_LEVEL["tokens"][3:]]
    harmony = opened(with_vocabulary(tmp_path / "b.gguf", BYTE_LEVEL, tokens=tokens))
    assert harmony.generation_config().eos_token_id == [2, 1, 3]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "none"}, "holds no tokenizer"),
        ({"model": "rwkv"}, "tokenizer.ggml.model is 'rwkv'"),
        ({"pre": "new"}, "tokenizer.ggml.pre is 'new'"),
        ({"merges": ["h o"]}, "'h o', which makes no token"),
        ({"merges": None}, "merges is missing"),
        ({"token_type": [1]}, "not a list of 32 numbers"),
        ({"tokens": [*BYTE_LEVEL["tokens"], "x"], "token_type": None}, "33 tokens, and its model 32"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_leaves_the_model_usable(tmp_path, changes, message):
    repository = opened(with_vocabulary(tmp_path / "x.gguf", BYTE_LEVEL, **changes))
    assert repository.config().vocab_size == 32
    with pytest.raises(LoadError, match=message):
        repository.tokenizer()


def test_a_guess_at_how_text_is_split_is_announced(tmp_path):
    with pytest.warns(UserWarning, match="qwen2 is assumed"):
        opened(with_vocabulary(tmp_path / "x.gguf", BYTE_LEVEL, "qwen2", pre=None)).tokenizer()


@pytest.mark.exhaustive
@pytest.mark.skipif(not SOURCES.exists(), reason="`make bench` fetches llama.cpp")
@pytest.mark.parametrize(
    "name",
    ["command-r", "deepseek-coder", "gpt-2", "llama-bpe", "llama-spm", "mpt", "phi-3", "qwen2", "starcoder"],
)
def test_real_vocabularies_give_the_tokens_that_llama_cpp_expects(name):
    path = SOURCES / f"models/ggml-vocab-{name}.gguf"
    keys = read_header(path).metadata
    vocabulary = Vocabulary(path, keys, keys["tokenizer.ggml.tokens"].count)
    tokenizer = tokenizer_of(vocabulary, Metadata(path, {}, ""), keys["general.architecture"], 4096)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, line in zip(texts, Path(f"{path}.out").read_text().split("\n"), strict=True):
        if name == "llama-spm" and text.startswith(" "):
            continue  # transformers puts no second space before it, and llama.cpp does
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        assert ids == [int(each) for each in line.split()]
        assert tokenizer.decode(ids) == text
