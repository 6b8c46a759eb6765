from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from meshwright.weights.spill import host_copy, spilling_to
from tests.hf.tiny import on_ranks, save_tiny


def test_what_does_not_fit_is_mapped_from_a_file_without_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright.devices.host_memory_available", lambda: 4 * 100)
    values = torch.randn(6, 8).bfloat16().T
    with spilling_to(tmp_path / "not" / "yet"):
        copies = [host_copy(values) for _ in range(3)]
    assert all(torch.equal(each, values) for each in copies)
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == 2
    assert not list(tmp_path.iterdir())


def test_a_model_is_saved_with_no_memory_to_spare(tmp_path, monkeypatch):
    plain = save_tiny(tmp_path / "base", "llama", num_hidden_layers=1, tie_word_embeddings=True)

    def work(model):
        monkeypatch.setattr("meshwright.devices.host_memory_available", lambda: 0)
        model.save_pretrained(tmp_path / "saved")

    on_ranks(2, tmp_path / "base", work)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(saved.state_dict(), plain.state_dict(), rtol=0, atol=0)
