"""Which of a folder's files `weights=` takes each tensor from."""

import json

import pytest
import torch
from safetensors.torch import save_file

import meshwright as mw
from meshwright.weights import meta_init
from meshwright.weights.safetensors_index import INDEX

OLD, NEW = torch.zeros(2), torch.ones(2)


def read(folder, files, index=None, index_name=INDEX):
    for name, tensors in files.items():
        save_file({key: each.clone() for key, each in tensors.items()}, folder / f"{name}.safetensors")
    if index is not None:
        homes = {key: f"{name}.safetensors" for key, name in index.items()}
        (folder / index_name).write_text(json.dumps({"weight_map": homes}))
    sources = meta_init.stored(torch.nn.LayerNorm(2), folder)
    return {name: source.read({}).tolist() for name, source in sources.items()}


@pytest.mark.parametrize("index_name", [INDEX, "diffusion_pytorch_model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("files", "index"),
    [
        (
            {"a": {"weight": NEW, "bias": OLD}, "b": {"weight": OLD, "bias": NEW}},
            {"weight": "a", "bias": "b"},
        ),
        ({"a": {"weight": NEW, "bias": NEW}, "stale": {"bias": OLD}}, {"weight": "a", "bias": "./a"}),
        ({"a": {"weight": NEW, "bias": NEW}}, {"weight": "a"}),
        ({"a": {"weight": NEW}, "b": {"bias": NEW}}, None),
    ],
    ids=["two copies", "unlisted file", "unlisted weight", "no index"],
)
def test_the_index_decides(tmp_path, files, index, index_name):
    assert read(tmp_path, files, index, index_name) == {"weight": [1, 1], "bias": [1, 1]}


def test_an_index_whose_files_are_all_gone_gives_way_to_a_single_file(tmp_path):
    assert read(tmp_path, {"model": {"weight": NEW}}, {"weight": "a"}) == {"weight": [1, 1]}


@pytest.mark.parametrize(
    ("files", "index", "message"),
    [
        ({"a": {"bias": OLD}, "b": {"bias": NEW}}, None, "no index says which counts"),
        ({"a": {"bias": OLD}, "b": {"weight": OLD}}, {"bias": "b", "weight": "a"}, "does not hold it"),
        ({"a": {"bias": NEW}}, {"bias": "a", "weight": "b"}, "b.safetensors is missing"),
        ({"a": {"bias": NEW}, "b": {"weight": NEW}}, {"bias": "a"}, "weight is only in .*b.safetensors"),
        ({"a": {"bias": NEW}, "model": {"bias": OLD}}, {"bias": "a"}, "two sets of weights"),
        ({"a": {"bias": NEW}}, {"bias": "../a"}, "not a file in the model's folder"),
        ({"a": {"bias": NEW.to(torch.uint32)}}, None, "bias is torch.uint32 in"),
        ({"a": {"bias": NEW.to(torch.float8_e4m3fn)}}, None, "bias is torch.float8_e4m3fn in"),
        ({"a": {"bias": NEW.cfloat()}}, None, "bias is torch.complex64 in"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(tmp_path, files, index, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        read(tmp_path, files, index)


@pytest.mark.parametrize(
    "dtype", [torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.float64], ids=str
)
def test_unsigned_complex_and_wide_tensors_are_read(tmp_path, dtype):
    module, values = torch.nn.Module(), torch.arange(6).view(2, 3).to(dtype)
    module.register_buffer("table", values)
    save_file({"table": values}, tmp_path / "model.safetensors")
    assert meta_init.stored(module, tmp_path)["table"].read({1: [(1, 2)]}).tolist() == [[1, 2], [4, 5]]
