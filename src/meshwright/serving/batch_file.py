"""Reads the prompts of `generate --input`. Importing this does not import torch."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshwright.errors import MeshwrightError
from meshwright.serving import protocol
from meshwright.serving.errors import RequestError
from meshwright.serving.settings import Batch, greedy_unless_asked

_SETTINGS = frozenset(protocol.Generating.__struct_fields__) - {"model", "n", "stream", "stream_options"}
_SYNONYMS = dict.fromkeys(("max_new_tokens", "max_completion_tokens"), "max_tokens")


class Line(NamedTuple):
    number: int
    body: protocol.ChatBody | protocol.CompletionBody
    """A chat, unless the prompt is to be continued as it is."""
    label: dict[str, Any]
    """What the result repeats."""
    unused: set[str]


def lines_of(data: bytes, batch: Batch, has_template: bool = True) -> Iterator[Line]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        number = data[: getattr(error, "start", 0)].count(b"\n") + 1
        raise MeshwrightError(
            f"{batch.name}, line {number}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if line := line.removeprefix("\ufeff").strip():  # files that were joined have a mark each
            try:
                yield _parsed(number, _decoded(line), batch, has_template)
            except RequestError as error:
                raise MeshwrightError(
                    f"{batch.name}, line {number}: {error} Each line is one object, such as "
                    '{"prompt": "Hello"}.'
                ) from None


def _decoded(line: str) -> Any:
    """Python and pandas write NaN for a missing value, which counts as null."""
    if line.startswith("[") or line == "{":
        raise RequestError("This looks like one JSON document. Convert a list of objects with `jq -c '.[]'`.")
    try:
        return protocol.decode(json.dumps(json.loads(line, parse_constant=_constant)))
    except (ValueError, RecursionError) as error:
        raise RequestError(f"This is not JSON: {getattr(error, 'msg', 'it is too large')}.") from None


def _constant(name: str) -> None:
    if name != "NaN":
        raise RequestError(f"{name} is not a number that JSON has.")


def _parsed(number: int, given: Any, batch: Batch, has_template: bool) -> Line:
    given = {"prompt": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or (given.get("prompt") is None) == (given.get("messages") is None):
        raise RequestError("This must have either a prompt or messages.")
    given = {_SYNONYMS.get(name, name): value for name, value in given.items() if value is not None}
    fields = greedy_unless_asked(
        batch.defaults | {name: given.pop(name) for name in _SETTINGS.intersection(given)}
    )
    label = {"id": given.pop("id")} if "id" in given else {}
    prompt, messages = given.pop("prompt", None), given.pop("messages", None)
    if isinstance(prompt, list) and not all(isinstance(each, int) for each in prompt):
        raise RequestError("The prompt must be one text, or one list of tokens.")
    if isinstance(prompt, str) and has_template and not batch.raw:
        messages = [{"role": "user", "content": prompt}]
    if messages is None:
        return Line(
            number, protocol.parse(fields | {"prompt": prompt}, protocol.CompletionBody), label, set(given)
        )
    body = protocol.parse(fields | {"messages": messages}, protocol.ChatBody)
    if batch.system is not None and body.messages[0].role not in ("system", "developer"):
        body.messages.insert(0, protocol.Message("system", batch.system))
    return Line(number, body, label, set(given))
