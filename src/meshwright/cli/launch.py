"""`meshwright launch`: start any script, one worker for each device.

This one command is parsed by argparse, as torchrun is. Typer loads pydantic, and the two together take
longer than all the rest of a launch.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from meshwright.devices import cpu_budget, survey
from meshwright.errors import LaunchError
from meshwright.launch import Job, describe, run


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LaunchError(f"{message}. See `meshwright launch --help`.")


def _add_torchruns(group: Any, name: str, *aliases: str, **settings: Any) -> None:
    """One of torchrun's flags, which it also accepts with underscores or as a `PET_` variable."""
    underscored = name.replace("-", "_")
    if preset := os.environ.get(f"PET_{underscored.upper()}"):
        settings["default"] = preset != "0" if settings.get("action") == "store_true" else preset
    group.add_argument(*aliases, f"--{name}", **settings)
    if underscored != name:
        group.add_argument(
            f"--{underscored}", **settings | {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        )


def _parser() -> _Parser:
    parser = _Parser(
        prog="meshwright launch",
        usage="%(prog)s [OPTIONS] SCRIPT [ARGS]...",
        description="Start any script, one worker for each device, and name the cause if it fails.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("words", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER, help="all that follows SCRIPT is its own")
    add("-m", "--module", action="store_true", help="SCRIPT is a module, as for python -m")
    _add_torchruns(parser, "no-python", action="store_true", help="SCRIPT is a program of any kind")
    add("--framework", default=Job.framework, metavar="NAME", help="torch (default), paddle or mindspore")
    add("--env", action="append", metavar="NAME[=VALUE]", help="set a variable, or copy it to Ray's nodes")
    add("--dry-run", action="store_true", help="print each worker's command and variables")

    group = parser.add_argument_group("devices")
    count = "workers on this node, or with Ray in all (default: one for each accelerator, or 1)"
    _add_torchruns(group, "nproc-per-node", "-n", metavar="N", help=count)
    group.add_argument(
        "--device", metavar="KIND", help="cpu, cuda, ascend, ... (default: accelerators if any)"
    )
    group.add_argument("--devices", metavar="LABELS", help="which of them, such as 5,7")
    group.add_argument("--share-devices", action="store_true", help="let workers outnumber them")
    binding = "give each worker its own share of the cores (default: yes)"
    group.add_argument("--bind-cores", action=argparse.BooleanOptionalAction, default=True, help=binding)

    seconds: dict[str, Any] = {"type": float, "metavar": "SECONDS"}
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    group = parser.add_argument_group("supervision")
    _add_torchruns(group, "log-dir", type=Path, metavar="FOLDER", help="keep each rank's log here")
    _add_torchruns(group, "max-restarts", **number, default=0, help="start a failed job again this often")
    group.add_argument("--timeout", **seconds, help="after this long, print every rank's stack and stop")
    grace = "how long a worker has to stop before it is killed (default: %(default)s)"
    group.add_argument("--grace", **seconds, default=Job.grace_seconds, help=grace)

    group = parser.add_argument_group("several machines, with a launcher on each")
    _add_torchruns(group, "nnodes", default="1", metavar="N", help="how many nodes")
    _add_torchruns(group, "node-rank", **number, default=0, help="which of them this is")
    _add_torchruns(group, "master-addr", metavar="ADDRESS", help="node 0's address")
    _add_torchruns(group, "master-port", **number, help="default: a free one, or 29500 with several nodes")
    _add_torchruns(group, "standalone", action="store_true", help="one node, on loopback and a free port")

    add = parser.add_argument_group("several machines, with Ray").add_argument
    add("--ray", metavar="ADDRESS", help="a cluster's HOST:PORT, auto, or local for a private one")
    add("--ray-resource", metavar="NAME", help="what to ask for (default: the device's own, such as GPU)")
    add("--ray-share", type=float, default=1, metavar="FRACTION", help="of a device, for each worker")
    add("--ray-accelerator-type", metavar="NAME", help="use only nodes that have this type")
    add("--ray-wait", **seconds, default=Job.ray_wait_seconds, help="for room (default: %(default)s)")
    return parser


def launch(arguments: Sequence[str]) -> int:
    flags = _parser().parse_args(arguments)
    command = _command(flags.words, flags.module, flags.no_python)
    workers, kind = _workers(flags.nproc_per_node, flags.device)
    nodes = _nodes(flags.nnodes)
    if flags.standalone and nodes > 1:
        raise LaunchError(f"--standalone is for one node, but --nnodes is {nodes}. Drop one of them.")
    job = Job(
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
        grace_seconds=flags.grace,
        max_restarts=flags.max_restarts,
        nnodes=nodes,
        node_rank=flags.node_rank,
        master_addr=None if flags.standalone else flags.master_addr,
        master_port=None if flags.standalone else flags.master_port,
        ray=flags.ray,
        ray_resource=flags.ray_resource,
        ray_share=flags.ray_share,
        ray_accelerator_type=flags.ray_accelerator_type,
        ray_wait_seconds=flags.ray_wait,
    )
    if flags.dry_run:
        print(describe(job))
        return 0
    return run(job)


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
    if text not in ("auto", "cpu", "gpu", "xpu"):
        raise LaunchError(f"-n takes a number, auto, cpu, gpu or xpu, not '{text}'.")
    if text == "cpu":
        return cpu_budget(), kind
    found = [listing.vendor for listing in survey(kind) if listing.visible or listing.problems]
    if text == "auto":
        return (cpu_budget() if found and found[0].kind == "cpu" else None), kind
    torch_type, usual = ("cuda", "cuda") if text == "gpu" else ("xpu", "intel")
    return None, kind or next((vendor.kind for vendor in found if vendor.torch_type == torch_type), usual)


def _nodes(text: str) -> int:
    least, _, most = text.partition(":")
    if not least.isdecimal() or most not in ("", least):
        raise LaunchError(
            f"--nnodes takes one number, not '{text}': a job does not grow or shrink as it runs."
        )
    return int(least)


def _setting(text: str) -> tuple[str, str]:
    name, assigned, value = text.partition("=")
    if not assigned and name not in os.environ:
        raise LaunchError(f"--env {name}: that variable is not set here. Write --env {name}=VALUE.")
    return name, value if assigned else os.environ[name]
