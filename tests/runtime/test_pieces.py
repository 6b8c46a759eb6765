"""A module that cannot be captured runs as written, and the modules that it calls are split."""

import random

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from meshwright.planning import planner
from tests.hf import tiny
from tests.oracle import Net, X, assert_like_one_device, is_split, on_splits, thrice, trained, weights_of

STRATEGIES = ["tensor", "data", "fsdp", "pipeline"]


class Router(nn.Module):
    """Loops over the experts that the values choose, and computes with a matrix of its own."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.randn(3, 8))
        self.experts = nn.ModuleList(Net() for _ in range(3))

    def forward(self, x):
        scores, chosen = (x @ self.gate.T).softmax(-1).max(-1)
        result = torch.zeros_like(x)
        for index in chosen.unique().tolist():
            rows = chosen == index
            result[rows] = self.experts[index](x[rows]) * scores[rows, None]
        return result


def routed():
    return nn.Sequential(Net(), Router(), nn.LayerNorm(8), Router())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_training_gives_what_one_device_gives(strategy):
    notes = assert_like_one_device(routed, trained, ranks=3, train=True, strategy=strategy)
    assert "The model runs as written, on whole values: it calls" in notes
    assert "test_pieces.py" in notes and "chosen.unique()" in notes


def test_on_two_axes():
    mesh, strategy = mw.Mesh(dp=2, tp=2), {"dp": "fsdp", "tp": "tensor"}
    assert_like_one_device(routed, trained, mesh=mesh, train=True, strategy=strategy)


def test_the_weights_stay_split_and_the_plan_names_the_pieces(tmp_path):
    model = routed()
    mw.plan(model, (X,), mesh=mw.Mesh(tp=2), strategy="tensor").save(tmp_path / "plan.json")
    plan = mw.Plan.load(tmp_path / "plan.json")
    assert max(plan.param_bytes) < 0.6 * sum(each.nbytes for each in model.parameters())
    assert "These pieces are captured and split, each on its own: 0, " in str(plan)
    assert_close(mw.simulate(plan, model, (X,)), model(X))
    assert mw.verify(model, (X,), mesh=mw.Mesh(tp=2), strategy="tensor").ok


def until_small(self, x):
    while x.abs().max() > 0.5:
        x = self.both(x) * 0.5
    return x


def checked(self, x):
    assert x.isfinite().all()
    return self.both(x)


@pytest.mark.parametrize("body", [until_small, checked])
def test_the_plan_sees_past_a_decision(body):
    assert "leave out" not in assert_like_one_device(lambda: Net(body))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, weight, options):
        return weight / 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 3, None


class Quantized(nn.Linear):
    def forward(self, x):
        return x @ Halved.apply(self.weight, {}).T


def clamps(self, x):
    self.up.weight.data.clamp_(-0.2, 0.2)
    with torch.no_grad():
        self.down.weight[0].mul_(0.9)
    return self.both(x)


def reads_statistics(self, x):
    before = self.norm.running_mean.clone()
    return self.norm(self.both(x)) + before + self.norm.running_mean


def replaces_buffer(self, x):
    self.norm.running_mean = self.norm.running_mean + torch.arange(8)
    return self.norm(self.both(x)) + self.norm.running_mean


BODIES = {
    "shapes": lambda s, x: s.both(x) * s.up.weight.shape[0] / len(s.down.weight) / s.up.weight.numel(),
    "tied product": lambda s, x: s.up(x) @ s.up.weight,
    "penalty": lambda s, x: s.both(x) + sum(each.norm() for each in s.parameters()),
    "passed to a piece": lambda s, x: s.both(x) + s.up(s.up.weight).sum(),
    "gradient": lambda s, x: s.both(x) + (0 if s.up.weight.grad is None else s.up.weight.grad.norm()),
    "own function": lambda s, x: s.quantized(s.both(x)),
    "written": clamps,
    "written by a piece": reads_statistics,
    "replaced": replaces_buffer,
    "checkpoint": lambda s, x: checkpoint(s.both, x, use_reentrant=False),
    "checkpointed function": lambda s, x: checkpoint(lambda h: s.up(h) @ s.up.weight, x, use_reentrant=False),
    "hook": lambda s, x: (s.up.weight.register_hook(lambda g: g / g.norm()), s.both(x))[1],
    "reentrant checkpoint": lambda s, x: checkpoint(s.both, s.both(x), use_reentrant=True),
}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("body", BODIES)
def test_python_between_the_pieces_has_the_whole_weights(body):
    def make():
        layers = {"quantized": Quantized(8, 8, bias=False), "norm": nn.BatchNorm1d(8)}
        return Net(lambda s, x: BODIES[body](s, x if x.sum() < 99 else -x), **layers)

    def script(model):
        trained(model, steps=2)
        model(X).sum().backward()
        return model(X), weights_of(model), mw.whole(model.norm.running_mean)

    assert_like_one_device(make, script, ranks=3, train=True, shard={"norm.running_mean": ("ranks",)})


@pytest.mark.parametrize(
    "body",
    [
        lambda s, x: checkpoint(s.norm, s.both(x), use_reentrant=False),
        lambda s, x: s.down(checkpoint(s.up, x, use_reentrant=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_checkpoints_have_the_side_effects_that_they_have_on_one_device(body):
    def script(model):
        return trained(model), mw.whole(model.norm.running_mean)

    assert_like_one_device(lambda: Net(body, norm=nn.BatchNorm1d(8)), script, train=True)


@pytest.mark.parametrize("keep", [torch.clone, torch.t])
def test_what_is_set_up_on_first_use_stays_and_later_calls_are_captured(keep):
    def body(self, x):
        if self.anchor is None:
            self.anchor = keep(self.up.weight.detach())
        return self.both(x) + (self.up.weight.sum() - self.anchor.sum()).square() + self.anchor.mean()

    assert not assert_like_one_device(lambda: Net(body, anchor=None), trained, train=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_tensor_that_is_moved_to_where_it_is_leaves_the_model_captured(dtype):
    def body(self, x):
        self.table = self.table.to(x.device, x.dtype)
        return self.both(x + self.table)

    def script(model):
        return [model(X) for _ in range(6)], model.table

    notes = assert_like_one_device(lambda: Net(body, table=X[0].to(dtype)), script)
    assert bool(notes) == (dtype != X.dtype)


def test_a_tensor_that_is_written_and_assigned_again_keeps_counting():
    def body(self, x):
        self.count = self.count.to(x.device).add_(1)
        return self.both(x) * self.count

    assert_like_one_device(lambda: Net(body, count=torch.zeros(())))


def keeps_state(self, x):
    self.calls += 1
    self.last = self.both(x + self.last).detach()
    return self.last * self.calls


def test_a_model_that_keeps_state_captures_each_piece_once(monkeypatch):
    parts, capture = [], planner.capture
    monkeypatch.setattr(planner, "capture", lambda *args: (parts.append(args[2].part), capture(*args))[1])
    assert_like_one_device(lambda: Net(keeps_state, calls=0, last=0), lambda m: [m(X) for _ in range(20)])
    assert parts.count("up") == parts.count("down") == 1 and parts.count("") < 8


def test_the_original_of_such_a_model_can_run_beside_it():
    def script(split, original):
        assert_close(*zip(*[(original(X), split(X))[::-1] for _ in range(3)], strict=True))

    on_splits(lambda: Net(keeps_state, calls=0, last=0), script)


def test_a_piece_sees_what_its_parent_sets():
    def body(self, x):
        self.inner.gain = float(self.both(x).abs().max())
        return self.inner(x)

    def make():
        return Net(body, inner=Net(lambda s, x: s.both(x) * s.gain, gain=1.0))

    assert_like_one_device(make, lambda model: [model(X * step) for step in range(6)])


@pytest.mark.parametrize("strategy", ["tensor", "data"])
def test_hooks_get_the_real_tensors_and_the_model_is_whole_again_without_them(strategy):
    def script(model):
        seen = []
        with model.up.register_forward_hook(lambda part, args, output: seen.append(output)):
            result = model(X)
        gradient = torch.autograd.grad(result.sum(), seen[0])
        with model.down.register_full_backward_hook(lambda part, inputs, outputs: (inputs[0] * 3,)):
            weights = trained(model, steps=1)
        thrice(model)
        assert not is_split(model) or "tanh" in mw.program_of(model)
        return seen, gradient, weights

    assert "forward changes `seen`" in assert_like_one_device(Net, script, train=True, strategy=strategy)


def test_forward_backward_and_local_inputs():
    def make():
        return Net(lambda s, x: (y := s.both(x if x.sum() < 99 else -x), y.square().mean()))

    torch.manual_seed(0)
    rows, loss = (model := make())(X)
    loss.backward()

    def script(split, _):
        own = slice(4) if mw.data_shard(split)[0] == 0 else slice(4, None)
        assert_close(mw.forward_backward(split, X[own]), loss.detach())
        assert_close(mw.whole(split.up.weight.grad), model.up.weight.grad)
        assert_close(split(X[own]), (rows[own], loss))

    on_splits(make, script, train=True, strategy="fsdp", inputs="local")


@pytest.mark.parametrize(
    "body", [lambda s, x: s.both(x) * s.own.random(), lambda s, x: s.both(x * s.own.random())]
)
def test_ranks_that_come_to_differ_are_refused(body):
    with pytest.raises(mw.MeshwrightError, match="has computed other values on rank 1"):
        on_splits(lambda: Net(body, own=random.Random()), lambda split, _: split(X))


def test_generating_with_a_hook_that_collects_activations(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_hidden_layers": 2}
    oracle = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=99, **sizes)).eval()
    oracle.save_pretrained(tmp_path)

    def work(model):
        seen, ids = [], torch.tensor([[5, 6, 7]])
        first = model.generate(ids, max_new_tokens=3, return_dict_in_generate=True)
        cache = {name: each for name, each in first.items() if isinstance(each, transformers.Cache)}
        model.model.layers[1].mlp.register_forward_hook(lambda part, args, output: seen.append(output))
        return model.generate(first.sequences, max_new_tokens=4, **cache), seen

    with torch.no_grad():
        assert_close(tiny.on_ranks(2, tmp_path, work)[1], work(oracle))
