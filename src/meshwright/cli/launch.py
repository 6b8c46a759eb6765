"""`meshwright launch`: start any script, one worker for each device.

This one command is parsed by argparse, as torchrun is. Typer loads pydantic, and the two together take
longer than all the rest of a launch.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from meshwright.devices import cpu_budget, survey
from meshwright.devices.registry import all_vendors
from meshwright.errors import LaunchError
from meshwright.launch import Job, describe, nodes, run, torchrun
from meshwright.launch.job import usual_grace_seconds

# These tune parts of torchrun that this launcher does not have.
_WITHOUT_EFFECT = ("monitor-interval", "start-method")
_NOT_FOLLOWED = (
    "numa-binding",
    "event-log-handler",
    "logs-specs",
    "duplicate-stdout-filters",
    "duplicate-stderr-filters",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See `meshwright launch --help`.")


def _parser(arguments: Sequence[str] = ()) -> _Parser:
    parser = _Parser(
        prog="meshwright launch",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS]...",
        description="Start any script, one worker for each device, and name the cause if it fails.",
        allow_abbrev=False,
    )
    add, torchruns = parser.add_argument, torchrun.TorchrunFlags(parser)
    add("words", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER, help="all that follows SCRIPT is its own")
    torchruns.add(parser, "module", "-m", action="store_true", help="SCRIPT is a module, as for python -m")
    torchruns.add(parser, "no-python", action="store_true", help="SCRIPT is a program of any kind")
    torchruns.add(parser, "run-path", action="store_true", help=argparse.SUPPRESS)
    torchruns.add(parser, "role", default=Job.role, metavar="NAME", help="the workers' ROLE_NAME")
    for name in (*_WITHOUT_EFFECT, *_NOT_FOLLOWED):
        torchruns.add(parser, name, help=argparse.SUPPRESS)
    add("--framework", default=Job.framework, metavar="NAME", help="torch (default), paddle or mindspore")
    add("--env", action="append", metavar="NAME[=VALUE]", help="set a variable, or copy it to Ray's nodes")
    add("--dry-run", action="store_true", help="print each worker's command and variables")

    group = parser.add_argument_group("devices")
    count = "workers on this node, or with Ray in all (default: one for each accelerator, or 1)"
    torchruns.add(group, "nproc-per-node", "-n", metavar="N", help=count)
    group.add_argument(
        "--device", metavar="KIND", help="cpu, cuda, ascend, ... (default: accelerators if any)"
    )
    group.add_argument("--devices", metavar="LABELS", help="which of them, such as 5,7")
    group.add_argument("--share-devices", action="store_true", help="let workers outnumber them")
    torchruns.add(group, "virtual-local-rank", action="store_true", help="show each worker only its own")
    binding = "give each worker its own share of the cores (default: yes)"
    group.add_argument("--bind-cores", action=argparse.BooleanOptionalAction, default=True, help=binding)

    seconds: dict[str, Any] = {"type": float, "metavar": "SECONDS"}
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    group = parser.add_argument_group("supervision")
    torchruns.add(group, "log-dir", type=Path, metavar="FOLDER", help="keep each rank's log here")
    torchruns.add(group, "max-restarts", **number, default=0, help="start a failed job again this often")
    group.add_argument("--timeout", **seconds, help="after this long, print every rank's stack and stop")
    group.add_argument(
        "--grace", **seconds, help="how long a worker has to stop before it is killed (default: 30)"
    )
    torchruns.add(group, "shutdown-timeout", **seconds, help="torchrun's name for --grace")
    stopping = {
        "type": torchrun.signal_numbers,
        "default": os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", ""),
    }
    torchruns.add(
        group, "signals-to-handle", **stopping, metavar="NAMES", help="more signals that stop the job"
    )
    streams: dict[str, Any] = {"type": torchrun.streams, "default": 0, "metavar": "STREAMS"}
    torchruns.add(group, "redirects", "-r", **streams, help="only log these: 1 stdout, 2 stderr, 3 both")
    torchruns.add(group, "tee", "-t", **streams, help="show these too, and keep the logs")
    shown = "show only these local ranks' output"
    torchruns.add(group, "local-ranks-filter", type=torchrun.local_ranks, metavar="RANKS", help=shown)

    group = parser.add_argument_group("several machines, with a launcher on each")
    torchruns.add(group, "nnodes", metavar="N", help="how many nodes (default: srun's, or 1)")
    torchruns.add(group, "node-rank", **number, help="which of them this is")
    torchruns.add(group, "master-addr", metavar="ADDRESS", help="node 0's address")
    torchruns.add(group, "master-port", **number, help="default: a free one, or 29500 with several nodes")
    torchruns.add(group, "rdzv-backend", metavar="NAME", help="static, or c10d to number the nodes")
    torchruns.add(group, "rdzv-endpoint", metavar="HOST[:PORT]", help="the node at which they meet")
    torchruns.add(group, "rdzv-id", metavar="NAME", help="the job's name, the same on every node")
    torchruns.add(group, "rdzv-conf", default="", metavar="KEY=VALUE,...", help="join_timeout, is_host")
    torchruns.add(group, "local-addr", metavar="ADDRESS", help="this node's, if it hosts a c10d rendezvous")
    torchruns.add(group, "standalone", action="store_true", help="one node, on loopback and a free port")

    add = parser.add_argument_group("several machines, with Ray").add_argument
    add("--ray", metavar="ADDRESS", help="a cluster's HOST:PORT, auto, or local for a private one")
    add("--ray-resource", metavar="NAME", help="what to ask for (default: the device's own, such as GPU)")
    add("--ray-share", type=float, default=1, metavar="FRACTION", help="of a device, for each worker")
    add("--ray-accelerator-type", metavar="NAME", help="use only nodes that have this type")
    add("--ray-wait", **seconds, default=Job.ray_wait_seconds, help="for room (default: %(default)s)")
    torchruns.accept_spellings(arguments)
    parser.set_defaults(torchruns=torchruns)
    return parser


def launch(arguments: Sequence[str]) -> int:
    flags = _parser(arguments).parse_args(arguments)
    job = _across_nodes(_job(flags), flags)
    for name in _NOT_FOLLOWED:
        if getattr(flags, name.replace("-", "_")):
            print(f"meshwright: torchrun's --{name} has no effect here.", file=sys.stderr)
    if flags.dry_run:
        print(describe(job))
        return 0
    return run(job)


def _across_nodes(job: Job, flags: argparse.Namespace) -> Job:
    count = None if flags.nnodes is None else nodes.node_count(flags.nnodes)
    if flags.standalone:
        return replace(job, standalone=True, nnodes=1 if count is None else count)
    flags.torchruns.check_variables()
    job = replace(
        nodes.with_rendezvous_options(job, flags.rdzv_conf),
        master_addr=flags.master_addr,
        master_port=flags.master_port,
        rdzv_endpoint=flags.rdzv_endpoint or None,
        rdzv_id=flags.rdzv_id,
        local_addr=flags.local_addr,
    )
    return nodes.on_nodes(job, count, flags.node_rank, flags.rdzv_backend, os.environ)


def _job(flags: argparse.Namespace) -> Job:
    """On this node alone."""
    python = flags.run_path  # torchrun then runs a script, whatever the other two flags say
    command = _command(
        flags.words, module=flags.module and not python, no_python=flags.no_python and not python
    )
    workers, kind = _workers(flags.nproc_per_node, flags.device)
    grace = flags.shutdown_timeout if flags.grace is None else flags.grace
    return Job(
        command=command,
        workers=workers,
        kind=kind,
        devices=None if flags.devices is None else flags.devices.replace(",", " ").split(),
        share_devices=flags.share_devices,
        framework=flags.framework,
        env=dict(map(_setting, flags.env or [])),
        bind_cores=flags.bind_cores,
        log_dir=flags.log_dir,
        timeout_seconds=flags.timeout,
        grace_seconds=usual_grace_seconds() if grace is None else grace,
        stop_signals=flags.signals_to_handle,
        redirects=flags.redirects,
        tee=flags.tee,
        local_ranks_filter=flags.local_ranks_filter,
        role=flags.role,
        virtual_local_rank=flags.virtual_local_rank,
        max_restarts=flags.max_restarts,
        ray=flags.ray,
        ray_resource=flags.ray_resource,
        ray_share=flags.ray_share,
        ray_accelerator_type=flags.ray_accelerator_type,
        ray_wait_seconds=flags.ray_wait,
    )


def _command(words: list[str], module: bool, no_python: bool) -> list[str]:
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise LaunchError("Name a script to run, as in: meshwright launch -n 2 train.py")
    if module and no_python:
        raise LaunchError("-m runs a Python module, so it cannot go with --no-python.")
    if no_python:
        return words
    return [os.environ.get("PYTHON_EXEC") or sys.executable, *(["-m"] if module else []), *words]


def _workers(text: str | None, kind: str | None) -> tuple[int | None, str | None]:
    """A number, or one of torchrun's words."""
    if text is None:
        return None, kind
    if text.removeprefix("-").isdecimal():
        return int(text), kind
    torch_type = "cuda" if text == "gpu" else text
    makers = [vendor.kind for vendor in all_vendors() if vendor.torch_type == torch_type]
    if text != "auto" and not makers:
        raise LaunchError(f"-n takes a number, auto, cpu, gpu or a device type such as npu, not '{text}'.")
    if text == "cpu":
        return cpu_budget(), kind
    found = [listing.vendor for listing in survey(kind) if listing.visible or listing.problems]
    if text == "auto":
        return (cpu_budget() if found and found[0].kind == "cpu" else None), kind
    return None, kind or next((vendor.kind for vendor in found if vendor.kind in makers), makers[0])


def _setting(text: str) -> tuple[str, str]:
    name, assigned, value = text.partition("=")
    if not assigned and name not in os.environ:
        raise LaunchError(f"--env {name}: that variable is not set here. Write --env {name}=VALUE.")
    return name, value if assigned else os.environ[name]
