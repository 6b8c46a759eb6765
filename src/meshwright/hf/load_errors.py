"""One short message, with the real cause, for the many ways in which transformers and the hub fail."""

from __future__ import annotations

import errno
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

_REFUSALS = (GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError)


def not_loaded(name: str, what: str, error: Exception, is_offline: bool) -> str:
    """`what` is the part of the model `name` that was being read."""
    if "trust_remote_code" in str(error):
        return (
            f"{name} brings code of its own, which was not run. If you have read it and trust it, "
            "pass --trust-remote-code (trust_remote_code=True)."
        )
    subject, reason = f"The {what} of {name} cannot be loaded", _first_sentence(error)
    if _is_out_of_memory(error):
        return f"{subject}: the host ran out of memory. Free some, or start fewer workers on this host."
    for each in _chain(error):
        if isinstance(each, OSError) and each.errno in (errno.ENOSPC, errno.EDQUOT):
            return f"{subject}: the disk is full. Free some space, or set HF_HOME to a larger disk."
        if isinstance(each, OSError) and each.errno in (errno.EACCES, errno.EROFS) and each.filename:
            return f"{subject}: {each.filename}: {each.strerror}. Check its permissions."
        if isinstance(each, json.JSONDecodeError) and each.doc.startswith("\ufeff"):
            return f"{subject}: a JSON file starts with a byte order mark. Save it as UTF-8 without one."
        if isinstance(each, json.JSONDecodeError | UnicodeDecodeError):
            return f"{subject}: it is not valid JSON in UTF-8 ({each}). Correct it, or download it again."
    is_folder = Path(name).exists()
    if not is_folder and not is_offline and is_unanswered(error):
        return (
            f"{subject}: there is no such folder, the cache lacks a file, and the hub cannot be reached "
            f"({_hub_fault(error)}). Check your connection, proxy and HF_ENDPOINT, and try again."
        )
    if what == "config.json" and isinstance(error, OSError | ValueError) and (hint := gguf_hint(name)):
        return f"{subject} ({reason}). {hint}"
    if not is_folder and what in ("config.json", "GGUF file") and isinstance(error, OSError):
        return (
            f"{name!r} is neither a folder nor a model that the hub offers here ({reason}). Check "
            "the name and your connection; for a gated model, run `hf auth login`."
        )
    if not is_folder and is_unanswered(error):
        return (
            f"{subject}: the cache lacks a file, and the hub is not asked in offline mode. Run once without "
            "--offline, local_files_only and HF_HUB_OFFLINE."
        )
    if any(isinstance(each, _REFUSALS) for each in _chain(error)):
        return f"{subject} ({reason}). Ask for access on the model's page, and run `hf auth login`."
    if isinstance(error, ImportError):
        return f"{subject} ({reason}). Install the package that it needs."
    return f"{subject} ({reason}). Check the files, or download them again."


def gguf_hint(name: str) -> str | None:
    """Such repositories of the hub say so in their names."""
    if "gguf" not in name.lower() or Path(name).exists():
        return None
    return f"If it holds GGUF files, name one: {name}/FILE.gguf, or --gguf-file (gguf_file=)."


def not_built(name: str, error: Exception, config: Any, settings: Mapping[str, Any]) -> str:
    """No weight has been read by then, so the fault is in the config, the options or the host."""
    subject, reason = f"{name} cannot be built", f"{type(error).__name__}: {_first_sentence(error)}"
    if "trust_remote_code" in str(error) or is_unanswered(error):
        return not_loaded(name, "model code", error, is_offline=False)
    if _is_out_of_memory(error):
        return (
            f"{subject}: the host ran out of memory ({reason}). Free some, start fewer workers on this "
            "host, or check the sizes in config.json."
        )
    if isinstance(error, ImportError):
        return f"{subject} ({reason}). Install the package that it needs."
    for option, value in settings.items():
        if isinstance(value, str) and value in str(error):
            return f"{subject} with {option}={value!r} ({reason}). Choose another, or leave it out."
    remedy = f"or upgrade transformers from {transformers.__version__} if the model is newer"
    if isinstance(error, KeyError) and error.args and isinstance(error.args[0], str):
        for key, value in _entries(config.to_dict()):
            if value == error.args[0]:
                return f"{subject}: {key} in its config.json is the unknown {value!r}. Correct it, {remedy}."
    return f"{subject} from its config.json ({reason}). Correct the config, {remedy}."


def is_unanswered(error: BaseException) -> bool:
    """Whether the hub left it open if a file exists: it was not asked, not reached, or failed itself."""
    chain = list(_chain(error))
    if any(isinstance(each, (RemoteEntryNotFoundError, *_REFUSALS)) for each in chain):
        return False
    # By name, since the hub's versions use different HTTP libraries.
    bases = {kind.__name__ for each in chain for kind in type(each).__mro__}
    return "TransportError" in bases or any(
        isinstance(each, LocalEntryNotFoundError | HfHubHTTPError) for each in chain
    )


def _hub_fault(error: BaseException) -> str:
    chain = list(_chain(error))
    statuses = [each.response.status_code for each in chain if isinstance(each, HfHubHTTPError)]
    return f"it answered with status {statuses[0]}" if statuses else _first_sentence(chain[-1])


def _is_out_of_memory(error: BaseException) -> bool:
    return any(
        isinstance(each, MemoryError) or "allocate memory" in str(each) or "bad_alloc" in str(each)
        for each in _chain(error)
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _first_sentence(error: BaseException) -> str:
    return " ".join(str(error).split()).partition(". ")[0][:300].rstrip(".")


def _entries(table: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield from ((f"{prefix}{key}", each) for each in (value if isinstance(value, list) else [value]))
