import copy
import gc
import threading
import weakref

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from tests.helpers import on_ranks

pytestmark = pytest.mark.usefixtures("typical_machine")

SMALL = {"hidden_size": 48, "intermediate_size": 50, "num_attention_heads": 6, "num_hidden_layers": 2}


def tokens(batch, length):
    return torch.randint(99, (batch, length))


MODELS = {
    "encoder": (
        lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(48, 6, 50, batch_first=True), 2),
        lambda batch, length: (torch.randn(batch, length, 48),),
    ),
    "bert": (
        lambda: transformers.BertModel(transformers.BertConfig(vocab_size=99, **SMALL)),
        lambda batch, length: (tokens(batch, length), (torch.arange(length) < 3).expand(batch, -1).long()),
    ),
    "t5": (
        lambda: transformers.T5Model(
            transformers.T5Config(
                vocab_size=99, d_model=48, d_kv=8, d_ff=50, num_layers=2, num_heads=6, use_cache=False
            )
        ),
        lambda batch, length: (tokens(batch, length), None, tokens(batch, length + 2)),
    ),
    "vit": (
        lambda: transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **SMALL)),
        lambda batch, length: (torch.randn(batch, 3, 16, 16),),
    ),
    "resnet": (
        lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=7, hidden_sizes=[12, 20], depths=[1, 1])
        ),
        lambda batch, length: (torch.randn(batch, 3, 8 * length, 16),),
    ),
}


@pytest.mark.grid(every=3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("mesh", [mw.Mesh(tp=3), mw.Mesh.of([[3, 1], [0, 2]], ("a", "b"))], ids=str)
def test_models_equal_one_device_at_other_sizes(name, mesh):
    torch.manual_seed(0)
    make, example = MODELS[name]
    model, calls = make().eval(), [example(2, 5), example(3, 7), example(1, 1)]

    def work(split):
        return [split(*args) for args in calls], sum(each.numel() for each in split.parameters())

    strategy = {mesh.names[-1]: "tensor"}
    for results, held in on_ranks(mesh.size, model, calls[0], work, mesh, strategy=strategy):
        assert_close(results, [model(*args) for args in calls], atol=1e-4, rtol=1e-4)
        assert held < (0.5 if mesh.ndim == 1 else 0.62) * sum(each.numel() for each in model.parameters())


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 10), nn.GELU(), nn.Linear(10, 3))


X = torch.arange(8.0).view(2, 4)


def test_ranks_that_were_seeded_differently_use_rank_zeros_weights():
    def work(world):
        split = parallelize_in(world, mlp(world.rank), (X,), {}, None, None, {"strategy": "tensor"})
        return split(X), mw.full_state_dict(split), mw.full_state_dict(split, rank=1)

    for rank, (output, weights, only_on_one) in enumerate(run_ranks(3, work)):
        assert_close((output, weights), (mlp()(X), mlp().state_dict()))
        assert bool(only_on_one) == (rank == 1)


class Rows(nn.Module):
    def forward(self, x):
        return x.view(-1, 64)


def test_a_split_batch_serves_batches_smaller_than_the_mesh():
    model = nn.Sequential(Rows(), nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))
    model.lock = threading.Lock()
    calls = [torch.randn(rows, 8, 8) for rows in (4096, 2, 1, 7)]

    def work(split):
        return [split(x) for x in calls], mw.plan_of(split).ops[1].inputs[0].dims_mapping

    for results, mapping in on_ranks(3, model, calls[:1], work, strategy="auto"):
        assert mapping == [0, -1]
        assert_close(results, [model(x) for x in calls])


def test_an_id_outside_a_split_vocabulary_fails_as_on_one_device():
    model = nn.Sequential(nn.Embedding(101, 8), nn.Linear(8, 101, bias=False))
    model[1].weight = model[0].weight
    for outside in (101, -1):
        with pytest.raises(IndexError):
            on_ranks(
                3, model, (torch.tensor([0, 5]),), lambda split, ids=[0, outside]: split(torch.tensor(ids))
            )


def test_a_part_can_be_called_on_its_own_and_the_model_prints():
    results = on_ranks(2, mlp(), (X,), lambda split: (split[0](X), split[0].forward(X), repr(split)))
    assert_close(results[1][:2], (mlp()[0](X),) * 2)
    assert results[1][2] == repr(mlp())


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda model: setattr(model[1], "approximate", "tanh"), "1.approximate"),
        (lambda model: model.__setitem__(1, nn.Tanh()), "1"),
        (lambda model: nn.init.zeros_(model[2].bias), "2.bias"),
        (lambda model: model[0].register_forward_hook(lambda *_: None), "0.hooks"),
    ],
)
def test_changing_the_original_afterwards_is_refused(change, name):
    model = mlp()
    with pytest.raises(mw.MeshwrightError, match=f"`{name}` of the original model was changed"):
        on_ranks(1, model, (X,), lambda split: (split(X), change(model), split(X)))


def test_the_original_can_be_freed():
    def work(world):
        model = mlp()
        weight = weakref.ref(model[0].weight)
        split = parallelize_in(world, model, (X,), {}, None, None, {"strategy": "tensor"})
        del model
        gc.collect()
        return split(X), weight()

    assert_close(run_ranks(2, work), [(mlp()(X), None)] * 2)


def replace_weight(split):
    split[0].weight = nn.Parameter(torch.ones(10, 4))
    split(X)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda split: split(X + split._meshwright.world.rank), "Rank 1 passed other inputs than rank 0"),
        (lambda split: split(X[split._meshwright.world.rank :]), "Rank 1 passed other inputs than rank 0"),
        (lambda split: split.state_dict(), "full_state_dict"),
        (lambda split: nn.Linear.forward(split[0], X), "uses a weight of which this rank holds only a shard"),
        (lambda split: copy.copy(split)(X), "shallow copy"),
        (replace_weight, "0.weight was moved, removed or replaced"),
    ],
)
def test_what_would_be_silently_wrong_is_refused(misuse, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        on_ranks(2, mlp(), (X,), misuse)


def test_a_mesh_of_another_size_and_weights_without_values_are_refused():
    with pytest.raises(mw.MeshwrightError, match="has 3 ranks and this job has 2"):
        on_ranks(2, mlp(), (X,), print, mw.Mesh(tp=3))
    with pytest.raises(mw.MeshwrightError, match=r"0\.weight is on `meta`"):
        on_ranks(2, mlp().to("meta"), (X,), print)
