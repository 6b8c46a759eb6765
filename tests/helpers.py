import os
import subprocess
import sys
from pathlib import Path

import torch

from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "meshwright"]

torch.set_num_threads(1)


def meshwright(*args, **options):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=240, **options)


def launch_on_cpu(ranks, script, *arguments, **env):
    return meshwright("launch", "-n", ranks, "--device", "cpu", script, *arguments, env=os.environ | env)


def on_ranks(size, model, args, work, mesh=None, **options):
    """`work(split_model)` on each of `size` simulated ranks."""
    options.setdefault("strategy", "tensor")
    return run_ranks(size, lambda world: work(parallelize_in(world, model, args, {}, mesh, None, options)))
