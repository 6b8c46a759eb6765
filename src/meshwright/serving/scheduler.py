"""Decides which tokens each step computes. It knows no tensor, no text and no client.

Sequences are served in the order of their arrival. Each running one gets at least a token in every step, and
prompts take what is left of the step. When pages run out, the latest arrival gives its own up and waits.
"""

from __future__ import annotations

import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from meshwright.serving.pages import PagePool, page_key


@dataclass(eq=False, kw_only=True)
class Sequence:
    tokens: list[int]
    """The prompt, and then what is generated."""
    max_length: int
    first_logit: int
    """The first position whose logits are still wanted. Only the positions before it can be reused."""
    is_paged: bool = True
    """If not, it keeps a state of its own, and its prompt is computed in one step."""
    runs_alone: bool = False
    """No other sequence without pages may run beside it."""
    salt: bytes = b""
    """Only sequences with the same one share pages."""

    number: int = field(init=False, default=-1)
    computed: int = field(init=False, default=0)
    pending: int = field(init=False, default=0)
    """Tokens that a step is choosing, or has chosen on the device."""
    reused: int | None = field(init=False, default=None)
    """The tokens that it found in the cache at its first start."""
    pages: list[int] = field(init=False, default_factory=list)
    keys: list[bytes] = field(init=False, default_factory=list)
    published: int = field(init=False, default=0)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.pending -= 1


S = TypeVar("S", bound=Sequence)


class Work(NamedTuple, Generic[S]):
    sequence: S
    start: int
    end: int
    logits: int
    """Of so many of the last positions."""
    samples: bool
    """Whether the last of those gives a new token."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    pages: int
    page_size: int
    tokens: int
    """In a step."""
    logits: int
    """Rows in a step."""
    running: int
    unpaged: int
    """Running sequences without pages."""


class Scheduler(Generic[S]):
    def __init__(self, limits: Limits) -> None:
        assert limits.running <= min(limits.tokens, limits.logits)
        self.limits, self.pool = limits, PagePool(limits.pages)
        self.running: list[S] = []
        self.preemptions = 0
        self._waiting: dict[bool, deque[S]] = {True: deque(), False: deque()}
        """By `is_paged`: neither kind waits for what only the other lacks."""
        self._numbers = itertools.count()
        self._tokens_left = self._logits_left = 0

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    def add(self, sequence: S) -> None:
        needed = self._pages_for(sequence.max_length - 1) if sequence.is_paged else 0
        assert needed <= self.pool.count, "the oldest sequence must be able to finish"
        sequence.number = next(self._numbers)
        self._waiting[sequence.is_paged].append(sequence)

    def remove(self, sequence: S, is_spoilt: bool = False) -> None:
        """Whether it has finished or not. If it `is_spoilt`, its pages are not used again."""
        if sequence in self.running:
            self._stop(sequence, is_spoilt)
        else:
            self._waiting[sequence.is_paged].remove(sequence)

    def schedule(self) -> list[Work[S]]:
        """The caller must run the step, and `append` its tokens before it asks for the next but one."""
        # One token and one row are set aside for each running sequence.
        self._tokens_left = self.limits.tokens - len(self.running)
        self._logits_left = self.limits.logits - len(self.running)
        step, preemptions = [], self.preemptions
        for sequence in list(self.running):
            is_preempted = not sequence.computed
            if not is_preempted and sequence.length < sequence.max_length and self._make_room(sequence):
                self._tokens_left += 1
                self._logits_left += 1
                step.append(self._work(sequence))
        queues = list(self._waiting.values()) if preemptions == self.preemptions else []
        while (queues := list(filter(None, queues))) and self._has_room():
            queue = min(queues, key=lambda each: each[0].number)
            if self._admit(queue[0]):
                self.running.append(queue.popleft())
                step.append(self._work(self.running[-1]))
            else:
                queues.remove(queue)
        return step

    def _has_room(self) -> bool:
        return min(self._tokens_left, self._logits_left, self.limits.running - len(self.running)) > 0

    def _work(self, sequence: S) -> Work[S]:
        start, end = sequence.computed, sequence.length
        first_logit = max(start, sequence.first_logit)
        if sequence.is_paged:
            end = min(end, start + self._tokens_left, first_logit + self._logits_left)
        work = Work(sequence, start, end, max(0, end - first_logit), end == sequence.length)
        self._tokens_left -= end - start
        self._logits_left -= work.logits
        # A kernel for single tokens writes as it attends, so others may read that token only a step later.
        self._publish(sequence, end if end - start > 1 else start)
        sequence.computed, sequence.first_logit = end, max(end, first_logit)
        sequence.pending += work.samples
        return work

    def _make_room(self, sequence: S) -> bool:
        """False if that has cost the sequence its own place."""
        missing = self._pages_for(sequence.length) - len(sequence.pages) if sequence.is_paged else 0
        while missing and (pages := self.pool.take(missing)) is None:
            latest = next(each for each in reversed(self.running) if each.is_paged)
            self._stop(latest)
            self._waiting[True].appendleft(latest)
            self.preemptions += 1
            if latest is sequence:
                return False
        sequence.pages += pages if missing and pages else ()
        return True

    def _admit(self, sequence: S) -> bool:
        if not sequence.is_paged:
            others = [each for each in self.running if not each.is_paged]
            is_excluded = others and (sequence.runs_alone or others[0].runs_alone)
            return len(others) < self.limits.unpaged and not is_excluded
        shared: list[int] = []
        for index in range(sequence.first_logit // self.limits.page_size):
            if (page := self.pool.find(self._key(sequence, index))) is None:
                break
            shared.append(page)
        if (pages := self.pool.take(self._pages_for(sequence.length) - len(shared), shared)) is None:
            return False
        sequence.pages, sequence.published = pages, len(shared)
        sequence.computed = len(shared) * self.limits.page_size
        sequence.reused = sequence.computed if sequence.reused is None else sequence.reused
        return True

    def _stop(self, sequence: S, is_spoilt: bool = False) -> None:
        self._publish(sequence, sequence.computed)
        self.pool.forget(sequence.pages if is_spoilt else ())
        self.pool.release(sequence.pages)
        self.running.remove(sequence)
        sequence.pages, sequence.computed = [], 0

    def _publish(self, sequence: S, written: int) -> None:
        full = min(written, len(sequence.tokens)) // self.limits.page_size if sequence.is_paged else 0
        for index in range(sequence.published, full):
            self.pool.publish(sequence.pages[index], self._key(sequence, index))
            sequence.published += 1

    def _key(self, sequence: S, index: int) -> bytes:
        keys, size = sequence.keys, self.limits.page_size
        while len(keys) <= index:
            start = len(keys) * size
            keys.append(page_key(keys[-1] if keys else sequence.salt, sequence.tokens[start : start + size]))
        return keys[index]

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.page_size)
