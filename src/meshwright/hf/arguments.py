"""The arguments of transformers' `from_pretrained`: those that are used, ignored and refused."""

from __future__ import annotations

import copy
import difflib
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig

from meshwright.errors import LoadError, PlanError
from meshwright.hf.repository import HUB_OPTIONS, Repository
from meshwright.planning.options import Options

PLANNING_OPTIONS = tuple(inspect.signature(Options.parse).parameters)[1:-1]
_OWN = ("mesh", "dtype", "batch", "seq", "adapter", "model_class", "trust_remote_code", "progress", "compile")
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_WITHOUT_EFFECT = (
    *("low_cpu_mem_usage", "_fast_init", "offload_state_dict", "disable_mmap"),
    *("mirror", "resume_download", "tqdm_class"),
    "weights_only",  # nothing but weights is ever unpickled
)

_PLACES_ITSELF = (
    "Meshwright places the weights itself. Leave it out, and start one rank for each device with "
    "`meshwright launch -n N`; choose the devices with --devices, and limit their memory with memory="
)
_PLANS_ITSELF = 'Meshwright plans the split itself. Leave it out, and use mesh= and strategy="tensor"'
_REFUSED = {
    **dict.fromkeys(
        ("device_map", "device", "max_memory", "offload_folder", "offload_buffers"), _PLACES_ITSELF
    ),
    **dict.fromkeys(("tp_plan", "tp_size", "device_mesh", "distributed_config"), _PLANS_ITSELF),
    **dict.fromkeys(
        ("quantization_config", "load_in_8bit", "load_in_4bit"),
        'to quantize while loading, use quantize="int8" or "int4"; a quantized checkpoint needs no option',
    ),
    **dict.fromkeys(
        ("use_kernels", "kernel_config", "fusion_config"),
        "the device's backend chooses the kernels. Leave it out, or use compile=True",
    ),
    **dict.fromkeys(("from_tf", "from_flax"), "only torch's weights are read. Convert the model first"),
    "state_dict": "the weights come from files. Build the model, and pass it to parallelize with weights=",
    "output_loading_info": "weights that do not match are an error or a warning. Leave it out",
}


@dataclass(frozen=True)
class LoadArguments:
    torch_dtype: Any = None
    config: Any = None
    generation_config: Any = None
    variant: str | None = None
    use_safetensors: bool | None = None
    ignore_mismatched_sizes: bool = False
    key_mapping: dict[str, str] | None = None
    others: dict[str, Any] = field(default_factory=dict)
    """Settings of the config, and arguments of the model's constructor."""

    @classmethod
    def parse(cls, arguments: Mapping[str, Any]) -> LoadArguments:
        for name, reason in _REFUSED.items():
            if arguments.get(name) not in (None, False):
                raise LoadError(f"{name}= cannot be used: {reason}.")
        if not isinstance(arguments.get("generation_config"), GenerationConfig | None):
            raise LoadError("generation_config= takes a transformers.GenerationConfig.")
        if not isinstance(arguments.get("config"), PreTrainedConfig | str | os.PathLike | None):
            raise LoadError("config= takes a config of transformers, or the folder or hub name of one.")
        named = {each.name: arguments[each.name] for each in fields(cls)[:-1] if each.name in arguments}
        known = {*named, *_REFUSED, *_WITHOUT_EFFECT}
        return cls(**named, others={name: each for name, each in arguments.items() if name not in known})

    def read_config(self, repository: Repository) -> tuple[Any, dict[str, Any]]:
        """The config with the user's settings, and the arguments that are left for the model."""
        settings = {name: each for name, each in self.others.items() if name not in _IMPLEMENTATIONS}
        if isinstance(self.config, PreTrainedConfig):
            config, left = copy.deepcopy(self.config), settings
        elif self.config is None:
            config, left = repository.config_with(settings)
        else:
            other = replace(repository.without_gguf_file(), name=os.path.expanduser(self.config))
            config, left = other.config_with(settings)
        config.name_or_path = repository.full_name
        for name in list(left):
            # A model of several parts keeps settings such as `use_cache` in its text model's config.
            if owners := [
                each for each in (config, config.get_text_config(decoder=True)) if hasattr(each, name)
            ]:
                with repository.explained(f"config with {name}={left[name]!r}"):
                    setattr(owners[0], name, left.pop(name))
        return config, left | {name: self.others[name] for name in _IMPLEMENTATIONS if name in self.others}

    @property
    def changes_config(self) -> bool:
        return self.config is not None or any("layer" in name or "config" in name for name in self.others)


def require_known(left: Mapping[str, Any], config: Any, model_class: Any) -> None:
    """What is neither a setting nor an argument of the model's constructor is misspelt."""
    taken = [*_IMPLEMENTATIONS]
    if model_class is not None:
        parameters = inspect.signature(model_class.__init__).parameters.values()
        taken += [each.name for each in parameters if each.default is not each.empty]
    for name in (name for name in left if name not in taken):
        own = [each.name for each in fields(LoadArguments)[:-1]]
        names = [*PLANNING_OPTIONS, *_OWN, *HUB_OPTIONS, *own, *taken, *_WITHOUT_EFFECT, *config.to_dict()]
        likely = difflib.get_close_matches(name, names, n=1)
        hint = "Pass it to generate()." if hasattr(GenerationConfig(), name) else "Leave it out."
        raise PlanError(
            f"The option {name}= is not available: neither from_pretrained nor {type(config).__name__} has "
            f"it. {f'Did you mean {likely[0]}=?' if likely and 'generate' not in hint else hint}"
        )
