"""The job that this process's variables describe. Never imports torch."""

import contextlib
import json
import multiprocessing
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from meshwright.errors import LaunchError
from meshwright.launch import network
from meshwright.launch.scheduler_tasks import JOINED, Task, current_task, number, settings

_CONTRACT = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_ALONE = "To run this process by itself, set WORLD_SIZE=1."
_BY_HAND = "Use `meshwright launch`, or give every process RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
_WHERE = "Give every process rank 0's host in MASTER_ADDR, and a free port there in MASTER_PORT."


@dataclass(frozen=True)
class Membership:
    rank: int = 0
    size: int = 1
    address: str = ""
    port: int = 0
    task: Task | None = None
    """Set if the ranks are a scheduler's tasks, with no launcher in between."""


class Parent(NamedTuple):
    """A rank, as the processes that it starts know it."""

    rank: int
    size: int
    device: str


def membership(env: Mapping[str, str]) -> Membership:
    """torchrun's variables count first, and a scheduler's fill in what they leave out."""
    rank, size = number(env, "RANK"), number(env, "WORLD_SIZE")
    if _ancestor(env) or (size == 1 and not rank):
        return Membership()
    address, port = network.without_brackets(env.get("MASTER_ADDR", "")), number(env, "MASTER_PORT")
    if task := _task_as_rank(env, rank, size):
        rank, size = task.rank, size or task.size
        address, port = address or task.address or "", port or task.port
    elif size is None and not (rank or (rank == 0 and address) or _hints(env)):
        return Membership()
    if rank is None or size is None or not address or not port:
        values = (rank, size, address or None, port or None)
        missing = [name for name, value in zip(_CONTRACT, values, strict=True) if value is None]
        known = task or f"The environment has {settings(env, 'RANK', 'WORLD_SIZE') or _hints(env)}"
        remedy = _BY_HAND if rank is None or size is None else _WHERE
        raise LaunchError(f"{known}, but nothing gives {' or '.join(missing)}. {remedy} {_ALONE}")
    if rank >= size:
        raise LaunchError(f"Rank {rank} is not among a job's {size} ranks. Correct RANK or WORLD_SIZE.")
    if port > 65535:
        raise LaunchError(f"MASTER_PORT={port} is not a port number. Correct it, or unset it.")
    return Membership(rank, size, address, port, task)


def _task_as_rank(env: Mapping[str, str], rank: int | None, size: int | None) -> Task | None:
    """The scheduler's task, if this rank is that task and not one of several workers that it has started."""
    numbered = rank is not None and size is not None
    task = None if numbered and env.get("TORCHELASTIC_RUN_ID") else current_task(env)
    if (
        task
        and task.rank is not None
        and rank in (None, task.rank)
        and task.size in (None, size or task.size)
    ):
        return task
    if task and not numbered:
        conflict = f", which does not fit {given}" if (given := settings(env, "RANK", "WORLD_SIZE")) else ""
        raise LaunchError(f"{task}{conflict}, and its place in the job is unknown. {_BY_HAND} {_ALONE}")
    return None


def _hints(env: Mapping[str, str]) -> str:
    """Variables that only a job of several ranks would have."""
    alone = {"LOCAL_RANK": ("0", "-1"), "GROUP_RANK": ("0",), "NODE_RANK": ("0",), "LOCAL_WORLD_SIZE": ("1",)}
    return settings(env, *(name for name, values in alone.items() if env.get(name) not in values))


def device_position(env: Mapping[str, str], visible: int) -> int:
    """Which of the visible accelerators is this rank's."""
    told = None if env.get("LOCAL_RANK") == "-1" else number(env, "LOCAL_RANK")
    if told == 0 and not env.get("RANK"):
        told = None  # a batch script's `export LOCAL_RANK=$SLURM_LOCALID` gives that to every task
    with contextlib.suppress(LaunchError):  # a script that makes its own process group needs no more of them
        task = _task_as_rank(env, number(env, "RANK"), number(env, "WORLD_SIZE"))
        if task and task.local_rank is not None and told in (None, task.local_rank):
            # A scheduler may show each task only its own devices. Ranks that end up on one are told later.
            return task.local_rank % max(visible, 1)
    return told or 0


def export(member: Membership, device_index: int | None) -> None:
    """Set torchrun's variables, which torch's rendezvous and libraries such as transformers read."""
    if member.size == 1:
        return
    os.environ.update(
        zip(_CONTRACT, map(str, (member.rank, member.size, member.address, member.port)), strict=True)
    )
    if (task := member.task) is None:
        return
    local_rank = task.local_rank if device_index is None else device_index
    for name, value in (("LOCAL_RANK", local_rank), ("LOCAL_WORLD_SIZE", task.local_size)):
        if value is not None:
            os.environ[name] = str(value)
    if task.local_size != member.size and not os.environ.get("GLOO_SOCKET_IFNAME"):
        address = member.address
        with contextlib.suppress(OSError, UnicodeError):
            # On the master its own name may mean 127.0.1.1. An unresolved name leads to the default route.
            if not network.is_loopback(resolved := socket.gethostbyname(address)):
                address = resolved
        if route := network.route_to(address):
            os.environ["GLOO_SOCKET_IFNAME"] = route[0]


def mark_joined(rank: int, size: int, device: str) -> None:
    """Children inherit the variables, and must not join the job a second time as this rank."""
    if size > 1:
        job = [os.environ.get(name) for name in _CONTRACT]
        os.environ[JOINED] = json.dumps({"pid": os.getpid(), "job": job, "as": [rank, size, device]})


def _ancestor(env: Mapping[str, str]) -> Parent | None:
    """The rank that this process descends from, unless it has since been given a job of its own."""
    with contextlib.suppress(ValueError, LookupError, TypeError):
        mark = json.loads(env[JOINED])
        if mark["pid"] != os.getpid() and mark["job"] == [env.get(name) for name in _CONTRACT]:
            return Parent(*mark["as"])
    return None


def parent_rank() -> Parent | None:
    """In a process that a rank has started through `multiprocessing`, such as a data loader's worker."""
    # A spawned process has its name before it imports the script, and its parent only afterwards.
    return _ancestor(os.environ) if multiprocessing.current_process().name != "MainProcess" else None
