"""The loop on rank 0: takes requests from other threads, schedules steps, and hands out what they give.

On an accelerator the next step is launched first, with its tokens still on the device. The host then reads
the previous step's tokens, and only after that prepares the sampling, which may depend on them.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from meshwright.backends.serving_defaults import serving_defaults
from meshwright.runtime.module import engine_of
from meshwright.serving.errors import RequestError, for_client
from meshwright.serving.generation import Generation, Outcome, Task
from meshwright.serving.loading import Loaded
from meshwright.serving.sampler import Readout, Sampler, read_vectors
from meshwright.serving.scheduler import Scheduler, Work
from meshwright.serving.step import Chunk, Step

_HEARTBEAT_SECONDS = 0.5
"""An idle rank 0 still sends steps, or the others' wait would time out, and a dead one go unnoticed."""
MOST_QUEUED_BYTES = 1 << 31
_BYTES_PER_TOKEN = 40


@dataclass
class Counts:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    ended: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys(("stop", "length", "cancelled", "error"), 0)
    )


class Engine:
    """`run` has a thread of its own. Any thread may call the other methods."""

    def __init__(self, loaded: Loaded, max_queue: int) -> None:
        split = engine_of(loaded.model)
        self._world, self._runner, transfers = split.world, loaded.runner, split.backend.transfers
        self._read = (
            functools.partial(read_vectors, transfers)
            if loaded.served.pooling
            else Sampler(transfers, split.world.device)
        )
        self.runs_ahead = serving_defaults(split.world.device).runs_ahead
        self.scheduler, self.counts = Scheduler[Task](loaded.limits), Counts()
        self.capacity = loaded.limits.running + max_queue
        self.failure: RequestError | None = None
        self.on_stop_wanted: Callable[[], None] = lambda: None
        """Another rank has been asked to stop."""
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self._mail: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._open: dict[Task, float] = {}
        """With the time of their arrival."""
        self._open_bytes = 0
        self._ended: list[int] = []
        self._in_flight: tuple[list[Work[Task]], Readout] | None = None
        self._is_closed = False

    def require_room(self, count: int = 1, size: int = 0) -> None:
        if self.failure:
            raise RequestError(str(self.failure), code=self.failure.code, status=self.failure.status)
        if count > self.capacity or size > MOST_QUEUED_BYTES:
            raise RequestError(
                f"The request is larger than the whole queue, of {self.capacity} sequences. Split it."
            )
        if len(self._open) + count > self.capacity or self._open_bytes + size > MOST_QUEUED_BYTES:
            raise RequestError("The queue is full. Try again later.", code="queue_full", status=429)

    def submit(self, tasks: Sequence[Task]) -> None:
        """All of them, or none."""
        with self._lock:
            self.require_room(len(tasks), size := sum(map(_bytes_of, tasks)))
            self._open_bytes += size
            self._open.update(dict.fromkeys(tasks, time.monotonic()))
        self._mail.put(functools.partial(self._add, tasks))

    def cancel(self, tasks: Sequence[Task]) -> None:
        if unfinished := [each for each in tasks if not each.is_done]:
            self._mail.put(functools.partial(self._cancel, unfinished))

    def close(self) -> None:
        """`run` returns after the present step."""
        self._is_closed = True
        self._mail.put(lambda: None)

    def fail(self) -> None:
        """Ends every open request with an error, even while `run` is stuck."""
        message = "A rank of the model has failed, and the server is stopping. Its log names the cause."
        with self._lock:
            self.failure = self.failure or RequestError(message, code="engine_failed", status=503)
            tasks = list(self._open)
        for task in tasks:
            task.error = self.failure
            task.notify()

    def run(self) -> None:
        try:
            while not self._is_closed:
                self.step()
            self._world.exchange(msgspec.msgpack.encode(Step(is_last=True)))
        except BaseException:
            self.fail()
            raise
        self._runner.close()

    @torch.no_grad()
    def step(self) -> None:
        self._read_mail()
        work = sorted(self.scheduler.schedule(), key=lambda each: not each.sequence.is_paged)
        step, chosen = self._describe(work), self._in_flight and self._in_flight[1].chosen
        if any(self._world.exchange(msgspec.msgpack.encode(step))[1:]):
            self.on_stop_wanted()
        rows, failures = self._runner.run(step, chosen)
        self._collect()
        for each in work:
            if reason := failures.get(each.sequence.number):
                error = RequestError(f"The model cannot take this input: {reason}", code="model_error")
                self._receive(each.sequence, Outcome(error=error))
                each.sequence.notify()
        if rows is not None:
            work = [each for each in work if each.sequence.number not in failures]
            self._in_flight = work, self._read(work, rows)
        if step.unpaged or not self.runs_ahead:
            self._collect()

    def _read_mail(self) -> None:
        is_idle = not (self.scheduler.running or self.scheduler.waiting or self._in_flight or self._ended)
        with contextlib.suppress(queue.Empty):
            self._mail.get(is_idle, _HEARTBEAT_SECONDS)()
            for _ in range(self._mail.qsize()):
                self._mail.get_nowait()()

    def _describe(self, work: Sequence[Work[Task]]) -> Step:
        sampled = [each.sequence for each in (self._in_flight or [()])[0] if each.samples]
        places = {task: place for place, task in enumerate(sampled)}
        paged, unpaged, chosen = [], [], 0
        for task, start, end, logits, _ in work:
            tokens = task.tokens[start:end]
            if end > len(task.tokens):
                tokens.append(-1 - places[task])
                chosen = len(places)
            if task.is_paged:
                paged.append(Chunk(task.number, start, tokens, logits, task.pages))
            else:
                most_tokens, media = task.max_length - task.prompt_length, None if start else task.media
                unpaged.append(Chunk(task.number, start, tokens, logits, [], most_tokens, media))
        deciding = [each.sequence.deciding if isinstance(each.sequence, Generation) else 0 for each in work]
        ended, self._ended = self._ended, []
        return Step(paged, unpaged, ended, chosen, max(deciding, default=0) if all(deciding) else 0)

    def _collect(self) -> None:
        if self._in_flight:
            (work, readout), self._in_flight = self._in_flight, None
            notices = [
                self._receive(each.sequence, outcome)
                for each, outcome in zip(work, readout.outcomes(), strict=True)
            ]
            for notify in dict.fromkeys(filter(None, notices)):
                notify()

    def _receive(self, task: Task, outcome: Outcome) -> Callable[[], None] | None:
        """Gives the function that tells the client, if there is news."""
        if task.is_done or self.failure:
            return None
        had = len(task.outputs)
        try:
            if outcome.error:
                raise outcome.error
            task.receive(outcome)
        except Exception as error:
            task.error = for_client(error)
        if has_news := len(task.outputs) > had:
            self._count(task, is_first=not had)
        if task.error or task.is_done:
            self._end(
                task, "error" if task.error else str(task.outputs[-1].finish_reason), bool(outcome.error)
            )
        return task.notify if task.is_done or (task.streams and has_news) else None

    def _count(self, task: Task, is_first: bool) -> None:
        self.counts.generated_tokens += task.outputs[-1].token is not None
        if is_first:
            self.counts.prompt_tokens += task.prompt_length
            self.counts.cached_tokens += task.reused or 0
            self.on_first_token(time.monotonic() - self._open[task])

    def _add(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self.scheduler.add(task)

    def _cancel(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            if not task.is_done:
                self._end(task, "cancelled")

    def _end(self, task: Task, how: str, is_spoilt: bool = False) -> None:
        task.is_done = True
        self.scheduler.remove(task, is_spoilt)
        self.counts.ended[how] += 1
        self._ended += [] if task.is_paged else [task.number]
        with self._lock:
            del self._open[task]
            self._open_bytes -= _bytes_of(task)


def _bytes_of(task: Task) -> int:
    return _BYTES_PER_TOKEN * task.prompt_length + (len(task.media.tensors) if task.media else 0)
