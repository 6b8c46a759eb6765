"""Runs on each rank of a real job, whose C interpreters all-reduce in shared memory."""

import time

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import meshwright as mw
from meshwright.distributed.init import current_job
from meshwright.errors import RankError
from meshwright.hf.compat import CACHE
from tests.hf import tiny


class Late:
    """A streamer that makes the other ranks give up spinning."""

    def put(self, _):
        time.sleep(0.02 * (mw.rank() == 1))

    def end(self):
        pass


def check_decoding(folder):
    model, prompt = mw.from_pretrained(folder, progress=False), tiny.prompts()[0]
    whole = AutoModelForCausalLM.from_pretrained(folder)
    assert_close(tiny.greedy(model), tiny.greedy(whole), atol=1e-4, rtol=1e-4)
    assert_close(*(each.generate(**prompt, max_new_tokens=20, streamer=Late()) for each in (model, whole)))
    assert any(
        line.startswith(" " * 8) and "all_reduce" in line for line in mw.program_of(model).splitlines()
    )

    def second_logits(each):
        with torch.no_grad():
            return each(torch.tensor([[9]]), **{CACHE: each(torch.tensor([[5, 6, 7]]))[CACHE]}).logits

    narrow = second_logits(mw.from_pretrained(folder, dtype="bfloat16", progress=False))
    exact = second_logits(whole)
    assert (narrow - exact).norm() < (second_logits(whole.bfloat16()) - exact).norm()

    # A sum that is larger than a slot takes several rounds, also when one rank is late for them.
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Linear(9, 700, bias=False))
    x = torch.randn(1000, 6)
    split = mw.parallelize(net, (x,), shard={"1.weight": (None, "ranks")}, strategy="tensor")
    assert_close(split(x), net(x))
    with split._meshwright.trusting():
        time.sleep(0.05 * mw.rank())
        assert_close(split(-x), net(-x))

    # Ranks get the same bits, and one that sums something else is noticed.
    net = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Linear(9, 6, bias=False), torch.nn.Tanh())
    split, x = mw.parallelize(net, (torch.ones(1, 6),), shard={"1.weight": (None, "ranks")}), torch.ones(1, 6)
    own = split(x)
    assert_close(current_job().from_first_rank(own), own, atol=0, rtol=0)
    with split._meshwright.trusting(), pytest.raises(RankError, match="in another collective"):
        split(x) if mw.rank() == 0 else current_job().control.all_reduce(torch.ones(77))
    return "passed"
