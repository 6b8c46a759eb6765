"""Join a Ray cluster, or start a private one that contacts nothing beyond loopback."""

import importlib.util
import json
import logging
import queue
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from meshwright.devices import cpu_budget, survey
from meshwright.devices.probe import last_line
from meshwright.errors import LaunchError
from meshwright.launch import network
from meshwright.launch.cluster.ranks import mask_variables
from meshwright.launch.cluster.settings import NO_DOWNLOADS, ON_LOOPBACK, Settings, apply, isolate
from meshwright.launch.command import check_command
from meshwright.launch.job import Job
from meshwright.launch.local_group import LocalGroup
from meshwright.launch.worker_group import Event, Output, Worker

_START_SECONDS = 180


def _this_machine(job: Job, say: Callable[[str], None]) -> dict[str, Any]:
    """Declare what we detect: left alone Ray finds one vendor at most, and asks Google about TPUs."""
    resources = {"TPU": 0, "GPU": 0}
    for listing in survey():
        for message in (*listing.warnings, *listing.problems):
            say(message)
        if listing.vendor.ray_resource and not resources.get(listing.vendor.ray_resource):
            resources[listing.vendor.ray_resource] = len(listing.visible)
    return {
        "num_cpus": max(cpu_budget(), job.workers or 1),  # CPU ranks may outnumber cores
        "num_gpus": resources.pop("GPU"),
        "resources": resources,
        "include_dashboard": False,
        "object_store_memory": 128 << 20,  # only logs and the script pass through it
    }


def _start_head(held: ExitStack, options: dict[str, Any]) -> Callable[[], str]:
    """Start a private cluster. The result waits for its address."""
    command = [sys.executable, "-P", str(Path(__file__).with_name("head.py")), json.dumps(options)]
    group = LocalGroup([Worker(0, socket.gethostname(), None, command, {})], grace_seconds=2)
    held.callback(group.close)
    held.callback(group.stop, signal.SIGKILL, 0)  # it holds nothing worth a wait
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    group.start(events.put)

    def address() -> str:
        said = ""
        with suppress(queue.Empty):
            while isinstance(event := events.get(timeout=_START_SECONDS), Output):
                said += event.data.decode(errors="replace") if event.stream != "report" else ""
                if announced := re.search(r"\naddress (\S+)\n", said):
                    return announced[1]
        raise LaunchError(f"Ray did not start: {last_line(said)}. Without --ray the job runs here too.")

    return address


def _knock(address: str, seconds: float) -> Settings:
    """Ray would retry a wrong address for minutes. The result is the environment for joining it."""
    if address == "auto":
        return NO_DOWNLOADS
    name, _, port = address.rpartition("://")[2].rpartition(":")
    if not name or not port.isdecimal() or int(port) > 65535:
        raise LaunchError(f"--ray {address} is not an address. Give HOST:PORT, auto or local.")
    try:
        socket.create_connection((name.strip("[]"), int(port)), timeout=seconds).close()
    except (OSError, UnicodeError) as error:
        raise LaunchError(
            f"No Ray cluster answers at {address}: {error}. Check it with `ray status`, or use --ray local."
        ) from None
    return NO_DOWNLOADS | (ON_LOOPBACK if network.is_loopback(name.strip("[]")) else {})


@contextmanager
def connected(job: Job, say: Callable[[str], None]) -> Iterator[Settings]:
    """Imports Ray and joins the cluster. Yields what the agents must change in their environment."""
    assert job.ray is not None
    if importlib.util.find_spec("ray") is None:
        raise LaunchError("--ray needs Ray. Install Meshwright with its extra: pip install '.[ray]'")
    check_command(job.command, elsewhere=True)
    private = job.ray == "local"
    constants = sys.modules.get("ray._private.ray_constants")
    if private and constants is not None and constants.ENABLE_RAY_CLUSTER:
        raise LaunchError(
            "A private cluster cannot be kept on loopback once ray is imported. Import it later."
        )

    with ExitStack() as held:
        options = _this_machine(job, say) if private else {}
        # Ray reads only some of the masks, and raises on ROCr's. Without any, it hands out plain positions.
        unmasked: Settings = dict.fromkeys(mask_variables())
        undo = apply({**unmasked, **(isolate(held) if private else _knock(job.ray, job.ray_wait_seconds))})
        held.callback(apply, undo)
        started = _start_head(held, options) if private else None

        import ray

        if ray.is_initialized():
            raise LaunchError("This process is already connected to Ray. Call ray.shutdown() first.")
        address = started() if started else job.ray
        held.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:  # Ray raises many kinds here, a bare Exception among them
            raise LaunchError(f"Cannot use Ray at {job.ray}: {error}") from None
        # A private cluster's workers descend from this process, and must get the user's HOME and masks back.
        yield undo if private else {}
