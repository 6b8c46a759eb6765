"""Each habit from one device gives the one-device result, or an error that names the right call."""

import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import get_total_norm

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from meshwright.runtime.shard_tensor import unmarked
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

BATCHES = zoo.batches("small")


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (each for each in group["params"] if each.grad is not None):
                each -= group["lr"] * self.direction(each.grad)

    def direction(self, gradient):
        return (gradient * 100).tanh()


class Normalized(Lion):
    def direction(self, gradient):
        return gradient / (gradient.norm() + 1e-3)


def matrices(model):
    return [each for each in model.parameters() if each.ndim == 2]


def step_between(model):
    loss = model(**BATCHES[0])["loss"]
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    loss.backward()


def rank_of(model):
    return model._meshwright.world.rank


def norm_inside_a_step(model):
    """While an installed optimizer steps, the gradients are plain tensors."""
    with unmarked(model.parameters()):
        get_total_norm([model.embed.weight.grad])


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (norm_inside_a_step, r"shard of embed\.weight\. Use meshwright\.clip_grad_norm_"),
        (lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 1.0), r"meshwright\.clip_grad_norm_"),
        (
            lambda m: get_total_norm([m.embed.weight.grad]),
            r"shard of embed\.weight\. Use meshwright\.clip_grad_norm_",
        ),
        (
            lambda m: torch.optim.Adafactor(m.parameters()).step(),
            "Adafactor does not update each .* torch.optim.AdamW",
        ),
        (lambda m: torch.optim.Muon(matrices(m)).step(), "Muon does not update each"),
        (lambda m: transformers.Adafactor(m.parameters()).step(), "Adafactor does not update each"),
        (lambda m: Normalized(m.parameters(), lr=0.0).step(), "Normalized does not update each"),
        (lambda m: torch.optim.LBFGS(m.parameters()).step(lambda: 0), "LBFGS does not update each"),
        (step_between, "changed in place"),
        (lambda m: m.state_dict(), "full_state_dict"),
        (lambda m: m.blocks[0].state_dict(), "full_state_dict"),
        (lambda m: m(**BATCHES[rank_of(m)]), "Rank 1 passed other inputs .* inputs='local'"),
        (lambda m: m.train(rank_of(m) == 0)(**BATCHES[0]), r"Rank 1 differs from rank 0 in train\(\)"),
        (lambda m: m(**BATCHES[0])["loss"].backward(create_graph=True), "no gradients of gradients"),
        (lambda m: torch.no_grad()(mw.forward_backward)(m, **BATCHES[0]), "under no_grad"),
        (lambda m: mw.forward_backward(m.requires_grad_(False), **BATCHES[0]), "Unfreeze"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_what_would_be_wrong_on_shards_is_refused_after_the_first_step_too(misuse, message):
    def work(model):
        mw.forward_backward(model, **BATCHES[0])
        misuse(model)

    with pytest.raises(mw.MeshwrightError, match=message):
        training_on(2, zoo.build("small").float(), BATCHES[0], work, strategy="fsdp")


@pytest.mark.parametrize(
    ("strategy", "make"),
    [
        ("fsdp", lambda m: Lion(m.parameters(), 0.01)),
        ("data", lambda m: torch.optim.Adafactor(m.parameters())),
    ],
    ids=["an elementwise one on shards", "any on whole weights"],
)
def test_other_optimizers_work_where_they_can(strategy, make):
    def loop(model):
        return train(model, BATCHES, make(model))

    assert_all_equal(
        training_on(2, zoo.build("small"), BATCHES[0], loop, strategy=strategy), loop(zoo.build("small"))
    )


@pytest.mark.parametrize("way", ["plain", "with old gradients", "with a closure"])
def test_an_optimizer_that_was_built_before_is_refused(way):
    model = zoo.build("small")
    optimizer = torch.optim.AdamW(model.parameters())
    if way == "with old gradients":
        model(**BATCHES[0])["loss"].backward()

    def work(split):
        for _ in range(2):
            step = functools.partial(mw.forward_backward, split, **BATCHES[0])
            optimizer.step(step) if way == "with a closure" else (step(), optimizer.step())
            split.zero_grad()

    with pytest.raises(mw.MeshwrightError, match="Build the optimizer after parallelize"):
        training_on(1, model, BATCHES[0], work)


def test_the_trainer_is_refused(tmp_path):
    def work(model):
        assert not hasattr(model, "hf_device_map")
        transformers.Trainer(model, transformers.TrainingArguments(str(tmp_path), report_to=[], use_cpu=True))

    with pytest.raises(mw.MeshwrightError, match=r"Trainer .* meshwright\.forward_backward"):
        training_on(1, zoo.build("gpt2"), zoo.batch("gpt2"), work)


def test_ranks_that_hold_different_plans_are_refused():
    model, mesh = zoo.build("small"), mw.Mesh(x=2)
    plans = [
        mw.plan(model, (), BATCHES[0], mesh=mesh, train=True, strategy="data", recompute=r) for r in (0, 1)
    ]
    with pytest.raises(mw.MeshwrightError, match="Rank 1 has another plan"):
        run_ranks(2, lambda world: parallelize_in(world, model, (), BATCHES[0], None, plans[world.rank], {}))


def test_a_hook_on_the_gradient_of_an_original_parameter_is_not_dropped():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].weight.register_hook(torch.neg)
    with pytest.raises(mw.MeshwrightError, match="has a hook"):
        training_on(2, model, {"input": torch.ones(2, 2)}, id)


@pytest.mark.parametrize(("train", "message"), [(False, "train=True"), (True, "return its loss")])
def test_forward_backward_says_what_it_needs(train, message):
    x = torch.ones(2, 2)
    with pytest.raises(mw.MeshwrightError, match=message):
        training_on(
            1, nn.Linear(2, 2), {"input": x}, lambda model: mw.forward_backward(model, x), train=train
        )
