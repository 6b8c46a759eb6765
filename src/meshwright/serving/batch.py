"""`meshwright generate --input`: many prompts through the engine, with their results in the same order."""

from __future__ import annotations

import json
import threading
from collections import deque
from pathlib import Path
from typing import Any

from meshwright.errors import MeshwrightError
from meshwright.serving.batch_file import Line, lines_of
from meshwright.serving.errors import RequestError
from meshwright.serving.generation import Generation
from meshwright.serving.protocol import ChatBody
from meshwright.serving.service import Service
from meshwright.serving.settings import Batch
from meshwright.support.progress import Progress

_AHEAD = 2
"""Prompts in the engine, as a multiple of those that it runs at once."""


def run_batch(service: Service, batch: Batch, progress: Progress) -> None:
    """A prompt that the model cannot take gets a line with an error, and the others go on."""
    try:
        data = Path(batch.path).read_bytes()
    except OSError as error:
        raise MeshwrightError(
            f"Rank 0 cannot read {batch.name}: {error.strerror}. Put it on that rank's machine."
        ) from None
    if batch.system is not None and (batch.raw or not service.template.exists):
        raise MeshwrightError(
            "--system needs a chat template, and none is in use. Put the text in the prompts."
        )
    unsent = deque(lines_of(data, batch, service.template.exists))
    news, most_open = threading.Event(), _AHEAD * service.loaded.limits.running
    unprinted: deque[tuple[Line, Generation | RequestError]] = deque()
    running: list[Generation] = []
    failed: list[int] = []
    with progress.stage(f"Answering {len(unsent):,} prompts", total_items=len(unsent)) as advance:
        while unsent or unprinted:
            news.clear()
            if service.engine.failure:
                return
            still = [each for each in running if not each.is_done]
            advance(len(running) - len(still))
            running = still
            while unsent and len(running) < most_open and (started := _start(service, unsent[0], news)):
                unprinted.append((unsent.popleft(), started))
                running += [started] if isinstance(started, Generation) else []
                advance(isinstance(started, RequestError))
            while unprinted and getattr(unprinted[0][1], "is_done", True):
                line, outcome = unprinted.popleft()
                print(json.dumps(line.label | (result := _result(outcome))), flush=True)
                failed += [line.number] * ("error" in result)
            if running:
                news.wait()
    if failed:
        raise MeshwrightError(
            f"{len(failed)} of the prompts got no answer, the first on line {failed[0]} of {batch.name}. "
            'Their results have an "error" that says why.'
        )


def _start(service: Service, line: Line, news: threading.Event) -> Generation | RequestError | None:
    """None while the queue is full."""
    try:
        if isinstance(line.body, ChatBody):
            [generation] = service.chat(line.body, shortens=True).generations
        else:
            [generation] = service.complete(line.body, shortens=True)
        generation.notify = news.set
        service.engine.submit([generation])
    except RequestError as error:
        return None if error.status in (429, 503) else error
    return generation


def _result(outcome: Generation | RequestError) -> dict[str, Any]:
    if isinstance(outcome, RequestError) or outcome.error:
        return {"error": str(getattr(outcome, "error", outcome))}
    return {
        "text": "".join(each.text for each in outcome.outputs),
        "token_ids": [each.token for each in outcome.outputs],
        "finish_reason": outcome.outputs[-1].finish_reason,
        "prompt_tokens": outcome.prompt_length,
    }
