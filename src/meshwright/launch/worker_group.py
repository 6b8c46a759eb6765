"""The processes of one attempt at a job, wherever they run, and the events that come back from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol


@dataclass(frozen=True)
class Worker:
    rank: int | None
    """`None` for MindSpore's scheduler, which is not part of the world."""
    host: str
    device: str | None
    command: list[str]
    env: dict[str, str]
    """Only what is added to the environment that it inherits."""
    cpus: list[int] | None = None
    hidden_streams: int = 0
    """Those that go only to its log, as `Job.hidden_streams` gives them."""

    @property
    def name(self) -> str:
        return "scheduler" if self.rank is None else f"rank {self.rank}"


@dataclass(frozen=True, kw_only=True)
class Rendezvous:
    """What all ranks agree on."""

    address: str
    port: int
    world_size: int
    nodes: int
    run_id: str
    restart: int


Stream = Literal["stdout", "stderr", "report"]


@dataclass(frozen=True)
class Output:
    rank: int | None
    stream: Stream
    data: bytes


@dataclass(frozen=True)
class Exited:
    """Comes after everything that the worker itself wrote."""

    rank: int | None
    code: int
    stopped: bool
    oom_killed: bool
    shared_memory: tuple[int, int] | None


@dataclass(frozen=True)
class Lost:
    rank: int | None
    reason: str


@dataclass(frozen=True)
class Finished:
    """The last event. `survivors` describes each process that not even SIGKILL has ended."""

    survivors: list[str]


Event = Output | Exited | Lost | Finished


class WorkerGroup(Protocol):
    """No method waits for the workers."""

    @property
    def workers(self) -> Sequence[Worker]: ...

    def start(self, emit: Callable[[Event], None]) -> None:
        """`emit` is called from one thread, which is not the caller's."""

    def ask_for_stacks(self) -> None: ...

    def stop(self, signum: int, grace_seconds: float) -> None:
        """Signal every process, and kill those that are left after the grace period."""

    def hurry(self) -> None:
        """After `stop`: end the grace period as soon as no process is left that handles the signal."""
