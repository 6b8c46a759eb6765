"""A training step on 2 ranks, against DDP, FSDP2, transformers' tensor parallelism and one process.

    python benchmarks/training.py [MODEL]

Each peer takes turns with us in a job of its own: in one job they would hold over 20 GiB.
"""

import contextlib
import os
import sys

import race
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshwright as mw

BATCH, TOKENS, ROUNDS = 4, 128, 5
SAME_LIBRARY = f"{race.ONE_PROCESS}, without oneDNN"


def stepper(model, splits_batch=False):
    """Every contender is in eval mode, so that none has dropout and their losses can be compared."""
    optimizer, random = (
        torch.optim.AdamW(model.eval().parameters(), lr=1e-4),
        torch.Generator().manual_seed(0),
    )

    def step():
        ids = torch.randint(30_000, (BATCH, TOKENS), generator=random)
        ids = ids.chunk(2)[mw.rank()] if splits_batch else ids
        if hasattr(model, "_meshwright"):
            loss = mw.forward_backward(model, input_ids=ids, labels=ids)
        else:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def timed_step():
        loss, seconds = race.timed(step)
        if splits_batch:
            dist.all_reduce(loss)
        return loss / (1 + splits_batch), seconds

    return timed_step


def fsdp2(model):
    for blocks in (each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
        for block in blocks:
            fully_shard(block)
    return fully_shard(model)


def ours(name):
    return mw.from_pretrained(name, dtype="float32", train=True, batch=BATCH, seq=TOKENS, progress=False)


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


PEERS = {
    "DDP": lambda name: stepper(ddp(race.plain(name)), splits_batch=True),
    "FSDP2": lambda name: stepper(fsdp2(race.plain(name)), splits_batch=True),
    race.ONE_PROCESS: lambda name: stepper(race.plain(name)) if mw.rank() == 0 else None,
    race.THEIR_TP: lambda name: stepper(race.their_tensor_parallel(name)),
    race.THEIR_COMPILED: lambda name: stepper(race.compiled(race.their_tensor_parallel(name))),
}
FOR_ANY_MODEL = ("DDP", "FSDP2", race.ONE_PROCESS)


def worker(name, peer):
    least = None
    if peer == SAME_LIBRARY:  # what splitting itself gains, where our matmuls would go to a faster library
        torch.backends.mkldnn.enabled, peer = False, race.ONE_PROCESS
    elif peer == race.ONE_PROCESS:
        least = 6 * BATCH * TOKENS * race.multiplied_weights(name) / race.limits()[1]
    losses, seconds = race.take_turns({race.OURS: stepper(ours(name)), peer: PEERS[peer](name)}, ROUNDS)
    for each in losses.values():
        torch.testing.assert_close(each, losses[race.OURS], rtol=1e-3, atol=0)
    title = f"Training step, {BATCH} x {TOKENS}{'' if torch.backends.mkldnn.enabled else ', without oneDNN'}"
    race.report(title, seconds, least)


if __name__ == "__main__":
    if "RANK" in os.environ:
        race.main(__file__, worker)
    else:
        with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else race.race_model() as model:
            for label in [*PEERS, SAME_LIBRARY] if race.is_race(model) else FOR_ANY_MODEL:
                race.launch(__file__, 2, model, label)
