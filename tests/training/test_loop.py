"""What an ordinary loop does besides forward, backward and step."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.planning.planner import Planner
from tests.training import zoo
from tests.training.loop import adamw, assert_all_equal, train, training_on

BATCHES = zoo.batches("small")


def weights_of(model):
    return dict(mw.full_state_dict(model) if hasattr(model, "_meshwright") else model.state_dict())


@pytest.mark.parametrize("strategy", ["fsdp", "tensor", "pipeline"])
def test_accumulation_a_scheduler_freezing_and_evaluation(strategy):
    def loop(model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1)
        scheduler, losses = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5), []
        for step in range(3):
            model.train().blocks[0].requires_grad_(step == 1)
            for batch in BATCHES[:2]:
                if hasattr(model, "_meshwright"):
                    mw.forward_backward(model, **batch, loss_scale=0.5)
                else:
                    (model(**batch)["loss"] / 2).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            with torch.no_grad():
                losses.append(model.eval()(**BATCHES[2]))
        return losses, weights_of(model)

    frozen = zoo.build("small")
    frozen.blocks[0].requires_grad_(False)
    assert_all_equal(
        training_on(2, frozen, BATCHES[0], loop, strategy=strategy), loop(zoo.build("small")), 1e-10
    )


def test_switching_modes_captures_each_once(monkeypatch):
    captures, capture = [], Planner._capture
    monkeypatch.setattr(Planner, "_capture", lambda *args: (captures.append(1), capture(*args))[1])

    def loop(model):
        return [model.train(step % 2 == 0)(**BATCHES[0])["loss"].item() for step in range(6)]

    losses = training_on(2, zoo.Small(dropout=0.5), BATCHES[0], loop)[0]
    assert len(captures) == 2 and len(set(losses[1::2])) == 1 and len(set(losses[::2])) == 3


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_autocast(strategy):
    def gradients(model):
        with torch.autocast("cpu", torch.bfloat16):
            result = model(**BATCHES[0])
        result["loss"].backward()
        assert result["logits"].dtype == torch.bfloat16
        torch.optim.SGD(model.parameters(), lr=1.0).step()
        return result["loss"], weights_of(model)

    results = training_on(2, zoo.build("small").float(), BATCHES[0], gradients, strategy=strategy)
    assert_all_equal(results, gradients(zoo.build("small").float()), 1e-2)


def test_gradients_of_inputs_and_autograd_grad():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double(), torch.randn(3, 4).double()

    def gradients(model):
        own = x.clone().requires_grad_()
        return torch.autograd.grad(model(own).square().sum(), [own, model[2].bias])

    for strategy in ("data", "tensor"):
        results = training_on(2, model, {"input": x}, gradients, strategy=strategy, shard={"2.bias": (None,)})
        assert_all_equal(results, gradients(model), 1e-12)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return (self.student(x) - self.teacher(x).detach()).square().mean()


def test_a_rank_without_rows_gives_no_gradient_where_one_device_gives_none():
    model, batches = Distilled().double(), [{"x": torch.randn(rows, 4).double()} for rows in (4, 2, 1)]
    results = training_on(3, model, batches[0], lambda split: train(split, batches), strategy="fsdp")
    assert_all_equal(results, train(model, batches), 1e-12)


@pytest.mark.parametrize("momentum", [0.3, None])
def test_batch_norm_uses_the_whole_batch_and_keeps_its_buffers(momentum):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3, momentum=momentum), nn.ReLU())

        def forward(self, x):
            return self.body(x).square().mean()

    model, batches = Net().double(), [{"x": torch.randn(rows, 2, 5).double()} for rows in (5, 2, 1)]
    results = training_on(3, model, batches[0], lambda split: train(split, batches), strategy="data")
    assert_all_equal(results, train(model, batches), 1e-10)


class Masks(nn.Module):
    def __init__(self, spec, mesh):
        super().__init__()
        self.scale, self.spec, self.mesh = nn.Parameter(torch.ones(())), spec, mesh

    def forward(self, x):
        return nn.functional.dropout(
            mw.shard_tensor(x * self.scale, self.mesh, self.spec), 0.5, self.training
        )


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("spec", [("x", None), (None, None)], ids=["shards", "replicas"])
def test_dropout_differs_between_shards_agrees_between_replicas_and_repeats(ranks, spec):
    ones = torch.ones(6, 400)

    def draws(model):
        torch.manual_seed(7 + model._meshwright.world.rank)
        first, second = model(ones), model(ones)
        first.sum().backward()
        assert model.scale.grad == first.sum()
        return first.detach(), second.detach()

    mesh = mw.Mesh(x=ranks)
    runs = [training_on(mesh, Masks(spec, mesh), {"x": ones}, draws, search=False) for _ in range(2)]
    assert_all_equal(runs[0] + runs[1], runs[0][0], 0)
    rows = torch.cat(runs[0][0]) - 1
    assert (rows @ rows.T - 400 * torch.eye(12)).abs().max() < 100 and rows.mean().abs() < 0.1


@pytest.mark.parametrize("ranks", [1, 2])
def test_recomputation_repeats_the_dropout(ranks):
    def loop(model):
        torch.manual_seed(0)
        return train(model, BATCHES)

    model = zoo.Small(dropout=0.3).double()
    plain, again = (
        training_on(ranks, model, BATCHES[0], loop, strategy="data", recompute=r) for r in (False, True)
    )
    assert_all_equal(again, plain[0], 1e-12)
    if ranks == 1:
        assert_all_equal(plain, loop(copy.deepcopy(model)), 1e-12)


def test_verify_compares_dropout_too():
    assert mw.verify(zoo.Small(0.3), (), BATCHES[0], mesh=mw.Mesh(x=2), strategy="data", train=True).ok


@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_each_element_counts_once_in_the_norm(order):
    whole = zoo.build("small")

    def norm(model):
        mw.forward_backward(model, **BATCHES[0])
        return mw.clip_grad_norm_(model, 1.0, order)

    options = {"search": False, "shard": {"blocks.0.1.weight": ("b", None), "blocks.1.4.weight": (None, "a")}}
    norms = training_on(mw.Mesh(a=2, b=2), whole, BATCHES[0], norm, **options)
    whole(**BATCHES[0])["loss"].backward()
    assert_close(norms, [torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0, order)] * 4)


def test_a_model_sees_what_needs_a_gradient():
    class Asking(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return hidden * (1 + hidden.requires_grad + 2 * x.requires_grad + 4 * torch.is_grad_enabled())

    def outputs(model):
        x = torch.ones(2, 2)
        return model(x), torch.no_grad()(model)(x), model(x.requires_grad_())

    model = Asking(2, 2)
    assert_all_equal(training_on(2, model, {"x": torch.ones(2, 2)}, outputs), outputs(model))


def test_the_original_may_train_beside_the_copy():
    model = zoo.build("small")

    def both(split):
        optimizer = adamw(split)
        expected = train(model, BATCHES)
        assert_close(train(split, BATCHES, optimizer), expected)

    training_on(1, model, BATCHES[0], both)


class Clamped(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            self.weight.clamp_(-0.2, 0.2)
        return super().forward(x).square().mean()


def test_a_weight_that_forward_clamps_still_learns():
    model, batches = Clamped(4, 4).double(), [{"x": torch.randn(4, 4).double()}] * 2
    results = training_on(2, model, batches[0], lambda split: train(split, batches), strategy="fsdp")
    assert_all_equal(results, train(model, batches), 1e-12)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_models_own_checkpointing_becomes_recomputation(reentrant):
    model, batches = zoo.build("gpt2"), zoo.batches("gpt2")[:1]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    ((result, source),) = training_on(1, model, batches[0], lambda m: (train(m, batches), mw.program_of(m)))
    assert_all_equal([result], train(model, batches))
    assert source.count("local_recomputed(") >= 2
