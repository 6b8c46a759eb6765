"""Remembers which names transformers' models export. Importing this does not import transformers.

To find out, each import of transformers reads the source of all its models, twice.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from meshwright.support import cache

_HOME, _SCAN = "transformers.utils.import_utils", "create_import_structure_from_path"


def import_transformers() -> None:
    """With the names from our cache. A version that finds them in another way is imported as usual."""
    finder: Any = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        importlib.import_module("transformers.models")
    finally:
        sys.meta_path.remove(finder)
        finder.restore()


class _Finder:
    """transformers scans right after importing the function for it, so only a hook comes between."""

    def __init__(self) -> None:
        self.restore: Callable[[], None] = lambda: None

    def find_spec(self, name: str, path: Any, _: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _HOME else None
        if spec:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _execute(self, execute: Callable[[ModuleType], None], module: Any) -> None:
        execute(module)
        if (scan := getattr(module, _SCAN, None)) is None:
            return
        models = Path(module.__file__).parents[1] / "models"
        remembered = functools.cache(lambda: _remembered(scan, models))
        self.restore = lambda: setattr(module, _SCAN, scan)
        setattr(
            module,
            _SCAN,
            lambda at: remembered() if Path(at) in (models, models / "__init__.py") else scan(at),
        )


def _remembered(scan: Callable[[Path], Any], models: Path) -> Any:
    files = [
        (path, (status := os.stat(path)).st_mtime_ns, status.st_size)
        for folder, _, names in os.walk(models.parent)
        if not folder.endswith("__pycache__")
        for path in sorted(f"{folder}/{name}" for name in names if name.endswith(".py"))
    ]
    with cache.entry("imports", repr(files)) as entry:
        with contextlib.suppress(ValueError):
            return _decoded(json.loads(entry.read() or b""))
        structure = scan(models)
        entry.write(json.dumps(_encoded(structure)).encode())
    return structure


def _encoded(structure: Any) -> Any:
    """Keys are names or sets of names, and leaves are sets of names."""
    if not isinstance(structure, dict):
        return {"names": sorted(structure)}
    return [[key if isinstance(key, str) else sorted(key), _encoded(each)] for key, each in structure.items()]


def _decoded(data: Any) -> Any:
    if isinstance(data, dict):
        return set(data["names"])
    return {key if isinstance(key, str) else frozenset(key): _decoded(each) for key, each in data}
