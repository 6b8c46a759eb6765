"""Loss, clipped norm and every weight after three steps, against one process. Ranks are simulated."""

import itertools
import weakref

import pytest
import torch

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.lowering import grad_buckets
from meshwright.runtime.parallelize import parallelize_in
from tests.training import zoo
from tests.training.loop import assert_all_equal, train, training_on

STRATEGIES = ("data", "fsdp", "tensor", "pipeline", "auto")
EVERY_WAY = [(strategy, ranks) for ranks, strategy in itertools.product((2, 3, 4), STRATEGIES)]
MIXED = mw.Mesh(dp=2, tp=2), {"dp": "fsdp", "tp": "tensor"}

pytestmark = pytest.mark.usefixtures("typical_machine")


def check(name, mesh, plain=False, **options):
    batches = zoo.batches(name)
    results = training_on(
        mesh, zoo.build(name), batches[0], lambda m: train(m, batches, plain=plain), **options
    )
    assert_all_equal(results, train(zoo.build(name), batches))


@pytest.mark.grid(keep="-3")
@pytest.mark.parametrize(("strategy", "ranks"), EVERY_WAY)
def test_each_strategy_on_each_number_of_ranks(strategy, ranks):
    check("small", ranks, plain=ranks == 3, strategy=strategy)


@pytest.mark.grid(keep="llama-tensor-2|mixtral-tensor-3|bert-pipeline-3|t5-auto-2|resnet-data-4|vit-fsdp-2")
@pytest.mark.parametrize(("strategy", "ranks"), EVERY_WAY)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_every_architecture_in_every_way(name, strategy, ranks):
    if (name, strategy) == ("resnet", "pipeline"):
        pytest.skip("a pipeline refuses batch norm in training mode")
    check(name, ranks, strategy=strategy)


@pytest.mark.grid(every=3)
@pytest.mark.parametrize(
    ("name", "mesh", "strategy", "options"),
    [
        ("gpt2", *MIXED, {}),
        ("qwen3", *MIXED, {"recompute": True, "plain": True}),
        ("resnet", mw.Mesh(dp=3), "data", {"recompute": True}),
        ("small", mw.Mesh(a=2, b=3), "fsdp", {}),
        ("small", mw.Mesh(a=2, b=2), {"a": "data", "b": "fsdp"}, {"microbatches": 2}),
        (
            "small",
            mw.Mesh(dp=2, pp=2, tp=2),
            {"dp": "fsdp", "pp": "pipeline", "tp": "tensor"},
            {"recompute": True},
        ),
        ("small", mw.Mesh(x=1), "auto", {"recompute": True, "microbatches": 3}),
    ],
    ids=str,
)
def test_mixes_and_recomputation(name, mesh, strategy, options):
    check(name, mesh, strategy=strategy, **options)


def test_more_ranks_than_key_heads_sum_their_gradients():
    check("llama", 4, strategy="tensor")


def program_and_plan(name, mesh, **options):
    batch = zoo.batch(name)

    def work(model):
        mw.forward_backward(model, **batch)
        return mw.program_of(model), mw.plan_of(model)

    return training_on(mesh, zoo.build(name), batch, work, **options)[0]


def test_tensor_splits_the_sequence_between_blocks():
    _, plan = program_and_plan("small", 2, strategy="tensor")
    assert [op.outputs[0].dims_mapping for op in plan.ops if "layer_norm" in op.name][1:] == [[-1, 0, -1]] * 3
    assert {"all-gather", "reduce-scatter"} <= {
        each.kind for each in plan.summary().collectives if each.is_backward
    }


def test_gradients_are_summed_in_buckets_while_backward_goes_on(monkeypatch):
    monkeypatch.setattr(grad_buckets, "BUCKET_BYTES", 6000)
    batch = zoo.batch("small")

    def work(model):
        group, events = model._meshwright.groups[0], []
        start = group.start_sums

        def noted(tensors):
            events.append("start")
            finish = start(tensors)
            return lambda: (events.append("finish"), finish())[1]

        group.start_sums = noted
        mw.forward_backward(model, **batch)
        return events

    events = training_on(2, zoo.build("small"), batch, work, strategy="data")[0]
    assert 2 < events.count("start") < 8 and events[:3] == ["start", "start", "finish"]


def layers():
    return torch.nn.Sequential(
        *(layer for _ in range(8) for layer in (torch.nn.Linear(64, 64), torch.nn.GELU()))
    )


def test_a_gathered_weight_is_freed_after_its_use_and_gathered_again():
    batch = {"input": torch.randn(4, 64, requires_grad=True)}

    def work(model):
        group, wholes = model._meshwright.groups[0], []
        gather = group.gather

        def noted(*args):
            assert not any(each() for each in wholes)
            whole = gather(*args)
            wholes.extend([weakref.ref(whole.untyped_storage())] * (whole.shape == (64, 64)))
            return whole

        group.gather = noted
        loss = model(**batch).sum()
        counts = [len(wholes)]
        loss.backward()
        return [*counts, len(wholes)]

    assert training_on(2, layers(), batch, work, strategy="fsdp") == [[8, 16]] * 2


def test_recomputation_keeps_less_and_the_estimate_knows():
    batch = {"input": torch.randn(512, 64)}

    def kept(model):
        memories = {}

        def note(tensor):
            memories[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(**batch)
        return sum(memories.values()), mw.plan_of(model).summary().memory["activations"][0]

    usual, less = (
        training_on(2, layers(), batch, kept, strategy="data", recompute=r)[0] for r in (False, True)
    )
    assert less[0] < 0.6 * usual[0] and less[1] < 0.8 * usual[1]


def test_a_plan_for_training_is_saved_with_how_it_runs(tmp_path):
    batches, mesh = zoo.batches("small"), mw.Mesh(pp=2)
    options = {"strategy": "pipeline", "train": True, "microbatches": 2, "chunks": 2, "recompute": True}
    mw.plan(zoo.build("small"), (), batches[0], mesh=mesh, **options).save(tmp_path / "plan.json")
    plan = mw.Plan.load(tmp_path / "plan.json")
    assert {op.chunk_id for op in plan.ops} == {0, 1}

    def work(world):
        return train(
            parallelize_in(world, zoo.build("small", world.rank), (), batches[0], None, plan, {}), batches
        )

    assert_all_equal(run_ranks(2, work), train(zoo.build("small"), batches))
