"""Shared memory against gloo on 2 ranks, while other processes keep the cores busy.

python benchmarks/busy_cores.py
"""

import contextlib
import os
import subprocess
import sys
from functools import partial

import race
import torch

import meshwright as mw
from meshwright.distributed.init import current_job
from meshwright.distributed.process_group import C10dGroup

SUMS, ROUNDS = 40, 5
WORK = {"no work": 0, "a little work": 1, "ten times as much work": 10}


def sums(group, tensor, repeats):
    """With work before each, as in a model. Rank 0 has twice as much, so that the other has to wait."""
    filler = torch.ones(1 << 16)
    for _ in range(SUMS):
        for _ in range(repeats * (2 - mw.rank()) * 4):
            filler.exp()
        group.all_reduce(tensor)


@contextlib.contextmanager
def other_work(count):
    loop = [sys.executable, "-c", "while True: pass"]
    processes = [subprocess.Popen(loop) for _ in range(count * (mw.rank() == 0))]
    try:
        yield
    finally:
        for each in processes:
            each.kill()
            each.wait()


def worker():
    groups = {race.OURS: current_job().control, "gloo": C10dGroup(torch.distributed.group.WORLD, (0, 1))}
    for count in (0, 1, 2, 4):
        with other_work(count):
            for title, repeats in WORK.items():
                tensor = torch.ones(1024)
                turns = {
                    label: partial(race.timed, partial(sums, each, tensor, repeats))
                    for label, each in groups.items()
                }
                race.report(
                    f"{count} busy processes, {SUMS} sums of 4 KiB, {title}",
                    race.take_turns(turns, ROUNDS)[1],
                )


if __name__ == "__main__":
    if "RANK" in os.environ:
        mw.init()
        worker()
    else:
        race.launch(__file__, 2)
