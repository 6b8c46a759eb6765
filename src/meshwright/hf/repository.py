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
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from huggingface_hub import is_offline_mode
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)
from transformers.utils.hub import cached_file

from meshwright.capture.patching import replaced
from meshwright.errors import LoadError, MeshwrightError
from meshwright.hf import load_errors
from meshwright.hf.downloads import Downloads
from meshwright.hf.gguf import names as gguf_names
from meshwright.hf.weight_files import uncompiled, weight_formats
from meshwright.weights.safetensors_file import read_header
from meshwright.weights.sources import Source

if TYPE_CHECKING:
    from meshwright.hf.gguf.model import GgufModel

T = TypeVar("T")
P = ParamSpec("P")

HUB_OPTIONS = (
    *("revision", "token", "cache_dir", "local_files_only", "force_download", "proxies"),
    *("subfolder", "gguf_file"),
)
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

    @functools.cached_property
    def gguf(self) -> GgufModel | None:
        """The model, if it is in GGUF files. They are downloaded if need be."""
        if not (paths := self._gguf_paths()):
            return None
        from meshwright.hf.gguf.model import GgufModel  # other models need not wait for this import

        with self.explained("GGUF file"):
            return GgufModel(paths)

    @property
    def full_name(self) -> str:
        """A name that needs no `gguf_file=`, for an adapter to find its base by."""
        if not self.gguf:
            return self.name
        if found := gguf_names.on_hub(self.name, self.hub):
            return "/".join(found)
        return str(self.gguf.path.absolute())

    def without_gguf_file(self) -> Repository:
        return replace(self, hub=self._options)

    def base_and_adapter(self) -> tuple[Repository, Path | None]:
        """If this is an adapter: the model that it was trained on, and the adapter's folder."""
        try:
            file = self.optional_file(ADAPTER_CONFIG)
        except Exception:  # the name or the hub is at fault, and reading the config will say how
            file = None
        if file is None:
            return self, None
        with self.explained(ADAPTER_CONFIG):
            if Path(self.name).is_dir() and self.optional_file(self.hub.get("gguf_file") or "config.json"):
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
        texts = self.without_gguf_file() if adapter and self.optional_file("tokenizer_config.json") else base
        return base, base.config(), texts.tokenizer()

    def config(self) -> Any:
        return self.config_with({})[0]

    @_or_from_cache
    def config_with(self, settings: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Also those of the `settings` that the config does not have."""
        if self.gguf:
            with self.explained("config"):
                config, unused = self.gguf.config_with(settings)
            config.name_or_path = self.full_name
            return config, {name: each for name, each in settings.items() if name in unused}
        with self.explained("config.json"), _any_unicode():
            if (
                Path(self.name).exists()
                and not Path(self.name, self.hub.get("subfolder", ""), "config.json").is_file()
            ):
                raise LoadError(
                    f"{self.name} is not a folder with a config.json. Give a model's folder, hub name or "
                    ".gguf file."
                )
            config, unused = AutoConfig.from_pretrained(
                self.name,
                trust_remote_code=self.trust_remote_code,
                return_unused_kwargs=True,
                **self._options,
                **copy.deepcopy(settings),
            )
        return config, {name: each for name, each in settings.items() if name in unused}

    @_or_from_cache
    def generation_config(self) -> Any:
        """None where there are only weights."""
        if self.gguf:
            return self.gguf.generation_config()
        with self.explained("generation_config.json"), _any_unicode():
            # As in transformers, a model that is in the cache works without the hub.
            if self.optional_file("generation_config.json"):
                return GenerationConfig.from_pretrained(self.name, **self._options)
            if not self.optional_file("config.json"):
                return None
            return GenerationConfig.from_pretrained(
                self.name, "config.json", _from_model_config=True, **self._options
            )

    @_or_from_cache
    def tokenizer(self) -> Any:
        if self.gguf:
            with self.explained("tokenizer"):
                return self.gguf.tokenizer()
        with self.explained("tokenizer"), _any_unicode():
            return AutoTokenizer.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code, **self._options
            )

    @_or_from_cache
    def processor(self) -> Any:
        """For images or sound. If a model has only the parts of one, transformers finds its tokenizer."""
        if self.gguf:
            return self.tokenizer()
        from transformers import AutoFeatureExtractor, AutoProcessor  # which are slow to import
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        options = {"trust_remote_code": self.trust_remote_code, **self._options}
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
        if self.gguf:
            return self.gguf.tensors()
        formats = weight_formats(
            self.variant, self.use_safetensors, getattr(config, "transformers_weights", None)
        )
        with self.explained("weights"):
            if Path(self.name).is_dir():
                folder = Path(self.name, self.hub.get("subfolder") or "")
                sets = (each.in_folder(folder) for each in formats)
                found = next((each for each in sets if each is not None), None)
            else:
                found = Downloads(self.name, self._options).weights(formats)
            if found is None:
                names = " and no ".join(
                    name for each in formats for name in (each.single, each.index) if name
                )
                is_narrowed = self.variant is not None or self.use_safetensors is not None
                remedy = "Check variant= and use_safetensors=." if is_narrowed else "Download it again."
                remedy = load_errors.gguf_hint(self.name) or remedy
                raise LoadError(f"{self.name} has no {names}. {remedy}")
            for name in getattr(type(config), "extra_files", ()):
                found = {**found, **(read_header(path) if (path := self.optional_file(name)) else {})}
            return uncompiled(found, self.name)

    def optional_file(self, name: str) -> Path | None:
        """None too if the hub cannot be reached and the cache lacks it."""
        if gguf_names.is_file_name(self.name):
            return None
        if Path(self.name).exists():
            path = Path(self.name, self.hub.get("subfolder") or "", name)
            return path if path.is_file() else None
        found = cached_file(self.name, name, **_QUIET, **self._options)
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

    @property
    def _options(self) -> dict[str, Any]:
        return {name: each for name, each in self.hub.items() if name != "gguf_file"}

    @_or_from_cache
    def _gguf_paths(self) -> list[Path]:
        with self.explained("GGUF file"):
            if not (found := gguf_names.on_hub(self.name, self.hub)):
                return gguf_names.on_disk(self.name, self.hub)
            downloads = Downloads(found[0], self._options | {"subfolder": ""})
            return list(map(downloads.required, gguf_names.parts_of(found[1])))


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
