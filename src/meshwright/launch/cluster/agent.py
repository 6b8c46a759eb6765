"""The Ray actor that holds one worker's device. The worker is an ordinary process under a reaper."""

import os
import queue
import socket
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import ray

from meshwright.devices import cpu_budget, survey, vendor
from meshwright.devices.process import hiding_all, mask_in_force
from meshwright.launch import network, visible_devices
from meshwright.launch.cluster import ranks
from meshwright.launch.cluster.ranks import Slot
from meshwright.launch.cluster.settings import Settings, apply
from meshwright.launch.cluster.working_dir import WorkingDir, unpacked
from meshwright.launch.environment import ERROR_FILE
from meshwright.launch.job import Job
from meshwright.launch.local_group import LocalGroup
from meshwright.launch.worker_group import Event, Worker

_BACKLOG = 64  # events of up to 64 KiB; beyond that the worker waits for the launcher


class Agent:
    """Ray repeats a call whose answer was lost, so every method is safe to call twice."""

    def __init__(self, job: Job, settings: Settings) -> None:
        # Ray has overwritten one of the masks with this actor's id. The raylet has them as the node does.
        inherited = psutil.Process(os.getppid()).environ()
        masks = ranks.mask_variables()
        apply({**{name: inherited.get(name) for name in masks}, **settings})
        apply({name: value for name, value in job.env.items() if name not in masks})
        self._job = job
        self._held = ExitStack()
        self._events: queue.Queue[Event] = queue.Queue(_BACKLOG)
        self._lock = threading.Lock()
        self._ports: set[tuple[str, int]] = set()
        self._batch: tuple[int, list[Event]] = (-1, [])
        self._group: LocalGroup | None = None

    def slot(self, bundle: int, resource: str) -> Slot:
        context = ray.get_runtime_context()
        ids = context.get_accelerator_ids().get(resource)
        ip = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        return Slot(bundle, context.get_node_id(), ip, socket.gethostname(), str(ids[0]) if ids else None)

    def hardware(self) -> list[str]:
        """The kinds of accelerator that this node really has, whatever it declares."""
        return [listing.vendor.kind for listing in survey()[:-1] if listing.visible or listing.hidden]

    def hiding(self, kinds: Sequence[str]) -> dict[str, str]:
        """The masks that hide all devices of these kinds."""
        masks = [hiding_all(vendor(kind), os.environ) for kind in kinds if vendor(kind).masks]
        return {variable: value for mask in masks for variable, value in mask.items()}

    def views_of(
        self, kind: str, resource: str, declared: int, ids: Sequence[str]
    ) -> list[visible_devices.DeviceView]:
        """For each of Ray's ids on this node, what its worker is to see."""
        [listing] = survey(kind)
        read_by_ray = ray._private.worker.global_worker.original_visible_accelerator_ids.get(resource)
        labels = [ranks.device_label(each, read_by_ray, declared, listing, os.environ) for each in ids]
        variable = mask_in_force(listing.vendor, {**os.environ, **self._job.env})[1]
        if (forced := self._job.env.get(variable)) is not None:
            return [
                visible_devices.DeviceView(ranks.local_index(label, variable, forced)) for label in labels
            ]
        return visible_devices.narrowed(listing, labels, os.environ, alone=self._job.virtual_local_rank)

    def surroundings(self, address: str, names: Sequence[str]) -> tuple[int, str | None, list[str]]:
        """The CPU budget, the interface that leads to an address, and which of these variables are set."""
        route = network.route_to(address)
        return cpu_budget(), route[0] if route else None, [name for name in names if os.environ.get(name)]

    def reserve_port(self, address: str, port: int | None = None) -> int:
        if not port:
            return network.reserve_port(self._held, address)
        with self._lock:
            if (address, port) not in self._ports:
                self._ports.add((address, network.reserve_port(self._held, address, port)))
        return port

    def start(self, workers: Sequence[Worker], files: WorkingDir) -> None:
        with self._lock:
            if self._group:
                return
            command, cwd = self._held.enter_context(unpacked(files))
            workers = [
                replace(each, command=command, env=_with_error_file_here(each.env)) for each in workers
            ]
            self._group = LocalGroup(workers, self._job.grace_seconds, cwd=cwd)
            self._held.callback(self._group.close)
            self._group.start(self._events.put)

    def poll(self, number: int) -> list[Event]:
        """The batch of events with this number, which is kept until the next is asked for."""
        with self._lock:
            if number > self._batch[0]:
                events: list[Event] = []
                with suppress(queue.Empty):
                    events.append(self._events.get(timeout=1))
                    while len(events) < _BACKLOG:
                        events.append(self._events.get_nowait())
                self._batch = number, events
            return self._batch[1]

    def ask_for_stacks(self) -> None:
        if self._group:
            self._group.ask_for_stacks()

    def stop(self, signum: int, grace_seconds: float) -> None:
        if self._group:
            self._group.stop(signum, grace_seconds)

    def hurry(self) -> None:
        if self._group:
            self._group.hurry()

    def close(self) -> None:
        self._held.close()


def _with_error_file_here(env: dict[str, str]) -> dict[str, str]:
    """The folder of the logs is on the launcher's machine, which need not share its files with this node."""
    if ERROR_FILE not in env or (path := Path(env[ERROR_FILE])).parent.is_dir():
        return env
    name = f"meshwright-{os.urandom(8).hex()}-{path.name}"
    return env | {ERROR_FILE: os.path.join(tempfile.gettempdir(), name)}
