"""Turns the messages of a chat into a model's inputs, with its own template and processor."""

from __future__ import annotations

import base64
import binascii
import contextlib
import functools
import io
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import msgspec
import safetensors.torch
from torch import Tensor

from meshwright.errors import LoadError
from meshwright.hf.media_files import decode_image
from meshwright.hf.served_model import ServedModel
from meshwright.serving.errors import RequestError, quoted
from meshwright.serving.protocol import ImagePart, Message, ToolCall
from meshwright.serving.step import Media

MOST_IMAGES = 8
MOST_PIXELS = 25_000_000
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow opens some others by running a program."""
_OF_THE_LIBRARY = re.compile(
    r"conversation|messages|tools|documents|chat_template|add_generation_prompt|continue_final_message|"
    r"tokenize|padding|truncation|max_length|(return|load|sanitize)_\w+|\w*kwargs"
)
"""Arguments of the function that fills a template. With one of them a client could run its own template."""


class ChatTemplate:
    def __init__(self, served: ServedModel) -> None:
        self._served, self.tokenizer = served, served.tokenizer
        self._owner = served.processor or served.tokenizer
        self.exists = bool(self._owner.chat_template)

    @functools.cached_property
    def _names(self) -> set[str]:
        """In its code, without those of attributes."""
        own = self._owner.chat_template
        source = " ".join(own.values()) if isinstance(own, dict) else own
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(source) if kind != "whitespace"]
        return {
            text
            for (_, before), (kind, text) in itertools.pairwise(tokens)
            if kind == "name" and before != "."
        }

    def variables(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those that the template does not mention would be ignored."""
        for name in given:
            if _OF_THE_LIBRARY.fullmatch(name) or name not in self._names:
                message = f"This model's chat template has no setting {quoted(name)}. Leave it out."
                raise RequestError(message, name if name == "reasoning_effort" else "chat_template_kwargs")
        return dict(given)

    def messages(self, given: Sequence[Message]) -> list[dict[str, Any]]:
        """As transformers has them, each with a list of parts."""
        if not self.exists:
            raise RequestError(
                "This model has no chat template. Give it a plain prompt, as /v1/completions does.",
                "messages",
            )
        images = sum(
            isinstance(part, ImagePart)
            for each in given
            if isinstance(each.content, list)
            for part in each.content
        )
        if images and not self._served.processor:
            raise RequestError(f"This model takes no images: {self._served.why_no_images}.", "messages")
        if images > MOST_IMAGES:
            raise RequestError(f"A request may have {MOST_IMAGES} images, and this has {images}.", "messages")
        return [_converted(each, f"messages[{index}]") for index, each in enumerate(given)]

    def text(
        self, messages: list[dict[str, Any]], tools: Any, *, opens_answer: bool = True, **variables: Any
    ) -> str:
        return str(
            self._apply(messages, tools, add_generation_prompt=opens_answer, tokenize=False, **variables)
        )

    def with_images(
        self, messages: list[dict[str, Any]], tools: Any, **variables: Any
    ) -> tuple[list[int], Media]:
        options = {
            "add_generation_prompt": True,
            "tokenize": True,
            "return_dict": True,
            "return_tensors": "pt",
        }
        inputs = dict(self._apply(messages, tools, **options, **variables))
        ids = inputs.pop("input_ids")[0].tolist()
        tensors = {name: each.contiguous() for name, each in inputs.items() if isinstance(each, Tensor)}
        if not any(each.is_floating_point() or each.ndim > 2 for each in tensors.values()):
            raise RequestError(
                "This model's template leaves the images out. Put them in a user's message.", "messages"
            )
        others = {name: each for name, each in inputs.items() if name not in tensors}
        return ids, Media(
            safetensors.torch.save(tensors), msgspec.to_builtins(others, enc_hook=lambda each: each.tolist())
        )

    def _apply(self, messages: list[dict[str, Any]], tools: Any, **options: Any) -> Any:
        shaped = [each | {"content": self._shaped(each["content"])} for each in messages]
        try:
            return self._owner.apply_chat_template(shaped, **({"tools": tools} if tools else {}), **options)
        except Exception as error:  # a template refuses what it does not know, in its own words
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise RequestError(
                f"The model's chat template refuses these messages: {reason}.", "messages"
            ) from None

    def _shaped(self, content: str | list[dict[str, Any]]) -> Any:
        """A processor's template wants parts, and a tokenizer's wants text."""
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        parts = parts or [{"type": "text", "text": ""}]
        return parts if self._served.processor else "\n".join(each["text"] for each in parts)


def has_images(messages: list[dict[str, Any]]) -> bool:
    return any(part["type"] == "image" for each in messages for part in each["content"])


def _converted(message: Message, where: str) -> dict[str, Any]:
    if message.prefix:
        raise RequestError(f"{where} is a prefix, which is not supported. Use /v1/completions.", "messages")
    if message.content is None and message.role != "assistant":
        raise RequestError(f"{where} has no content. Give some, even if it is empty.", "messages")
    parts: list[dict[str, Any]] = (
        [{"type": "text", "text": message.content}] if isinstance(message.content, str) else []
    )
    for part in message.content if isinstance(message.content, list) else ():
        if isinstance(part, ImagePart):
            parts.append({"type": "image", "image": _image(part, where)})
        else:
            parts.append({"type": "text", "text": part.text})
    fields = {name: getattr(message, name) for name in ("name", "reasoning_content", "tool_call_id")}
    fields["tool_calls"] = [_call(each) for each in message.tool_calls or ()]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts} | {name: each for name, each in fields.items() if each}


def _call(call: ToolCall) -> dict[str, Any]:
    """Templates want the arguments as an object. Those of a call that was cut off stay text."""
    arguments = call.function.arguments
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        arguments = msgspec.json.decode(arguments or "{}") if isinstance(arguments, str) else arguments
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def _image(part: ImagePart, where: str) -> Any:
    url = part.image_url if isinstance(part.image_url, str) else part.image_url.url
    header, _, data = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise RequestError(
            f"The image in {where} is not a data URL, and this server fetches nothing. Send it as "
            "data:image/png;base64,...",
            "messages",
        )
    try:
        return decode_image(
            io.BytesIO(base64.b64decode(data)), f"The image in {where}", _FORMATS, MOST_PIXELS
        )
    except (binascii.Error, ValueError):
        raise RequestError(
            f"The image in {where} is not valid base64. Encode it again.", "messages"
        ) from None
    except LoadError as error:
        raise RequestError(str(error), "messages") from None
