"""Finds or builds the programs for the calls of one split model on one rank."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from meshwright.backends.base import Backend
from meshwright.backends.device_graphs import BetweenGraphs
from meshwright.backends.kernel_checks import KernelChecks
from meshwright.backends.registry import backend_for
from meshwright.capture.call import Arguments, State
from meshwright.capture.graph_breaks import ModelFailure
from meshwright.capture.read_tracer import Reads
from meshwright.distributed.world import World
from meshwright.errors import CaptureError
from meshwright.planning.placed_graph import PlacedGraph, with_whole_draws
from meshwright.planning.planner import Planner
from meshwright.runtime.graph_replay import GraphReplays, HostReplays
from meshwright.runtime.guards.inputs import refuse_transforms
from meshwright.runtime.guards.module_state import ModuleGuard
from meshwright.runtime.guards.original_model import OriginalModelGuard
from meshwright.runtime.guards.rank_consistency import Changes, ConsistencyCheck
from meshwright.runtime.guards.weight_sync import WeightSync, rebased
from meshwright.runtime.program_builder import ProgramBuilder
from meshwright.runtime.variant import Variant
from meshwright.runtime.variant_cache import RunsAsWritten, VariantCache
from meshwright.sharding.layout import Layout
from meshwright.sharding.sizes import evaluate
from meshwright.torch_compat import is_observed
from meshwright.weights.names import named_weights

_PLAN, _REFUSAL, _FAILURE = b"p", b"r", b"f"
_ON_FIRST_USE = "on first use."


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    state: State = field(default_factory=State)
    """Which objects among a call's arguments hold state, such as a KV cache."""
    compile: bool = False
    warns_of_larger_batch: bool = True
    splits_dropout: bool = True
    """In training each shard draws its own mask. Without this, all ranks draw what one device would."""


class _Switches(NamedTuple):
    own: int = 0
    agreed: int = 0
    """Rank 0's, since that rank captures."""


class Engine:
    def __init__(
        self,
        planner: Planner,
        searched: PlacedGraph,
        world: World,
        config: EngineConfig,
        *,
        title: str,
        example: Arguments | None = None,
        original: OriginalModelGuard | None = None,
    ) -> None:
        """`title` names the model alike on all ranks.

        `example` is the call that `searched` was captured from, if that was from this very module.
        """
        self.planner, self.searched, self.world, self.config = planner, searched, world, config
        self.title, self.trains = title, planner.options.train
        self.mesh = searched.on(planner.mesh)._renumbered()
        self.groups = world.groups(self.mesh)
        self.kernel_checks = KernelChecks()
        self.weights = WeightSync(planner.module, world)
        self.latest: Variant | None = None
        self.is_trusted = self.ran_as_written = self._is_observed_somewhere = False
        self.as_written: dict[str, str] = {}
        """The modules that calls have run as written, each with the first reason."""
        self._original = original
        self._seeds = config.splits_dropout and self.trains and world.size > 1
        self._consistency = ConsistencyCheck(world, searched.execution.data_axes is not None)
        self._caches: dict[str, VariantCache] = {}
        self._switches: dict[str, _Switches] = defaultdict(_Switches)
        self._said: set[str] = set()
        self._searched_kind = None
        if example and not (searched.graph.as_written or searched.graph.sets_up):
            example.autocast = torch.bfloat16 if searched.execution.precision else example.autocast
            self._searched_kind = self._with_mode(example).kind()
        first = [value.shape[0] for value in searched.graph.inputs[:1] if value.shape]
        self._planned_batch: int | None = None
        if first and config.warns_of_larger_batch:
            self._planned_batch = evaluate(first[0], searched.graph.sizes)

    @property
    def backend(self) -> Backend:
        return backend_for(self.world.device, self.config.compile)

    @property
    def guard(self) -> ModuleGuard:
        return self._cache_of("").guard

    @functools.cached_property
    def replays(self) -> GraphReplays | None:
        """None where steps cannot be replayed."""
        if name := self.backend.graph_class:
            return GraphReplays(self.world, name)
        return HostReplays(self.world, pays) if (pays := self.backend.decodes_on_pages) else None

    @property
    def is_observed(self) -> bool:
        """Whether something has to see every operator, on this rank or as of the last check on any."""
        return self._is_observed_somewhere or is_observed()

    def for_copies(self) -> Callable[[torch.nn.Module], Engine]:
        """What makes the engine of a copy of the module. It does not keep this module alive."""
        planner = replace(self.planner, module=torch.nn.Module(), key=None, originals={}, reads={})
        config = replace(self.config, warns_of_larger_batch=self._planned_batch is not None)
        searched, world, mesh, title = self.searched, self.world, self.mesh, f"a copy of {self.title}"

        def make(module: torch.nn.Module) -> Engine:
            own = replace(planner, module=module, reads=defaultdict(Reads))
            return Engine(own, rebased(searched, module, mesh), world, config, title=title)

        return make

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any], part: str = "") -> Any:
        """Runs the program of the model, or of the submodule at the path `part`, on whole inputs."""
        call = self.arguments(args, kwargs)
        variant, sizes = self.variant_for(call, part)
        result = variant.run(call, sizes)
        self.finish_check()
        return result

    def arguments(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Between pieces state is whole, since the Python around them may compute with it."""
        state = replace(self.config.state, classes=()) if self.world.lock.is_in_pieces else self.config.state
        call = Arguments(args, kwargs, state, self.world.device.type)
        if self.searched.execution.precision and not self.world.lock.is_in_pieces:
            call.autocast = torch.bfloat16
        call.needs_grad = call.is_grad_enabled and (
            self.trains or any(each.requires_grad for each in call.tensors)
        )
        return call

    def variant_for(self, call: Arguments, part: str = "") -> tuple[Variant, dict[int, int]]:
        """Also the value of each of its symbols. `finish_check` must follow the variant's run.

        Raises `RunsAsWritten`, on every rank, for a call that has none.
        """
        if part or not self.is_trusted:
            self._start_check(call, part)
        try:
            variant, sizes = self._find(call, part)
            if reason := variant.fault_in_inputs(call):
                raise RunsAsWritten(reason)
        except RunsAsWritten as refusal:
            self.finish_check()
            self.as_written.setdefault(part, str(refusal))
            self.ran_as_written = True
            raise
        if self.is_observed:
            variant = variant.transparent
        if self.as_written.get(part, "").endswith(_ON_FIRST_USE):
            del self.as_written[part]
        self.latest, self.ran_as_written = variant, self.world.lock.is_in_pieces
        return variant, sizes

    def check(self, call: Arguments) -> None:
        """Refuses inputs that differ between the ranks, and drops the programs if the module has changed."""
        self._start_check(call, "")
        self.finish_check()

    def finish_check(self) -> None:
        self._consistency.finish()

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

    def follow_changes(self) -> None:
        """For the model's weights as they are now. Every rank must call this."""
        self.world.sync_call(f"a look at the weights of {self.title}")
        self.world.run_on_all(self.weights.check)
        self.weights.agree()
        if (searched := rebased(self.searched, self.planner.module, self.mesh)) is not self.searched:
            self.searched = searched
            self._forget_searched_call()

    def _forget_searched_call(self) -> None:
        """The module has changed, so neither the searched graph nor the cached ones serve its calls."""
        self.planner, self._searched_kind = self.planner.without_key(), None

    def _cache_of(self, part: str) -> VariantCache:
        if part not in self._caches:
            reads = self.planner.reads[part]
            guard = ModuleGuard(self.planner.module, part, reads, self.config.state.unread)
            self._caches[part] = VariantCache(guard, reads, part or "the model", self._said)
        return self._caches[part]

    def _with_mode(self, call: Arguments, part: str = "") -> Arguments:
        call.mode = self._cache_of(part).guard.mode ^ self._switches[part].agreed
        return call

    def _start_check(self, call: Arguments, part: str) -> None:
        refuse_transforms(call, self.world.size)
        if part in self._caches and not self._caches[part].guard.is_of(
            self.planner.module.get_submodule(part)
        ):
            del self._caches[part]
        is_new, is_outermost = part not in self._caches, not self.world.lock.is_in_pieces
        cache = self._cache_of(part)
        is_touched = is_outermost and (self.weights.is_touched() or self._is_original_changed())
        changes = Changes(
            has_changed=cache.guard.is_changed(),
            has_checked_kernels=self.kernel_checks.has_unreported,
            has_touched_weights=is_touched or (is_new and is_outermost),
            has_switched=(switches := cache.guard.switches) != self._switches[part].own,
        )
        title = f"{part} of {self.title}" if part else self.title
        changes = self._consistency.start(title, self._with_mode(call, part), changes, self.backend.transfers)
        self._is_observed_somewhere = changes.is_observed
        if changes.has_switched:
            self._switches[part] = _Switches(switches, self.world.numbers(switches)[0][0])
        if changes.has_checked_kernels:
            self.kernel_checks.agree(self.world)
        if is_outermost:
            self._warn_of_larger_batch(call)
        if changes.has_touched_weights:
            self.world.run_on_all(self._check_original)
        if changes.has_changed or changes.has_touched_weights:
            self.follow_changes()
        if changes.has_changed:
            self._forget_searched_call()
        if changes.has_changed or changes.has_switched:
            vars(self).pop("replays", None)
        cache.note_call(changes.has_changed)

    def _find(self, call: Arguments, part: str) -> tuple[Variant, dict[int, int]]:
        cache = self._cache_of(part)
        variants = cache.variants(self._with_mode(call, part).kind())
        # Where values decide what the ranks do, ranks with other values would not meet again.
        if self._consistency.is_open and any(each.reads_device(call) for each in variants):
            self.finish_check()
        for variant in variants:
            if (sizes := call.sizes_for(variant.graph)) is not None:
                return variant, sizes
        self.finish_check()
        cache.require_capture(call.kind(), self.world.lock.is_in_pieces)
        variant = self._new_variant(self._with_mode(call, part), part)
        cache.add(call.kind(), variant)
        sizes = call.sizes_for(variant.graph)
        assert sizes is not None, "a graph must serve the call that it was captured from"
        return variant, sizes

    def _new_variant(self, call: Arguments, part: str) -> Variant:
        placed = self.searched
        if part or call.kind() != self._searched_kind or call.sizes_for(placed.graph) is None:
            data = self.world.run_on_rank_zero(lambda: self._follow(call, part))
            if data[:1] != _PLAN:
                if data[:1] == _REFUSAL:
                    self._cache_of(part).refuse(call.kind(), data[1:].decode())
                raise RunsAsWritten(data[1:].decode())
            placed = PlacedGraph.decode(data[1:])
            if placed.graph.sets_up:
                reason = f"it sets up `{placed.graph.sets_up}` {_ON_FIRST_USE}"
                self._cache_of(part).refuse(call.kind(), reason, is_passing=True)
                raise RunsAsWritten(reason)
        world, weights = self.world, functools.partial(named_weights, self.planner.module)
        backend = self.backend.suited_to(placed.graph, world)
        groups = self.groups
        if self.backend.graph_class and not placed.graph.train:
            groups = [each if each.is_capturable else BetweenGraphs(each) for each in groups]
        builder = ProgramBuilder(
            mesh=self.mesh,
            rank=world.rank,
            device=world.device,
            groups=groups,
            weights=weights,
            backend=backend,
            seeds=self._seeds,
            checks=self.kernel_checks,
        )
        return Variant(placed if self._seeds else with_whole_draws(placed), world, builder)

    def _follow(self, call: Arguments, part: str) -> bytes:
        """A piece that fails is run as written too, since the Python around it may expect the real error."""
        try:
            outcome = _PLAN + self.planner.follow(self.searched, call, part).encode()
        except ModelFailure as error:
            if not self.world.lock.is_in_pieces:
                raise CaptureError(str(error)) from error.__cause__
            outcome = _FAILURE + str(error).encode()
        except CaptureError as error:
            outcome = _REFUSAL + str(error).encode()
        self._cache_of(part).guard.add_reads()
        self._check_original()
        return outcome

    def _is_original_changed(self) -> bool:
        return self._original is not None and self._original.is_changed(
            self.planner.reads, bool(self.as_written)
        )

    def _check_original(self) -> None:
        if self._original is not None:
            self._original.check(self.planner.reads, bool(self.as_written))

    def _warn_of_larger_batch(self, call: Arguments) -> None:
        batch = max((each.shape[0] for each in call.tensors[:1] if each.ndim), default=0)
        if self._planned_batch and batch > self._planned_batch:
            sizes = f"A batch of {batch} is larger than the {self._planned_batch} that was planned for"
            warnings.warn(f"{sizes}, and may not fit in memory.", stacklevel=1)
            self._planned_batch = None
