"""Every format, against the values that its own library dequantizes."""

import hashlib
import json
import os
import random

import gguf
import numpy as np
import pytest
import torch

from meshwright.hf.example_inputs import to_plan
from meshwright.hf.repository import Repository
from meshwright.quantization.schemes import stored_bits
from meshwright.quantization.weight import QuantizedWeight
from meshwright.weights.quantized.ggml import TYPES, ggml_source
from meshwright.weights.sources import select
from tests.hf.tiny import on_ranks
from tests.quantization.checkpoints import CASES, FIXTURES, close, edited, quantized_in, truth

pytestmark = pytest.mark.filterwarnings("ignore:.*is quantized otherwise")
CPU, UP = torch.device("cpu"), "model.layers.0.mlp.up_proj"
APART = "gptq_act_order_experts"
"""Its gate and up matrices have different orders, and so cannot be joined."""


def assert_any_part_is_exact(source, whole, draws):
    for _ in range(4):
        selection = {}
        for dim in draws.sample(range(whole.ndim), draws.randint(1, whole.ndim)):
            edges = sorted(draws.sample(range(whole.shape[dim] + 1), draws.choice([2, 2, 4])))
            selection[dim] = [
                (start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True)
            ]
        assert torch.equal(source.read(selection), select(whole, selection)), selection


@pytest.mark.parametrize("case", CASES)
def test_each_weight_and_any_part_of_it_has_the_librarys_bits(case):
    sources, wanted, draws = quantized_in(FIXTURES / case), truth(case)["weights"], random.Random(case)
    assert sources.keys() == {name for name in wanted if not (case == APART and "gate_up" in name)}
    for name, source in sources.items():
        whole = source.read({})
        assert hashlib.sha256((whole + 0.0).numpy().tobytes()).hexdigest() == wanted[name]["sha256"], name
        assert_any_part_is_exact(source, whole, draws)


def ggml_file(folder, kind, shape):
    """Random bytes, but for the highest bit of each exponent."""
    size, length = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(0).integers(
        256, size=(*shape[:-1], shape[-1] // size, length), dtype=np.uint8
    )
    blocks[..., {"MXFP4": [0], "Q6_K": [-1]}.get(kind, [1, 3])] &= 0x7F if kind == "MXFP4" else 0xBF
    (path := folder / kind).write_bytes(b"." + blocks.tobytes())
    values = gguf.quants.dequantize(blocks.reshape(*shape[:-1], -1), gguf.GGMLQuantizationType[kind])
    return ggml_source(path, 1, shape, kind), torch.from_numpy(values), blocks.nbytes


@pytest.mark.parametrize("kind", TYPES)
def test_ggml_blocks_have_the_bits_of_the_gguf_package(tmp_path, kind):
    source, whole, _ = ggml_file(tmp_path, kind, (3, 37, 512))
    assert_any_part_is_exact(source, whole, draws := random.Random(kind))
    order = torch.randperm(37)
    joined = torch.cat([source.with_rows(order), source], 1).mT
    assert_any_part_is_exact(joined, torch.cat([whole[:, order], whole], 1).mT, draws)


@pytest.mark.parametrize("kind", TYPES)
def test_a_rank_reads_and_holds_little_more_than_its_share(tmp_path, monkeypatch, kind):
    (source, _, size), counts, read = ggml_file(tmp_path, kind, (320, 5120)), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(read(*args)) or counts[-1])
    for selection in ({0: [(160, 160)]}, {1: [(2500, 2560)]}):
        counts.clear()
        assert source.pack(selection, CPU, torch.float32).nbytes < 1.1 * size / 2
        assert sum(counts) <= 1.1 * size / 2


@pytest.mark.grid(keep="(gptq_act_order|gptq_gpt2|awq_experts|fp8_experts|mxfp4)-3|nf4_odd-5")
@pytest.mark.parametrize("ranks", [1, 2, 3, 5])
@pytest.mark.parametrize("case", CASES)
def test_the_split_model_gives_the_dense_models_logits(case, ranks):
    known = truth(case)

    @torch.no_grad()
    def work(model):
        held = [model.get_parameter(name) for name in known["weights"]]
        assert case == APART or all(isinstance(each, QuantizedWeight) or not each.numel() for each in held)
        return model(torch.tensor(known["input_ids"])).logits[0, -1]

    for logits in on_ranks(ranks, FIXTURES / case, work, dtype="float32"):
        close(logits, torch.tensor(known["logits"]).flatten(), 1e-5)


@pytest.mark.parametrize("case", [each for each in CASES if each != APART])
def test_the_config_alone_tells_the_size_of_each_weight(tmp_path, case):
    (tmp_path / "config.json").write_bytes((FIXTURES / case / "config.json").read_bytes())
    model = to_plan(Repository(str(tmp_path), {}, False), 1, 4, None, False).model
    wanted = {name: each.bits_per_weight for name, each in quantized_in(FIXTURES / case).items()}
    assert stored_bits(model, None, trains=False) == wanted


def test_an_old_gptq_checkpoint_has_its_settings_apart_and_spare_biases(tmp_path):
    folder = edited(
        "gptq_int4", tmp_path, dict.clear, lambda t: t.update({f"{UP}.bias": torch.zeros(128).half()})
    )
    (folder / "quantize_config.json").write_text(
        json.dumps({"bits": 4, "group_size": 32}), encoding="utf-8-sig"
    )
    wanted = quantized_in(FIXTURES / "gptq_int4")[f"{UP}.weight"].read({})
    assert torch.equal(quantized_in(folder)[f"{UP}.weight"].read({}), wanted)


def test_fp8_scales_may_be_exponents(tmp_path):
    key = f"{UP}.weight_scale_inv"

    def with_scales(name, convert):
        powers = 2.0 ** torch.arange(-9.0, -1).view(4, 2)
        folder = edited("fp8_blocks", tmp_path / name, tensors=lambda t: t.update({key: convert(powers)}))
        return quantized_in(folder)[f"{UP}.weight"].read({})

    assert torch.equal(
        with_scales("e8m0", lambda x: x.to(torch.float8_e8m0fnu)), with_scales("wide", torch.clone)
    )
