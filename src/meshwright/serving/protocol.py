"""The bodies of OpenAI's requests, and the limits on them. Importing this does not import torch."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from meshwright.serving.errors import RequestError, quoted

MOST_BODY_BYTES = 16 << 20
MOST_DEPTH = 64

_IGNORED = re.compile("user|store|metadata|service_tier|safety_identifier|prediction|prompt_cache_[a-z]+")
"""They cannot change an answer."""
_HALF = re.compile(r"\\ud[89ab]..(?!\\ud[c-f])", re.IGNORECASE)
_NEUTRAL: dict[str, list[Any]] = {
    "suffix": [""],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "functions": [[]],
    "function_call": ["none"],
    "use_beam_search": [False],
    "num_beams": [1],
    "skip_special_tokens": [True],
    "length_penalty": [1],
}
"""Fields that are not supported, with the values that ask for nothing."""

Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Stop = Annotated[str, Meta(max_length=1024)]
Top = Annotated[int, Meta(ge=0, le=20)]
Role = Literal["system", "developer", "user", "assistant", "tool"]
Texts = str | list[str | Count | list[Count]]


class Body(Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None


class StreamOptions(Struct):
    include_usage: bool | None = None


class JsonSchema(Struct):
    schema: dict[str, Any] | None = None


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generating(Body, kw_only=True):
    """Where a setting is None, the model's own applies."""

    max_tokens: Count | None = None
    min_tokens: Count = 0
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=1 << 31)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[Count, Annotated[float, Meta(ge=-100, le=100)]], Meta(max_length=1024)] = {}
    stop: Stop | Annotated[list[Stop], Meta(max_length=256)] = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=128)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str = ""


class CompletionBody(Generating, kw_only=True):
    prompt: Texts
    echo: bool = False
    logprobs: Top | bool = False
    add_special_tokens: bool = True


class TextPart(Struct, tag="text"):
    text: str


class RefusalPart(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class ImageUrl(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: ImageUrl | str


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""


class Message(Struct):
    role: Role
    content: str | list[TextPart | RefusalPart | ImagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None
    prefix: bool | None = None


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[\w.:/-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class ChatBody(Generating, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=8192)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Top = 0
    tools: Annotated[list[Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | float | str | None] = {}


class EmbeddingBody(Body, kw_only=True):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None


class TokenizeBody(Body, kw_only=True):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Count]


B = TypeVar("B", bound=Body)


def decode(data: bytes | bytearray | str) -> Any:
    too_deep = RequestError(f"The JSON is nested more than {MOST_DEPTH} levels deep. Flatten it.")
    try:
        value = msgspec.json.decode(data)
    except RecursionError:
        raise too_deep from None
    except (msgspec.DecodeError, UnicodeError) as error:
        reason = str(error).removeprefix("JSON is malformed: ")
        text = data if isinstance(data, str) else data.decode("latin-1")
        reason += ". It has half of a surrogate pair, as from a text that was cut" * bool(_HALF.search(text))
        raise RequestError(f"This is not JSON in UTF-8: {reason}.") from None
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = [each for each in level if type(each) in (list, dict)]
        if not nested:
            return value
        level = [item for each in nested for item in (each.values() if type(each) is dict else each)]
    raise too_deep


def parse(fields: Any, kind: type[B]) -> B:
    """A field that is null counts as left out."""
    if not isinstance(fields, dict):
        raise RequestError("The body must be a JSON object.")
    fields = {
        name: int(value) if type(value) is float and value.is_integer() and abs(value) < 1 << 53 else value
        for name, value in fields.items()
        if not (value is None or _IGNORED.fullmatch(name) or value in _NEUTRAL.get(name, ()))
    }
    if fields.get("best_of") == fields.get("n", 1):
        del fields["best_of"]
    for name in fields.keys() - set(kind.__struct_fields__):
        raise RequestError(
            f"The field {quoted(name)} is not supported. Leave it out.", name[:100], "unsupported_parameter"
        )
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        what, _, where = str(error).rpartition(" - at ") if " - at " in str(error) else (str(error), "", "")
        param = re.search(r"\$\.(\w+)", where) or re.search(r"field `(\w+)`", what)
        place = where.replace("$.", "").replace("`", "") or "The body"
        what += f". The roles are {', '.join(get_args(Role))}" * place.endswith(".role")
        raise RequestError(f"{place[:100]}: {what[-200:]}.", param and param[1], "invalid_value") from None
