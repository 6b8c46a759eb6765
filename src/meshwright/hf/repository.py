"""A model's files, in a folder or on the hub."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from huggingface_hub import is_offline_mode
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file, cached_files

from meshwright.capture.patching import replaced
from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf import load_errors
from meshwright.hf.weight_files import WeightFormat, uncompiled, weight_formats
from meshwright.weights.safetensors_file import quantized, read_header
from meshwright.weights.safetensors_index import listed_files, read_indexed
from meshwright.weights.sources import Source

T = TypeVar("T")
P = ParamSpec("P")

HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download", "proxies", "subfolder")
ADAPTER_CONFIG = "adapter_config.json"
_QUIET = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
_reading = threading.RLock()


def _or_from_cache(read: Callable[Concatenate[Repository, P], T]) -> Callable[Concatenate[Repository, P], T]:
    """Earlier clients of the hub turn to the cache if they cannot connect, but not if they are cut off."""

    @functools.wraps(read)
    def patient(repository: Repository, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return read(repository, *args, **kwargs)
        except LoadError as error:
            if load_errors.is_unanswered(error):
                with contextlib.suppress(LoadError):
                    offline = replace(repository, hub=repository.hub | {"local_files_only": True})
                    return read(offline, *args, **kwargs)
            raise

    return patient


@dataclass(frozen=True)
class Repository:
    name: str
    hub: dict[str, Any]
    trust_remote_code: bool
    variant: str | None = None
    use_safetensors: bool | None = None

    def base_and_adapter(self) -> tuple[Repository, Path | None]:
        """If this is an adapter: the model that it was trained on, and the adapter's folder."""
        try:
            file = self.optional_file(ADAPTER_CONFIG)
        except Exception:  # the name or the hub is at fault, and reading the config will say how
            file = None
        if file is None:
            return self, None
        with self.explained(ADAPTER_CONFIG):
            if Path(self.name).is_dir() and self.optional_file("config.json"):
                return self, file.parent
            name = json.loads(file.read_bytes()).get("base_model_name_or_path")
            self.optional_file("adapter_model.safetensors")  # for a name on the hub, this downloads it
        if not name or not isinstance(name, str):
            raise LoadError(f"{file} names no base model. Give that as the model, and this as its adapter.")
        hub = {key: each for key, each in self.hub.items() if key not in ("revision", "subfolder")}
        return replace(self, name=os.path.expanduser(name), hub=hub), file.parent

    def base_config_and_tokenizer(self) -> tuple[Repository, Any, Any]:
        """An adapter may bring a vocabulary or a chat template of its own."""
        base, adapter = self.base_and_adapter()
        texts = self if adapter and self.optional_file("tokenizer_config.json") else base
        return base, base.config(), texts.tokenizer()

    def config(self) -> Any:
        return self.config_with({})[0]

    @_or_from_cache
    def config_with(self, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Also those of the `settings` that the config does not have."""
        with self.explained("config.json"), _any_unicode():
            if (
                Path(self.name).exists()
                and not Path(self.name, self.hub.get("subfolder", ""), "config.json").is_file()
            ):
                raise LoadError(
                    f"{self.name} is not a folder with a config.json. Give a model's folder or hub name."
                )
            config, unused = AutoConfig.from_pretrained(
                self.name,
                trust_remote_code=self.trust_remote_code,
                return_unused_kwargs=True,
                **self.hub,
                **copy.deepcopy(settings),
            )
        return self.unquantized(config), {name: each for name, each in settings.items() if name in unused}

    @staticmethod
    def unquantized(config: Any) -> Any:
        for each in (config, config.get_text_config(decoder=True)):
            if method := getattr(each, "quantization_config", None):
                raise quantized(f"its config names {dict(method).get('quant_method', 'a quantization')}")
        return config

    @_or_from_cache
    def generation_config(self) -> Any:
        """None where there are only weights."""
        with self.explained("generation_config.json"), _any_unicode():
            # As in transformers, a model that is in the cache works without the hub.
            if self.optional_file("generation_config.json"):
                return GenerationConfig.from_pretrained(self.name, **self.hub)
            if not self.optional_file("config.json"):
                return None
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
    def processor(self) -> Any:
        """For images or sound. If a model has only the parts of one, transformers finds its tokenizer."""
        from transformers import AutoFeatureExtractor, AutoProcessor  # which are slow to import
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        options = {"trust_remote_code": self.trust_remote_code, **self.hub}
        with self.explained("processor"), _any_unicode():
            found = AutoProcessor.from_pretrained(self.name, **options)
            if isinstance(found, PreTrainedTokenizerBase) and (
                file := self.optional_file("preprocessor_config.json")
            ):
                kind: Any = (
                    AutoFeatureExtractor
                    if "sampling_rate" in json.loads(file.read_bytes())
                    else AutoImageProcessor
                )
                return kind.from_pretrained(self.name, **options)
            return found

    @_or_from_cache
    def tensors(self, config: Any = None) -> dict[str, Source]:
        """Every tensor of the checkpoint. Files are downloaded if need be; only headers are read."""
        formats = weight_formats(
            self.variant, self.use_safetensors, getattr(config, "transformers_weights", None)
        )
        with self.explained("weights"):
            if Path(self.name).is_dir():
                folder = Path(self.name, self.hub.get("subfolder") or "")
                sets = (each.in_folder(folder) for each in formats)
                found = next((each for each in sets if each is not None), None)
            else:
                found = self._downloaded(formats)
            if found is None:
                names = " and no ".join(
                    name for each in formats for name in (each.single, each.index) if name
                )
                is_narrowed = self.variant is not None or self.use_safetensors is not None
                remedy = "Check variant= and use_safetensors=." if is_narrowed else "Download it again."
                raise LoadError(f"{self.name} has no {names}. {remedy}")
            for name in getattr(type(config), "extra_files", ()):
                found = {**found, **(read_header(path) if (path := self.optional_file(name)) else {})}
            return uncompiled(found, self.name)

    def optional_file(self, name: str) -> Path | None:
        """None too if the hub cannot be reached and the cache lacks it."""
        if Path(self.name).exists():
            path = Path(self.name, self.hub.get("subfolder") or "", name)
            return path if path.is_file() else None
        found = cached_file(self.name, name, **_QUIET, **self.hub)
        return Path(found) if found else None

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

    def _downloaded(self, formats: list[WeightFormat]) -> Mapping[str, Source] | None:
        unanswered = None
        files = [(each, name) for each in formats for name in (each.single, each.index) if name]
        for each, name in files:
            try:
                path = self._file(name)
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
            raise LoadError(f"{self.name} has no {name}, though its index lists it. Choose another revision.")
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
