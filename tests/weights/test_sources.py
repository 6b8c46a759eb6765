import random
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from meshwright import MeshwrightError
from meshwright.weights.mapping import mapping_files
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import select


def random_selection(rng, shape):
    selection = {}
    for dim in rng.sample(range(len(shape)), rng.randint(0, len(shape))):
        edges = sorted(rng.choices(range(shape[dim] + 1), k=4))
        selection[dim] = [(edges[0], edges[1] - edges[0]), (edges[2], edges[3] - edges[2])]
    return selection


def test_any_part_of_stored_stacked_and_joined_tensors(tmp_path):
    tensors = {name: torch.randn(5, 4, 6).bfloat16() for name in "abc"}
    save_file(tensors | {"scalar": torch.tensor(3)}, tmp_path / "weights")
    stored, rng = read_header(tmp_path / "weights"), random.Random(0)
    assert stored["scalar"].read({}) == 3
    for make in (
        lambda t: t["a"],
        lambda t: torch.cat([t["a"], t["b"]], dim=-1),
        lambda t: torch.cat(
            [torch.stack([t["a"], t["b"]], dim=1), torch.stack([t["c"], t["a"]], dim=1)], dim=2
        ),
    ):
        for _ in range(60):
            selection = random_selection(rng, make(tensors).shape)
            assert_close(make(stored).read(selection), select(make(tensors), selection), atol=0, rtol=0)


def test_converting_block_by_block(tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright.weights.safetensors_file._BLOCK_BYTES", 100)
    tensor, rng = torch.randn(9, 4, 6).bfloat16(), random.Random(1)
    save_file({"a": tensor}, tmp_path / "weights")
    for _ in range(60):
        selection = random_selection(rng, tensor.shape)
        loaded = read_header(tmp_path / "weights")["a"].load(selection, torch.device("cpu"), torch.float32)
        assert_close(loaded, select(tensor, selection).float(), atol=0, rtol=0)


def test_a_file_cut_at_any_point_is_refused_by_name(tmp_path):
    path = tmp_path / "weights"
    save_file({"a": torch.ones(8)}, path)
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(MeshwrightError, match=f"{path} is truncated or damaged"):
            read_header(path)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's files are mapped")
def test_whole_rows_stay_in_their_file_only_where_that_is_asked_for(tmp_path):
    tensor, path = torch.randn(300, 501), tmp_path / "weights"
    save_file({"a": torch.ones(3), "b": tensor}, path)
    stored, before = read_header(path)["b"], path.read_bytes()

    def is_mapped(selection, dtype=torch.float32):
        shard = stored.load(selection, torch.device("cpu"), dtype)
        assert_close(shard, select(tensor, selection).to(dtype), atol=0, rtol=0)
        shard.zero_()
        return str(path) in Path("/proc/self/maps").read_text()

    assert not is_mapped({})
    with mapping_files():
        assert is_mapped({}) and is_mapped({0: [(7, 200)]})
        assert not any(map(is_mapped, [{1: [(0, 250)]}, {0: [(0, 99), (150, 99)]}, {0: [(5, 0)]}]))
        assert not is_mapped({}, torch.bfloat16)
        assert path.read_bytes() == before
        path.write_bytes(before[:-5000])
        with pytest.raises(MeshwrightError, match="cut short"):
            is_mapped({})
