"""`save_pretrained`, for a model whose class has one: that method writes the whole weights."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from typing import Any

import torch

from meshwright import torch_compat
from meshwright.capture.object_kinds import IS_INTERNAL
from meshwright.capture.patching import replaced
from meshwright.distributed.world import WAIT_SECONDS
from meshwright.runtime.dispatch import DispatchedForward
from meshwright.runtime.engine import Engine
from meshwright.runtime.module import SplitModule, engine_of, gives_shards, giving_shards
from meshwright.runtime.state_dict import on_host
from meshwright.weights.export import write_folder
from meshwright.weights.names import named_weights
from meshwright.weights.spill import spilling_to


class SavesPretrained(SplitModule):
    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        timeout: float = WAIT_SECONDS,
        **options: Any,
    ) -> None:
        """Every rank calls this. Rank 0 gathers the weights in its host's memory, and writes them."""
        write = super().save_pretrained  # type: ignore[misc]
        if gives_shards() or (self._meshwright_gathers_state and options.get("state_dict") is not None):
            if engine_of(self).world.rank == 0:  # the caller has gathered the weights
                write(save_directory, *args, **options)
            return
        _export_whole(
            engine_of(self), self, save_directory, timeout, lambda folder: write(folder, *args, **options)
        )


class SavesPart:
    """The `save_pretrained` of a part that has one, such as the language model inside a wrapper."""

    def __init__(self, part: torch.nn.Module) -> None:
        self._part = part

    def write(self, *args: Any, **options: Any) -> None:
        kind: Any = type(self._part)
        kind.save_pretrained(self._part, *args, **options)

    def __call__(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        timeout: float = WAIT_SECONDS,
        **options: Any,
    ) -> None:
        part: Any = self._part
        write = self.write
        if not isinstance(forward := vars(part).get("forward"), DispatchedForward):
            return write(save_directory, *args, **options)
        return _export_whole(
            forward.dispatcher().engine, part, save_directory, timeout, lambda f: write(f, *args, **options)
        )


setattr(SavesPart, IS_INTERNAL, True)


def _export_whole(
    engine: Engine,
    module: torch.nn.Module,
    target: str | os.PathLike[str],
    timeout: float,
    write: Callable[[str], object],
) -> None:
    """Rank 0's module holds the whole weights while it writes, so it does not matter how it gets at them."""
    world = engine.world
    with world.lock, spilling_to(target), contextlib.ExitStack() as stack:
        world.require_all_ranks("save_pretrained", timeout)
        engine.follow_changes()
        wholes = {id(each): on_host(each, world.rank == 0) for each in named_weights(module).values()}
        if world.rank == 0:
            wholes |= {id(e): torch.nn.Parameter(wholes[id(e)], e.requires_grad) for e in module.parameters()}
            tables: list[Any] = [
                table for part in module.modules() for table in torch_compat.weight_tables(part)
            ]
            for table in tables:
                stack.callback(table.update, shards := dict(table.items()))
                table.update({name: wholes[id(each)] for name, each in shards.items() if each is not None})
            for part in module.modules():
                if isinstance(
                    own := vars(part).get("save_pretrained"), SavesPart
                ):  # no other rank would come
                    stack.enter_context(replaced(part, "save_pretrained", own.write))
        with giving_shards():
            write_folder(world, target, write)
