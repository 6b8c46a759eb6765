"""`quantize=`, and what can be done with a model whose weights are quantized."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.errors import LoadError, PlanError, ShardingError
from meshwright.quantization.schemes import SCHEMES, stored_bits
from meshwright.quantization.weight import QuantizedWeight
from meshwright.runtime.parallelize import parallelize_in
from meshwright.weights.quantized.rounding import quantizing
from meshwright.weights.sources import Computed
from tests import helpers
from tests.hf.tiny import greedy, on_ranks, save_tiny, weight_bytes
from tests.quantization.checkpoints import FIXTURES, IDS, close, dense_model
from tests.serving.engines import answer_in_turn, assert_as_unsplit, prompts, serve_on
from tests.serving.models import save_with_tokenizer


def rounded(weight, scheme):
    return quantizing("w", Computed(weight.shape, weight.dtype, weight.detach), SCHEMES[scheme], False).read(
        {}
    )


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=2)
    return folder


@pytest.mark.parametrize(("scheme", "most"), [("int8", 0.006), ("int4", 0.08)])
def test_the_error_is_that_of_the_bits_at_any_magnitude(scheme, most):
    weight = torch.randn(40, 1000) * torch.logspace(-12, 12, 40)[:, None]
    errors = (rounded(weight, scheme) - weight).norm(dim=1) / weight.norm(dim=1)
    assert most / 2 < errors.mean() < most and errors.max() < 1.15 * most
    for constant in (0.0, 3.0, -1e-3):
        close(
            rounded(torch.full((16, 40), constant), scheme),
            torch.full((16, 40), constant),
            0.03 * abs(constant),
        )
    with pytest.raises(LoadError, match="w has values or scales that are not finite"):
        rounded(weight.index_fill(1, torch.tensor(70), torch.nan), scheme)


@pytest.mark.grid(keep="llama-int4-3|gpt2-int8-2|qwen3_moe-int4-2")
@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi3", "qwen3_moe", "gpt_oss", "deepseek_v3", "gemma2"])
def test_the_model_is_the_same_on_any_mesh(tmp_path, kind, scheme, ranks):
    sizes = {"moe_intermediate_size": 40} if kind in ("qwen3_moe", "deepseek_v3") else {}
    plain = save_tiny(tmp_path, kind, num_hidden_layers=2, **sizes)
    dense = dense_model(tmp_path, quantize=scheme)
    dense.generation_config = plain.generation_config

    def work(model):
        return greedy(model), mw.full_state_dict(model), weight_bytes(model)

    results = on_ranks(ranks, tmp_path, work, quantize=scheme)
    for generated, state, _ in results:
        close(generated, greedy(dense), 3e-4)
        close(state, dense.state_dict(), 0)
    assert sum(size for *_, size in results) < 0.55 * weight_bytes(plain)


@pytest.mark.parametrize("options", [{"memory": ["400KiB", "200KiB"]}, {"strategy": "pipeline"}], ids=str)
def test_unequal_ranks_and_stages(llama, options):
    work = torch.no_grad(lambda model: (model(IDS).logits, weight_bytes(model)))
    (first, size), (second, other) = on_ranks(2, llama, work, quantize="int8", seq=5, **options)
    close([first, second], [dense_model(llama, quantize="int8")(IDS).logits] * 2)
    assert size != other


def test_int4_leaves_8_bits_to_the_tables_and_the_smallest_matrices_and_routers_alone(tmp_path):
    model = save_tiny(tmp_path, "qwen2_moe", num_hidden_layers=1, moe_intermediate_size=96, num_experts=16)
    bits = stored_bits(model, "int4", trains=False)
    by_bits = {each: {name.split(".")[-2] for name in bits if bits[name] == each} for each in bits.values()}
    assert by_bits[4.75] == {"experts"}
    assert by_bits[8.5] >= {"embed_tokens", "lm_head", "k_proj", "v_proj"}
    assert not any(".gate." in name for name in bits)


@pytest.mark.grid(keep="mixtral")
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_the_server_gives_the_dense_models_tokens(tmp_path, kind):
    save_with_tokenizer(tmp_path, kind)
    generations = serve_on(
        2, tmp_path, lambda own: answer_in_turn(own, prompts([9, 4, 20]), 4), quantize="int4"
    )
    assert_as_unsplit(dense_model(tmp_path, quantize="int4"), generations)


def test_a_copy_stays_quantized_and_a_saved_model_is_dense(tmp_path):
    def work(model):
        twin = copy.deepcopy(model)
        assert weight_bytes(twin) == weight_bytes(model)
        assert model.get_memory_footprint(return_buffers=False) == weight_bytes(model)
        twin.save_pretrained(tmp_path)
        return twin(IDS).logits

    logits = on_ranks(2, FIXTURES / "gptq_gpt2", work, dtype="float32")[0]
    close(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, logits)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_quantized_weight_is_read_as_dense_and_never_written(llama, ranks):
    dense = dense_model(llama, quantize="int8")

    def work(model):
        weight = model.lm_head.weight
        close(mw.whole(weight) + 0, dense.lm_head.weight.detach(), 0)
        assert mw.local(weight).tolist()[1] == mw.local(weight)[1].tolist()
        for change in (
            lambda: weight.mul_(2),
            lambda: weight.data.zero_(),
            lambda: weight.data.__setitem__(0, 1),
            lambda: nn.init.normal_(weight.data[:2]),
            lambda: weight.view(-1)[:5].zero_(),
            lambda: weight.T.mul_(2),
            lambda: weight[0].copy_(weight[1]),
            lambda: setattr(weight, "data", torch.zeros(weight.shape)),
            weight.requires_grad_,
            lambda: model.requires_grad_(True),
        ):
            with pytest.raises(ShardingError, match="A quantized weight cannot be"):
                change()
        model.resize_token_embeddings(110)
        return model(IDS).logits

    close(on_ranks(ranks, llama, work, quantize="int8")[0][..., :101], dense(IDS).logits)


class Odd(nn.Module):
    """Uses its weights in other ways than its layers would."""

    def __init__(self, branches):
        super().__init__()
        self.up, self.down, self.branches = nn.Linear(40, 72), nn.Linear(72, 40), branches

    def forward(self, x):
        hidden = self.up(x).relu() + x @ self.up.weight.T + F.linear(x, self.up.weight * 2)
        if self.branches and float(hidden.detach().sum()) != 0:
            hidden = hidden + self.down.weight[:1]
        return self.down(hidden) + hidden @ self.up.weight + self.down.weight.sum(1)


@pytest.mark.parametrize("branches", [False, True], ids=["captured", "in pieces"])
def test_any_module_can_use_its_quantized_weights_in_any_way(branches):
    dense, x = copy.deepcopy(model := Odd(branches)), torch.randn(3, 40)
    for layer in (dense.up, dense.down):
        layer.weight.data = rounded(layer.weight, "int4")

    def work(split):
        assert isinstance(split.up.weight, QuantizedWeight)
        return split(x)

    close(helpers.on_ranks(3, model, (x,), work, quantize="int4"), [dense(x)] * 3)
    assert type(model.up.weight) is nn.Parameter and not vars(model.up.weight)


def test_a_saved_plan_quantizes_and_knows_the_sizes(tmp_path, typical_machine):
    model, x = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 256)), torch.randn(2, 256)
    plan = functools.partial(mw.plan, model, (x,), mesh=mw.Mesh(tp=2), strategy="tensor")
    plan(quantize="int4").save(tmp_path / "plan.json")
    loaded = mw.Plan.load(tmp_path / "plan.json")
    held = run_ranks(2, lambda world: weight_bytes(parallelize_in(world, model, (x,), {}, None, loaded, {})))
    assert loaded.param_bytes == pytest.approx(held, rel=0.01)
    assert loaded.step_seconds < plan().step_seconds
    assert mw.verify(model, (x,), mesh=mw.Mesh(tp=3), quantize="int4").ok


@pytest.mark.parametrize(
    ("is_quantized", "options", "message"),
    [
        (False, {"quantize": "int3"}, "quantize='int3' is not available. Use 'int8' or 'int4'"),
        (False, {"quantize": "int8", "train": True}, "adapter=peft.LoraConfig"),
        (True, {"train": True}, "adapter=peft.LoraConfig"),
        (True, {"quantize": "int8"}, "is quantized already"),
    ],
)
def test_what_cannot_be_done_is_refused(llama, is_quantized, options, message):
    with pytest.raises(PlanError, match=message):
        on_ranks(1, FIXTURES / "nf4" if is_quantized else llama, print, **options)
