"""`mw.Accelerator`, against the same loop in one process."""

import accelerate
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw
from tests.trainers import scripts
from tests.trainers.scripts import JOBS, ONE_JOB, STRATEGIES, held_share, on_rank_zero, whole_weights
from tests.trainers.test_trainer import collate, plain


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 48), torch.nn.GELU(), torch.nn.Linear(48, 3))


def rows():
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randn(28, 8, generator=generator), torch.randint(3, (28,), generator=generator)
    )


def loop(accelerator, model, out, batch=6, resume=None, make=torch.optim.AdamW):
    optimizer = make(model.parameters(), lr=1e-2, eps=1e-4)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    loaders = DataLoader(rows(), batch, shuffle=True), DataLoader(rows(), batch)
    model, optimizer, scheduler, train, test = accelerator.prepare(model, optimizer, scheduler, *loaders)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(bool(resume), 2):
        losses, norms = [], []
        for x, labels in train:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(x), labels)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.2))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            losses.append(accelerator.reduce(loss.detach(), "mean"))
        accelerator.save_state(f"{out}/epoch-{epoch}")
    with torch.no_grad():
        logits = torch.cat([accelerator.gather_for_metrics(model(x)) for x, _ in test])
        labels = [each for _, own in test for each in accelerator.gather_for_metrics(own.tolist())]
    accelerator.save_model(model, f"{out}/final")
    saved = load_file(f"{out}/final/model.safetensors")
    return losses, norms, logits, labels, saved, dict(accelerator.unwrap_model(model).state_dict())


def alike(out, form, strategy):
    own = {"gradient_accumulation_steps": 2, "mixed_precision": "bf16" if form == "bf16" else "no"}
    expected = on_rank_zero(lambda: loop(accelerate.Accelerator(**own), network(), f"{out}/plain"))
    model, options, batch = network(), {"strategy": strategy}, 6
    if form == "split":
        model, options = mw.parallelize(model, (rows().tensors[0],), train=True, **options), {}
        torch.set_rng_state((network(), torch.get_rng_state())[1])
    if form == "local":
        options, batch = options | {"inputs": "local"}, scripts.batch_for(strategy)
    with scripts.without_fallbacks():
        got = loop(mw.Accelerator(**own, **options), model, out, batch)
    tolerance = 2e-2 if form == "bf16" else 1e-5
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert strategy == "data" or held_share(model) < 0.75
    assert mw.data_shard(model)[1] * batch == 6
    for saved in (out, f"{out}/plain"):
        resumed = loop(
            mw.Accelerator(**own, strategy="tensor"), network(), f"{out}/b", resume=f"{saved}/epoch-0"
        )
        torch.testing.assert_close(resumed, expected, rtol=tolerance, atol=tolerance)
    resumed = on_rank_zero(
        lambda: loop(accelerate.Accelerator(**own), network(), f"{out}/c", 6, f"{out}/epoch-0")
    )
    torch.testing.assert_close(resumed, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.grid(keep="3 shm-fsdp-(plain|local)")
@pytest.mark.parametrize("form", ["plain", "split", "local", "bf16"])
@STRATEGIES
@JOBS
def test_a_loop_gives_what_one_process_gives(job, tmp_path, form, strategy):
    job(alike, tmp_path, form, strategy)


class Blockwise(torch.optim.SGD):
    """Keeps state as the 8-bit optimizers do, with a value for each block of a shard."""

    def __init__(self, parameters, lr, eps=None):
        super().__init__(parameters, lr)

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            blocks = self.state[parameter].setdefault("blocks", torch.zeros(parameter.numel() // 4 + 2))
            parameter.grad.mul_(blocks.add_(0.5)[0])
        return super().step(closure)


def blockwise(out):
    expected = loop(mw.Accelerator(strategy="fsdp"), network(), out, make=Blockwise)
    got = loop(
        mw.Accelerator(strategy="fsdp"), network(), f"{out}/b", resume=f"{out}/epoch-0", make=Blockwise
    )
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    with pytest.raises(mw.MeshwrightError, match="fits only the shards that it was saved from"):
        loop(mw.Accelerator(strategy="data"), network(), f"{out}/b", resume=f"{out}/epoch-0", make=Blockwise)


@pytest.mark.exhaustive
@ONE_JOB
def test_state_that_is_not_elementwise_resumes_on_the_same_shards(job, tmp_path):
    job(blockwise, tmp_path)


def language_model(llama, out, has_lora):
    def run(accelerator, folder):
        model = plain(llama, has_lora == "lora")
        loader = DataLoader(
            [{"input_ids": each} for each in scripts.token_lists(10, 0)], 4, collate_fn=collate
        )
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader
        )
        before = model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=3)
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        accelerator.unwrap_model(model).save_pretrained(
            folder, is_main_process=accelerator.is_main_process, save_function=accelerator.save
        )
        saved = load_file(f"{folder}/{'adapter_' * (has_lora == 'lora')}model.safetensors")
        return before, whole_weights(model), saved

    expected = on_rank_zero(lambda: run(accelerate.Accelerator(), f"{out}/plain"))
    with scripts.without_fallbacks():
        torch.testing.assert_close(run(mw.Accelerator(strategy="fsdp"), out), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize("has_lora", ["full", "lora"])
@ONE_JOB
def test_a_language_model_generates_trains_and_saves(job, llama, tmp_path, has_lora):
    job(language_model, llama, tmp_path, has_lora)


def as_one_process():
    torch.manual_seed(mw.rank())
    accelerator = mw.Accelerator()
    assert accelerator.is_main_process == (mw.rank() == 0)
    loader = accelerator.prepare(DataLoader(range(20), 20, shuffle=True))
    torch.manual_seed(mw.rank())
    if mw.rank() == 1:
        accelerator.set_trigger()
    assert [accelerator.check_trigger(), accelerator.check_trigger()] == [True, False]
    with accelerator.split_between_processes([1, 2, 3]) as own:
        assert own == [1, 2, 3]
    assert (
        accelerate.utils.gather_object([1]) == accelerate.utils.reduce(torch.ones(1), "sum").tolist() == [1]
    )
    assert accelerate.utils.broadcast_object_list([mw.rank()]) == [0]
    model = accelerator.prepare(network())
    with pytest.warns(UserWarning, match="runs whole on every rank"):
        model[0](torch.ones(8))
    split = mw.parallelize(network(), (torch.ones(3, 8),), train=True, strategy="fsdp", inputs="local")
    with pytest.raises(mw.MeshwrightError, match="Prepare the model first"):
        accelerator.prepare(split)
    with pytest.raises(mw.MeshwrightError, match=r"Use meshwright\.Accelerator"):
        accelerate.Accelerator(cpu=True).prepare(torch.nn.Sequential(split))
    assert accelerate.utils.gather_object([mw.rank()]) == [0, 1, 2], "the plain class has the ranks again"
    return next(iter(loader)).tolist()


@ONE_JOB
def test_the_ranks_are_one_process_to_the_script(job):
    first, *others = job(as_one_process)
    assert others == [first, first]
    assert sorted(first) == list(range(20)) != first
