"""Model libraries that would act differently on fake tensors than on real ones."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator

import torch

_ADAPTERS = {"transformers.modeling_utils": "meshwright.hf.capture_patches"}
"""By the module that a library's models need. Each has `adapting`, and is imported only if that module is."""


@contextlib.contextmanager
def adapting_libraries(model: torch.nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for library, adapter in _ADAPTERS.items():
            if library in sys.modules:
                stack.enter_context(importlib.import_module(adapter).adapting(model))
        yield
