"""The JSON of OpenAI's responses, whole or as the chunks of a stream."""

from __future__ import annotations

import base64
import codecs
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from meshwright.serving.generation import Generation, Logprobs, Output, Task
from meshwright.serving.protocol import CompletionBody, EmbeddingBody, Generating
from meshwright.serving.service import Chat
from meshwright.serving.tokens import Tokens

Json = dict[str, Any]
_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class Reply:
    def __init__(self, tasks: Sequence[Task], model: str) -> None:
        self.tasks, self._model = tasks, model

    def whole(self) -> Json:
        raise NotImplementedError


class EmbeddingReply(Reply):
    def __init__(self, tasks: Sequence[Task], model: str, body: EmbeddingBody) -> None:
        super().__init__(tasks, model)
        self._as_base64 = body.encoding_format == "base64"

    def whole(self) -> Json:
        vectors = (each.outputs[0].vector.astype("<f4") for each in self.tasks)
        encoded = (base64.b64encode(each).decode() if self._as_base64 else each.tolist() for each in vectors)
        data = [
            {"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)
        ]
        usage = dict.fromkeys(
            ("prompt_tokens", "total_tokens"), sum(each.prompt_length for each in self.tasks)
        )
        return {"object": "list", "model": self._model, "data": data, "usage": usage}


class TextReply(Reply):
    prefix = whole_object = chunk_object = ""

    def __init__(
        self, generations: Sequence[Generation], model: str, body: Generating, tokens: Tokens
    ) -> None:
        super().__init__(generations, model)
        self._generations, self._body, self._tokens, self.streams = generations, body, tokens, body.stream
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._sent = [0] * len(generations)
        self._shows_usage = bool(body.stream_options and body.stream_options.include_usage)

    def whole(self) -> Json:
        choices = [self._choice(index, each.outputs) for index, each in enumerate(self._generations)]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    def new_chunks(self) -> Iterator[Json]:
        """One for each token, however many have come since the last call."""
        head = self._head | {"object": self.chunk_object} | ({"usage": None} if self._shows_usage else {})
        for index, generation in enumerate(self._generations):
            for output in generation.outputs[self._sent[index] :]:
                yield from (head | {"choices": [each]} for each in self._deltas(index, output))
                self._sent[index] += 1

    def last_chunks(self) -> list[Json]:
        usage = {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [self._head | usage] if self._shows_usage else []

    def _choice(self, index: int, outputs: Sequence[Output]) -> Json:
        raise NotImplementedError

    def _deltas(self, index: int, output: Output) -> Iterator[Json]:
        raise NotImplementedError

    def _usage(self) -> Json:
        prompts = self._generations[:: self._body.n]
        given, made = sum(each.prompt_length for each in prompts), sum(map(_generated, self._generations))
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(each.reused or 0 for each in prompts)},
        }


class CompletionReply(TextReply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, generations: Sequence[Generation], model: str, body: CompletionBody, tokens: Tokens
    ) -> None:
        super().__init__(generations, model, body, tokens)
        self._echoes, self._offsets = body.echo, [_Offsets(0) for _ in generations]
        self._prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt

    def _choice(self, index: int, outputs: Sequence[Output]) -> Json:
        generation, text = self._generations[index], "".join(each.text for each in outputs)
        has_logprobs = generation.params.logprobs is not None
        rows: list[tuple[Any, ...]] = []
        if not self._sent[index] and (self._echoes or has_logprobs):
            prompt, ids = self._prompts[index // self._body.n], generation.tokens[: generation.prompt_length]
            prompt = prompt if isinstance(prompt, str) else self._tokens.text(ids)
            self._offsets[index] = _Offsets(len(prompt))
            if self._echoes:
                text = prompt + text
                rows = self._rows([(ids[0], None, None), *generation.prompt_logprobs], _Offsets(0, prompt))
        rows += self._rows([each.logprobs for each in outputs if each.logprobs], self._offsets[index])
        logprobs = (
            {name: [row[at] for row in rows] for at, name in enumerate(_COLUMNS)} if has_logprobs else None
        )
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": outputs[-1].finish_reason,
        }

    def _deltas(self, index: int, output: Output) -> Iterator[Json]:
        if (choice := self._choice(index, [output]))["text"] or choice["logprobs"] or output.finish_reason:
            yield choice

    def _rows(self, entries: Sequence[Any], offsets: _Offsets) -> list[tuple[Any, ...]]:
        rows = []
        for token, logprob, top in entries:
            best: dict[str, float] = {}
            for each, value in () if top is None else (*top, (token, logprob)):
                best.setdefault(self._tokens.piece(each)[0], value)  # of two that read alike, the likelier
            text, data = self._tokens.piece(token)
            rows.append((text, logprob, best or None, offsets.of_next(data)))
        return rows


class _Offsets:
    """Where each token begins in a text, in characters."""

    def __init__(self, start: int, text: str | None = None) -> None:
        """If the `text` is known, what the tokenizer has added to it takes no room."""
        self._at, self._text, self._decoder = start, text, codecs.getincrementaldecoder("utf-8")("replace")

    def of_next(self, data: bytes) -> int:
        at, piece = self._at, self._decoder.decode(data)
        if self._text is not None and not self._text.startswith(piece, at):
            piece = piece.lstrip() if at or self._text.startswith(piece.lstrip()) else ""
        self._at = min(at + len(piece), sys.maxsize if self._text is None else len(self._text))
        return at


class ChatReply(TextReply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, chat: Chat, model: str, body: Generating, tokens: Tokens) -> None:
        super().__init__(chat.generations, model, body, tokens)
        self._readers = chat.readers

    def _choice(self, index: int, outputs: Sequence[Output]) -> Json:
        reader, message = self._readers[index], Json(role="assistant")
        for delta in reader.feed("".join(each.text for each in outputs)) + reader.finish():
            for name, value in delta.items():
                message[name] = message[name] + value if name in message else value
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if reader.calls else "")
        logprobs, reason = self._logprobs(index, outputs), self._reason(index, outputs[-1])
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _deltas(self, index: int, output: Output) -> Iterator[Json]:
        reader, plain = self._readers[index], {"index": index, "logprobs": None, "finish_reason": None}
        if not self._sent[index]:
            yield plain | {"delta": {"role": "assistant", "content": ""}}
        deltas = reader.feed(output.text) + (reader.finish() if output.finish_reason else [])
        if logprobs := self._logprobs(index, [output]):
            yield plain | {"delta": deltas.pop(0) if deltas else {}, "logprobs": logprobs}
        yield from (plain | {"delta": each} for each in deltas)
        if output.finish_reason:
            yield plain | {"delta": {}, "finish_reason": self._reason(index, output)}

    def _reason(self, index: int, last: Output) -> str | None:
        return (
            "tool_calls"
            if self._readers[index].calls and last.finish_reason == "stop"
            else last.finish_reason
        )

    def _logprobs(self, index: int, outputs: Sequence[Output]) -> Json | None:
        if self._generations[index].params.logprobs is None:
            return None
        entries: list[Logprobs] = [each.logprobs for each in outputs if each.logprobs]
        tops = [{"top_logprobs": [self._entry(*one) for one in each.top]} for each in entries]
        return {"content": [self._entry(*each[:2]) | top for each, top in zip(entries, tops, strict=True)]}

    def _entry(self, token: int, logprob: float) -> Json:
        text, data = self._tokens.piece(token)
        return {"token": text, "logprob": logprob, "bytes": list(data)}


def _generated(generation: Generation) -> int:
    return len(generation.outputs) if generation.params.max_tokens else 0
