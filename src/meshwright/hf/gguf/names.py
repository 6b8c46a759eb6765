"""Which files a model's name and `gguf_file=` mean. Importing this does not import `gguf`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshwright.errors import LoadError

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)/(.+)")
_COMPANIONS = ("mmproj", "imatrix")
_OTHER_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_config.json")


def is_file_name(name: str) -> bool:
    """Some tools keep a model under its hash, without a suffix."""
    path = Path(name)
    with contextlib.suppress(OSError):
        if path.suffix.lower() != ".gguf" and path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
        return path.suffix.lower() == ".gguf" and not path.is_dir()
    return False


def on_hub(name: str, options: Mapping[str, Any]) -> tuple[str, str] | None:
    """The repository and the file, also of owner/repository/file.gguf unless that is meant as a path."""
    file = options.get("gguf_file")
    if is_file_name(name) and (found := _ON_HUB.fullmatch(name)):
        return None if Path(name.partition("/")[0]).exists() else (found[1], found[2])
    if not file or Path(name).exists() or Path(name).is_absolute() or Path(file).is_file():
        return None
    return name, str(Path(options.get("subfolder") or "", file))


def on_disk(name: str, options: Mapping[str, Any]) -> list[Path]:
    """The files of the model, or none if it is not in GGUF files."""
    folder, file = Path(name, options.get("subfolder") or ""), options.get("gguf_file")
    if is_file_name(name):
        path = Path(name)
        if file and parts_of(Path(file).name) != parts_of(path.name):
            raise LoadError(f"{name} is a file, and gguf_file= names another, {file}. Leave that out.")
    elif file:  # as in transformers, it may be a path of its own
        path = Path(file) if Path(file).is_file() and not (folder / file).exists() else folder / file
    elif folder.is_dir() and (file := _only_model_in(folder)):
        path = folder / file
    else:
        return []
    paths = [path.with_name(part) for part in parts_of(path.name)]
    if absent := next((each for each in paths if not each.is_file()), None):
        raise _missing(absent)
    return paths


def parts_of(name: str) -> list[str]:
    """All the files of a model that was split, given any of them."""
    if not (found := _PART.fullmatch(name)) or not int(found[2]):
        return [name]
    return [f"{found[1]}-{part:05}-of-{found[2]}{found[3]}" for part in range(1, int(found[2]) + 1)]


def _models_in(folder: Path) -> list[str]:
    names = (each.name for each in folder.glob("*.[gG][gG][uU][fF]") if not each.is_dir())
    own = (name for name in names if not any(word in name.lower() for word in _COMPANIONS))
    return sorted({parts_of(name)[0] for name in own if not name.startswith(".")})


def _only_model_in(folder: Path) -> str | None:
    """None if the folder has weights of another kind, or none."""
    models = _models_in(folder)
    has_others = any(any(folder.glob(pattern)) for pattern in _OTHER_WEIGHTS)
    if not models or (has_others and any(folder.glob("*config.json"))):
        return None
    if len(models) > 1:
        raise LoadError(
            f"{folder} holds several models: {', '.join(models)}. Give the path of one, or name it with "
            "--gguf-file (gguf_file=)."
        )
    return models[0]


def _missing(path: Path) -> LoadError:
    others = _models_in(path.parent)
    if len(parts_of(path.name)) > 1:
        return LoadError(f"There is no file {path}. Put every part of the model in that folder.")
    remedy = f"That folder holds {', '.join(others)}." if others else "Check the path."
    return LoadError(f"There is no file {path}. {remedy}")
