"""The methods of transformers and PEFT that change or save the weights, for a split model."""

from __future__ import annotations

import functools
import os
from typing import Any

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.hf.adapter import Adapter
from meshwright.runtime.save_pretrained import SavesPretrained, export


class FineTuning(SavesPretrained):
    _meshwright_adapter: Adapter | None = None

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        *args: Any,
        timeout: float = WAIT_SECONDS,
        **options: Any,
    ) -> None:
        """A folder that plain transformers loads; with an adapter, the adapter alone, for plain PEFT."""
        adapter = self._meshwright_adapter
        if adapter is None:
            super().save_pretrained(save_directory, *args, timeout=timeout, **options)
        else:
            write = functools.partial(adapter.write, **options)
            export(self, save_directory, timeout, write, adapter.names.__contains__)
