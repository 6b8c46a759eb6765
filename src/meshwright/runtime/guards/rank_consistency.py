"""Checks that the ranks are making the same call with the same inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from meshwright.backends.transfers import Transfers
from meshwright.capture.call import Arguments
from meshwright.distributed.world import World
from meshwright.errors import RankError
from meshwright.runtime.guards.inputs import InputDigest
from meshwright.torch_compat import is_observed

_THREADS = " Several threads make calls here, and each rank takes them in its own order: use one, or a queue."


class Changes(NamedTuple):
    """What holds on any rank, and so must be acted on by all."""

    has_changed: bool
    has_checked_kernels: bool
    has_touched_weights: bool
    has_switched: bool = False
    is_observed: bool = False
    has_threads: bool = False


class _Report(NamedTuple):
    mode: int
    needs_grad: int
    shapes: int
    places: int
    host_values: int


class ConsistencyCheck:
    def __init__(self, world: World, has_local_inputs: bool) -> None:
        self._world, self._has_local_inputs = world, has_local_inputs
        self._unchecked: InputDigest | None = None

    @property
    def is_open(self) -> bool:
        return self._unchecked is not None

    def start(self, title: str, call: Arguments, changes: Changes, transfers: Transfers) -> Changes:
        """Compares all that is on the host. `title` says which module is called."""
        world = self._world
        if world.size == 1:
            return changes
        self._unchecked, digest = None, InputDigest(call, transfers)
        own = _Report(call.mode, call.needs_grad, digest.of_shapes, digest.of_places, digest.of_host_values)
        changes = changes._replace(is_observed=is_observed(), has_threads=world.lock.has_threads)
        everyone = world.sync_call(title, *own, *changes)
        reports = [_Report(*each[: len(own)]) for each in everyone]
        changes = Changes(*map(any, zip(*(each[len(own) :] for each in everyone), strict=True)))
        world.lock.is_shared_somewhere = changes.has_threads
        for rank, report in enumerate(reports):
            if (report.mode, report.needs_grad) != (reports[0].mode, reports[0].needs_grad):
                raise RankError(
                    f"Rank {rank} differs from rank 0 in train() and eval(), in frozen parameters or in "
                    f"no_grad. Make the same calls on every rank.{_THREADS * changes.has_threads}"
                )
        if all(each.places == own.places for each in reports):
            self._require_same([(each.shapes, each.host_values) for each in reports])
            self._unchecked = None if digest.is_complete else digest
        else:
            self._require_same(world.numbers(own.shapes, digest.of_all_values()))
        return changes

    def finish(self) -> None:
        """Compares the inputs that were on the device, which has the call's work to do meanwhile."""
        digest, self._unchecked = self._unchecked, None
        if digest:
            self._require_same([each for (each,) in self._world.numbers(digest.of_all_values())])

    def _require_same(self, digests: Sequence[object]) -> None:
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise RankError(self._other_inputs(rank) + _THREADS * self._world.lock.is_shared_somewhere)

    def _other_inputs(self, rank: int) -> str:
        if self._world.lock.is_in_pieces:
            return differing_values(rank)
        if self._has_local_inputs:
            return (
                f"Rank {rank} passed other inputs than rank 0 where they must be equal: on ranks that have "
                "the same meshwright.data_shard(model), and in all that is not batched along its first dim."
            )
        return (
            f"Rank {rank} passed other inputs than rank 0. Every rank must pass the same whole inputs: seed "
            "them alike, or broadcast them. To pass each rank its own part, split the model with "
            "inputs='local'."
        )


def differing_values(rank: int) -> str:
    return (
        f"What runs as written in this model has computed other values on rank {rank} than on rank 0. "
        "It must do the same on every rank: give the model's own generators one seed, and pass in what it "
        "takes from the clock or from files."
    )
