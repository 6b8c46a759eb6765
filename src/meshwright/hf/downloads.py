"""Fetching a model's weight files from the hub, or from its cache."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file, cached_files

from meshwright.errors import LoadError
from meshwright.hf import load_errors
from meshwright.hf.weight_files import WeightFormat
from meshwright.weights.safetensors_index import listed_files, read_indexed
from meshwright.weights.sources import Source


@dataclass(frozen=True)
class Downloads:
    name: str
    options: Mapping[str, Any]

    def required(self, name: str) -> Path:
        if (path := self.file(name)) is None:
            raise LoadError(f"{self.name} has no {name}. Check the list of files on the model's page.")
        return path

    def weights(self, formats: list[WeightFormat]) -> Mapping[str, Source] | None:
        unanswered = None
        files = [(each, name) for each in formats for name in (each.single, each.index) if name]
        for each, name in files:
            try:
                path = self.file(name)
            except OSError as error:  # the cache may still hold another form
                if not load_errors.is_unanswered(error):
                    raise
                path, unanswered = None, unanswered or error
            if path and name == each.single:
                return each.read(path)
            if path:
                return read_indexed(path, self._files(list(listed_files(path))), each.read)
        if unanswered:
            raise unanswered
        return None

    def file(self, name: str) -> Path | None:
        """None only where the file is known not to exist."""
        try:
            path = cached_file(self.name, name, **self.options)
        except OSError as error:
            # transformers words a missing file itself, and passes on or chains every other failure.
            if error.__cause__ or type(error) is not OSError or error.errno:
                raise
            return None
        return Path(path) if path else None

    def _files(self, names: list[str]) -> dict[str, Path]:
        try:
            return dict(
                zip(names, map(Path, cached_files(self.name, names, **self.options) or ()), strict=True)
            )
        except OSError:
            # Asked for several files, some versions of the hub's client take a lost connection for absence.
            return {name: self._listed_file(name) for name in names}

    def _listed_file(self, name: str) -> Path:
        if (path := self.file(name)) is None:
            raise LoadError(f"{self.name} has no {name}, though its index lists it. Choose another revision.")
        return path
