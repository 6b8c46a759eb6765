"""Serves the calls of one split model on one rank."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from meshwright.backends.base import Backend
from meshwright.backends.checks import KernelChecks
from meshwright.backends.graphs import BetweenGraphs
from meshwright.backends.observers import is_observed
from meshwright.backends.registry import backend_for
from meshwright.capture.call import Arguments, State
from meshwright.distributed.world import World
from meshwright.errors import RankError, ShardingError
from meshwright.planning.placed import Placed, with_whole_draws
from meshwright.planning.planner import Planner
from meshwright.runtime.input_checks import InputDigest
from meshwright.runtime.programs import ProgramBuilder
from meshwright.runtime.replay import Replays
from meshwright.runtime.variant import Variant
from meshwright.runtime.watch import Watch, named_weights
from meshwright.sharding.layout import Layout, is_absent, is_whole, local_shape
from meshwright.sharding.sizes import evaluate

_MOST_VARIANTS_OF_A_KIND = 32


class _Report(NamedTuple):
    """What the ranks tell each other before a call, on the host."""

    mode: int
    learns: int
    shapes: int
    places: int
    host_values: int
    has_changed: int
    is_observed: int
    has_news: int


class Engine:
    def __init__(
        self, planner: Planner, searched: Placed, world: World, state: State, example: Arguments | None
    ) -> None:
        """`example` is the call that `searched` was captured from, if that was from this very module."""
        self.planner, self.searched, self.world, self.trains = planner, searched, world, planner.options.train
        self.mesh = searched.on(planner.mesh)._renumbered()
        self.groups = world.groups(self.mesh)
        self.seeds, self.compiles = self.trains and world.size > 1, False
        self.watch = Watch(planner.module, state.unread)
        self.kernel_checks = KernelChecks()
        self.latest: Variant | None = None
        self.is_trusted = self._is_observed_somewhere = False
        self._state = state
        self._unchecked: InputDigest | None = None
        self._variants: dict[Hashable, list[Variant]] = defaultdict(list)
        self._searched_kind = example and self._with_mode(example).kind()
        first = [value.shape[0] for value in searched.graph.inputs[:1] if value.shape]
        self.planned_batch: int | None = evaluate(first[0], searched.graph.sizes) if first else None

    @property
    def backend(self) -> Backend:
        return backend_for(self.world.device, self.compiles)

    @functools.cached_property
    def replays(self) -> Replays | None:
        """None where the device has no graphs."""
        return Replays(self.world, name) if (name := self.backend.graph_class) else None

    @property
    def is_observed(self) -> bool:
        """Whether something has to see every operator, on this rank or as of the last check on any."""
        return self._is_observed_somewhere or is_observed()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], part: str = "") -> Any:
        """Calls the model, or the submodule at the path `part`, with whole inputs."""
        call = self.arguments(args, kwargs)
        variant, sizes = self.variant_for(call, part)
        result = variant.run(call, sizes)
        self.finish_check()
        return result

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        learns = self.trains and torch.is_grad_enabled()
        return Arguments(args, kwargs, self._state, self.world.device.type, learns)

    def variant_for(self, call: Arguments, part: str = "") -> tuple[Variant, dict[int, int]]:
        """Also the value of each of its symbols. `finish_check` must follow the variant's run."""
        if not self.is_trusted:
            self._start_check(call)
        variants = self._variants[part, self._with_mode(call).kind()]
        # Where values decide what the ranks do, ranks with other values would not meet again.
        if self._unchecked and any(each.reads_device(call) for each in variants):
            self.finish_check()
        for variant in variants:
            if (sizes := call.sizes_for(variant.graph)) is not None:
                break
        else:
            self.finish_check()
            variant = self._new_variant(call, part)
            variants[:] = [variant, *variants[: _MOST_VARIANTS_OF_A_KIND - 1]]
            sizes = call.sizes_for(variant.graph)
            assert sizes is not None, "a graph must serve the call that it was captured from"
        if self.is_observed:
            variant = variant.transparent
        self.latest = variant
        return variant, sizes

    def check(self, call: Arguments) -> None:
        """Refuses inputs that differ between the ranks, and drops the programs if the module has changed."""
        self._start_check(call)
        self.finish_check()

    def finish_check(self) -> None:
        """Compares the inputs that were on the device, which has the call's work to do meanwhile."""
        digest, self._unchecked = self._unchecked, None
        if digest:
            self._require_same_inputs([each for (each,) in self.world.numbers(digest.of_all_values())])

    def _start_check(self, call: Arguments) -> None:
        changed, has_news = self.watch.is_changed(), self.kernel_checks.has_news
        if self.world.size > 1:
            reports = self._compare_calls(call, changed, has_news)
            changed, has_news = any(r.has_changed for r in reports), any(r.has_news for r in reports)
            self._is_observed_somewhere = any(each.is_observed for each in reports)
        if has_news:
            self.kernel_checks.agree(self.world)
        self._warn_of_larger_batch(call)
        if changed:
            self.world.together(self._check_changes)
            self._variants.clear()
            self.planner.key = self._searched_kind = None
            self.watch.renew()
            vars(self).pop("replays", None)

    def _compare_calls(self, call: Arguments, changed: bool, has_news: bool) -> list[_Report]:
        self._unchecked, digest = None, InputDigest(call, self.backend.transfers)
        own = _Report(
            mode=self.watch.mode,
            learns=call.learns,
            shapes=digest.of_shapes,
            places=digest.of_places,
            host_values=digest.of_host_values,
            has_changed=changed,
            is_observed=is_observed(),
            has_news=has_news,
        )
        reports = [_Report(*each) for each in self.world.numbers(*own)]
        for rank, report in enumerate(reports):
            if (report.mode, report.learns) != (reports[0].mode, reports[0].learns):
                raise RankError(
                    f"Rank {rank} differs from rank 0 in train() and eval(), in frozen parameters or in "
                    "no_grad. Make the same calls on every rank."
                )
        if all(each.places == own.places for each in reports):
            self._require_same_inputs([(each.shapes, each.host_values) for each in reports])
            self._unchecked = None if digest.is_complete else digest
        else:
            self._require_same_inputs(self.world.numbers(own.shapes, digest.of_all_values()))
        return reports

    def _require_same_inputs(self, digests: Sequence[object]) -> None:
        for rank, digest in enumerate(digests):
            if digest != digests[0]:
                raise RankError(self._other_inputs(rank))

    @contextlib.contextmanager
    def trusting(self) -> Iterator[None]:
        """Leaves out `check`, for a loop that makes sure of the same things more cheaply."""
        before, self.is_trusted = self.is_trusted, True
        try:
            yield
        finally:
            self.is_trusted = before

    def layout_of(self, name: str) -> Layout:
        """Of a parameter or a buffer. Empty for one that was added later, which is whole."""
        return self.searched.sources.get(name, ())

    def _with_mode(self, call: Arguments) -> Arguments:
        call.mode = self.watch.mode
        return call

    def _other_inputs(self, rank: int) -> str:
        if self.searched.execution.data_axes is not None:
            return (
                f"Rank {rank} passed other inputs than rank 0 where they must be equal: on ranks that have "
                "the same meshwright.data_shard(model), and in all that is not batched along its first dim."
            )
        return (
            f"Rank {rank} passed other inputs than rank 0. Every rank must pass the same whole inputs: seed "
            "them alike, or broadcast them. To pass each rank its own part, split the model with "
            "inputs='local'."
        )

    def _warn_of_larger_batch(self, call: Arguments) -> None:
        batch = max((each.shape[0] for each in call.tensors[:1] if each.ndim), default=0)
        if self.planned_batch and batch > self.planned_batch:
            sizes = f"A batch of {batch} is larger than the {self.planned_batch} that was planned for"
            warnings.warn(f"{sizes}, and may not fit in memory.", stacklevel=1)
            self.planned_batch = None

    def _new_variant(self, call: Arguments, part: str) -> Variant:
        placed = self.searched
        if part or call.kind() != self._searched_kind or call.sizes_for(placed.graph) is None:
            placed = Placed.decode(
                self.world.share(lambda: self.planner.follow(self.searched, call, part).encode())
            )
        world, weights = self.world, functools.partial(named_weights, self.planner.module)
        backend = self.backend.suited_to(placed.graph, world)
        groups = self.groups
        if self.replays and not placed.graph.train:
            groups = [each if each.is_capturable else BetweenGraphs(each) for each in groups]
        builder = ProgramBuilder(
            self.mesh, world.rank, world.device, groups, weights, backend, self.seeds, self.kernel_checks
        )
        return Variant(placed if self.seeds else with_whole_draws(placed), world, builder)

    def _check_changes(self) -> None:
        self.watch.check_original()
        weights, at = named_weights(self.planner.module), self.mesh.coordinates(self.world.rank)
        for value in self.searched.graph.weights:
            layout = self.searched.sources[value.name]
            shape = local_shape(value.shape, layout, self.mesh, at)
            shape = (0, *value.shape[1:]) if is_absent(layout, at) else shape
            if not is_whole(layout) and (
                value.name not in weights or tuple(weights[value.name].shape) != shape
            ):
                raise ShardingError(
                    f"{value.name} was moved, removed or replaced after it was split: this rank's part has "
                    f"shape {list(shape)}. Change the model first, then split it."
                )
