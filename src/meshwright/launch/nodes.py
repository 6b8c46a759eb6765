"""Which nodes a job has, from torchrun's flags and from the scheduler that started the launcher."""

import re
from collections.abc import Mapping
from dataclasses import replace

from meshwright.errors import LaunchError
from meshwright.launch import network, rendezvous
from meshwright.launch.job import Job
from meshwright.launch.local import USUAL_PORT
from meshwright.launch.scheduler_tasks import JOINED, Task, current_task, number, settings

_APART = "For a separate job on each, give --standalone."
_NUMBERED = "To form one job, give --nnodes, --node-rank and --master-addr."


def node_count(text: str) -> int:
    least, _, most = text.partition(":")
    if not least.isdecimal() or most not in ("", least):
        raise LaunchError(
            f"--nnodes takes one number, not '{text}': a job does not grow or shrink as it runs. "
            "Give the number of nodes that will take part."
        )
    return int(least)


def on_nodes(
    job: Job, nnodes: int | None, node_rank: int | None, backend: str | None, env: Mapping[str, str]
) -> Job:
    """The job with its nodes filled in. `None` stands for a flag that was not given."""
    if backend not in (None, "static", "c10d"):
        raise LaunchError(
            f"--rdzv-backend {backend} is not supported. Use c10d, which needs no server, or static."
        )
    task = None if nnodes == 1 else _own_task(env)
    if nnodes is None:
        nnodes = _nodes_of(task, job) if task else 1
    if nnodes == 1:
        node_rank = 0 if backend == "c10d" else node_rank or 0
        return replace(job, standalone=True, rdzv_endpoint=None, node_rank=node_rank)

    address, port = job.master_addr, job.master_port
    if job.rdzv_endpoint:
        if backend is None and node_rank is None:
            backend = "c10d"  # static, torchrun's default, would make every node node 0
        usual_port = rendezvous.USUAL_PORT if backend == "c10d" else port or USUAL_PORT
        address, port = network.split_endpoint(job.rdzv_endpoint, usual_port)
    job = replace(job, nnodes=nnodes)
    if task and task.size == nnodes and task.rank is not None:
        listed = not (address or env.get("MASTER_ADDR"))
        if not address:
            address = env.get("MASTER_ADDR") or task.address
            port = port or number(env, "MASTER_PORT") or task.port
        if not address:
            raise LaunchError(f"{task}, but not where the first of them runs. Give --master-addr.")
        # Launchers that meet learn each other's counts, which differ where Slurm spreads a total of --gpus,
        # and an IP for node 0, whose name may mean loopback to itself.
        uneven = job.workers is None and env.get("SLURM_GPUS")
        if backend is None and node_rank is None and (uneven or (listed and network.is_name(address))):
            backend = "c10d"
        if listed and job.rdzv_is_host is None:
            job = replace(job, rdzv_is_host=task.rank == 0)
        node_rank = task.rank if node_rank is None else node_rank
    elif task and task.size and node_rank is None and backend != "c10d":
        raise LaunchError(
            f"{task}, but --nnodes is {nnodes}. Start one launcher on each node, or give each a --node-rank."
        )
    job = replace(job, node_rank=node_rank or 0)
    if backend != "c10d":
        return replace(job, master_addr=address, master_port=port, rdzv_endpoint=None)
    if not address:
        raise LaunchError(
            "--rdzv-backend c10d needs --rdzv-endpoint HOST[:PORT], which names one of the nodes."
        )
    port = USUAL_PORT if port is None else port
    return replace(job, rdzv_endpoint=network.host_and_port(network.without_brackets(address), port))


def check_alone(job: Job, env: Mapping[str, str]) -> None:
    """A job of one node, started once by each of a scheduler's tasks, would silently be several jobs."""
    if job.nnodes == 1 and not job.standalone and (task := _own_task(env)):
        raise LaunchError(
            f"{task}, and each would run the whole job. Start it once, or set WORLD_SIZE=1 for a separate "
            "job on each."
        )


def _own_task(env: Mapping[str, str]) -> Task | None:
    # A launcher that a worker has started inherits the variables of a task that it is not.
    if env.get("TORCHELASTIC_RUN_ID") or env.get(JOINED):
        return None
    if task := current_task(env):
        return task
    # Platforms differ on whether these count nodes or workers.
    if env.get("RANK") and env.get("MASTER_ADDR") and env.get("WORLD_SIZE", "") not in ("", "1"):
        return Task(starter="A platform", evidence=settings(env, "RANK", "WORLD_SIZE"))
    return None


def _nodes_of(task: Task, job: Job) -> int:
    if job.ray is not None:
        raise LaunchError(f"{task}, and each would give Ray the whole job. Start only one. {_APART}")
    if task.size is None or task.rank is None:
        raise LaunchError(f"{task}. {_NUMBERED} {_APART}")
    if not task.one_per_node:
        raise LaunchError(
            f"{task}, and several may share a node and its devices. Start one launcher on each node (srun "
            f"--ntasks-per-node 1), or give --nnodes {task.size}, or run the script without a launcher. "
            f"{_APART}"
        )
    return task.size


def with_rendezvous_options(job: Job, text: str) -> Job:
    """`--rdzv-conf`. Its other keys tune the elastic mode, and torchrun too passes over those it lacks."""
    if not re.fullmatch(r"(\s*\w+\s*=[^,]+(,|$))*", text):
        raise LaunchError(f"--rdzv-conf takes KEY=VALUE,KEY=VALUE, not '{text}'.")
    options = {key: value.strip() for key, value in re.findall(r"(\w+)\s*=([^,]+)", text)}
    if options.get("store_type", "tcp").lower() != "tcp":
        raise LaunchError(f"--rdzv-conf store_type={options['store_type']} is not supported. Leave it out.")
    if seconds := options.get("join_timeout") or options.get("timeout"):
        if not seconds.replace(".", "", 1).isdecimal():
            raise LaunchError(f"--rdzv-conf: the timeout '{seconds}' is not a number of seconds.")
        job = replace(job, rdzv_timeout_seconds=float(seconds))
    if is_host := options.get("is_host", "").lower():
        yes, no = ("1", "true", "t", "yes", "y"), ("0", "false", "f", "no", "n")
        if is_host not in (*yes, *no):
            raise LaunchError(f"--rdzv-conf is_host takes true or false, not '{is_host}'.")
        job = replace(job, rdzv_is_host=is_host in yes)
    return job
