"""Runs the steps of a model that generates, on one rank."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from meshwright.backends.cpu.topk_head import MOST_WANTED, TopKPruning
from meshwright.distributed.world import World
from meshwright.errors import MeshwrightError, RankError
from meshwright.hf.single_sequence import SingleSequence
from meshwright.runtime.module import engine_of
from meshwright.serving.paged_runner import PagedRunner
from meshwright.serving.step import Chunk, Step


class Result(NamedTuple):
    rows: Tensor | None
    """For the paged chunks and then for the others, without those that have failed."""
    failures: dict[int, str]
    """By sequence."""


class Runner(Protocol):
    def run(self, step: Step, chosen: Tensor | None) -> Result:
        """Every rank must call this. Only rank 0 has the tokens that it has `chosen` in the previous step."""

    def close(self) -> None: ...


def attempt(world: World, work: Callable[..., Tensor]) -> Tensor | str:
    """Its result, or the text of an error that it raises on every rank, as it does for a bad input.

    Any other error leaves the ranks at different collectives, and so has to end the job.
    """
    try:
        result = work()
    except Exception as error:
        is_own = isinstance(error, RankError | MemoryError | torch.OutOfMemoryError) and world.size > 1
        kind = "" if isinstance(error, MeshwrightError) else f"{type(error).__name__}: "
        text = f"{kind}{' '.join(str(error).split())}"[:500] or type(error).__name__
        with contextlib.suppress(RankError):
            if not is_own and all(texts := world.exchange(text.encode(errors="replace"))):
                return texts[0].decode()
        raise
    if any(texts := world.exchange(b"")):
        raise RankError(f"Rank {texts.index(max(texts))} ended its step with an error.")
    return result


class GenerationRunner:
    def __init__(self, model: Any, paged: PagedRunner | None) -> None:
        self._model, self._engine, self.paged = model, engine_of(model), paged
        self._sequences: dict[int, SingleSequence] = {}
        # Its copy of the head is in no estimate of memory.
        self._pruning = None if self._engine.planner.options.memory else TopKPruning(1)

    def run(self, step: Step, chosen: Tensor | None) -> Result:
        for number in step.ended:
            self._end(number)
        failures: dict[int, str] = {}
        with self._pruned(step.deciding):
            parts = (
                self._run_paged(step.paged, self._shared(chosen, step.chosen), failures) if step.paged else []
            )
        for chunk in step.unpaged:
            logits = attempt(self._engine.world, functools.partial(self._run_unpaged, chunk))
            if isinstance(logits, str):
                failures[chunk.sequence] = logits
            else:
                parts.append(logits)
        return Result(torch.cat(parts) if len(parts) > 1 else next(iter(parts), None), failures)

    def close(self) -> None:
        for number in list(self._sequences):
            self._end(number)
        if self.paged:
            self.paged.release()

    def _end(self, number: int) -> None:
        if sequence := self._sequences.pop(number, None):
            sequence.close()

    def _run_paged(
        self, chunks: list[Chunk], chosen: Tensor | None, failures: dict[int, str]
    ) -> list[Tensor]:
        """If the step fails, each chunk runs alone, so that only those at fault are lost."""
        assert self.paged
        world, run, size = self._engine.world, self.paged.run, self.paged.page_size
        if not isinstance(logits := attempt(world, functools.partial(run, chunks, chosen)), str):
            return [logits]
        parts: list[Tensor] = []
        unwritten: dict[int, str] = {}
        for chunk in chunks:
            inherited = next((unwritten[page] for page in chunk.pages if page in unwritten), None)
            if isinstance(
                logits := inherited or attempt(world, functools.partial(run, [chunk], chosen)), str
            ):
                failures[chunk.sequence] = logits
                unwritten |= dict.fromkeys(chunk.pages[chunk.start // size :], logits)
            else:
                parts.append(logits.clone())
        return parts

    def _run_unpaged(self, chunk: Chunk) -> Tensor:
        if chunk.start:
            return self._sequences[chunk.sequence].advance(chunk.tokens[0])
        media = safetensors.torch.load(chunk.media.tensors) | chunk.media.others if chunk.media else {}
        sequence = SingleSequence(self._model, chunk.tokens, media, chunk.most_tokens)
        self._sequences[chunk.sequence] = sequence
        return sequence.prefill(chunk.logits)

    def _pruned(self, deciding: int) -> contextlib.AbstractContextManager[None]:
        if not (self._pruning and 0 < deciding <= MOST_WANTED):
            return contextlib.nullcontext()
        self._pruning.wanted = deciding
        return self._pruning.applied()

    def _shared(self, chosen: Tensor | None, count: int) -> Tensor | None:
        """From device to device, so that no host waits for them."""
        if not count:
            return None
        engine = self._engine
        tokens = (
            torch.zeros(count, dtype=torch.long, device=engine.world.device) if chosen is None else chosen
        )
        for group, owner in zip(engine.groups, engine.mesh.coordinates(0), strict=True):
            if group.size > 1:
                tokens = group.broadcast(tokens if group.index == owner else tokens[:0], owner, (count,))
        return tokens


def follow(world: World, runner: Runner, wants_to_stop: Callable[[], bool] = lambda: False) -> None:
    """What every rank but the first does, until that one sends its last step."""
    decoder = msgspec.msgpack.Decoder(Step)
    with torch.no_grad():
        while not (step := decoder.decode(world.exchange(b"stop" if wants_to_stop() else b"")[0])).is_last:
            runner.run(step, None)
    runner.close()
