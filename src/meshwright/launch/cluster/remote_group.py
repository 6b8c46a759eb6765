"""Talk to the agents: ask them things, and gather their events."""

import re
import threading
from collections.abc import Callable, Container, Sequence
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from meshwright.errors import LaunchError, MeshwrightError
from meshwright.launch.cluster.ranks import Slot
from meshwright.launch.cluster.working_dir import WorkingDir
from meshwright.launch.worker_group import Event, Exited, Finished, Lost, Worker

_ANSWER_SECONDS = 120  # an actor's start and a hung vendor tool must both fit
_LONGEST_CAUSE = 600


def answers(calls: Sequence[Any]) -> list[Any]:
    try:
        return list(ray.get(list(calls), timeout=_ANSWER_SECONDS))
    except GetTimeoutError:
        raise LaunchError(f"A Ray node did not answer in {_ANSWER_SECONDS} s. Check `ray status`.") from None
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, MeshwrightError):
            raise error.cause from None
        raise LaunchError(
            f"A Ray node could not prepare its worker: {_cause(error)}\n"
            "Each node needs the same versions of Python, Ray and Meshwright as this machine."
        ) from None


class RemoteGroup:
    """A `WorkerGroup` with one agent for each rank. A scheduler runs under rank 0's."""

    def __init__(
        self, workers: Sequence[Worker], agents: Sequence[Any], slots: Sequence[Slot], files: WorkingDir
    ) -> None:
        self.workers = workers
        self._agents, self._slots, self._shipment = agents, slots, files
        self._workers_of = [
            [worker for worker in workers if (worker.rank or 0) == rank] for rank in range(len(agents))
        ]
        self._closed = False
        self._relaying: threading.Thread | None = None

    def start(self, emit: Callable[[Event], None]) -> None:
        files = ray.put(self._shipment)
        answers(
            [
                agent.start.remote(group, files)
                for agent, group in zip(self._agents, self._workers_of, strict=True)
            ]
        )
        self._relaying = threading.Thread(target=self._relay, args=(emit,), daemon=True)
        self._relaying.start()

    def ask_for_stacks(self) -> None:
        for agent in self._agents:
            agent.ask_for_stacks.remote()

    def stop(self, signum: int, grace_seconds: float) -> None:
        for agent in self._agents:
            agent.stop.remote(signum, grace_seconds)

    def hurry(self) -> None:
        for agent in self._agents:
            agent.hurry.remote()

    def close(self) -> None:
        """Ray connects again by itself, or starts a cluster, if it is called after its shutdown."""
        self._closed = True
        if self._relaying:
            self._relaying.join(2)

    def _relay(self, emit: Callable[[Event], None]) -> None:
        polls = {agent.poll.remote(0): (position, 0) for position, agent in enumerate(self._agents)}
        running = {worker.rank for worker in self.workers}
        survivors: list[str] = []
        while polls and not self._closed:
            for poll in ray.wait(list(polls), timeout=0.5)[0]:
                position, number = polls.pop(poll)
                for event in self._events(poll, position, running):
                    if isinstance(event, Finished):
                        survivors += event.survivors
                        break
                    if isinstance(event, Exited | Lost):
                        running.discard(event.rank)
                    emit(event)
                else:
                    if not self._closed:
                        polls[self._agents[position].poll.remote(number + 1)] = position, number + 1
        emit(Finished(survivors))

    def _events(self, poll: Any, position: int, running: Container[int | None]) -> list[Event]:
        node = self._slots[position].node
        try:
            events = ray.get(poll)
        except RayError as error:
            reason = f"Ray lost its actor on node {node}: {_cause(error)}"
            lost = [worker.rank for worker in self._workers_of[position] if worker.rank in running]
            return [*(Lost(rank, reason) for rank in lost), Finished([])]
        # An actor whose node has died kills its children and then exits, and may answer in between.
        where = f" on node {node}, as Ray does when it loses a node"
        return [Lost(each.rank, each.reason + where) if isinstance(each, Lost) else each for each in events]


def _cause(error: RayError) -> str:
    """A traceback has its cause last. Ray's own messages have it first, after the actor's ids."""
    lines = [line for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if any(line.startswith('  File "') for line in lines):
        return lines[-1].strip()[:_LONGEST_CAUSE]
    telling = [line.strip() for line in lines if not re.match(r"\t\w+: |The actor died unexpectedly", line)]
    return " ".join(telling[:2] or lines[:1])[:_LONGEST_CAUSE]
