"""Run a job: place its workers, supervise them, and start again if it may."""

import os
import shlex
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace
from pathlib import Path

from meshwright.errors import LaunchError
from meshwright.launch import network, nodes, signals
from meshwright.launch.console import Console
from meshwright.launch.job import Job
from meshwright.launch.local import Machine
from meshwright.launch.logs import Logs
from meshwright.launch.rendezvous import USUAL_PORT
from meshwright.launch.supervisor import Supervisor
from meshwright.launch.worker_group import Rendezvous, WorkerGroup

# Gives the workers of each attempt, by its number and the folder of the logs.
_Groups = Callable[[int, Path], AbstractContextManager[tuple[WorkerGroup, Rendezvous]]]


@contextmanager
def _groups(job: Job, say: Callable[[str], None]) -> Iterator[_Groups]:
    nodes.check_alone(job, os.environ)
    if job.ray is None:
        yield Machine(job, say).worker_group
        return
    from meshwright.launch.cluster.connection import connected

    with connected(job, say) as settings:
        from meshwright.launch.cluster.placement import Cluster

        cluster = Cluster(job, say, settings)
        with signals.interrupting(job.stop_signals):  # Ray has installed a handler of its own
            yield cluster.worker_group


def run(job: Job) -> int:
    """Run the job to its end, and return the exit code.

    That is 0, or the first real failure's own code (128 plus the number for a signal), 2 if a worker called
    `refuse`, or 124 after a timeout. What cannot be started raises `DeviceError` or `LaunchError`.
    """
    console = Console(job.passthrough)
    if job.passthrough:
        mode = {"MESHWRIGHT_PASSTHROUGH": "1", "MESHWRIGHT_TTY": "1" if os.isatty(2) else ""}
        job = replace(job, env=mode | dict(job.env))
    try:
        with signals.interrupting(job.stop_signals), _groups(job, console.say) as groups:
            return _attempts(job, groups, console)
    except KeyboardInterrupt as interruption:
        return 128 + (interruption.signum if isinstance(interruption, signals.Interrupted) else signal.SIGINT)


def _attempts(job: Job, groups: _Groups, console: Console) -> int:
    deadline, code, restart = None, 0, 0
    with closing(Logs(job.log_dir, console.say)) as logs:
        while True:
            try:
                with groups(restart, logs.folder) as (worker_group, rendezvous):
                    if restart == 0 and (
                        job.tee or any(worker.hidden_streams for worker in worker_group.workers)
                    ):
                        console.say(f"each rank's log is in {logs.keep()}")
                    if job.timeout_seconds and deadline is None:
                        deadline = time.monotonic() + job.timeout_seconds
                    code, restartable = Supervisor(
                        job, worker_group, rendezvous, console, logs, deadline
                    ).run()
            except LaunchError as error:
                if restart == 0:
                    raise
                console.say(f"cannot restart: {error}")
                return code
            if not restartable or restart == job.max_restarts:
                return code
            restart += 1
            console.say(f"restarting the job ({restart} of {job.max_restarts})")


def describe(job: Job) -> str:
    """Each worker's command, and the variables that it would get besides those it inherits. Starts none."""
    blocks, say = [], Console(passthrough=False).say
    if job.rdzv_endpoint and job.nnodes > 1:
        say(f"The nodes get their numbers and a port when they meet. This shows node {job.node_rank}.")
        address, port = network.split_endpoint(job.rdzv_endpoint, USUAL_PORT)
        job = replace(job, rdzv_endpoint=None, master_addr=address, master_port=port)
    log_dir = Path(job.log_dir or tempfile.gettempdir())
    with _groups(job, say) as groups, groups(0, log_dir) as (worker_group, _):
        for worker in worker_group.workers:
            place = f"# {worker.name} on {worker.host}" + (
                f", device {worker.device}" if worker.device else ""
            )
            cores = f", cores {','.join(map(str, worker.cpus))}" if worker.cpus else ""
            # What the caller adds may be a token, and this text ends up in bug reports.
            settings = [
                f'{name}="${name}"' if name in job.env else f"{name}={shlex.quote(value)}"
                for name, value in worker.env.items()
            ]
            blocks.append(f"{place}{cores}\n" + " \\\n".join([*settings, shlex.join(worker.command)]))
    return "\n\n".join(blocks)
