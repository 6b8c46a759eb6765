"""How a chat request's tools are shown to the model, enforced, and read back."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from meshwright.serving.chat_template import ChatTemplate
from meshwright.serving.errors import RequestError, quoted
from meshwright.serving.grammar import Grammars, json_rule
from meshwright.serving.protocol import ChatBody, Function, Tool
from meshwright.serving.tool_calls import (
    CLOSING,
    MARKERS,
    OPENING,
    ForcedCall,
    MarkedCalls,
    PlainText,
    TemplatedCalls,
    call_opening,
)

_OF_A_LIST = frozenset({"type", "properties", "required", "title", "description", "$defs", "$schema"})
_INSTRUCTION = (
    "You can call these functions:\n{functions}\n"
    f'To call one, write {OPENING}{{{{"name": "its name", "arguments": {{{{...}}}}}}}}{CLOSING}.'
)
_EXAMPLE = Function(
    "find_city", "Finds a city.", {"type": "object", "properties": {"city": {"type": "string"}}}
)
_ARGUMENTS = {"city": "Oslo"}


@dataclass(frozen=True, kw_only=True)
class ToolUse:
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    """For the chat template."""
    grammar: str | None = None
    reader: Callable[[list[int]], PlainText] = lambda prompt: PlainText()
    hidden: frozenset[int] | None = None
    """The tokens that give no text, if those are not all special ones. The reader needs its markers."""
    is_forced: bool = False


class ToolFormat:
    def __init__(self, template: ChatTemplate, grammars: Grammars) -> None:
        self._template, self._grammars = template, grammars

    def use(self, body: ChatBody, messages: list[dict[str, Any]], answer_rule: str | None) -> ToolUse:
        """`answer_rule` is the grammar of an answer that calls nothing."""
        functions = {each.function.name: each.function for each in body.tools}
        if len(functions) < len(body.tools):
            raise RequestError("Two tools have the same name. Rename one.", "tools")
        if any((each.parameters or {}).get("type", "object") != "object" for each in functions.values()):
            raise RequestError('The parameters of a function must have the type "object".', "tools")
        forced = _forced(body.tool_choice, functions)
        tools = _described(list(functions.values())) if body.tool_choice != "none" else []
        has_history = any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        is_strict = any(each.strict for each in functions.values()) or answer_rule
        style = self._style if tools or has_history else None
        if (tools or has_history) and not (style == "tagged" or (style and (forced or not is_strict))):
            messages, style = _spelt_out(messages, tools), None
        use = functools.partial(ToolUse, messages=messages, tools=(tools or None) if style else None)
        if not tools:
            return use(grammar=answer_rule and f"start: {answer_rule}")
        if forced:
            return use(grammar=f"start: {_calls_rule(forced)}", reader=lambda _: ForcedCall(), is_forced=True)
        most_calls = None if body.parallel_tool_calls else 1
        grammar = (
            self._optional_calls(list(functions.values()), most_calls, answer_rule) if is_strict else None
        )
        reader = functools.partial(self._reader, style == "templated", functions, tools, most_calls)
        return use(
            grammar=grammar, reader=reader, hidden=frozenset() if style == "templated" else self._hidden
        )

    @functools.cached_property
    def _hidden(self) -> frozenset[int]:
        added = self._template.tokenizer.added_tokens_decoder.items()
        return frozenset(at for at, each in added if each.special and each.content not in (*MARKERS, CLOSING))

    def _reader(
        self,
        is_templated: bool,
        functions: Mapping[str, Function],
        tools: Any,
        most_calls: int | None,
        prompt: Any,
    ) -> PlainText:
        if not is_templated:
            return MarkedCalls(functions, most_calls)
        tokenizer = self._template.tokenizer
        return TemplatedCalls(
            functions, most_calls, lambda text: tokenizer.parse_response(text, prefix=prompt, tools=tools)
        )

    @functools.cached_property
    def _style(self) -> str | None:
        """How the template writes a call. None unless it shows the tools, and we can read the call back."""
        tools, question = _described([_EXAMPLE]), {"role": "user", "content": "Where is it?"}
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": _EXAMPLE.name, "arguments": _ARGUMENTS},
        }
        try:
            prompt = self._template.text([question], tools)
            whole = self._template.text(
                [question, {"role": "assistant", "content": "", "tool_calls": [call]}],
                tools,
                opens_answer=False,
            )
        except RequestError:
            return None
        answer = (
            whole.removeprefix(prompt)
            if whole.startswith(prompt)
            else whole.rpartition(question["content"])[2]
        )
        for is_templated in (False, True) if str(_EXAMPLE.description) in prompt else ():
            reader = self._reader(is_templated, {_EXAMPLE.name: _EXAMPLE}, tools, None, prompt)
            deltas = reader.feed(answer) + reader.finish()
            if (
                reader.calls
                and json.loads(deltas[-1]["tool_calls"][0]["function"]["arguments"]) == _ARGUMENTS
            ):
                is_tagged = answer.partition(OPENING)[2].lstrip().startswith("{")
                return "templated" if is_templated else "tagged" if is_tagged else "marked"
        return None

    def _optional_calls(
        self, functions: Sequence[Function], most_calls: int | None, answer_rule: str | None
    ) -> str:
        opening, closing = (self._grammars.special(each) or json.dumps(each) for each in (OPENING, CLOSING))
        more = "" if most_calls else f"(SPACE? {opening} call)*"
        rules = [
            r"TEXT: /(.|\n)*/",
            r"SPACE: /[ \n]/",
            f'call: SPACE? ({_calls_rule(functions)}) "}}" SPACE? {closing}',
        ]
        if answer_rule:
            rules += [f"start: {answer_rule} | {opening} call {more}"]
        else:
            lazy = "[lazy]" if opening.startswith('"') else ""
            rules += [f"start: TEXT | opened call {more}", f"opened{lazy}: TEXT {opening}"]
        return "\n".join(rules)


def _forced(choice: str | Tool, functions: Mapping[str, Function]) -> list[Function]:
    if isinstance(choice, Tool):
        if choice.function.name not in functions:
            raise RequestError(f"There is no tool {quoted(choice.function.name)} in tools.", "tool_choice")
        return [functions[choice.function.name]]
    if choice == "required" and not functions:
        raise RequestError("tool_choice requires a tool, and there are none. Give tools.", "tool_choice")
    return list(functions.values()) if choice == "required" else []


def _calls_rule(functions: Sequence[Function]) -> str:
    """A call without its last brace. Each schema stays a root, to which its references point."""
    return " | ".join(
        f"{json.dumps(call_opening(each.name))} {json_rule(_closed(each.parameters or {}))}"
        for each in functions
    )


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A plain list of parameters allows others too, but no function expects them."""
    names, required = schema.get("properties", {} if not schema else None), schema.get("required", [])
    is_list = isinstance(names, dict) and isinstance(required, list) and _OF_A_LIST.issuperset(schema)
    is_closed = is_list and all(isinstance(each, str) and each in names for each in required)  # type: ignore[operator]
    return {"type": "object"} | schema | ({"additionalProperties": False} if is_closed else {})


def _described(functions: Sequence[Function]) -> list[dict[str, Any]]:
    return [{"type": "function", "function": msgspec.to_builtins(each)} for each in functions]


def _spelt_out(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tools, calls and results as the text of ordinary turns, which every template takes."""

    def text(words: str) -> list[dict[str, str]]:
        return [{"type": "text", "text": words}]

    def dumped(value: object) -> str:
        return json.dumps(value, ensure_ascii=False)

    turns: list[dict[str, Any]] = []
    for message in messages:
        role, content = message["role"], list(message["content"])
        for call in message.get("tool_calls", ()):
            content += text(f"{OPENING}{dumped(call['function'])}{CLOSING}")
        if role == "tool":
            role, content = "user", [*text("<tool_response>"), *content, *text("</tool_response>")]
        if turns and turns[-1]["role"] == role:  # some templates insist on alternating roles
            turns[-1]["content"] += content
        else:
            turns.append({"role": role, "content": content})
    if tools:  # not every template has a system turn
        functions = "\n".join(dumped(each["function"]) for each in tools)
        turns[0]["content"][:0] = text(_INSTRUCTION.format(functions=functions))
    return turns
