"""A training step on 2 ranks, against DDP, FSDP2, transformers' tensor parallelism and one process.

    python benchmarks/training.py [MODEL DTYPE]

Each peer takes turns with us in a job of its own: in one job they would hold over 20 GiB. It runs in
processes of its own too, because Meshwright changes the settings of the C library's allocator.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile

import race
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import meshwright as mw

BATCH, TOKENS, ROUNDS = 4, 128, 7
TOLERANCES = {"float32": 1e-3, "bfloat16": 2e-2}
MOST_WEIGHTS = 200e6
"""With more, memory is too short for taking turns, and the peer runs first."""
AS_PEER = "--as-peer"


def stepper(model, splits_batch=False, **options):
    """Every contender is in eval mode, so that none has dropout and their losses can be compared."""
    optimizer = torch.optim.AdamW(model.eval().parameters(), lr=1e-4, **options)
    random = torch.Generator().manual_seed(0)

    def step():
        ids = torch.randint(30_000, (BATCH, TOKENS), generator=random)
        ids = ids.chunk(2)[dist.get_rank()] if splits_batch else ids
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
        return float(loss) / (1 + splits_batch), seconds

    return timed_step


def fsdp2(model):
    for blocks in (each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
        for block in blocks:
            fully_shard(block)
    return fully_shard(model)


def ours(name, dtype="float32"):
    return mw.from_pretrained(name, dtype=dtype, train=True, batch=BATCH, seq=TOKENS, progress=False)


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


FOR_ANY_MODEL = {
    "DDP": lambda *model: stepper(ddp(race.plain(*model)), splits_batch=True),
    "FSDP2": lambda *model: stepper(fsdp2(race.plain(*model)), splits_batch=True),
    race.ONE_PROCESS: lambda *model: stepper(race.plain(*model)),
}
PEERS = FOR_ANY_MODEL | {
    race.THEIR_TP: lambda *model: stepper(race.their_tensor_parallel(*model)),
    race.THEIR_COMPILED: lambda *model: stepper(race.compiled(race.their_tensor_parallel(*model))),
    f"with fused=True, {race.ONE_PROCESS}": lambda *model: stepper(race.plain(*model), fused=True),
}


def as_peer(name, dtype, peer, store):
    """Answers each line with a step."""
    if peer.endswith(race.BOTH_CORES):
        torch.set_num_threads(2)
    else:
        dist.init_process_group("gloo", f"file://{store}", rank=int(os.environ["RANK"]), world_size=2)
    step = PEERS[peer](name, dtype)
    for _ in sys.stdin:
        print(json.dumps(step()), flush=True)


@contextlib.contextmanager
def started(name, dtype, peer, store):
    def step():
        print(file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    command = [sys.executable, __file__, AS_PEER, name, dtype, peer, store]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    is_idle = mw.rank() and peer.endswith(race.BOTH_CORES)
    with contextlib.nullcontext() if is_idle else subprocess.Popen(command, **pipes) as process:
        yield step


def worker(name, dtype, peer, store):
    both_fit = race.multiplied_weights(name) <= MOST_WEIGHTS
    with started(name, dtype, peer, store) as step:
        own = {race.OURS: stepper(ours(name, dtype))} if both_fit else {}
        losses, seconds = race.take_turns(own | {peer: step}, ROUNDS)
    if not both_fit:
        our_losses, our_seconds = race.take_turns({race.OURS: stepper(ours(name, dtype))}, ROUNDS)
        losses, seconds = our_losses | losses, our_seconds | seconds
    for each in losses.values():
        torch.testing.assert_close(each, losses[race.OURS], rtol=TOLERANCES[dtype], atol=0)
    race.report(f"Training step, {BATCH} x {TOKENS}, {dtype}", seconds)


if __name__ == "__main__":
    if AS_PEER in sys.argv:
        as_peer(*sys.argv[2:])
    elif "RANK" in os.environ:
        race.main(__file__, worker)
    else:
        with contextlib.nullcontext(sys.argv[1]) if sys.argv[1:] else race.race_model() as model:
            for label in PEERS if race.is_race(model) else FOR_ANY_MODEL:
                with tempfile.TemporaryDirectory() as folder:
                    kind = sys.argv[2] if sys.argv[2:] else "float32"
                    race.launch(__file__, 2, model, kind, label, os.path.join(folder, "store"))
