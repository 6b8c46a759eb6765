"""Place a job's workers on a Ray cluster."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from meshwright.devices import Vendor, vendor
from meshwright.devices.registry import all_vendors
from meshwright.errors import DeviceError
from meshwright.launch import network
from meshwright.launch.cluster import ranks, working_dir
from meshwright.launch.cluster.agent import Agent
from meshwright.launch.cluster.ranks import Slot
from meshwright.launch.cluster.remote_group import RemoteGroup, answers
from meshwright.launch.cluster.reservation import Request, live_nodes, request_for, reserved
from meshwright.launch.cluster.settings import Settings
from meshwright.launch.environment import RankPlacement, defaults, make_workers
from meshwright.launch.job import Job
from meshwright.launch.local_group import TEARDOWN_SECONDS
from meshwright.launch.visible_devices import DeviceView
from meshwright.launch.worker_group import Rendezvous, WorkerGroup

# Ray repeats a call to an actor that is unavailable but not known to be dead, after pauses that grow from
# 0.1 s to 5 s. This many take about a minute, by when it has declared a silent node dead.
_RETRIES = 16


class Cluster:
    def __init__(self, job: Job, say: Callable[[str], None], settings: Settings) -> None:
        self._job, self._say = job, say
        self._settings = settings
        self._request = request_for(job)  # once, so that a restart keeps the world size
        self._shipment = working_dir.pack(job.command, say)
        self._run_id = job.rdzv_id or os.urandom(8).hex()
        self._agents: list[Any] = []

    @contextmanager
    def worker_group(self, restart: int, log_dir: Path) -> Iterator[tuple[WorkerGroup, Rendezvous]]:
        job, request = self._job, self._request
        with ExitStack() as held:
            group = held.enter_context(reserved(request, job.ray_wait_seconds))
            self._agents = [self._hire(group, bundle, request) for bundle in range(request.workers)]
            held.callback(self._dismiss)
            slots = answers([agent.slot.remote(n, request.resource) for n, agent in enumerate(self._agents)])
            nodes = ranks.by_node(slots, ray.get_runtime_context().get_node_id())
            slots = [slot for node in nodes for slot in node]

            address = ranks.rendezvous_address(nodes)
            if job.master_addr:
                address = network.published_address(job.master_addr, len(nodes), self._say)
            [port] = self._ask(slots[:1], "reserve_port", address, job.master_port)
            rendezvous = Rendezvous(
                address=address,
                port=port,
                world_size=len(slots),
                nodes=len(nodes),
                run_id=self._run_id,
                restart=restart,
            )
            workers = make_workers(job, self._placements(nodes, address), rendezvous, log_dir)
            worker_group = RemoteGroup(
                workers, [self._agents[slot.bundle] for slot in slots], slots, self._shipment
            )
            held.callback(worker_group.close)
            yield worker_group, rendezvous

    def _hire(self, group: Any, bundle: int, request: Request) -> Any:
        resources = dict(request.bundle)
        options = {
            "num_cpus": resources.pop("CPU", 0),
            "num_gpus": resources.pop("GPU", 0),
            "resources": resources,
            "max_concurrency": 4,  # a poll is always pending
            "max_task_retries": _RETRIES,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle),
        }
        return ray.remote(Agent).options(**options).remote(self._job, self._settings)

    def _dismiss(self) -> None:
        closing = [agent.close.remote() for agent in self._agents]
        ray.wait(closing, num_returns=len(closing), timeout=TEARDOWN_SECONDS)
        for agent in self._agents:
            ray.kill(agent)

    def _ask(self, slots: list[Slot], method: str, *args: object) -> list[Any]:
        return answers([getattr(self._agents[slot.bundle], method).remote(*args) for slot in slots])

    def _vendors(self, nodes: list[list[Slot]], hardware: list[list[str]]) -> tuple[Vendor, Vendor | None]:
        """Whose devices the workers compute on, and whose Ray has handed out."""
        kind, resource = self._job.kind, self._request.resource
        makers = [maker for maker in all_vendors() if maker.ray_resource == resource]  # several call it GPU
        real = [maker for maker in makers if all(maker.kind in kinds for kinds in hardware)]
        if kind not in (None, "cpu"):
            return vendor(kind), vendor(kind) if makers else None
        if kind == "cpu" or not makers:
            return vendor("cpu"), next(iter(real or makers), None)
        if real:
            return real[0], real[0]
        if any(maker.kind in kinds for maker in makers for kinds in hardware):
            found = "; ".join(
                f"{node[0].node}: {', '.join(kinds) or 'none'}"
                for node, kinds in zip(nodes, hardware, strict=True)
            )
            raise DeviceError(
                f"The nodes that declare {resource} do not have the same devices. {found}. "
                "Run `meshwright devices` on them, or choose among them with --ray-accelerator-type."
            )
        self._say(
            f"The nodes declare {resource} but have no such device, so MESHWRIGHT_DEVICE names the CPU."
        )
        return vendor("cpu"), makers[0]

    def _placements(self, nodes: list[list[Slot]], address: str) -> list[RankPlacement]:
        job = self._job
        hardware = self._ask([node[0] for node in nodes], "hardware")
        used, handed_out = self._vendors(nodes, hardware)
        placements: list[RankPlacement] = []
        for node_rank, (node, kinds) in enumerate(zip(nodes, hardware, strict=True)):
            own_address = address if network.is_loopback(address) else node[0].ip
            env = self._node_settings(node, address if job.master_addr else own_address)
            views = [DeviceView(index) for index in range(len(node))]
            if handed_out and handed_out.masks and not (used.kind == "cpu" and handed_out.kind in kinds):
                views = self._views(node, handed_out)
            if used.kind == "cpu":  # an unmodified script takes an accelerator whenever it sees one
                [hiding] = self._ask(node[:1], "hiding", kinds)
                views = [DeviceView(0, view.mask | hiding, job.virtual_local_rank) for view in views]
            endpoints = [""] * len(node)
            if job.framework == "paddle":
                ports = self._ask(node, "reserve_port", own_address)
                endpoints = [network.host_and_port(own_address, port) for port in ports]
            for local_rank, slot in enumerate(node):
                placements.append(
                    RankPlacement(
                        rank=len(placements),
                        local_rank=local_rank,
                        local_size=len(node),
                        node_rank=node_rank,
                        host=slot.host,
                        vendor=used,
                        view=views[local_rank],
                        command=self._shipment.command,
                        env=env | {"MESHWRIGHT_HOST_ID": slot.node_id},
                        endpoint=endpoints[local_rank],
                    )
                )
        return placements

    def _views(self, node: list[Slot], maker: Vendor) -> list[DeviceView]:
        resource = self._request.resource
        declared = int(live_nodes().get(node[0].node_id, {}).get("Resources", {}).get(resource, 0))
        ids = [slot.device_id for slot in node]
        if None in ids:
            raise DeviceError(
                f"Ray does not say which {resource} a worker has, so {maker.kind} devices cannot be dealt "
                "out. Use --ray-resource with a name that Ray knows as an accelerator."
            )
        views: list[DeviceView] = self._ask(node[:1], "views_of", maker.kind, resource, declared, ids)[0]
        return views

    def _node_settings(self, node: list[Slot], toward: str) -> dict[str, str]:
        """The defaults, which give way to the launcher's environment and then to the node's."""
        job, resource = self._job, self._request.resource
        names = [name for name in defaults(job, 1, "any") if name != "OMP_NUM_THREADS"]  # Ray sets that one
        [(budget, interface, already_set)] = self._ask(node[:1], "surroundings", toward, names)
        # A worker's part of the cores is its part of the node's devices: other jobs may have the rest.
        declared = live_nodes().get(node[0].node_id, {}).get("Resources", {})
        part = 1 / len(node) if job.ray == "local" else job.ray_share / declared.get(resource, len(node))
        threads = max(1, int(min(budget, declared.get("CPU", budget)) * part + 1e-9))
        settings = {
            name: value
            for name, value in defaults(job, threads, interface).items()
            if name not in already_set
        }
        return settings | {
            name: os.environ[name] for name in (*names, "OMP_NUM_THREADS") if os.environ.get(name)
        }
