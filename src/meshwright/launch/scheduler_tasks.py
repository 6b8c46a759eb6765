"""Whether a scheduler or an MPI launcher has started this process as one of several, by its variables."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

from meshwright.errors import LaunchError
from meshwright.launch.network import LOOPBACK

JOINED = "MESHWRIGHT_JOINED"
"""Set by a rank once it has joined a job, for the processes that it starts."""


@dataclass(frozen=True, kw_only=True)
class Task:
    """One of the copies of a command. What the variables do not tell is `None`."""

    starter: str
    evidence: str
    """The variables that tell, for messages."""
    rank: int | None = None
    size: int | None = None
    local_rank: int | None = None
    local_size: int | None = None
    one_per_node: bool = False
    address: str | None = None
    """Of task 0's host."""
    port: int | None = None

    def __str__(self) -> str:
        return f"{self.starter} started this process as one of several ({self.evidence})"


_USUAL_NAMES = "{0}_RANK {0}_SIZE {0}_LOCAL_RANK {0}_LOCAL_SIZE"
# The variables of the rank, the size, the local rank and the local size. The first that is set counts, since
# launchers also set those of the libraries that they are built on.
_RANKED = {
    "Open MPI": _USUAL_NAMES.format("OMPI_COMM_WORLD"),
    "MVAPICH": _USUAL_NAMES.format("MV2_COMM_WORLD"),
    "jsrun": _USUAL_NAMES.format("JSM_NAMESPACE"),
    "PALS": "PALS_RANKID PMI_SIZE PALS_LOCAL_RANKID PALS_LOCAL_SIZE",
    "mpiexec": "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "Flux": "FLUX_TASK_RANK FLUX_JOB_SIZE FLUX_TASK_LOCAL_ID",
    "Horovod": _USUAL_NAMES.format("HOROVOD"),
    "Paddle's launcher": "PADDLE_TRAINER_ID PADDLE_TRAINERS_NUM PADDLE_LOCAL_RANK PADDLE_LOCAL_SIZE",
    "A PMIx launcher": "PMIX_RANK",
    "aprun": "ALPS_APP_PE",
}
# Platforms that run a command once on each node: the variable that counts the nodes, and one that must be set
# beside it where the count alone may describe only an allocation.
_COUNTED = [
    ("A torchrun operator", "PET_NNODES", None),
    ("SageMaker", "SM_HOST_COUNT", None),
    ("AWS Batch", "AWS_BATCH_JOB_NUM_NODES", None),
    ("SkyPilot", "SKYPILOT_NUM_NODES", None),
    ("A LeaderWorkerSet", "LWS_GROUP_SIZE", None),
    ("Volcano", "VC_WORKER_NUM", None),
    ("blaunch", "LSB_DJOB_NUMPROC", "LSF_PM_TASKID"),
    ("An Ascend launcher", "RANK_SIZE", "RANK_ID"),
    ("A platform", "NNODES", "NODE_RANK"),
    ("A platform", "NUM_NODES", "NODE_RANK"),
]
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the ids of Slurm's batch, extern and interactive steps


def number(env: Mapping[str, str], *names: str) -> int | None:
    """The first of these variables that is set and not empty."""
    for name in names:
        if text := env.get(name, "").strip():
            if not text.isdecimal():
                raise LaunchError(f"{name} holds {text!r} where a number belongs. Correct it, or unset it.")
            return int(text)
    return None


def settings(env: Mapping[str, str], *names: str) -> str:
    return ", ".join(f"{name}={env[name]}" for name in names if env.get(name))


def current_task(env: Mapping[str, str]) -> Task | None:
    """`None` if nothing says that there are other copies of this process, or WORLD_SIZE=1 denies it."""
    if env.get("WORLD_SIZE") == "1":
        return None
    step, ranked = _slurm_task(env), _ranked_task(env)
    # srun sets PMI's variables too. But mpirun starts its daemons with srun, and then its own numbers count.
    if step and (ranked is None or (ranked.rank == step.rank and ranked.size in (None, step.size))):
        return step if step.size != 1 else _platform_task(env)
    return ranked or _platform_task(env)


def _ranked_task(env: Mapping[str, str]) -> Task | None:
    for starter, variables in _RANKED.items():
        names = [*variables.split(), "", "", ""][:4]
        # PMI_SIZE alone is not PALS's.
        if not (env.get(names[0]) or (env.get(names[1]) and starter != "PALS")):
            continue
        rank, size, local_rank, local_size = (number(env, name) for name in names)
        if size == 1:
            return None
        one_host = size is not None and size == local_size
        return Task(
            starter=starter,
            evidence=settings(env, *names[:2]),
            rank=rank,
            size=size,
            local_rank=local_rank,
            local_size=local_size,
            address=LOOPBACK if one_host else None,
        )
    return None


def _platform_task(env: Mapping[str, str]) -> Task | None:
    for starter, count, companion in _COUNTED:
        most = env.get(count, "").rpartition(":")[2]
        if most.isdecimal() and int(most) > 1 and (companion is None or env.get(companion)):
            return Task(starter=starter, evidence=settings(env, count, companion or ""))
    with contextlib.suppress(ValueError, TypeError):
        if len(json.loads(env.get("SM_HOSTS", "[]"))) > 1:
            return Task(starter="SageMaker", evidence=settings(env, "SM_HOSTS"))
    for name in ("CLUSTER_SPEC", "TF_CONFIG"):
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            if sum(map(len, json.loads(env[name])["cluster"].values())) > 1:
                return Task(starter="A platform", evidence=f"{name} lists several hosts")
    one_node = any(env.get(count) == "1" for _, count, _ in _COUNTED)
    # Indexed jobs are often independent of each other, but then they have no master.
    for name in ("JOB_COMPLETION_INDEX", "NODE_RANK"):
        if env.get(name) and env.get("MASTER_ADDR") and not one_node:
            return Task(starter="A platform", evidence=settings(env, name, "MASTER_ADDR"))
    return None


def _slurm_task(env: Mapping[str, str]) -> Task | None:
    """A batch script and salloc's shell have SLURM_NTASKS and SLURM_PROCID too, but no ordinary step."""
    rank, step = number(env, "SLURM_PROCID"), number(env, "SLURM_STEP_ID", "SLURM_STEPID")
    if rank is None or (step or 0) >= _FIRST_SPECIAL_STEP or (rank == 0 and _in_srun_shell(env)):
        return None
    if step is None and not env.get("SLURM_STEP_NUM_TASKS"):
        # Task 0 cannot tell itself from a batch script, so the others must not wait for it.
        return Task(starter="Slurm", evidence=f"SLURM_PROCID={rank} without SLURM_STEP_ID") if rank else None
    sizes = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS")
    size, node = number(env, *sizes), number(env, "SLURM_NODEID")
    counts = _tasks_per_node(env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    nodes = number(env, "SLURM_STEP_NUM_NODES") or len(counts) or number(env, "SLURM_NNODES")
    hosts = env.get("SLURM_STEP_NODELIST")
    if not hosts and number(env, "SLURM_JOB_NUM_NODES") in (None, nodes):
        hosts = env.get("SLURM_JOB_NODELIST") or env.get("SLURM_NODELIST")
    job = number(env, "SLURM_JOB_ID", "SLURM_JOBID")
    # With --distribution=arbitrary, task 0 need not be on the first node.
    in_order = "arbitrary" not in env.get("SLURM_DISTRIBUTION", "") and not (rank == 0 and node)
    return Task(
        starter="Slurm",
        evidence=settings(env, "SLURM_PROCID", next((name for name in sizes if env.get(name)), "")),
        rank=rank,
        size=size,
        local_rank=number(env, "SLURM_LOCALID"),
        local_size=size if nodes == 1 else counts[node] if node is not None and node < len(counts) else None,
        one_per_node=nodes is not None and nodes == size,
        address=LOOPBACK if nodes == 1 else _first_host(hosts) if hosts and in_order else None,
        # Below the ephemeral ports and torchrun's, and apart for neighbouring jobs and steps.
        port=None if job is None else 15000 + (job * 101 + (step or 0)) % 14000,
    )


def _in_srun_shell(env: Mapping[str, str]) -> bool:
    """Under `srun -n 4 --pty bash` only task 0 has a terminal, and the other shells have ended at once.

    The variable is inherited by the steps that are started from that shell, so the task's command decides.
    """
    if not env.get("SLURM_PTY_PORT"):
        return False
    import psutil

    with contextlib.suppress(psutil.Error):
        if psutil.Process().terminal() is None:
            return False
        if pid := number(env, "SLURM_TASK_PID"):
            return all(word.startswith("-") for word in psutil.Process(pid).cmdline()[1:])
    return True


def _tasks_per_node(text: str) -> list[int]:
    """`2(x3),1` is three nodes with two tasks, and then a node with one."""
    if text and not re.fullmatch(r"(\d+(\(x\d+\))?(,|$))+", text):
        raise LaunchError(f"SLURM_STEP_TASKS_PER_NODE={text} is not a list such as 2(x3),1. Unset it.")
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]


def _first_host(hosts: str) -> str:
    """Of a list such as `gpu[01-04,07],rack[1-2]-node[3,5]`."""
    return re.sub(r"\[([^],-]+)[^]]*\]", r"\1", hosts).split(",")[0]
