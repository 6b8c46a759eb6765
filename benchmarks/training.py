"""A training step on 2 ranks, against DDP, FSDP2, transformers' tensor parallelism and one process.

    python benchmarks/training.py [MODEL]

The peers take turns with us one at a time: together they would hold over 20 GiB.
"""

import gc

import race
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshwright as mw

BATCH, TOKENS, ROUNDS = 4, 128, 9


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


def peers(name):
    """What builds each peer's step."""
    yield (
        "DDP",
        lambda: stepper(DistributedDataParallel(race.plain(name), gradient_as_bucket_view=True), True),
    )
    yield "FSDP2", lambda: stepper(fsdp2(race.plain(name)), True)
    yield race.ONE_PROCESS, lambda: stepper(race.plain(name)) if mw.rank() == 0 else None
    if race.is_race(name):
        yield race.THEIR_TP, lambda: stepper(race.their_tensor_parallel(name))
        yield race.THEIR_COMPILED, lambda: stepper(race.compiled(race.their_tensor_parallel(name)))


def worker(name):
    least = 6 * BATCH * TOKENS * race.multiplied_weights(name) / race.limits()[1]
    for label, build in peers(name):
        losses, seconds = race.take_turns({race.OURS: stepper(ours(name)), label: build()}, ROUNDS)
        for each in losses.values():
            torch.testing.assert_close(each, losses[race.OURS], rtol=1e-3, atol=0)
        race.report(f"Training step, {BATCH} x {TOKENS}", seconds, least)
        gc.collect()


if __name__ == "__main__":
    race.main(__file__, worker)
