"""Runs the paged chunks of a step on one rank: single tokens as a graph, and others packed in a row."""

from __future__ import annotations

import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.backends.device_graphs import Replay
from meshwright.backends.paged_attention import knowing_counts
from meshwright.capture.call import Arguments
from meshwright.hf.packed_cache import PackedModel
from meshwright.runtime.engine import Engine
from meshwright.runtime.graph_replay import NotReplayable, obstacle_in
from meshwright.runtime.variant import Variant
from meshwright.serving.pages import PADDING_PAGE
from meshwright.serving.step import Chunk

_log = logging.getLogger(__name__)

_FEWEST = 2
"""A size of 1 would need a capture of its own."""
_ALIGNMENT = 16
_NARROWEST_TABLE = 512
"""In tokens."""
_MOST_GRAPHS = 128


@dataclass(frozen=True)
class _Arrays:
    """A step's numbers, in as few copies to the device as their types allow. Rows may have room to spare."""

    longs: Tensor
    """The tokens, their positions, and those whose logits are wanted."""
    ints: Tensor
    """The slots, starts, positions and requests of `paged_attention`."""
    table: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> _Arrays:
        return _Arrays(function(self.longs), function(self.ints), function(self.table))


@dataclass(frozen=True)
class _Graph:
    arrays: _Arrays
    replay: Replay
    logits: Callable[[], Tensor]


class PagedRunner:
    def __init__(self, model: PackedModel, engine: Engine, page_size: int, most_rows: int) -> None:
        self.model, self.page_size, self._most_rows = model, page_size, most_rows
        self._engine, self._replays = engine, engine.replays
        self._to_device = functools.partial(engine.backend.transfers.to_device, device=engine.world.device)
        self._graphs: OrderedDict[tuple[int, int], _Graph] = OrderedDict()
        self._logits: Tensor | None = None
        self._may_capture = self._replays is not None

    def allocate(self, pages: int) -> None:
        self.release()
        self.model.allocate(max(_FEWEST, pages + 1), self.page_size)

    def release(self) -> None:
        """A process group cannot be destroyed while a graph holds its collectives."""
        while self._graphs:
            self._graphs.popitem()[1].replay.release()

    def run(self, chunks: Sequence[Chunk], chosen: Tensor | None = None) -> Tensor:
        """The logits that the chunks ask for, which the next step may overwrite."""
        if any(len(each.tokens) > 1 for each in chunks):
            return self._run_packed(chunks, chosen)
        logits = self._run_single_tokens(chunks, chosen)[: len(chunks)]
        if all(each.logits for each in chunks):
            return logits
        return logits[self._to_device(torch.tensor(np.flatnonzero([each.logits for each in chunks])))]

    def prepare(self, tokens: int) -> None:
        """Finds the program for a packed step of this size, which a model may treat otherwise or refuse."""
        self._packed_call([Chunk(0, 0, [0], 0, [PADDING_PAGE])] * tokens, None)

    def _run_packed(self, chunks: Sequence[Chunk], chosen: Tensor | None) -> Tensor:
        (variant, call, sizes), requests, kept = self._packed_call(chunks, chosen)
        with knowing_counts(requests, [len(each.tokens) for each in chunks]):
            logits: Tensor = variant.run(call, sizes).logits[0]
        return logits[: len(kept)] if self.model.picks_logits else logits[kept]

    def _packed_call(self, chunks: Sequence[Chunk], chosen: Tensor | None) -> tuple[Any, Tensor, Tensor]:
        """Also each token's request, and the tokens whose logits are wanted."""
        counts, wanted = [len(each.tokens) for each in chunks], sum(each.logits for each in chunks)
        columns = max(_FEWEST, *(len(each.pages) for each in chunks))
        arrays = self._arrays(chunks, sum(counts), max(_FEWEST, len(chunks)), columns).map(self._to_device)
        fill_in(arrays.longs[0], chosen)
        (ids, position_ids, _), places = arrays.longs[:, : sum(counts)], _places(arrays, sum(counts))
        kept = arrays.longs[2, : max(_FEWEST, wanted)]
        program = self.model.program_for(ids[None], position_ids[None], kept, **places)
        return program, places["requests"], kept[:wanted]

    def _run_single_tokens(self, chunks: Sequence[Chunk], chosen: Tensor | None) -> Tensor:
        columns = max(_NARROWEST_TABLE // self.page_size, *(len(each.pages) for each in chunks))
        shape = self._rows_for(len(chunks)), 1 << (columns - 1).bit_length()
        arrays = self._arrays(chunks, shape[0], *shape).map(self._to_device)
        fill_in(arrays.longs[0], chosen)
        if graph := self._graphs.get(shape):
            self._graphs.move_to_end(shape)
            for name, own in vars(graph.arrays).items():
                own.copy_(getattr(arrays, name))
            graph.replay()
            return graph.logits()
        ids, position_ids, _ = arrays.longs[:, : shape[0], None]
        places = _places(arrays, shape[0]) | {"requests": None}
        variant, call, sizes = self.model.program_for(ids, position_ids, None, **places)
        if self._may_capture:
            try:
                self._graphs[shape] = graph = self._capture(arrays, variant, call, sizes)
            except NotReplayable as obstacle:
                self._may_capture = False
                if self._replays and not self._replays.is_on_host:
                    _log.warning(
                        "Decoding is not captured as a graph, which is slower, because %s.", obstacle
                    )
            else:
                if len(self._graphs) > _MOST_GRAPHS:
                    self._graphs.popitem(last=False)[1].replay.release()
                return graph.logits()
        logits: Tensor = variant.run(call, sizes).logits[:, -1]
        return logits

    def _rows_for(self, count: int) -> int:
        """On a device, a few graphs serve all sizes."""
        if not self._replays or self._replays.is_on_host:
            return count
        step = max(8, 1 << count.bit_length() >> 3)
        return min(self._most_rows, 1 << (count - 1).bit_length() if count < 8 else -(-count // step) * step)

    def _capture(self, arrays: _Arrays, variant: Variant, call: Arguments, sizes: dict[int, int]) -> _Graph:
        """Also takes the step. Doing that more than once does no harm."""
        replays: Any = self._replays
        if obstacle := obstacle_in(variant.graph, set()):
            raise NotReplayable(obstacle)
        with replays.attempting("preparing a graph"):
            graphs = replays.graphs
        first: list[Any] = []
        graphs.warm_up(lambda: first.extend(variant.repeatable(call, sizes, lambda result: result.logits)))
        expected, again = first.pop(0)[:, -1], first.pop()
        if replays.is_on_host:
            return self._on_host(arrays, expected, again)
        if self._logits is None:  # the graphs share the memory of their temporaries
            self._logits = expected.new_empty(self._most_rows, expected.shape[1])
        logits = self._logits[: len(expected)]

        def forward() -> None:
            logits.copy_(again()[:, -1])

        replays.require_no_waits(forward)
        replay = Replay()
        try:
            with replays.attempting("capturing the graph"):
                replay = graphs.capture(forward)
            logits.fill_(torch.nan)
            replay()
            replays.require_close(logits, expected, expected.dtype, "the graph")
        except NotReplayable:
            replay.release()
            raise
        return _Graph(arrays, replay, lambda: logits)

    def _on_host(self, arrays: _Arrays, first: Tensor, again: Callable[[], Tensor]) -> _Graph:
        """Here a result needs no place of its own, and is let go once it is taken."""
        replays: Any = self._replays
        results = [first]
        return _Graph(arrays, replays.graphs.capture(lambda: results.append(again()[:, -1])), results.pop)

    def _arrays(self, chunks: Sequence[Chunk], tokens: int, rows: int, columns: int) -> _Arrays:
        """On the host. What is left over is token 0, at the start of the page for padding."""
        room, size = -(-tokens // _ALIGNMENT) * _ALIGNMENT, self.page_size
        longs, ints = np.zeros((3, room), np.int64), np.zeros((4, room), np.int32)
        table = np.full((rows, columns), PADDING_PAGE, np.int32)
        ids: list[int] = []
        positions: list[int] = []
        kept: list[int] = []
        for row, chunk in enumerate(chunks):
            table[row, : len(chunk.pages)] = chunk.pages
            ids += chunk.tokens
            positions += range(chunk.start, chunk.start + len(chunk.tokens))
            kept += range(len(ids) - chunk.logits, len(ids))
        longs[:2, : len(ids)], longs[2, : len(kept)] = (ids, positions), kept
        own = longs[1, : len(ids)]
        requests = np.repeat(np.arange(len(chunks)), [len(each.tokens) for each in chunks])
        ints[[0, 2, 3], : len(ids)] = table[requests, own // size] * size + own % size, own, requests
        return _Arrays(*map(torch.from_numpy, (longs, ints, table)))


def _places(arrays: _Arrays, tokens: int) -> dict[str, Any]:
    names = ("slots", "starts", "positions", "requests")
    return dict(zip(names, arrays.ints[:, :tokens], strict=True)) | {"table": arrays.table}


def fill_in(ids: Tensor, chosen: Tensor | None) -> None:
    """Replaces `-1 - i` with token `i` of those `chosen`, on the device."""
    if chosen is not None:
        ids.copy_(torch.where(ids < 0, chosen[(-1 - ids).clamp(min=0)], ids))
