"""Writes a model's files into a folder, on rank 0, so that a failure leaves the folder as it was."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from meshwright.distributed.world import World
from meshwright.errors import LoadError, MeshwrightError

_WEIGHT_FILE = re.compile(r"(diffusion_pytorch_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def write_folder(world: World, target: str | os.PathLike[str], write: Callable[[str], object]) -> None:
    """`write` fills a temporary folder, whose files are then moved in. Every rank must call this."""
    folder = Path(target).expanduser()

    def on_first_rank() -> bytes:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(".partial", ".", folder) as partial:
                write(partial)
                _move(Path(partial), folder)
        except MeshwrightError:
            raise
        except Exception as error:
            raise LoadError(
                f"The model cannot be saved in {folder} ({error}). Nothing was replaced."
            ) from error
        return b""

    world.run_on_rank_zero(on_first_rank)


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
