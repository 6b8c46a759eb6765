"""Finds the calls of tools in what a model writes."""

from __future__ import annotations

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from meshwright.serving.protocol import Function
from meshwright.serving.stop_strings import unfinished_start

OPENING, CLOSING = "<tool_call>", "</tool_call>"
MARKERS = (OPENING, "[TOOL_CALLS]", "<|python_tag|>", "<|tool_call|>")
_FORCED = re.compile(r'\{"name": "([^"]+)", "arguments": ')
_XML_CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>", re.DOTALL)
_XML_ARGUMENT = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)

Delta = dict[str, Any]
Call = tuple[str, Any]
"""A function's name and its arguments."""


def call_opening(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


class PlainText:
    """Turns an answer's text into the deltas of a chat message."""

    calls = 0

    def feed(self, text: str) -> list[Delta]:
        return [{"content": text}] if text else []

    def finish(self) -> list[Delta]:
        return []

    def _new_call(self, name: str, arguments: str) -> Delta:
        self.calls += 1
        function = {"name": name, "arguments": arguments}
        identity = uuid.uuid4().hex[:9]  # Mistral's templates insist on this length
        return {
            "tool_calls": [
                {"index": self.calls - 1, "id": identity, "type": "function", "function": function}
            ]
        }


class ForcedCall(PlainText):
    """For an answer that a grammar keeps to `call_opening` and the arguments."""

    def __init__(self) -> None:
        self._opening = ""

    def feed(self, text: str) -> list[Delta]:
        if self.calls:
            return [{"tool_calls": [{"index": 0, "function": {"arguments": text}}]}] if text else []
        self._opening += text
        found = _FORCED.search(self._opening)
        return [self._new_call(found[1], self._opening[found.end() :])] if found else []


class MarkedCalls(PlainText):
    """Text passes until calls may begin. The rest is read at the end, and stays text unless it has calls."""

    def __init__(self, functions: Mapping[str, Function], most_calls: int | None) -> None:
        self._functions, self._most_calls = functions, most_calls
        self._held, self._is_first, self._is_holding = "", True, False

    def feed(self, text: str) -> list[Delta]:
        held = self._held = self._held + text
        if self._is_holding:
            return []
        starts = [held.find(each) for each in MARKERS if each in held]
        starts += [0] if self._is_first and held.lstrip().startswith("{") else []
        self._is_holding = bool(starts)
        passed = held[: min(starts) if starts else unfinished_start(held, MARKERS)].rstrip()
        self._held, self._is_first = held[len(passed) :], self._is_first and not passed
        return super().feed(passed)

    def finish(self) -> list[Delta]:
        calls = (
            [*_json_calls(self._held), *_xml_calls(self._held, self._functions)] if self._is_holding else []
        )
        return self._deltas(calls) or super().feed(self._held)

    def _deltas(self, calls: list[Call]) -> list[Delta]:
        known = [(name, each) for name, each in calls if name in self._functions and isinstance(each, dict)]
        return [
            self._new_call(name, json.dumps(each, ensure_ascii=False))
            for name, each in known[: self._most_calls]
        ]


class TemplatedCalls(MarkedCalls):
    """For a format that only the tokenizer's `response_template` can read, once the answer is complete."""

    def __init__(
        self, functions: Mapping[str, Function], most_calls: int | None, parse: Callable[[str], Any]
    ) -> None:
        super().__init__(functions, most_calls)
        self._parse, self._is_holding = parse, True

    def finish(self) -> list[Delta]:
        with contextlib.suppress(Exception):  # whatever it cannot read stays text
            message = self._parse(self._held)
            calls = [
                (each["function"]["name"], each["function"]["arguments"])
                for each in message.get("tool_calls", ())
            ]
            texts = {"reasoning_content": message.get("reasoning_content") or message.get("thinking")}
            texts["content"] = message.get("content")
            if deltas := [{name: str(text)} for name, text in texts.items() if text] + self._deltas(calls):
                return deltas
        return PlainText.feed(self, self._held)


def _json_calls(text: str) -> Iterator[Call]:
    decoder, at = json.JSONDecoder(parse_constant=_refuse), 0
    while (start := text.find("{", at)) >= 0:
        try:
            found, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            if (at := text.find(OPENING, start)) < 0:
                return
        else:
            if isinstance(found.get("name"), str):
                yield found["name"], found.get("arguments", found.get("parameters"))


def _xml_calls(text: str, functions: Mapping[str, Function]) -> Iterator[Call]:
    for name, body in _XML_CALL.findall(text):
        arguments = dict(_XML_ARGUMENT.findall(body))
        for key, value in arguments.items():
            with contextlib.suppress(LookupError, TypeError, AttributeError, ValueError, RecursionError):
                if (functions[name].parameters or {})["properties"][key].get("type") != "string":
                    arguments[key] = json.loads(value, parse_constant=_refuse)
        yield name, arguments


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")
