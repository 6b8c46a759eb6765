"""The ways to name a model that is in GGUF files."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from meshwright.errors import LoadError
from tests.gguf.editing import logits_of, opened, unsplit
from tests.gguf.make_files import FILES
from tests.gguf.vocabularies import BYTE_LEVEL, with_vocabulary
from tests.hf.test_hub import hub  # noqa: F401
from tests.hf.tiny import on_ranks, save_tiny

PARTS = [f"mistral-0000{part}-of-00003.gguf" for part in (1, 2, 3)]


def filled(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(FILES / name, folder)
    return folder


def test_a_folder_with_one_model_or_several(tmp_path):
    filled(tmp_path, *PARTS).joinpath("mmproj-F16.gguf").touch()
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    assert opened(tmp_path).config().model_type == "llama"
    filled(tmp_path, "gpt2.gguf")
    with pytest.raises(LoadError, match=f"several models: gpt2.gguf, {PARTS[0]}. .*--gguf-file"):
        opened(tmp_path).config()
    assert opened(tmp_path, gguf_file="gpt2.gguf").config().name_or_path == str(tmp_path / "gpt2.gguf")
    assert opened(tmp_path.parent, subfolder=tmp_path.name, gguf_file="gpt2.gguf").gguf
    with pytest.raises(LoadError, match=r"no file .*gpt3.gguf. That folder holds gpt2.gguf"):
        opened(tmp_path, gguf_file="gpt3.gguf").config()


def test_other_weights_come_first_unless_the_file_is_named(tmp_path):
    save_tiny(filled(tmp_path, "gpt2.gguf"), "llama", num_hidden_layers=1)
    assert opened(tmp_path, gguf_file=None).gguf is None
    assert unsplit(tmp_path, gguf_file="gpt2.gguf", n_layer=2, use_cache=False).config.use_cache is False


def test_a_file_without_a_suffix_and_one_that_is_replaced(tmp_path):
    for name in ("gpt2", "qwen2"):
        shutil.copy(FILES / f"{name}.gguf", tmp_path / "blob")
        assert opened(tmp_path / "blob").config().model_type == name


def test_parts_that_are_missing_or_misnamed(tmp_path):
    with pytest.raises(LoadError, match=f"no file .*{PARTS[2]}. Put every part"):
        opened(filled(tmp_path, *PARTS[:2]) / PARTS[0]).config()
    shutil.copy(FILES / PARTS[1], tmp_path / PARTS[2])
    with pytest.raises(LoadError, match="is part 2 of 3, and its name says 3 of 3"):
        opened(tmp_path).config()
    with pytest.raises(LoadError, match="is part 1 of 3, and its name says 1 of 1"):
        opened(shutil.copy(FILES / PARTS[0], tmp_path / "x.gguf")).config()


def test_on_the_hub(hub):  # noqa: F811
    filled(hub.folder, "gpt2.gguf", *PARTS)
    options = {"cache_dir": hub.folder.parent / "cache", "token": False}
    config = opened("lab/tiny-GGUF", gguf_file=PARTS[0], **options).config()
    assert config.name_or_path == f"lab/tiny-GGUF/{PARTS[0]}"
    assert not any("gpt2" in path for path in hub.asked)
    assert opened(config.name_or_path, local_files_only=True, **options).tensors()
    with pytest.raises(LoadError, match=r"lab/tiny-GGUF has no x\.gguf"):
        opened("lab/tiny-GGUF/x.gguf", **options).config()
    with pytest.raises(LoadError, match="If it holds GGUF files, name one"):
        opened("lab/tiny-GGUF", **options).config()


@pytest.mark.exhaustive
def test_an_adapter_finds_the_file_that_it_was_trained_on(tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(unsplit(FILES, gguf_file="llama.gguf"), settings)
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_close(on_ranks(1, tmp_path, logits_of)[0], logits_of(model))


@pytest.mark.exhaustive
def test_the_commands(tmp_path):
    def run(*arguments):
        command = [sys.executable, "-m", "meshwright", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    file = with_vocabulary(tmp_path / "x.gguf", BYTE_LEVEL)
    flags = ("--prompt", "he", "--max-new-tokens", 4, "--json", "-n", 2, "--device", "cpu")
    reply = json.loads(run("generate", tmp_path, "--gguf-file", file.name, *flags))
    expected = unsplit(file).generate(torch.tensor([[0, 12, 2]]), max_new_tokens=4)
    assert reply["token_ids"] == expected[0, 3:].tolist()
    run("plan", file, "--mesh", "a=2")
    run("verify", file, "--mesh", "a=2")
