"""Notices the changes to a split module that its programs would miss."""

from __future__ import annotations

import zlib

import torch

from meshwright.capture.snapshot import Snapshot
from meshwright.runtime.original import Original


class Watch:
    def __init__(self, module: torch.nn.Module, unread: tuple[str, ...]) -> None:
        self._module, self._unread = module, unread
        self.original: Original | None = None
        self.renew()

    def renew(self) -> None:
        self._snapshot = Snapshot(self._module, self._unread)
        self._parts, self._weights = list(self._module.modules()), list(named_weights(self._module).values())
        self._flags = {f"{path}.training" for path, _ in self._module.named_modules(prefix="self")}
        self._dtypes = [each.dtype for each in self._weights]
        self._read_mode()

    def is_changed(self) -> bool:
        """A change of mode does not count: it is part of a call's kind, so both modes' programs stay."""
        if self._dtypes != [each.dtype for each in self._weights]:
            return True
        if not self._snapshot.is_current():
            if not all(change.path in self._flags for change in self._snapshot.changes()):
                self._read_mode()
                return True
            self.renew()
        self._read_mode()
        return self.original is not None and self.original.is_changed()

    def check_original(self) -> None:
        if self.original is not None:
            self.original.check()

    def _read_mode(self) -> None:
        flags = [bool(part.training) for part in self._parts] + [each.requires_grad for each in self._weights]
        self.mode = zlib.crc32(bytes(flags))


def named_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters, then buffers. A tied tensor appears once, under its first name."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
