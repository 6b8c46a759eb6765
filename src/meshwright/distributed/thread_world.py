"""A job whose ranks are threads of this process."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch

from meshwright.distributed.world import World
from meshwright.errors import RankError
from meshwright.lowering.group import Group, Parcel
from meshwright.sharding.mesh import Mesh

T = TypeVar("T")


def run_ranks(size: int, work: Callable[[World], T]) -> list[T]:
    """What `work` returns on each rank. The first failure ends them all, and is raised here.

    Each starts from the caller's random state, whichever thread runs first, and rank 0's is left behind.
    """
    hub, random_states = _Hub(), [torch.get_rng_state()] * size

    def run(rank: int) -> T | None:
        with hub.lock:
            torch.set_rng_state(random_states[rank])
            try:
                return work(_ThreadWorld(hub, rank, size))
            except BaseException as error:
                hub.failures.append(error)
                return None
            finally:
                random_states[rank] = torch.get_rng_state()
                hub.finished.add(rank)
                hub.lock.notify_all()

    with ThreadPoolExecutor(size) as pool:
        results: Any = list(pool.map(run, range(size)))
    torch.set_rng_state(random_states[0])
    if hub.failures:
        raise hub.failures[0]
    return list(results)


class _Hub:
    """One rank runs at a time, until it has to wait. Each has a random state of its own, as a process has."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.rounds: dict[tuple[tuple[int, ...], int], dict[int, torch.Tensor]] = {}
        self.finished: set[int] = set()
        self.failures: list[BaseException] = []
        self.mail: dict[tuple[tuple[int, ...], int, int], list[torch.Tensor]] = defaultdict(list)

    def wait_for(self, is_done: Callable[[], bool], awaited: Callable[[], set[int]]) -> None:
        random_state = torch.get_rng_state()
        self.lock.wait_for(lambda: is_done() or self.failures or self.finished & awaited())
        torch.set_rng_state(random_state)
        if not is_done():
            raise RankError("A rank ended while another was waiting for it in a collective.")


class _ThreadGroup(Group):
    def __init__(self, hub: _Hub, ranks: tuple[int, ...], rank: int) -> None:
        self.size, self.index = len(ranks), ranks.index(rank)
        self._hub, self._ranks, self._round = hub, ranks, 0
        self._asked = Counter[int]()

    def all_reduce(self, tensor: torch.Tensor, overwrite: bool = False) -> torch.Tensor:
        return torch.stack(self._meet(tensor)).sum(0, dtype=tensor.dtype)

    def all_gather(self, tensor: torch.Tensor, dim: int, sizes: Sequence[int]) -> list[torch.Tensor]:
        if tensor.shape[dim] != sizes[self.index]:
            raise RuntimeError(
                f"a shard of shape {list(tensor.shape)} was announced as {sizes[self.index]} wide"
            )
        return self._meet(tensor)

    def start_exchange(self, sent: Sequence[Parcel], received: Sequence[Parcel]) -> Callable[[], object]:
        hub, own = self._hub, self._ranks[self.index]
        for peer, tensor in sent:
            hub.mail[self._ranks, own, self._ranks[peer]].append(tensor.clone())
        hub.lock.notify_all()
        # Parcels match in the order in which they were asked for, whenever they are waited for.
        expected = []
        for peer, buffer in received:
            expected.append((self._ranks[peer], self._asked[peer], buffer))
            self._asked[peer] += 1

        def finish() -> None:
            while expected:
                sender, number, buffer = expected.pop()
                box = hub.mail[self._ranks, sender, own]
                hub.wait_for(lambda: len(box) > number, {sender}.copy)  # noqa: B023
                buffer.copy_(box[number].view(buffer.shape))
                box[number] = buffer.new_empty(0)

        return finish

    def _meet(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        hub, key = self._hub, (self._ranks, self._round)
        self._round += 1
        arrived = hub.rounds.setdefault(key, {})
        arrived[self._ranks[self.index]] = tensor.clone()
        if len(arrived) == self.size:
            del hub.rounds[key]
            hub.lock.notify_all()
        hub.wait_for(lambda: len(arrived) == self.size, lambda: {*self._ranks} - arrived.keys())
        return [arrived[rank] for rank in self._ranks]


class _ThreadWorld(World):
    def __init__(self, hub: _Hub, rank: int, size: int) -> None:
        super().__init__()
        self.rank, self.size, self.device = rank, size, torch.device("cpu")
        self._hub = hub
        self._groups: dict[tuple[int, ...], Group] = {}
        self.control = self._group(tuple(range(size)))

    def groups(self, mesh: Mesh) -> list[Group]:
        return [self._group(mesh.group(self.rank, axis)) for axis in range(mesh.ndim)]

    def free_bytes(self) -> None:
        return None

    def _group(self, ranks: tuple[int, ...]) -> Group:
        return self._groups.setdefault(ranks, _ThreadGroup(self._hub, ranks, self.rank))
