import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.sharding.rules.custom import USERS_RULES
from meshwright.sharding.rules.registry import RULES
from tests import helpers  # noqa: F401
from tests.hf.tiny import tiny_config

pytestmark = pytest.mark.usefixtures("typical_machine")


@torch.library.custom_op("tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(-1, keepdim=True)


centre.register_fake(torch.empty_like)
centre.register_autograd(lambda context, gradient: centre(gradient))


class Net(nn.Module):
    def __init__(self, middle=centre):
        super().__init__()
        self.up, self.down, self.middle = nn.Linear(4, 10), nn.Linear(10, 3), middle

    def forward(self, x):
        return self.down(self.middle(self.up(x)))


CALL = {"args": (torch.randn(6, 4, generator=torch.Generator().manual_seed(0)),), "mesh": mw.Mesh(tp=2)}


@pytest.fixture(autouse=True)
def forget_rules():
    yield
    for name in list(USERS_RULES):
        del USERS_RULES[name], RULES[name]


def test_an_operator_without_a_rule_runs_replicated_and_is_listed():
    (listed,) = mw.plan(Net(), **CALL, strategy="tensor").summary().replicated
    assert listed.name == "tests.centre.default" and listed.seconds > 0
    assert mw.verify(Net(), **CALL, strategy="tensor").ok


def test_a_right_rule_splits_and_a_wrong_one_is_named():
    mw.register_rule(centre, "... _ -> ... _")
    assert mw.plan(Net(), **CALL, strategy="data").ops[1].outputs[0].dims_mapping == [0, -1]
    assert mw.verify(Net(), **CALL, strategy="data").ok
    mw.register_rule(torch.ops.tests.centre, "b d -> b d")
    verdict = mw.verify(Net(), **CALL, shard={"up.weight": ("tp", None), "down.weight": (None, "tp")})
    assert not verdict.ok and verdict.operator.name == "tests.centre.default"
    assert "The first to diverge is tests.centre.default at test_verify.py" in str(verdict)


@pytest.mark.parametrize("mask", [-1e4, -1e9, float("-inf")])
def test_a_masks_huge_numbers_hide_no_error(mask):
    mw.register_rule(centre, "b d -> b d")

    def masked(x):
        return centre(x).masked_fill(torch.ones(6, 4).triu(1) > 0, mask)

    assert not mw.verify(masked, **CALL, shard={"x": (None, "tp")}, search=False).ok


def test_simulated_ranks_draw_from_the_callers_random_state_in_any_order():
    torch.manual_seed(0)
    expected = [torch.rand(()).item() for _ in range(2)]
    torch.manual_seed(0)
    assert run_ranks(3, lambda world: torch.rand(1 + world.rank)[0].item()) == [expected[0]] * 3
    assert torch.rand(()).item() == expected[1]


def test_inference_mode_around_verify_changes_nothing():
    model = Net(torch.tanh)
    with torch.inference_mode():
        assert mw.verify(model, **CALL, strategy="tensor").ok


@torch.library.custom_op("tests::offset", mutates_args=())
def offset(x: torch.Tensor, rows: torch.Tensor | None, columns: torch.Tensor) -> torch.Tensor:
    return x + columns + (0 if rows is None else rows[:, None])


offset.register_fake(lambda x, rows, columns: torch.empty_like(x))


def test_a_rule_holds_when_an_optional_tensor_is_left_out():
    mw.register_rule(offset, "m n, m, n -> m n")
    call = (torch.zeros(2, 2), torch.tensor([1.0, 2.0]))
    assert mw.verify(
        lambda x, v: offset(x, None, v), call, mesh=CALL["mesh"], shard={"x": ("tp", None)}, search=False
    ).ok


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def scaled_without_gradient(hidden):
    with torch.no_grad():
        scale = hidden.abs().amax()
    return hidden / scale + hidden.detach().sin()


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(x, factor, dtype=torch.float32):
        return x.to(dtype), None, x.sum(1) * factor

    @staticmethod
    def setup_context(context, inputs, output):
        context.factor = inputs[1]

    @staticmethod
    def backward(context, gradient, _, row):
        return (gradient / gradient.norm() + row[:, None]) * context.factor, None, None


def written_without_gradient(hidden):
    with torch.no_grad():
        hidden.clamp_(-0.1, 0.1)
    return hidden.exp()


def scaled(hidden):
    same, _, rows = Scaled.apply(hidden, 3)
    with torch.no_grad():
        constant = Reversed.apply(hidden)
    return same * rows[:, None] + constant


@pytest.mark.parametrize(
    "middle",
    [
        scaled_without_gradient,
        Reversed.apply,
        scaled,
        written_without_gradient,
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
    ],
)
@pytest.mark.parametrize("strategy", ["tensor", "data"])
def test_where_gradients_stop_and_a_custom_backward_are_kept(middle, strategy):
    assert mw.verify(Net(middle), **CALL, strategy=strategy).ok


def test_a_custom_backward_that_a_graph_cannot_call_again_runs_as_written():
    model = Net(lambda x: Scaled.apply(x, np.float32(2))[0])
    (note, *_) = mw.plan(model, **CALL, train=True).summary().notes
    assert "cannot keep the backward of Scaled, since it takes a float32" in note
    assert mw.verify(model, **CALL, strategy="tensor").ok


@pytest.mark.grid(keep="gpt2")
@pytest.mark.parametrize(
    ("model_type", "mesh", "options"),
    [
        ("qwen3", mw.Mesh(tp=4), {"strategy": "tensor"}),
        ("gpt2", mw.Mesh(dp=2, tp=2), {"strategy": {"dp": "fsdp", "tp": "tensor"}, "train": True}),
        ("mixtral", mw.Mesh(tp=3), {"strategy": "tensor", "train": True}),
        ("llama", mw.Mesh(dp=8, tp=8), {"strategy": {"dp": "data", "tp": "tensor"}}),
    ],
    ids=["qwen3", "gpt2", "mixtral", "64 ranks"],
)
def test_language_models_have_one_devices_loss_and_gradients(model_type, mesh, options):
    torch.manual_seed(0)
    config = tiny_config(model_type, num_hidden_layers=1, use_cache=False, tie_word_embeddings=True)
    ids = torch.randint(101, (3, 6))
    call = {"input_ids": ids, "labels": ids.masked_fill(ids < 30, -100)}
    verdict = mw.verify(
        transformers.AutoModelForCausalLM.from_config(config).eval(), (), call, mesh=mesh, **options
    )
    assert verdict.ok and verdict.gradient_error < 1e-4, str(verdict)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gpt2", "gpt_neox", "phi3", "mixtral"])
def test_on_three_ranks_none_holds_over_half_of_the_weights(model_type):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(model_type, num_hidden_layers=1)).eval()
    plan = mw.plan(model, (torch.zeros(2, 5, dtype=torch.long),), mesh=mw.Mesh(tp=3), strategy="tensor")
    assert max(plan.param_bytes) <= 0.5 * sum(each.nbytes for each in model.parameters())


def test_whisper():
    sizes = {
        "d_model": 48,
        "encoder_ffn_dim": 50,
        "decoder_ffn_dim": 50,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config = transformers.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=5, use_cache=False)
    call = {"input_features": torch.randn(2, 8, 10), "decoder_input_ids": torch.randint(99, (2, 4))}
    verdict = mw.verify(
        transformers.WhisperModel(config).eval(), (), call, mesh=mw.Mesh(tp=3), strategy="tensor"
    )
    assert verdict.ok, str(verdict)


@pytest.mark.parametrize("seed", [0, 34, 62, 101])
def test_an_output_that_is_zero_but_for_rounding_is_no_difference(seed):
    def model(x, w):
        product = x @ w
        return product, (product - product.mean(0)).sum(0)

    torch.manual_seed(seed)
    call = (torch.randn(6, 40), torch.randn(40, 3))
    assert mw.verify(model, call, mesh=CALL["mesh"], shard={"w": ("tp", None)}, search=False).ok
