import json
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.models.llama import modeling_llama

from meshwright.planning import planner
from meshwright.support import cache
from tests import helpers  # noqa: F401
from tests.hf.tiny import on_ranks, prompts, save_tiny

IDS = prompts()[0]["input_ids"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Generates, checks the logits, and returns how many captures that took on all ranks."""
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    captures, capture = [], planner.capture
    monkeypatch.setattr(planner, "capture", lambda *args: (captures.append(1), capture(*args))[1])

    def logits(model):
        return model.generate(IDS, max_new_tokens=2, output_logits=True, return_dict_in_generate=True).logits

    def run(ranks=2, dtype=torch.float32):
        captures.clear()
        expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype))
        assert_close(on_ranks(ranks, tmp_path, logits, dtype=dtype), [expected] * ranks)
        return len(captures)

    return run


def test_one_rank_captures_and_a_second_job_none(run):
    assert (run(ranks=3), run(ranks=3)) == (2, 0)


def test_whatever_could_change_the_graph_changes_the_key(run, tmp_path, monkeypatch):
    assert (run(), run(ranks=3), run(dtype=torch.float64)) == (2, 2, 2)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    assert run() == 2
    monkeypatch.setattr(planner, "_versions", lambda: "newer")
    assert run() == 2
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x.flip(-1))
    assert run() == 2
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    assert (run(), run()) == (2, 2)  # code outside installed packages might read anything


def test_damaged_entries_are_rebuilt(run, cache_folder):
    run()
    first, second = (path for path in (cache_folder / "plans").iterdir() if not path.suffix)
    first.write_bytes(first.read_bytes()[:-100])
    second.write_bytes(second.read_bytes().replace(b"aten.add", b"aten.sub"))
    assert (run(), run()) == (2, 0)


def test_a_cache_that_cannot_be_written_only_warns(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "config.json"))
    with pytest.warns(UserWarning, match="Cannot write to the cache"):
        assert run() == 2


def test_concurrent_jobs_take_turns():
    program = """
from meshwright.support import cache
for _ in range(25):
    with cache.entry("test", "count") as entry:
        entry.write((entry.read() or b"") + b".")
"""
    jobs = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(4)]
    assert [job.wait() for job in jobs] == [0] * 4
    with cache.entry("test", "count") as entry:
        assert entry.read() == b"." * 100
