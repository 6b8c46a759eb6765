"""Place a job's workers on this machine, which may be one of several that each run a launcher."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from meshwright.devices import cpu_budget
from meshwright.errors import LaunchError
from meshwright.launch import network
from meshwright.launch.assignment import assign_devices, share_cores
from meshwright.launch.command import check_command
from meshwright.launch.environment import RankPlacement, defaults, make_workers
from meshwright.launch.job import Job
from meshwright.launch.local_group import LocalGroup
from meshwright.launch.rendezvous import Place, join_nodes
from meshwright.launch.worker_group import Rendezvous, WorkerGroup

USUAL_PORT = 29500  # torchrun's; launchers that do not meet have no way to agree on a free one


class Machine:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        check_command(job.command)
        self._job, self._say = job, say
        self._assignment = assign_devices(job, say)
        # Nodes must agree on it without having met.
        self._run_id = job.rdzv_id or (os.urandom(8).hex() if job.nnodes == 1 else "none")
        self._launchers_meet = job.nnodes > 1 and job.rdzv_endpoint is not None
        if self._launchers_meet:
            return
        self._address = network.published_address(job.master_addr, job.nnodes, say)
        if job.nnodes > 1 and job.master_addr is None:
            say("Without --master-addr the nodes meet on 127.0.0.1, so they must all be this machine.")
        if job.nnodes > 1 and job.node_rank == 0 and network.is_foreign(self._address):
            say(
                f"This is node 0, but {self._address} is not its address. If the job hangs, give each node "
                "its --node-rank, or use --rdzv-backend c10d."
            )

    @contextmanager
    def worker_group(self, restart: int, log_dir: Path) -> Iterator[tuple[WorkerGroup, Rendezvous]]:
        job, count = self._job, len(self._assignment.devices)
        with ExitStack() as held:
            if self._launchers_meet:
                place = join_nodes(job, count, restart, held, self._say)
            else:
                port = job.master_port or (USUAL_PORT if job.nnodes > 1 else 0)
                if job.node_rank == 0:
                    port = network.reserve_port(held, self._address, port)
                place = Place(job.node_rank, [count] * job.nnodes, self._address, port, restart)
            rendezvous = Rendezvous(
                address=place.address,
                port=place.port,
                world_size=sum(place.workers),
                nodes=job.nnodes,
                run_id=self._run_id,
                restart=place.restart,
            )
            workers = make_workers(job, self._placements(held, place), rendezvous, log_dir)
            group = LocalGroup(workers, job.grace_seconds, share_stdin=True)
            held.callback(group.close)
            yield group, rendezvous

    def _route(self, address: str) -> tuple[str | None, str | None]:
        """The interface that leads to the master, and this node's address there."""
        route = network.route_to(address)
        if route is None and "GLOO_SOCKET_IFNAME" not in os.environ:
            self._say(f"No known route to {address}. Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME.")
        if route is None and self._job.framework == "paddle":
            raise LaunchError(f"Paddle needs this node's own address, but no interface leads to {address}.")
        return route or (None, None)

    def _placements(self, held: ExitStack, place: Place) -> list[RankPlacement]:
        job, assignment = self._job, self._assignment
        count = len(assignment.devices)
        interface, own_address = self._route(place.address)
        settings = defaults(job, max(1, cpu_budget() // count), interface)
        asked = (
            job.env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or settings["OMP_NUM_THREADS"]
        )
        settings = {name: value for name, value in settings.items() if not os.environ.get(name)}
        # MindSpore places its own threads, and confined to one core it may never reach its scheduler.
        bind = job.bind_cores and asked.isdecimal() and job.framework != "mindspore"
        cores = share_cores(assignment.devices, int(asked)) if bind else [None] * count

        def endpoint() -> str:
            if job.framework != "paddle" or own_address is None:
                return ""
            return network.host_and_port(own_address, network.reserve_port(held, own_address))

        return [
            RankPlacement(
                rank=sum(place.workers[: place.node_rank]) + position,
                local_rank=position,
                local_size=count,
                node_rank=place.node_rank,
                host=socket.gethostname(),
                vendor=assignment.vendor,
                view=view,
                command=list(job.command),
                env=settings,
                cpus=cpus,
                endpoint=endpoint(),
            )
            for position, (view, cpus) in enumerate(zip(assignment.views, cores, strict=True))
        ]
