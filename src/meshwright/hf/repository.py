"""A model's files, in a folder or on the hub."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from huggingface_hub import is_offline_mode
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file, cached_files

from meshwright.capture.patching import replaced
from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf import load_errors
from meshwright.weights.safetensors_file import Stored, quantized, read_header
from meshwright.weights.safetensors_index import INDEX, SINGLE, listed_files, read_indexed

T = TypeVar("T")

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "proxies", "subfolder")
_QUIET = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
_reading = threading.RLock()


def _or_from_cache(read: Callable[[Repository], T]) -> Callable[[Repository], T]:
    """Earlier clients of the hub turn to the cache if they cannot connect, but not if they are cut off."""

    @functools.wraps(read)
    def patient(repository: Repository) -> T:
        try:
            return read(repository)
        except LoadError as error:
            if load_errors.is_unanswered(error):
                with contextlib.suppress(LoadError):
                    return read(replace(repository, hub=repository.hub | {"local_files_only": True}))
            raise

    return patient


@dataclass(frozen=True)
class Repository:
    name: str
    hub: dict[str, Any]
    trust_remote_code: bool

    @_or_from_cache
    def config(self) -> Any:
        with self.explained("config.json"), _any_unicode():
            if (
                Path(self.name).exists()
                and not Path(self.name, self.hub.get("subfolder", ""), "config.json").is_file()
            ):
                raise LoadError(
                    f"{self.name} is not a folder with a config.json. Give a model's folder or hub name."
                )
            config = AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **self.hub
            )
        for each in (config, config.get_text_config()):
            if method := getattr(each, "quantization_config", None):
                raise quantized(f"its config names {dict(method).get('quant_method', 'a quantization')}")
        return config

    @_or_from_cache
    def generation_config(self) -> Any:
        with self.explained("generation_config.json"), _any_unicode():
            # As in transformers, a model that is in the cache works without the hub.
            if cached_file(self.name, "generation_config.json", **_QUIET, **self.hub):
                return GenerationConfig.from_pretrained(self.name, **self.hub)
            return GenerationConfig.from_pretrained(
                self.name, "config.json", _from_model_config=True, **self.hub
            )

    @_or_from_cache
    def tokenizer(self) -> Any:
        with self.explained("tokenizer"), _any_unicode():
            return AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **self.hub
            )

    @_or_from_cache
    def tensors(self) -> dict[str, Stored]:
        """Every tensor of the checkpoint. Files are downloaded if need be; only headers are read."""
        with self.explained("weights"):
            if Path(self.name).is_dir():
                return self._tensors_in(Path(self.name, self.hub.get("subfolder") or ""))
            unanswered = None
            try:
                if single := self._file(SINGLE):
                    return read_header(single)
            except OSError as error:  # the cache may still hold an indexed set
                if not load_errors.is_unanswered(unanswered := error):
                    raise
            if (index := self._file(INDEX)) is None:
                raise unanswered or self._no_weights()
            return read_indexed(index, self._files(list(listed_files(index))))

    @contextlib.contextmanager
    def explained(self, what: str) -> Iterator[None]:
        """Shortens the many ways in which transformers and the hub report a bad model."""
        try:
            yield
        except MeshwrightError:
            raise
        except Exception as error:
            is_offline = bool(self.hub.get("local_files_only") or is_offline_mode())
            raise LoadError(load_errors.not_loaded(self.name, what, error, is_offline)) from error

    def _tensors_in(self, folder: Path) -> dict[str, Stored]:
        single, index = folder / SINGLE, folder / INDEX
        paths = listed_files(index) if index.is_file() else {}
        if single.is_file() and SINGLE not in paths:
            if any(path.exists() for path in paths.values()):
                warnings.warn(
                    f"{folder} holds two sets of weights. As in transformers, {SINGLE} is read, and not the "
                    f"files that {INDEX} lists. Remove the set that is out of date.",
                    stacklevel=1,
                )
            return read_header(single)
        if not index.is_file():
            raise self._no_weights()
        return read_indexed(index, paths)

    def _no_weights(self) -> LoadError:
        return LoadError(
            f"{self.name} has no {SINGLE} and no {INDEX}. Download it again; if it has only .bin "
            "files, which are pickles, convert them with transformers' save_pretrained."
        )

    def _file(self, name: str) -> Path | None:
        """None only where the file is known not to exist."""
        try:
            path = cached_file(self.name, name, **self.hub)
        except OSError as error:
            # transformers words a missing file itself, and passes on or chains every other failure.
            if error.__cause__ or type(error) is not OSError or error.errno:
                raise
            return None
        return Path(path) if path else None

    def _files(self, names: list[str]) -> dict[str, Path]:
        try:
            return dict(zip(names, map(Path, cached_files(self.name, names, **self.hub) or ()), strict=True))
        except OSError:
            # Asked for several files, some versions of the hub's client take a lost connection for absence.
            return {name: self._listed_file(name) for name in names}

    def _listed_file(self, name: str) -> Path:
        if (path := self._file(name)) is None:
            raise LoadError(
                f"{self.name} has no {name}, though its {INDEX} lists it. Choose another revision."
            )
        return path


@contextlib.contextmanager
def _any_unicode() -> Iterator[None]:
    """transformers refuses a config that starts with a byte order mark, which Windows' editors write."""

    def read(kind: Any, path: str) -> Any:
        fields = json.loads(Path(path).read_bytes())
        return kind._decode_special_floats(fields) if issubclass(kind, PreTrainedConfig) else fields

    with (
        _reading,
        replaced(PreTrainedConfig, "_dict_from_json_file", classmethod(read)),
        replaced(GenerationConfig, "_dict_from_json_file", classmethod(read)),
    ):
        yield
