"""What `meshwright generate` asks of its workers. Importing this does not import torch."""

from __future__ import annotations

import os
from typing import Any

import msgspec

_VARIABLE = "MESHWRIGHT_REQUEST_{}"
_COLDEST = 1e-6
"""Below this temperature sampling is greedy, and dividing by it could overflow."""
_CHUNK = 30_000
"""Characters for each variable: Linux refuses one of over 128 KiB."""


class Request(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    prompt: str | None
    images: list[str]
    audio: list[str]
    system: str | None
    raw: bool
    max_new_tokens: int
    stop: list[str]
    sample: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    dtype: str | None
    mesh: dict[str, int] | None
    strategy: str
    memory: int | None
    compile: bool
    adapter: str | None
    revision: str | None
    offline: bool
    trust_remote_code: bool
    as_json: bool
    quiet: bool

    def to_environment(self) -> dict[str, str]:
        """The environment reaches workers on other machines, and unlike arguments is not shown by `ps`."""
        text = msgspec.json.encode(self).decode()
        chunks = [text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK)]
        return {_VARIABLE.format(index): chunk for index, chunk in enumerate([*chunks, ""])}

    @classmethod
    def from_environment(cls) -> Request:
        chunks: list[str] = []
        while chunk := os.environ.pop(_VARIABLE.format(len(chunks)), ""):
            chunks.append(chunk)
        return msgspec.json.decode("".join(chunks), type=cls)

    def hub_options(self) -> dict[str, Any]:
        return {"revision": self.revision, "local_files_only": self.offline}

    def generation_options(self) -> dict[str, Any]:
        """Greedy unless a sampling option is given, whatever the model's own default is."""
        sampling = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        sampling = {name: value for name, value in sampling.items() if value is not None}
        single = {"num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
        if (self.temperature is not None and self.temperature < _COLDEST) or not (self.sample or sampling):
            return single | {"do_sample": False}
        return single | sampling | {"do_sample": True}
