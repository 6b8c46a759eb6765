"""Each rank passes its own part of the batch."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

pytestmark = pytest.mark.usefixtures("typical_machine")


def rows_of(batch, rows, length=None):
    return {name: tensor[rows, :length] for name, tensor in batch.items()}


@pytest.mark.parametrize(
    ("mesh", "strategy", "parts"),
    [
        (mw.Mesh(x=3), "auto", [0, 1, 2]),
        (mw.Mesh(tp=2, dp=2), {"dp": "fsdp", "tp": "tensor"}, [0, 1, 0, 1]),
        (mw.Mesh(dp=2, pp=2), {"dp": "data", "pp": "pipeline"}, [0, 0, 1, 1]),
        (mw.Mesh(a=2, b=2), "data", [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_a_distributed_sampler_with_a_short_last_batch(mesh, strategy, parts):
    count, data = max(parts) + 1, zoo.batch("small", rows=12)
    samples = [{name: each[row] for name, each in data.items()} for row in range(12)]
    size = 12 // count - 1

    def work(model):
        index, replicas = mw.data_shard(model)
        assert (index, replicas) == (parts[model._meshwright.world.rank], count)
        return train(
            model, DataLoader(samples, size, sampler=DistributedSampler(samples, count, index, False))
        )

    example = default_collate(samples[:size])
    results = training_on(mesh, zoo.build("small"), example, work, strategy=strategy, inputs="local")
    assert_all_equal(results, train(zoo.build("small"), DataLoader(samples, size * count)))


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(("name", "strategy"), [("small", "fsdp"), ("llama", "data"), ("bert", "auto")])
def test_batches_of_unequal_rows_and_lengths(name, strategy):
    # The rows are valid for 6, 5, 4, 3 and 2 tokens.
    whole = [zoo.batch(name, step) for step in range(3)]
    cuts = [
        [(slice(0, 2), 6), (slice(2, 4), 4), (slice(4, 5), 2)],
        [(slice(4, 5), 2), (slice(0, 0), 3), (slice(0, 4), 6)],
        [(slice(0, 1), 6), (slice(1, 3), 6), (slice(3, 5), 6)],
    ]

    def work(world):
        own = [rows_of(batch, *cut[world.rank]) for batch, cut in zip(whole, cuts, strict=True)]
        options = {"train": True, "inputs": "local", "strategy": strategy}
        return train(parallelize_in(world, model, (), own[0], None, None, options), own)

    model = zoo.build(name)
    assert_all_equal(run_ranks(3, work), train(model, whole))


@pytest.mark.parametrize("edges", [(0, 3, 5), (0, 1, 5)], ids=["as dealt", "otherwise"])
def test_each_rank_gets_its_outputs_and_their_gradients_add_up(edges):
    model, batch = zoo.build("small"), zoo.batch("small")

    def work(split):
        rank = mw.data_shard(split)[0]
        result = split(**rows_of(batch, slice(*edges[rank : rank + 2]), [6, 3 if edges[1] == 3 else 6][rank]))
        result["logits"][:, :2].square().sum().backward()
        return result["loss"], result["logits"], split.embed.weight.grad

    with pytest.warns(UserWarning, match="added, not averaged"):
        results = training_on(2, model, rows_of(batch, slice(3)), work, strategy="data", inputs="local")
    expected = model(**batch)
    expected["logits"][:, :2].square().sum().backward()
    for rank, (loss, logits, gradient) in enumerate(results):
        own = expected["logits"][edges[rank] : edges[rank + 1], : 3 if rank and edges[1] == 3 else 6]
        assert_close((loss, logits, gradient), (expected["loss"], own, model.embed.weight.grad))


def test_padding_that_would_change_the_result_is_refused():
    def work(model):
        return model(**zoo.batch("encoder", length=4 + mw.data_shard(model)[0]))

    with pytest.raises(mw.MeshwrightError, match="padding them to one length would change"):
        training_on(2, zoo.build("encoder"), zoo.batch("encoder"), work, inputs="local")


def test_ranks_of_one_part_must_agree():
    def work(model):
        return model(torch.full((2, 3), float(model._meshwright.world.rank)))

    options = {"strategy": {"dp": "data", "tp": "tensor"}, "inputs": "local"}
    with pytest.raises(mw.MeshwrightError, match="data_shard"):
        training_on(mw.Mesh(dp=2, tp=2), nn.Linear(3, 3), {"input": torch.ones(2, 3)}, work, **options)


def test_a_plan_counts_the_whole_batch_and_whole_inputs_are_one_part():
    plan = mw.plan(nn.Linear(3, 3), (torch.ones(2, 3),), mesh=mw.Mesh(dp=4), inputs="local")
    assert plan.ops[0].inputs[0].shape == (8, 3)
    assert training_on(2, nn.Linear(3, 3), {"input": torch.ones(2, 3)}, mw.data_shard) == [(0, 1)] * 2


class Pooled(nn.Module):
    """At first its loss is the same for any input."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, prototypes=None):
        scores = self.head(self.embed(ids).mean(1))
        scores = scores if prototypes is None else scores @ prototypes.T
        return nn.functional.cross_entropy(scores, ids[:, 0] % 2)


def test_harmful_padding_shows_in_the_gradients_also_under_autocast():
    def work(model):
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.ones(2, 3 + 6 * mw.data_shard(model)[0], dtype=torch.long))

    with pytest.raises(mw.MeshwrightError, match="padding them to one length would change"):
        training_on(2, Pooled(), {"ids": torch.ones(2, 3, dtype=torch.long)}, work, inputs="local")


def test_a_shared_table_with_as_many_rows_as_the_batch_is_not_joined():
    def work(model, count):
        return model(torch.full((2, 3), mw.data_shard(model)[0]), torch.ones(count, 3))

    example = {"ids": torch.ones(2, 3, dtype=torch.long), "prototypes": torch.ones(4, 3)}
    losses = training_on(2, Pooled(), example, lambda model: work(model, 4), inputs="local")
    assert_close(losses[0], torch.tensor(4.0).log())
    with pytest.raises(mw.MeshwrightError, match=r"shape \[2, 3\] has as many rows as the batch"):
        training_on(2, Pooled(), example, lambda model: work(model, 2), inputs="local")


def test_a_mask_that_is_the_same_on_all_ranks_is_still_part_of_the_batch():
    whole = zoo.batch("bert", rows=4)
    whole["attention_mask"] = whole["attention_mask"][1:3].repeat(2, 1)

    def work(model):
        return model(**rows_of(whole, [slice(2), slice(2, 4)][mw.data_shard(model)[0]])).loss

    results = training_on(2, zoo.build("bert"), rows_of(whole, slice(2)), work, inputs="local")
    assert_all_equal(results, zoo.build("bert")(**whole).loss)
