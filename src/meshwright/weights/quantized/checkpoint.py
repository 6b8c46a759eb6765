"""Chooses the reader for a `quantization_config`, and turns a checkpoint's tensors into weights with it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from meshwright.errors import LoadError
from meshwright.quantization.encoding import Encoding
from meshwright.quantization.layers import Layer
from meshwright.weights.quantized.awq import Awq
from meshwright.weights.quantized.bitsandbytes import Bitsandbytes
from meshwright.weights.quantized.compressed_tensors import CompressedTensors
from meshwright.weights.quantized.format import Format, Tensors, Unread
from meshwright.weights.quantized.fp8 import Fp8
from meshwright.weights.quantized.gptq import Gptq
from meshwright.weights.quantized.mxfp4 import Mxfp4
from meshwright.weights.sources import Source

_FORMATS: dict[str, type[Format]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
    "bitsandbytes": Bitsandbytes,
}
"""By `quant_method`."""


class QuantizedCheckpoint:
    def __init__(self, name: str, settings: Any) -> None:
        """`name` is the model's, and `settings` its `quantization_config`."""
        self._name = name
        with self._explained():
            settings = msgspec.convert(settings, dict[str, Any])
            is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
            self.method = (
                "bitsandbytes" if is_bitsandbytes else str(settings.get("quant_method") or "").lower()
            )
            if self.method not in _FORMATS:
                raise Unread(self.method or "a scheme without a quant_method, such as MLX's")
            self._format = msgspec.convert(settings, _FORMATS[self.method])

    def weights(self, stored: Mapping[str, Source]) -> dict[str, Source]:
        """The checkpoint as the dense one would be, with quantized sources for its matrices."""
        tensors = Tensors(self._name, stored)
        with self._explained():
            found = dict(self._format.weights(tensors))
        if not found:
            raise tensors.mismatch(f"none of them is stored as {self.method} stores it")
        if twice := found.keys() & tensors.left.keys():
            raise tensors.mismatch(f"it holds {min(twice)} both quantized and not")
        return tensors.left | found

    def encoding_of(self, layer: Layer) -> Encoding | None:
        with self._explained():
            return self._format.encoding_of(layer)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Unread as scheme:
            raise LoadError(
                f"{self._name} is quantized with {scheme}, which Meshwright does not read. Use a checkpoint "
                "in GPTQ or compressed-tensors of 4 or 8 bits, AWQ, FP8, MXFP4, NF4 or GGUF, or the "
                'unquantized model with quantize="int8" or "int4".'
            ) from None
        except (msgspec.ValidationError, re.error) as error:
            raise LoadError(
                f"The quantization_config of {self._name} is not valid ({error}). Correct it, or download "
                "config.json again."
            ) from None
