"""`meshwright chat`: a conversation on stdin and stdout."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable

from meshwright.errors import MeshwrightError
from meshwright.serving import protocol
from meshwright.serving.errors import RequestError
from meshwright.serving.generation import Generation
from meshwright.serving.keyboard import Keyboard, has_keyboard
from meshwright.serving.service import Service
from meshwright.serving.settings import Terminal

_HELP = "Type a message. Ctrl-C stops an answer, /clear starts again, and /exit or Ctrl-D ends."
_POLL_SECONDS = 0.1


def run_chat(service: Service, terminal: Terminal) -> None:
    if not service.template.exists:
        raise MeshwrightError("This model has no chat template. Use a chat model, or `meshwright generate`.")
    keyboard = Keyboard(terminal.is_shown) if has_keyboard() else None
    say = keyboard.say if keyboard else functools.partial(print, file=sys.stderr, flush=True)
    messages = start = [{"role": "system", "content": terminal.system}] * (terminal.system is not None)
    refused = 0
    if keyboard:
        say(_HELP)
    for line in iter(keyboard.line if keyboard else sys.stdin.buffer.readline, b""):
        try:
            text = line.decode("utf-8-sig").strip()
            if text in ("/exit", "/quit"):
                break
            if text == "/clear":
                messages = start
            elif text == "/help":
                say(_HELP)
            elif text:
                asked = [*messages, {"role": "user", "content": text}]
                body = protocol.parse(
                    terminal.defaults | {"messages": asked, "stream": True}, protocol.ChatBody
                )
                messages = [*asked, {"role": "assistant", "content": _answer(service, body, keyboard, say)}]
        except (UnicodeError, RequestError) as error:
            refused += 1
            is_full = getattr(error, "code", None) == "context_length_exceeded"
            reason = "That line is not UTF-8 text." if isinstance(error, UnicodeError) else str(error)
            say(reason + " /clear starts again." * is_full)
    if refused and not keyboard:
        raise MeshwrightError(f"{refused} of the messages got no answer, for the reasons above.")


def _answer(
    service: Service, body: protocol.ChatBody, keyboard: Keyboard | None, say: Callable[[str], None]
) -> str:
    [generation] = service.chat(body, shortens=True).generations
    with keyboard.watched() if keyboard else contextlib.nullcontext():
        shown = _show(service, generation, keyboard.is_interrupted if keyboard else bool)
    print(flush=True)
    if generation.error:
        raise generation.error
    if shown and generation.outputs[shown - 1].finish_reason == "length":
        say(f"(The answer was cut off after {shown} tokens.)")
    return "".join(each.text for each in generation.outputs[:shown])


def _show(service: Service, generation: Generation, is_interrupted: Callable[[], bool]) -> int:
    """Gives the number of tokens that it has printed."""
    news, shown, is_done = threading.Event(), 0, False
    generation.notify = news.set
    service.engine.submit([generation])
    while not (is_done or generation.error or is_interrupted()):
        news.wait(_POLL_SECONDS)
        news.clear()
        is_done, new = generation.is_done, generation.outputs[shown:]
        print("".join(each.text for each in new), end="", flush=True)
        shown += len(new)
    service.engine.cancel([generation])
    return shown
