"""One answer that is being generated: its settings, and the tokens and text that it has so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from meshwright.hf.detokenizer import Detokenizer
from meshwright.serving.errors import RequestError
from meshwright.serving.scheduler import Sequence
from meshwright.serving.step import Media
from meshwright.serving.stop_strings import StopStrings


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 0
    """0 is greedy."""
    top_k: int = 0
    """0 keeps all."""
    top_p: float = 1
    min_p: float = 0
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float = 1
    penalizes_prompt: bool = True
    """For repetition. An encoder's input does not count."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    end_tokens: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    keeps_stop: bool = False
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each chosen one."""
    scores_prompt: bool = False


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any penalty or temperature."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


class Outcome(NamedTuple):
    """What a step has given one sequence."""

    token: int | None = None
    logprobs: Logprobs | None = None
    prompt_logprobs: tuple[Logprobs, ...] = ()
    vector: Any = None
    error: RequestError | None = None


class Output(NamedTuple):
    text: str = ""
    token: int | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    vector: Any = None


class Constraint(Protocol):
    def allowed(self) -> Any:
        """A NumPy array with a truth for each token."""

    def consume(self, token: int) -> bool:
        """Whether the text is complete. Raises `RequestError` if it cannot be completed."""


@dataclass(eq=False, kw_only=True)
class Task(Sequence):
    """The engine's thread writes to this. Others read `outputs`, which only grows, and `error`."""

    media: Media | None = None
    streams: bool = False
    notify: Callable[[], None] = lambda: None
    """Called at the end, and for each output if it `streams`."""
    outputs: list[Output] = field(default_factory=list)
    error: RequestError | None = None
    is_done: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    def receive(self, outcome: Outcome) -> None:
        self.outputs.append(Output(vector=outcome.vector, finish_reason="stop"))
        self.is_done = True


class Generation(Task):
    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        detokenizer: Detokenizer,
        choice: int = 0,
        constraint: Constraint | None = None,
        **options: Any,
    ) -> None:
        """`choice` counts the answers to one prompt. `options` are those of `Task`."""
        super().__init__(
            tokens=list(prompt),
            max_length=len(prompt) + max(1, params.max_tokens),
            first_logit=0 if params.scores_prompt else len(prompt) - 1,
            **options,
        )
        self.params, self.constraint = params, constraint
        seed = None if params.seed is None else [params.seed % 2**64, choice]
        self.random = np.random.default_rng(seed)
        self.counts = Counter[int]()
        """Of the generated tokens."""
        self.seen = set(prompt if params.repetition_penalty != 1 and params.penalizes_prompt else ())
        """The tokens to which the penalty for repetition applies."""
        self.prompt_logprobs: list[Logprobs] = []
        """From the second token on."""
        self._detokenizer, self._stops = detokenizer, StopStrings(params.stop, params.keeps_stop)

    @property
    def banned(self) -> frozenset[int]:
        is_short = len(self.tokens) - self.prompt_length < self.params.min_tokens
        return self.params.end_tokens if is_short and not self.constraint else frozenset()

    @property
    def deciding(self) -> int:
        """How many of the largest logits decide its next token. 0 if any may."""
        params = self.params
        is_changed = params.logit_bias or params.presence_penalty or params.frequency_penalty
        if is_changed or params.repetition_penalty != 1 or self.constraint or params.logprobs is not None:
            return 0
        wanted = params.top_k if params.temperature else 1
        return wanted and wanted + len(self.banned)

    def receive(self, outcome: Outcome) -> None:
        self.prompt_logprobs += outcome.prompt_logprobs
        if (token := outcome.token) is None:
            return
        self.append(token)
        self.counts[token] += 1
        if self.params.repetition_penalty != 1:
            self.seen.add(token)
        output = (
            self._output(token, outcome.logprobs)
            if self.params.max_tokens
            else Output(finish_reason="length")
        )
        self.outputs.append(output)
        self.is_done = output.finish_reason is not None

    def _output(self, token: int, logprobs: Logprobs | None) -> Output:
        text, reason = "", None
        is_complete = self.constraint and self.constraint.consume(token)  # one that has failed forces the end
        if token in self.params.end_tokens:
            reason = "stop"
        else:
            text = self._detokenizer.step(token)
            if is_complete:
                reason = "stop"
            elif len(self.tokens) == self.max_length:
                reason = "length"
        text += self._detokenizer.finish() if reason else ""
        if len(self.tokens) - self.prompt_length >= self.params.min_tokens:
            text = self._stops.passed(text) + (self._stops.held if reason else "")
        return Output(text, token, logprobs, "stop" if self._stops.is_met else reason)
