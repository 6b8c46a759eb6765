"""The split model's tensors are to each other, and to the user's, what the original's were."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import meshwright as mw
from tests.oracle import Net, X, assert_like_one_device, is_split, on_splits, trained, weights_of

STRATEGIES = ["tensor", "data", "fsdp", "pipeline"]
IDS = torch.tensor([[1, 2, 2, 9], [0, 12, 3, 2]])


def with_twin(tie):
    model = Net(lambda s, x: s.down(s.twin(s.both(x))), twin=nn.Linear(8, 10))
    tie(model)
    return model


def by_loading(model):
    model.twin.weight = model.up.weight
    model.load_state_dict(model.state_dict(), assign=True)


def as_buffer(model):
    del model.twin.weight
    model.twin.register_buffer("weight", model.up.weight.detach())


TIES = {
    "loaded": by_loading,
    "buffer": as_buffer,
    "transposed": lambda m: setattr(m.twin.weight, "data", m.down.weight.data.T),
    "a row": lambda m: setattr(m.twin.bias, "data", m.down.weight.data[1]),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("tie", TIES)
def test_weights_that_share_memory_go_on_doing_so(tie, strategy):
    assert_like_one_device(lambda: with_twin(TIES[tie]), trained, train=True, strategy=strategy)


def test_weights_that_only_lie_in_one_memory_are_split():
    def side_by_side(model):
        model.up.weight.data, model.twin.weight.data = torch.randn(10, 16).chunk(2, dim=1)

    for tie in (by_loading, side_by_side):
        sizes = on_splits(lambda: with_twin(tie), lambda s, _: s.twin.weight.numel(), train=True)  # noqa: B023
        assert sizes == [40, 40]


def test_a_plain_view_of_a_weight_is_refused_in_training():
    def make():
        model = Net(lambda s, x: s.up(x) @ s.view)
        model.view = model.up.weight.data
        return model

    with pytest.raises(mw.MeshwrightError, match=r"`self\.view` shares memory with up\.weight"):
        on_splits(make, print, train=True)


def test_lists_and_attributes_of_parameters_stay():
    def make():
        model = Net(lambda s, x: s.up(x) @ s.listed[0][0])
        model.listed, model.up.weight.decay = [(model.up.weight,)], 0.5
        return model

    def script(model):
        groups = [
            {"params": [each], "weight_decay": getattr(each, "decay", 0)} for each in model.parameters()
        ]
        return trained(model, X[:1], optimizer=torch.optim.SGD(groups, lr=0.3)), model(X)

    assert not assert_like_one_device(make, script, train=True)


@pytest.mark.parametrize("train", [False, True])
def test_gradients_reach_inputs_and_unregistered_tensors_of_a_frozen_network(train):
    def script(model):
        x = X.clone().requires_grad_()
        (model(x).square().sum() + x.sum()).backward()
        model.prompt = [torch.ones(8, requires_grad=True)]
        with torch.no_grad():
            model(X)
        model(X).sum().backward()
        return x.grad, model.prompt[0].grad

    def make():
        return Net(lambda s, x: s.both(x + s.prompt[0]), prompt=[torch.ones(8)]).requires_grad_(False)

    assert_like_one_device(make, script, train=train)


def test_transforms_are_refused():
    def with_tangent(split, _):
        with forward_ad.dual_level():
            split(forward_ad.make_dual(X, X))

    for ranks, script in ((1, with_tangent), (2, lambda split, _: torch.vmap(split)(X[None]))):
        with pytest.raises(mw.MeshwrightError, match="vmap, jvp"):
            on_splits(Net, script, ranks=ranks)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_new_head_is_rank_zeros(strategy):
    def script(model):
        trained(model, steps=1)
        torch.manual_seed(model._meshwright.world.rank if is_split(model) else 0)
        model.down = nn.Linear(10, 4)  # as large as a shard of the old one may be
        first = trained(model)
        nn.init.normal_(model.down.bias)
        return first, trained(model)

    assert_like_one_device(Net, script, train=True, strategy=strategy)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shard", [{}, {"table.weight": ("ranks", None)}])
def test_sparse_embeddings_keep_sparse_gradients(strategy, shard):
    def script(model):
        optimizer = torch.optim.SparseAdam(list(model.table.parameters()), lr=0.1)
        for ids in (IDS, (IDS + 3) % 13):
            trained(model, ids, steps=2, optimizer=optimizer)
        return trained(model, IDS)

    def make():
        return Net(lambda s, ids: s.both(s.table(ids)), table=nn.Embedding(13, 8, padding_idx=9, sparse=True))

    shard = {} if strategy == "pipeline" else shard
    assert_like_one_device(make, script, (IDS,), train=True, strategy=strategy, shard=shard)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_deep_copies_are_independent(strategy):
    def make():
        model = Net(lambda s, x: s.twin(s.inner(s.both(x))), inner=Net(), twin=nn.Linear(8, 10))
        model.twin.weight = model.up.weight
        return model

    def script(model):
        frozen, inner, twin = map(copy.deepcopy, (model, model.inner, model.twin))
        average = torch.optim.swa_utils.AveragedModel(model)
        for _ in range(2):
            trained(model, steps=1)
            average.update_parameters(model)
        again = copy.deepcopy(inner)
        results = [each(X) for each in (frozen, frozen.both, inner, inner.up, twin, average)]
        return results, trained(frozen), trained(inner), again(X), model(X)

    assert_like_one_device(make, script, train=True, strategy=strategy)


def test_a_copy_does_not_keep_its_source_alive():
    def script(split, _):
        source = copy.deepcopy(split)
        source(X)
        weight, twin = weakref.ref(source.up.weight), copy.deepcopy(source)
        del source
        gc.collect()
        assert weight() is None
        assert_close(mw.full_state_dict(twin), mw.full_state_dict(split))

    on_splits(Net, script)


def test_a_weights_hook_gets_the_gradient_of_all_micro_batches():
    def script(model):
        for each in model.parameters():
            each.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for _ in range(2):
            mw.forward_backward(model, X) if is_split(model) else model(X)[1].backward()
        return [mw.whole(each.grad) for each in model.parameters()]

    def make():
        return Net(lambda s, x: (y := s.both(x), y.square().mean()))

    assert_like_one_device(make, script, train=True, strategy="pipeline")


def with_hidden():
    return Net(lambda s, x: (s.down((hidden := s.up(x)).tanh()), hidden))


def hooked(model):
    result, hidden = model(X)
    hidden.register_hook(torch.neg)
    result.sum().backward()
    return mw.whole(model.up.weight.grad)


def retained(model):
    result, hidden = model(X)
    hidden.retain_grad()
    (result.sum() + hidden.sum()).backward()
    return hidden.grad


def asked(model):
    result, hidden = model(X)
    return torch.autograd.grad(result.sum() + hidden.sum(), hidden)


@pytest.mark.parametrize("script", [hooked, retained, asked])
def test_the_gradient_of_a_returned_activation_is_right_or_refused(script):
    assert_like_one_device(with_hidden, script, ranks=1, train=True)
    with pytest.raises(mw.MeshwrightError, match="Take the tensor in a forward hook"):
        on_splits(with_hidden, lambda split, _: script(split), train=True)


def test_a_returned_activation_has_the_gradient_of_what_the_caller_computes_from_it():
    def script(model):
        _, hidden = model(X)
        hidden.register_hook(torch.neg)
        loss = hidden.square().sum()
        gradient = torch.autograd.grad(loss, hidden, retain_graph=True)
        loss.backward()
        return gradient, mw.whole(model.up.weight.grad), weights_of(model)

    assert_like_one_device(with_hidden, script, train=True)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m: m.settings.update(gain=3.0), "settings.gain"),
        (lambda m: setattr(m, "_gain", 3.0), "_gain"),
        (lambda m: setattr(m, "offset", m.offset + 1), "offset"),
        (lambda m: m.load_state_dict(Net().state_dict(), strict=False), "up.weight"),
    ],
)
def test_a_change_to_the_original_is_refused(change, name):
    def make():
        model = Net(lambda s, x: s.both(x) * s.settings["gain"] * s._gain + s.offset, settings={"gain": 1.0})
        model.register_buffer("offset", torch.zeros(8))
        model._gain = 1.0
        return model

    with pytest.raises(mw.MeshwrightError, match=f"`{name}` of the original model was changed"):
        on_splits(make, lambda split, original: (change(original), split(X)), train=True)


def test_a_change_to_both_is_no_surprise():
    def script(split, original):
        for model in (original, split):
            model.settings, model.body = {"gain": 2.0}, lambda s, x: s.both(x) * s.settings["gain"] + s.offset
            model.offset.add_(1)
            model.up.register_forward_hook(lambda part, args, output: -output)
        assert_close(split(X), original(X))

    on_splits(lambda: Net(settings={}, offset=nn.Buffer(torch.zeros(8))), script)


def test_the_original_can_be_trained_beside_its_copy_and_be_given_its_weights():
    def script(split, original):
        original.notes["unread"] = 1
        assert_close(trained(original), trained(split))
        state = mw.full_state_dict(split)
        trained(split)
        original.load_state_dict(state)
        assert_close(trained(original, steps=4), trained(split, steps=1))

    on_splits(
        lambda: Net(lambda s, x: s.norm(s.both(x)), norm=nn.BatchNorm1d(8), notes={}), script, train=True
    )
