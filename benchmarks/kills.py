"""Kills a training job at random moments, and checks what it leaves: python benchmarks/kills.py

The job has 2 CPU ranks and saves after every step. Each start resumes from what the last kill left, and
compares every tensor with a digest that was saved beside it. The exit code is 1 if a job hangs or ends with
0, leaves a process or shared memory, or loses a checkpoint.
"""

import argparse
import collections
import contextlib
import hashlib
import itertools
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

MARK = "KILLS_FOLDER"
"""In the environment of every process of the job, so that orphans are found too."""
VICTIMS = ("rank 0", "rank 1", "the launcher", "the launcher and its reaper", "every process")
MOMENTS = {"in a save": 0.5, "in the loop": 0.3, "while starting": 0.2}
START_SECONDS, END_SECONDS = 120, 20


class Fault(Exception):
    pass


def train(folder: Path, is_last: bool) -> None:
    import torch

    import meshwright as mw

    class Net(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return super().forward(x).square().mean()

    def digests() -> list[str]:
        """Of each rank's weights and optimizer state."""
        own, found = hashlib.sha256(), [""] * mw.world_size()
        for weight in model.parameters():
            for tensor in (weight, *(value for _, value in sorted(optimizer.state[weight].items()))):
                own.update(tensor.detach().numpy().tobytes())
        torch.distributed.all_gather_object(found, own.hexdigest())
        return found

    def note(event: str) -> None:
        """In a file, since a dead launcher passes no output on."""
        with (folder / "events").open("a") as events:
            events.write(f"rank {mw.rank()} {event}\n")

    mw.init()
    torch.manual_seed(0)
    x = torch.randn(8, 256)
    net = Net(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
    model = mw.parallelize(net, (x,), train=True, strategy="fsdp")
    optimizer = torch.optim.AdamW(model.parameters())
    checkpoint, start = folder / "checkpoint", 0
    if checkpoint.exists():
        extra = mw.load(checkpoint, model, optimizer)
        assert extra["digests"] == digests(), "The checkpoint is not what was saved."
        start = extra["step"]
    note(f"loaded {start}")
    if is_last:
        return
    for step in itertools.count(start + 1):
        mw.forward_backward(model, x)
        optimizer.step()
        optimizer.zero_grad()
        extra = {"step": step, "digests": digests()}
        note(f"saving {step}")
        mw.save(checkpoint, model, optimizer, extra)
        note(f"saved {step}")


class Job:
    def __init__(self, folder: Path, *flags: str) -> None:
        self._folder, self._events = folder, folder / "events"
        self._events.write_text("")
        command = [sys.executable, "-m", "meshwright", "launch", "-n", "2", "--device", "cpu"]
        command += ["--log-dir", str(folder / "logs"), __file__, "--train", str(folder), *flags]
        with (folder / "output").open("w") as output:
            self.launcher = subprocess.Popen(
                command, env=os.environ | {MARK: str(folder)}, stdin=subprocess.DEVNULL, stdout=output,
                stderr=output,
            )  # fmt: skip

    def steps(self, event: str) -> list[int]:
        return [int(step) for step in re.findall(rf"{event} (\d+)\n", self._events.read_text())]

    def processes(self, rank: str | None = None) -> list[psutil.Process]:
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                if env.get(MARK) == str(self._folder) and rank in (None, env.get("RANK")):
                    found.append(process)
        return found

    def run_until(self, condition: Callable[[], object]) -> None:
        _wait(lambda: condition() or self.launcher.poll() is not None, START_SECONDS, "hung before the kill")
        if self.launcher.poll() is not None:
            raise Fault(f"ended by itself with code {self.launcher.returncode}")

    def pick(self, victim: str) -> list[psutil.Process]:
        if victim.startswith("rank"):
            return self.processes(victim.split()[1])
        if victim == "every process":
            return self.processes()
        reaper = [self.processes("0")[0].parent()] if "reaper" in victim else []
        return [psutil.Process(self.launcher.pid), *reaper]


def _wait(condition: Callable[[], object], seconds: float, fault: str) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise Fault(fault)
        time.sleep(0.005)


def _kill(processes: list[psutil.Process], signum: int = signal.SIGKILL) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signum)


def kill_once(job: Job, victim: str, moment: str, signum: int, share: float) -> float:
    """Kills after `share` of the moment has passed. Returns the seconds until the last process is gone."""
    if moment == "while starting":
        job.run_until(lambda: job.processes("0") and job.processes("1"))
        victims, span = job.pick(victim), 4.0
    else:
        job.run_until(lambda: job.steps("rank 0 loaded"))
        victims = job.pick(victim)
        job.run_until(lambda: job.steps("rank 0 saved"))
        count = len(job.steps("rank 0 saving"))
        job.run_until(lambda: len(job.steps("rank 0 saving")) > count)
        begun = time.monotonic()
        job.run_until(lambda: len(job.steps("rank 0 saved")) > count)
        span = time.monotonic() - begun if moment == "in a save" else 0.5
        job.run_until(lambda: len(job.steps("rank 0 saving")) > count + 1)
    time.sleep(share * span)
    _kill(victims, signum)
    killed = time.monotonic()
    _wait(lambda: job.launcher.poll() is not None, END_SECONDS, "hung after the kill")
    _wait(lambda: not job.processes(), END_SECONDS, "left a process")
    if job.launcher.returncode == 0:
        raise Fault("ended with code 0")
    return time.monotonic() - killed


def check_resumed(job: Job, saved: int) -> int:
    """Returns the last step that the job is known to have saved or loaded."""
    if any(step < saved for step in job.steps("loaded")):
        raise Fault(f"lost step {saved}, and resumed from {min(job.steps('loaded'))}")
    return max([saved, *job.steps("loaded"), *job.steps("saved")])


def run(folder: Path, kills: int, seed: int) -> None:
    chance, shared = random.Random(seed), set(os.listdir("/dev/shm"))
    ends, saved, interrupted = collections.defaultdict(list), 0, 0
    for number in range(kills + 1):
        job = Job(folder, *(["--last"] if number == kills else []))
        try:
            if number == kills:
                _wait(lambda job=job: job.launcher.poll() is not None, START_SECONDS, "hung while loading")
                if job.launcher.returncode:
                    raise Fault("could not load the last checkpoint")
            else:
                victim = VICTIMS[number % len(VICTIMS)]
                moment = chance.choices(list(MOMENTS), list(MOMENTS.values()))[0] if saved else "in a save"
                signum = chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM])
                print(f"{number + 1}: {signum.name} to {victim} {moment}", file=sys.stderr)
                ends[victim].append(kill_once(job, victim, moment, signum, chance.random()))
                interrupted += job.steps("rank 0 saving")[-1:] != job.steps("rank 0 saved")[-1:]
            saved = check_resumed(job, saved)
            if left := set(os.listdir("/dev/shm")) - shared:
                raise Fault(f"left shared memory: {', '.join(left)}")
        finally:
            _kill(job.processes())
            job.launcher.wait()

    print("| Killed | Times | Longest until all had ended |\n|---|---|---|")
    for victim, seconds in ends.items():
        print(f"| {victim} | {len(seconds)} | {max(seconds):.1f} s |")
    print(f"\n{kills} kills, of which {interrupted} cut a save short, over {saved} steps.")
    print("No hang, no leftover process or shared memory, no lost checkpoint.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--last", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.train:
        train(flags.train, flags.last)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        try:
            run(Path(folder), flags.kills, flags.seed)
        except Fault as fault:
            print(f"{Path(folder, 'output').read_text()}\nThe job {fault}.")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
