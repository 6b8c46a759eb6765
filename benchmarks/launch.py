"""`meshwright launch` against torchrun with 2 CPU workers: python benchmarks/launch.py

The two take turns, so a noisy machine disturbs both alike. The exit code is 1 if a target is missed.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ALL_REDUCE = """\
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
assert total.item() == 2
sys.stdout.write(f"reduced at {time.time()}\\n")
dist.destroy_process_group()
"""
# Each case's script, and the largest share of torchrun's time that it may take.
CASES = {"empty script, to exit": ("", 0.15), "to the first all-reduce": (ALL_REDUCE, 0.65)}
LAUNCHERS = {
    "meshwright": ["-m", "meshwright", "launch", "--device", "cpu"],
    "torchrun": ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"],
}


def seconds(launcher: str, script: Path) -> float:
    """From starting the launcher until the slower rank has its sum, or if it makes none, until exit."""
    command = [sys.executable, *LAUNCHERS[launcher], "--nproc-per-node", "2", str(script)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    start = time.time()
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    end = time.time()
    if done.returncode:
        sys.exit(f"{launcher} failed:\n{done.stderr}")
    return max(map(float, re.findall(r"reduced at ([\d.]+)", done.stdout)), default=end) - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="timed rounds, after one to warm the caches")
    rounds = parser.parse_args().rounds

    print(f"| Median of {rounds} | meshwright | torchrun | Ratio | Target |\n|---|---|---|---|---|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "script.py")
        for name, (source, target) in CASES.items():
            script.write_text(source)
            samples = [[seconds(launcher, script) for launcher in LAUNCHERS] for _ in range(rounds + 1)]
            ours, theirs = map(statistics.median, zip(*samples[1:], strict=True))
            missed |= ours / theirs > target
            print(f"| {name} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} | at most {target} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
