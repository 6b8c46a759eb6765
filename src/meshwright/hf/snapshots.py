"""Spares a command its questions to the hub, where an earlier run has fetched all that it needs.

transformers asks about each file, even a missing one. One question tells whether the model has changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from meshwright.hf.repository import ADAPTER_CONFIG, Repository
from meshwright.support import cache


@contextlib.contextmanager
def sparing_the_hub(repository: Repository, use: object) -> Iterator[Repository]:
    """Gives the repository to read from. Runs with the same `use` read the same files."""
    config = None
    if not Path(repository.name).exists():
        with contextlib.suppress(Exception):  # reading the model will say what is wrong
            config = repository.optional_file("config.json")
    if config is None:
        yield repository
        return
    folder = config.parent  # it is named after the commit
    key = repr((str(folder), use, repository.hub.get("gguf_file"), version("transformers")))
    with cache.entry("snapshots", key) as entry:
        is_complete = entry.read() == _listing(folder)
    yield replace(repository, hub=repository.hub | {"local_files_only": True}) if is_complete else repository
    if not (is_complete or (folder / ADAPTER_CONFIG).exists()):  # an adapter's base may change alone
        with cache.entry("snapshots", key) as entry:
            entry.write(_listing(folder))


def _listing(folder: Path) -> bytes:
    return repr(sorted(str(each) for each in folder.rglob("*") if each.is_file())).encode()
