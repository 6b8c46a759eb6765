"""`save_pretrained`, for a model whose class has one: that method writes the whole weights."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from meshwright.distributed.world import WAIT_SECONDS
from meshwright.errors import LoadError, MeshwrightError
from meshwright.runtime.module import SplitModule, engine_of, giving_shards
from meshwright.runtime.shards import gathered

_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class SavesPretrained(SplitModule):
    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *, timeout: float = WAIT_SECONDS, **options: Any
    ) -> None:
        """Every rank calls this. Rank 0 gathers the weights in its host's memory, and writes them."""
        write = super().save_pretrained  # type: ignore[misc]
        export(
            self, save_directory, timeout, lambda folder, state: write(folder, state_dict=state, **options)
        )


def export(
    model: torch.nn.Module,
    target: str | os.PathLike[str],
    timeout: float,
    write: Callable[[str, dict[str, torch.Tensor]], object],
    is_wanted: Callable[[str], bool] = lambda name: True,
) -> None:
    """The files are finished elsewhere and then moved in, so a failure leaves the folder's old ones."""
    world, folder = engine_of(model).world, Path(target).expanduser()
    world.attend("save_pretrained", timeout)
    state = gathered(model, 0, is_wanted)

    def on_first_rank() -> bytes:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", folder) as partial, giving_shards():
                write(partial, state)
                _move(Path(partial), folder)
        except MeshwrightError:
            raise
        except Exception as error:
            raise LoadError(
                f"The model cannot be saved in {folder} ({error}). Nothing was replaced."
            ) from error
        return b""

    world.share(on_first_rank)


def _move(source: Path, folder: Path) -> None:
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    for file in files:
        with (source / file).open("rb") as written:
            os.fsync(written.fileno())
    names = {file.name for file in files}
    # Weights that were sharded differently would be loaded in place of the new ones.
    has_weights = any(map(_WEIGHT_FILE.fullmatch, names))
    stale = [
        p for p in folder.iterdir() if has_weights and _WEIGHT_FILE.fullmatch(p.name) and p.name not in names
    ]
    for file in sorted(files, key=lambda each: each.suffix == ".json"):
        (folder / file).parent.mkdir(exist_ok=True)
        if file.name != "README.md" or not (folder / file).exists():
            (source / file).replace(folder / file)
    for path in stale:
        path.unlink()
