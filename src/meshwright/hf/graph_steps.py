"""The decoding steps of one `generate`, each a single launch of a graph over a paged cache."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from meshwright.backends.device_graphs import Replay
from meshwright.backends.paged_checks import try_on_device
from meshwright.backends.ranking import likeliest
from meshwright.capture.autocast import autocast_dtype
from meshwright.capture.branches import takes_same_branches
from meshwright.errors import CaptureError, ShardingError
from meshwright.hf import paging
from meshwright.hf.paged_cache import attending_to_pages
from meshwright.runtime.graph_replay import GraphReplays, NotReplayable, obstacle_in
from meshwright.runtime.module import engine_of

STEP_TENSORS = ("input_ids", "position_ids")


class GraphSteps:
    """A step reads `tokens`, leaves its scores in `logits`, and puts the likeliest tokens in `tokens`.

    A method that raises `NotReplayable` has not taken its step.
    """

    def __init__(
        self,
        model: Any,
        replays: GraphReplays,
        inputs: Mapping[str, Any],
        like_logits: Tensor,
        most_steps: int,
    ) -> None:
        """`inputs` are those of the first step, as transformers would pass them."""
        self._model, self._engine, self._replays = model, engine_of(model), replays
        name = next(name for name, each in inputs.items() if isinstance(each, Cache))
        source = inputs[name]
        device, self.length = self._engine.world.device, int(source.get_seq_length())
        self._dtype, self._end = _attention_dtype(source.layers[0].keys), self.length + most_steps
        self._graph = Replay()
        self._starts = _padding(inputs.get("attention_mask"), len(like_logits), self.length + 1)
        if self._starts.any() and inputs.get("position_ids") is None:
            raise NotReplayable("the prompts are padded, and the model takes no position_ids")
        paging.keep_split_by_heads_only(source, self._engine)
        with replays.attempting("preparing its cache"):
            self._graphs = replays.graphs
            try_on_device(self._dtype, device)
            starts = self._starts.to(device)
            self._pages = paging.Pages(
                source, starts, self.length, self._capacity(), self._dtype, replays.page_size
            )
        self._kwargs: dict[str, Any] = {
            **inputs,
            name: self._pages.cache,
            "attention_mask": None,
            "return_dict": True,
        }
        self._kwargs |= {
            name: inputs[name].to(device, copy=True, memory_format=torch.contiguous_format)
            for name in STEP_TENSORS
            if inputs.get(name) is not None
        }
        self.position_ids: Tensor | None = self._kwargs.get("position_ids")
        self._counters = [
            each for each in (self._pages.cache.positions, self.position_ids) if each is not None
        ]
        self._offsets = {id(each): each.cpu() - self.length for each in self._counters}
        self.tokens: Tensor = self._kwargs["input_ids"].view(-1)
        self.logits = like_logits.new_empty(like_logits.shape, dtype=torch.float32)

    @property
    def has_side_effects(self) -> bool:
        return self._variant.graph.has_side_effects

    def forget_positions(self) -> None:
        """For a caller that sets `position_ids` itself, so that the host cannot count along."""
        self._offsets.pop(id(self.position_ids), None)

    def start(self, plain_step: Callable[[], Tensor]) -> None:
        """Takes the first step. On first use, `plain_step` takes it too, with the cache that was copied."""
        replays = self._replays
        self._prepare()
        checked = replays.checked_batches(self._variant)
        if len(self.tokens) in checked:
            self._capture()
            self._move_on()
        else:
            replays.require_close(self.logits, plain_step(), self._dtype, "its paged attention")
            replays.require_no_waits(self._forward)
            self._capture()
            expected = self.logits.clone()
            self.logits.fill_(torch.nan)
            self._graph()
            replays.require_close(self.logits, expected, self._dtype, "the graph")
            checked.add(len(self.tokens))
        self.length += 1
        self._pages.empty_source()
        self._engine.latest = self._variant

    def advance(self) -> None:
        is_full = self.length == self._pages.capacity
        if is_full or not self._takes_same_branches():
            self.release()
            if is_full:
                self._pages.grow(self.length, self._capacity())
            self._prepare()
            self._capture()
            self._move_on()
        else:
            self._graph()
        self.length += 1

    def hand_back(self, length: int) -> None:
        """Gives the cache that was copied its first `length` tokens. No step can follow."""
        self._pages.refill_source(length)

    def release(self) -> None:
        """A process group cannot be destroyed while a graph holds its collectives."""
        self._graph.release()

    def _capacity(self) -> int:
        return min(self._end, self.length + max(self.length, self._replays.least_room))

    def _prepare(self) -> None:
        """Finds the program for this step, and runs it once."""
        self._call = call = self._engine.arguments((), self._kwargs)
        try:
            with attending_to_pages(self._model):
                self._variant, self._sizes = self._engine.variant_for(call)
        except (CaptureError, ShardingError) as error:
            raise NotReplayable(as_reason(error)) from None
        graph, known = self._variant.graph, {id(self._pages.cache.starts), *self._offsets}
        names = {
            value.name
            for value, tensor in zip(graph.inputs, call.tensors, strict=True)
            if id(tensor) in known
        }
        if obstacle := obstacle_in(graph, names):
            raise NotReplayable(obstacle)
        self._graphs.warm_up(self._first_forward)

    def _takes_same_branches(self) -> bool:
        """The host counts along with the device, so it need not ask."""
        if not self._variant.graph.branches:
            return True
        known = {key: offset + self.length for key, offset in self._offsets.items()}
        known[id(self._pages.cache.starts)] = self._starts
        tensors = [known.get(id(each), each) for each in self._call.tensors]
        return takes_same_branches(self._variant.graph, tensors, self._sizes)

    def _capture(self) -> None:
        with self._replays.attempting("capturing the graph"):
            self._graph = self._graphs.capture(self._step)

    def _first_forward(self) -> None:
        logits, self._run = self._variant.repeatable(self._call, self._sizes, lambda result: result.logits)
        self.logits.copy_(logits[:, -1])

    def _forward(self) -> None:
        """Doing this twice does no harm."""
        self.logits.copy_(self._run()[:, -1])

    def _move_on(self) -> None:
        self.tokens.copy_(likeliest(self.logits))
        for each in self._counters:
            each.add_(1)

    def _step(self) -> None:
        self._forward()
        self._move_on()


def _attention_dtype(keys: Tensor) -> torch.dtype:
    """Autocast would round the keys and values in each step, so the pages hold them rounded."""
    return keys.dtype if keys.dtype == torch.float64 else autocast_dtype(keys.device.type) or keys.dtype


def _padding(mask: Any, rows: int, length: int) -> Tensor:
    """On the host: the number of masked places at the start of each row."""
    if mask is None:
        return torch.zeros(rows, dtype=torch.int32, device="cpu")
    if isinstance(mask, Tensor) and mask.shape == (rows, length):
        seen = mask.cpu().bool()
        starts = (~seen).sum(1, dtype=torch.int32)
        if torch.equal(seen, torch.arange(length, device="cpu") >= starts[:, None]):
            return starts
    raise NotReplayable("the attention mask hides more than padding on the left")


def as_reason(error: Exception) -> str:
    text = str(error).partition("\n")[0].rstrip(".")
    if text.startswith("its "):
        return text
    place = re.match(r".*?([\w.]+\.py:\d+)", text)
    return (
        f"its code at {place[1]} cannot use a paged cache"
        if place
        else f"it cannot use a paged cache ({text})"
    )
