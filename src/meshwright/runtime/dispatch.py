"""Sends the calls of a split model and of its parts to their programs, or runs them as written."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import IS_INTERNAL
from meshwright.capture.own_forward import OWN_FORWARD, own_forward
from meshwright.capture.recorder import current_recorder
from meshwright.distributed.collective_lock import is_in_backward
from meshwright.errors import ShardingError
from meshwright.planning.pieces import split_modules
from meshwright.runtime.backward_hooks import watch_backward
from meshwright.runtime.eager_fallback import run_as_written, with_wholes
from meshwright.runtime.engine import Engine
from meshwright.runtime.gathered_weights import GatheredWeights, current_gathered, using
from meshwright.runtime.guards.optimizers import end_failed_steps
from meshwright.runtime.local_inputs.batch import Call, shard_of
from meshwright.runtime.local_inputs.calls import LocalCalls
from meshwright.runtime.variant_cache import RunsAsWritten
from meshwright.weights.shard import shard_in


class Dispatcher:
    """What a split model and its parts share. A deep copy of it serves the copies of those."""

    def __init__(self, make_engine: Callable[[torch.nn.Module], Engine]) -> None:
        self._make_engine = make_engine
        self._engine: Engine | None = None
        self._has_pieces = False

    @property
    def engine(self) -> Engine:
        assert self._engine, "a call comes by way of `engine_of` or `path_of`"
        return self._engine

    def engine_of(self, root: torch.nn.Module) -> Engine:
        if self._engine is None:
            self._engine = self._make_engine(root)
            self._make_engine = self._engine.for_copies()  # the first one holds the example call
        if self._engine.planner.module is not root:
            raise ShardingError("A shallow copy of a split model cannot be used. Use copy.deepcopy.")
        return self._engine

    @functools.cached_property
    def local_calls(self) -> LocalCalls | None:
        engine, axes = self.engine, self.engine.searched.execution.data_axes or ()
        return LocalCalls(engine, axes) if shard_of(engine.mesh, axes, engine.world.rank)[1] > 1 else None

    def take_whole_inputs(self) -> None:
        """From now on, even if the model was split for local ones."""
        self.local_calls = None

    @functools.cached_property
    def _is_split(self) -> bool:
        return bool(split_modules(self.engine.searched))

    def path_of(self, part: torch.nn.Module, hint: str) -> str | None:
        """None if the model does not have this part, or there is only a copy of the part."""
        if self._engine is None:
            return None
        root = self._engine.planner.module
        with contextlib.suppress(AttributeError):
            if root.get_submodule(hint) is part:
                return hint
        return next((path for path, each in root.named_modules() if each is part), None)

    def around(self, part: torch.nn.Module, path: str) -> Dispatcher:
        """A home for a part alone, under the path that it had."""
        for name in reversed(path.split(".")):
            child, part = part, torch.nn.Module()
            torch_compat.child_table(part)[name] = child
        dispatcher = copy.deepcopy(self)
        dispatcher.engine_of(part)
        return dispatcher

    def call(self, given: Call, part: str = "") -> Any:
        engine, outer, turn = self.engine, current_gathered(), self.engine.world.lock
        # A checkpoint inside a module that ran as written calls the pieces again.
        is_repeat = bool(part and self._has_pieces and not outer and is_in_backward())
        with turn, turn.in_pieces() if is_repeat else contextlib.nullcontext():
            end_failed_steps()
            if outer:
                given = with_wholes(given, outer)
                outer.write_back()
                engine.weights.mark_replacements(is_whole=True)
            with using(None):
                result = self._call(given, part, outer)
            if outer and engine.latest:
                outer.refresh(engine.latest.graph.written)
            if turn.depth == 1 and engine.world.size > 1 and torch.is_grad_enabled() and not is_in_backward():
                watch_backward(engine, result, self._is_split and not self.local_calls)
        return result

    def run_as_written(self, given: Call, part: str = "", outer: GatheredWeights | None = None) -> Any:
        root = self.engine.planner.module
        self.engine.world.has_pieces = True
        if not self._has_pieces:
            self._has_pieces, split = True, split_modules(self.engine.searched)
            for path, each in root.named_modules():
                if (
                    path in split
                    and path
                    and OWN_FORWARD not in vars(each)
                    and any(True for _ in each.parameters())
                ):
                    route(each, path, self)
        is_mixed = self.engine.searched.execution.precision and not self.engine.world.lock.is_in_pieces
        device_type = self.engine.world.device.type
        with torch.autocast(device_type, torch.bfloat16) if is_mixed else contextlib.nullcontext():
            return run_as_written(self.engine, root.get_submodule(part), given, outer)

    def _call(self, given: Call, part: str, outer: GatheredWeights | None) -> Any:
        engine = self.engine
        if self.local_calls and not (engine.is_trusted or engine.world.lock.is_in_pieces):
            return self.local_calls.run(given, part, lambda whole: self.run_as_written(whole, part))
        with contextlib.suppress(RunsAsWritten):
            return engine(*given, part)
        return self.run_as_written(given, part, outer)

    def __deepcopy__(self, memo: dict[int, Any]) -> Dispatcher:
        return Dispatcher(self._engine.for_copies() if self._engine else self._make_engine)

    def __reduce__(self) -> NoReturn:
        raise unpicklable()


class DispatchedForward:
    """The `forward` of a part. It has programs of its own, for calls from outside a graph."""

    def __init__(self, module: torch.nn.Module, path: str, dispatcher: Dispatcher) -> None:
        self.__self__, self._path, self._dispatcher = module, path, dispatcher

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return own_forward(self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or current_recorder() is None:
            return self._call((args, kwargs))
        return self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _call(self, given: Call) -> Any:
        module = self.__self__
        if not (current_gathered() or is_in_backward() or holds_shards(module)):
            return self.__wrapped__(*given[0], **given[1])
        return self.dispatcher().call(given, self._path)

    def dispatcher(self) -> Dispatcher:
        """A part that was copied alone, or was taken out of its model, gets one of its own."""
        if (path := self._dispatcher.path_of(self.__self__, self._path)) is None:
            self._dispatcher = self._dispatcher.around(self.__self__, self._path)
            for path, each in self.__self__.named_modules(prefix=self._path):
                if isinstance(forward := vars(each).get("forward"), DispatchedForward):
                    forward._dispatcher, forward._path = self._dispatcher, path
        else:
            self._path = path
        return self._dispatcher

    def __deepcopy__(self, memo: dict[int, Any]) -> DispatchedForward:
        return DispatchedForward(
            copy.deepcopy(self.__self__, memo), self._path, copy.deepcopy(self._dispatcher, memo)
        )

    def __reduce__(self) -> Any:
        if holds_shards(self.__self__):
            raise unpicklable()
        return getattr, (self.__self__, "forward")


for _kind in (Dispatcher, DispatchedForward):
    setattr(_kind, IS_INTERNAL, True)


def route(part: torch.nn.Module, path: str, dispatcher: Dispatcher) -> None:
    vars(part).update(
        {OWN_FORWARD: vars(part).get("forward"), "forward": DispatchedForward(part, path, dispatcher)}
    )


def holds_shards(module: torch.nn.Module) -> bool:
    return any(map(shard_in, module.parameters())) or any(map(shard_in, module.buffers()))


def unpicklable() -> ShardingError:
    return ShardingError(
        "A split model cannot be pickled: it holds only this rank's shards. Save "
        "meshwright.full_state_dict(model), or use meshwright.save(folder, model) for a checkpoint."
    )
