"""The arguments and the folders that transformers' `from_pretrained` takes."""

import json
import os
import shutil
import zipfile

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.hf.reading import read_model
from tests.hf.kinds import save_kind
from tests.hf.tiny import on_ranks, prompts, save_tiny, weight_bytes

IDS = prompts()[0]["input_ids"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama", num_hidden_layers=2, tie_word_embeddings=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


def read(folder, **arguments):
    """The model with the weights that it would be split from."""

    def fill(world):
        model, sources, _ = read_model(world, folder, **arguments)
        state = model.state_dict(keep_vars=True)
        for name, source in sources.items():
            getattr(source, "agree", id)(world)
            values = source.read({}).to(state[name].dtype)
            torch.utils.swap_tensors(state[name], type(state[name])(values))
        return model

    return run_ranks(1, fill)[0]


def assert_as_in_transformers(folder, kind=T.AutoModelForCausalLM, **arguments):
    model, expected = read(folder, **arguments), kind.from_pretrained(folder, **arguments)
    assert type(model) is type(expected)
    assert_close(model(IDS)[0], expected(IDS)[0], atol=0, rtol=0)
    return model


def take_weights(folder):
    weights = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return weights


@pytest.mark.parametrize(
    "arguments",
    [
        {"torch_dtype": torch.bfloat16, "low_cpu_mem_usage": True, "device_map": None},
        {"torch_dtype": "auto", "use_safetensors": True, "weights_only": False},
        {"rms_norm_eps": 0.5, "use_cache": False, "attn_implementation": "eager"},
    ],
    ids=str,
)
def test_arguments_mean_what_they_mean_in_transformers(folder, arguments):
    model = assert_as_in_transformers(folder, **arguments)
    assert model.config.use_cache == arguments.get("use_cache", True)


def test_a_config_is_an_object_or_another_folder(folder, tmp_path):
    config = T.AutoConfig.from_pretrained(folder, rms_norm_eps=0.5)
    config.save_pretrained(tmp_path / "other")
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    models = [read(folder, config=each, use_cache=False) for each in (config, tmp_path / "other")]
    assert [(each.config.rms_norm_eps, each.config.use_cache) for each in models] == [(0.5, False)] * 2
    assert config.use_cache
    generation = T.GenerationConfig(max_new_tokens=3)
    assert read(folder, config=config, generation_config=generation).generation_config == generation


def test_asking_for_fewer_layers_or_other_sizes_only_warns(folder):
    with pytest.warns(UserWarning, match=r"holds model\.layers\.1\."):
        assert_as_in_transformers(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"lacks model\.embed_tokens\.weight, which start at random"):
        table = read(folder, vocab_size=120, ignore_mismatched_sizes=True).lm_head.weight
    assert len(table) == 120 and 0.01 < table.std() < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"use_cahce": False}, "use_cahce= is not available.* Did you mean use_cache="),
        ({"stratgy": "tensor"}, "Did you mean strategy="),
        ({"temperature": 0.5}, r"Pass it to generate\(\)"),
        ({"device_map": "auto"}, "device_map= cannot be used.*meshwright launch -n"),
        ({"load_in_8bit": True}, "quantized"),
        ({"variant": "fp16"}, r"has no model\.fp16\.safetensors .*Check variant="),
        ({"use_safetensors": False}, r"has no pytorch_model\.bin"),
        ({"vocab_size": 120}, r"the config needs \[120, 96\]"),
        ({"model_class": T.AutoModelForTokenClassification}, "To train a new head, pass train=True"),
    ],
)
def test_a_bad_argument_is_named(original, arguments, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        on_ranks(1, original[0], print, **arguments)


@pytest.mark.parametrize("shard_size", ["1GB", "100KB"])
def test_a_variant_is_read_and_not_the_plain_weights(folder, shard_size):
    model = T.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
    model.save_pretrained(folder, variant="fp16", max_shard_size=shard_size)
    assert_as_in_transformers(folder, variant="fp16", dtype=torch.float32)


def test_the_config_may_name_the_weights(folder):
    save_file(
        {name: 2 * each for name, each in load_file(folder / "model.safetensors").items()},
        folder / "b.safetensors",
    )
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "b.safetensors"}))
    assert_as_in_transformers(folder)


def test_each_rank_reads_only_its_part_of_pickled_shards(original, folder, monkeypatch):
    weights = take_weights(folder)
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(weights)}
    for file in set(files.values()):
        torch.save({name: each for name, each in weights.items() if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: (counts.append(preadv(*args)), counts[-1])[1])

    def work(model):
        sizes = [
            model.num_parameters(),
            model.num_parameters(exclude_embeddings=True),
            model.model.num_parameters(),
        ]
        return weight_bytes(model), sizes, model(IDS).logits

    results = on_ranks(2, folder, work)
    assert sum(counts) == sum(each[0] for each in results) < 1.05 * weight_bytes(original[1])
    assert_close([each[1:] for each in results], [work(original[1])[1:]] * 2)


def as_views(weights, path):
    flat = torch.cat([each.flatten() for each in weights.values()]).split(
        [e.numel() for e in weights.values()]
    )
    torch.save({name: part.view(weights[name].shape) for name, part in zip(weights, flat, strict=True)}, path)


def compressed(weights, path):
    torch.save(weights, plain := path.with_suffix(".pt"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


@pytest.mark.filterwarnings("ignore:.*every rank reads all of it")
@pytest.mark.parametrize(
    "save",
    [
        as_views,
        compressed,
        lambda weights, path: torch.save(
            {name: each.t().contiguous().t() for name, each in weights.items()}, path
        ),
        lambda weights, path: torch.save(
            {name: torch.nn.Parameter(each) for name, each in weights.items()}, path
        ),
        lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
        lambda weights, path: torch.save({f"_orig_mod.{name}": each for name, each in weights.items()}, path),
        lambda weights, path: save_file(
            {name.replace(".0.", ".0._orig_mod."): each for name, each in weights.items()},
            path.with_name("model.safetensors"),
        ),
    ],
    ids=["views", "compressed", "transposed", "parameters", "old format", "compiled", "compiled layer"],
)
def test_however_the_weights_were_saved(original, folder, save):
    save(take_weights(folder), folder / "pytorch_model.bin")
    assert_close(read(folder).state_dict(), original[1].state_dict(), atol=0, rtol=0)


def test_a_pickle_is_never_run(folder):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save(take_weights(folder) | {"extra": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(mw.MeshwrightError, match="holds more than tensors and is not run"):
        read(folder, weights_only=False)
    assert not (folder / "ran").exists()


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("task", "kind"),
    [("CAUSAL_LM", T.AutoModelForCausalLM), ("SEQ_CLS", T.AutoModelForSequenceClassification)],
)
def test_an_adapters_folder_names_its_model(folder, tmp_path, task, kind):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type=task)
    adapted = peft.get_peft_model(kind.from_pretrained(folder), config).eval()
    adapted.save_pretrained(tmp_path / "lora")
    assert_close(on_ranks(2, tmp_path / "lora", lambda model: model(IDS).logits), [adapted(IDS).logits] * 2)
    with pytest.raises(mw.MeshwrightError, match="is an adapter, and adapter= gives another"):
        read(tmp_path / "lora", adapter=config)


@pytest.mark.parametrize(("is_tied", "name"), [(True, "LlamaForCausalLM"), (False, "LlamaModel")])
def test_a_decoder_without_a_head_generates_if_its_weights_allow(tmp_path, is_tied, name):
    save_tiny(tmp_path, "llama", num_hidden_layers=1, tie_word_embeddings=is_tied).model.save_pretrained(
        tmp_path
    )
    assert type(read(tmp_path)).__name__ == name


def test_what_published_checkpoints_leave_out(tmp_path):
    save_kind(tmp_path / "bert", "masked")
    assert read(tmp_path / "bert", model_class=T.AutoModel, add_pooling_layer=False).pooler is None
    with pytest.warns(UserWarning, match="lacks pooler.dense.weight"):
        read(tmp_path / "bert", model_class=T.AutoModel)
    reference, inputs = save_kind(tmp_path, "wav2vec2")
    weights = take_weights(tmp_path)
    del weights["wav2vec2.masked_spec_embed"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="lacks wav2vec2.masked_spec_embed"):
        assert_close(read(tmp_path)(**inputs).logits, reference(**inputs).logits)


@pytest.mark.exhaustive
def test_a_text_model_refuses_an_image(tmp_path):
    save_tiny(tmp_path, "gemma3_text", num_hidden_layers=1)
    with pytest.raises(mw.MeshwrightError, match="reads only text, and would ignore pixel_values"):
        on_ranks(1, tmp_path, lambda model: model(IDS, pixel_values=torch.ones(1, 3, 4, 4)))
