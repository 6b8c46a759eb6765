"""In steady state the host never waits for the device, and the checks between ranks still hold."""

import contextlib
import warnings

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.errors import RankError
from tests.accelerator.case import case
from tests.hf import tiny


@contextlib.contextmanager
def without_waits():
    """torch warns of each operator that waits for all of the device's work, and so does the stand-in."""
    module = torch.get_device_module(mw.device())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        module.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            module.set_sync_debug_mode("default")
    waits = [
        f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)
    ]
    assert not waits, waits


def llama():
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(tiny.tiny_config("llama", num_hidden_layers=2, use_cache=False))


@case(on=("one", "each"))
def a_wait_is_noticed(folder):
    with pytest.raises(AssertionError), without_waits():
        torch.ones(1, device=mw.device()).item()


@case(on=("one", "each"))
def a_training_step_never_waits(folder):
    batches = torch.randint(tiny.VOCABULARY, (2, 4, 6), generator=torch.Generator().manual_seed(0))
    for strategy, inputs, place in [
        ("tensor", "whole", mw.device()),
        ("fsdp", "local", "cpu"),
        ("pipeline", "whole", "cpu"),
    ]:

        def call(ids, place=place):
            mask = torch.ones_like(ids) if place == "cpu" else None
            return {"input_ids": ids.to(place), "labels": ids.to(place).clone(), "attention_mask": mask}

        plain, rows = llama(), slice(mw.rank(), None, mw.world_size()) if inputs == "local" else slice(None)
        split = mw.parallelize(
            plain, (), call(batches[0, rows]), train=True, strategy=strategy, inputs=inputs
        )
        plain = llama().to(mw.device())
        optimizers = [torch.optim.AdamW(each.parameters()) for each in (split, plain)]
        for ids, context in zip(batches, (contextlib.nullcontext, without_waits), strict=True):
            given = call(ids[rows])
            with context():
                loss = mw.forward_backward(split, **given)
                norm = mw.clip_grad_norm_(split, 0.5)
                optimizers[0].step()
                optimizers[0].zero_grad()
            expected = plain(**call(ids, mw.device())).loss
            expected.backward()
            expected_norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            optimizers[1].step()
            optimizers[1].zero_grad()
            assert_close((loss, norm), (expected.detach(), expected_norm), atol=1e-4, rtol=1e-4)


class Masking(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        hidden[hidden < -0.2] = 3
        hidden[x[:, 0] > 0] = -1
        return hidden


@case(on=("one", "each"))
def a_number_is_written_under_a_mask_without_a_wait(folder):
    plain, x = Masking(6, 10).to(mw.device()), torch.randn(5, 6).to(mw.device())
    split = mw.parallelize(plain, (x,), strategy="tensor")
    split(x)
    with without_waits():
        found = split(x)
    assert_close(found, plain(x))


@case(on=("each",))
def other_inputs_on_the_device_are_refused_in_the_same_call(folder):
    net = torch.nn.Sequential(torch.nn.Linear(6, 10), torch.nn.Tanh(), torch.nn.Linear(10, 4))
    x = torch.ones(3, 6, device=mw.device())
    split = mw.parallelize(net, (x,), strategy="tensor")
    expected = split(x)
    with without_waits():
        split(x)
    somewhere = x if mw.rank() else x.cpu()
    assert_close(split(somewhere), expected)
    for other in (x + mw.rank(), somewhere + mw.rank()):
        with pytest.raises(RankError, match="Rank 1 passed other inputs"):
            split(other)
