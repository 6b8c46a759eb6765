"""The variables that each framework's own launcher would give a worker."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from meshwright.devices import Vendor
from meshwright.launch.job import Job
from meshwright.launch.network import host_and_port
from meshwright.launch.visible_devices import DeviceView
from meshwright.launch.worker_group import Rendezvous, Worker

ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


@dataclass(frozen=True, kw_only=True)
class RankPlacement:
    """Where one rank runs."""

    rank: int
    local_rank: int
    local_size: int
    node_rank: int
    host: str
    vendor: Vendor
    view: DeviceView
    command: list[str]
    env: dict[str, str] = field(default_factory=dict)
    """What follows from the place: threads and network interfaces."""
    cpus: list[int] | None = None
    endpoint: str = ""
    """For Paddle, a free `address:port` of its own."""


def make_workers(
    job: Job, placements: Sequence[RankPlacement], rendezvous: Rendezvous, log_dir: Path
) -> list[Worker]:
    """A worker for each placement, after the scheduler if the framework has one."""
    contract = {"torch": _torch, "paddle": _paddle, "mindspore": _mindspore}[job.framework]
    shared = {"PYTHONUNBUFFERED": "1"}
    if job.framework == "paddle" and len(placements) == rendezvous.world_size:
        shared["PADDLE_TRAINER_ENDPOINTS"] = ",".join(placement.endpoint for placement in placements)

    workers = []
    if job.framework == "mindspore" and (first := placements[0]).rank == 0:
        role = _mindspore_cluster(rendezvous) | {"MS_ROLE": "MS_SCHED", "RANK_ID": "0"}
        workers.append(
            Worker(
                None,
                first.host,
                None,
                first.command,
                role | shared | first.view.mask | first.env | dict(job.env),
            )
        )
    for placement in placements:
        device = f"{placement.vendor.kind}:{placement.view.index}"
        env = {name: str(value) for name, value in contract(job, placement, rendezvous).items()}
        if job.framework == "torch":
            env[ERROR_FILE] = str(
                log_dir.absolute() / f"rank-{placement.rank}.attempt-{rendezvous.restart}.error.json"
            )
        env |= {"MESHWRIGHT_DEVICE": device} | shared | placement.view.mask | placement.env | dict(job.env)
        hidden = job.hidden_streams(placement.local_rank)
        workers.append(
            Worker(placement.rank, placement.host, device, placement.command, env, placement.cpus, hidden)
        )
    return workers


def _torch(job: Job, placement: RankPlacement, rendezvous: Rendezvous) -> dict[str, object]:
    return {
        "RANK": placement.rank,
        "WORLD_SIZE": rendezvous.world_size,
        "LOCAL_RANK": 0 if placement.view.alone else placement.local_rank,
        "LOCAL_WORLD_SIZE": placement.local_size,
        "GROUP_RANK": placement.node_rank,
        "GROUP_WORLD_SIZE": rendezvous.nodes,
        "ROLE_NAME": job.role,
        "ROLE_RANK": placement.rank,
        "ROLE_WORLD_SIZE": rendezvous.world_size,
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": rendezvous.port,
        "TORCHELASTIC_RUN_ID": rendezvous.run_id,
        "TORCHELASTIC_RESTART_COUNT": rendezvous.restart,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        # Rank 0 hosts the store. An inherited True would leave every rank waiting for one.
        "TORCHELASTIC_USE_AGENT_STORE": False,
    }


def _paddle(job: Job, placement: RankPlacement, rendezvous: Rendezvous) -> dict[str, object]:
    env: dict[str, object] = {
        "PADDLE_TRAINER_ID": placement.rank,
        "PADDLE_GLOBAL_RANK": placement.rank,
        "PADDLE_TRAINERS_NUM": rendezvous.world_size,
        "PADDLE_GLOBAL_SIZE": rendezvous.world_size,
        "PADDLE_LOCAL_RANK": placement.local_rank,
        "PADDLE_RANK_IN_NODE": placement.local_rank,
        "PADDLE_LOCAL_SIZE": placement.local_size,
        "PADDLE_NNODES": rendezvous.nodes,
        "PADDLE_MASTER": host_and_port(rendezvous.address, rendezvous.port),
        "PADDLE_CURRENT_ENDPOINT": placement.endpoint,
        # Paddle's Python half prefers these two, so inherited ones would split the job in two.
        "MASTER_ADDR": rendezvous.address,
        "MASTER_PORT": rendezvous.port,
    }
    if placement.vendor.kind == "cpu":
        return env | {"PADDLE_DISTRI_BACKEND": "gloo"}
    name = placement.vendor.paddle_type or placement.vendor.kind
    env[f"FLAGS_selected_{name}s"] = placement.view.index
    if placement.vendor.paddle_plugin:
        env |= {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": name}
    return env


def _mindspore_cluster(rendezvous: Rendezvous) -> dict[str, str]:
    return {
        "MS_WORKER_NUM": str(rendezvous.world_size),
        "RANK_SIZE": str(rendezvous.world_size),
        "MS_SCHED_HOST": rendezvous.address,
        "MS_SCHED_PORT": str(rendezvous.port),
    }


def _mindspore(job: Job, placement: RankPlacement, rendezvous: Rendezvous) -> dict[str, object]:
    return {
        **_mindspore_cluster(rendezvous),
        "MS_ROLE": "MS_WORKER",
        "MS_NODE_ID": placement.rank,
        "RANK_ID": placement.rank,
        "DEVICE_ID": placement.local_rank if placement.vendor.kind == "cpu" else placement.view.index,
    }


def defaults(job: Job, threads: int, interface: str | None) -> dict[str, str]:
    """Settings that give way to the user's own."""
    env = {"OMP_NUM_THREADS": str(threads)}
    if interface:
        env |= {f"{library}_SOCKET_IFNAME": interface for library in ("GLOO", "NCCL", "HCCL")}
    if job.framework == "torch":
        env["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
    if job.framework == "mindspore":
        env["MS_TOPO_TIMEOUT"] = "600"
    return env
