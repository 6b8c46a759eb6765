"""A split Hugging Face model. It keeps its class, and with it transformers' `generate`."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache, GenerationConfig, GenerationMixin

from meshwright.capture.own_forward import own_forward
from meshwright.errors import MeshwrightError
from meshwright.hf import logit_pruning, sampling
from meshwright.hf.compat import GenerationBackports, cache_argument, cache_in
from meshwright.hf.context_length import check_length
from meshwright.hf.fine_tuning import FineTuning
from meshwright.hf.input_shapes import settle_problem_type
from meshwright.hf.state import STATE as STATE
from meshwright.hf.stopping import AgreedCriteria
from meshwright.planning.options import Options
from meshwright.runtime.engine import Engine
from meshwright.runtime.graph_replay import NotReplayable
from meshwright.runtime.guards.shard_access import gathering_for_methods
from meshwright.runtime.local_inputs.batch import Call
from meshwright.runtime.module import call_split, engine_of
from meshwright.torch_compat import tree_leaves

_MEDIA = frozenset({"pixel_values", "pixel_values_videos", "input_features"})
_OWN_LOOP = "it brings a loop of its own, in which the ranks could come to differ"
_OTHER_LOOP = "the model has its own loop"
_UNSUPPORTED = {
    "cache_implementation": "the split KV cache is the default, growing one",
    "assistant_model": _OWN_LOOP,
    "prompt_lookup_num_tokens": _OWN_LOOP,
    "assistant_early_exit": _OWN_LOOP,
    "custom_generate": _OWN_LOOP,
    "penalty_alpha": _OWN_LOOP,
    "dola_layers": _OWN_LOOP,
    "constraints": _OWN_LOOP,
    "force_words_ids": _OWN_LOOP,
}


class SplitPretrainedModel(GenerationBackports, FineTuning):
    config: Any
    generation_config: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        engine = engine_of(self)
        if not _MEDIA.isdisjoint(kwargs):
            _require_media(self, kwargs)
        if args or cache_in(kwargs) is None:
            args, kwargs = with_cache(self, engine.planner.options, args, kwargs)
        if engine.is_trusted and engine.ran_as_written:  # and may have changed what the next graph reads
            engine.check(engine.arguments((), {}))
        with logit_pruning.step(cache_in(kwargs)):
            return call_split(self, (args, kwargs))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own `generate`. Every rank passes the same inputs; sampling follows rank 0's seed."""
        engine, generate = engine_of(self), getattr(super(), "generate", None)
        if generate is None:
            raise MeshwrightError(
                f"{type(self).__name__} has no generate(). Call the model, or load one with a head for "
                "language through model_class=."
            )
        with engine.world.lock:
            _refuse_unsupported(self, args, kwargs)
            _require_media(self, kwargs)
            given = tree_leaves((args, dict(sorted(kwargs.items()))))
            engine.check(engine.arguments([each for each in given if isinstance(each, torch.Tensor)], {}))
            _check_prompt(self.config, args, kwargs)
            device = engine.world.device
            args = tuple(_moved(each, device) for each in args)
            kwargs = {name: _moved(each, device) for name, each in kwargs.items()}
            engine.world.align_random_state()
            # The prompt is whole even for a model that otherwise gets local inputs.
            is_local = engine.searched.execution.data_axes is not None
            with gathering_for_methods(self), engine.trusting() if is_local else contextlib.nullcontext():
                return generate(*args, **kwargs)

    @functools.wraps(GenerationMixin._sample)  # transformers reads its signature
    def _sample(self, input_ids: Any, **kwargs: Any) -> Any:
        with _decoding(engine_of(self), input_ids):
            return self._sample_together(input_ids, **kwargs)

    def _sample_together(self, input_ids: Any, **kwargs: Any) -> Any:
        loop, engine = super()._sample, engine_of(self)  # type: ignore[misc]
        is_usual = loop.__func__ is GenerationMixin._sample
        is_plain = is_usual and not engine.planner.options.memory
        with logit_pruning.loop(self, input_ids, cache_in(kwargs) if is_plain else None, kwargs):
            if replays := engine.replays:
                obstacle = sampling.obstacle_in(self, replays, input_ids, kwargs) if is_usual else _OTHER_LOOP
                try:
                    replays.require(obstacle)
                except NotReplayable as agreed:
                    replays.say_once(str(agreed))
                else:
                    return sampling.Sampling(self, replays, input_ids, **kwargs).run()
            return loop(input_ids, **kwargs)

    @functools.wraps(GenerationMixin._beam_search)
    def _beam_search(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if replays := engine_of(self).replays:
            replays.say_once("beam search reorders the cache in each step")
        with _decoding(engine_of(self), input_ids):
            return super()._beam_search(input_ids, *args, **kwargs)  # type: ignore[misc]

    def _get_stopping_criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = super()._get_stopping_criteria(*args, **kwargs)  # type: ignore[misc]
        return AgreedCriteria(criteria, engine_of(self).world)

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """Of this rank. transformers would count a quantized weight as dense."""
        return sum(each.nbytes for each in (*self.parameters(), *(self.buffers() if return_buffers else ())))

    def _for_a_step(self, call: Call) -> Call:
        return with_cache(self, engine_of(self).planner.options, tuple(call[0]), dict(call[1]))


@contextlib.contextmanager
def _decoding(engine: Engine, ids: torch.Tensor) -> Iterator[None]:
    """One check serves a whole loop, in which the ranks compare each token.

    It comes after the model's own preparations, which may choose the first tokens and set attributes.
    """
    engine.check(engine.arguments([ids], {}))
    with engine.trusting():
        yield


def _refuse_unsupported(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    given = (each for each in (*args, kwargs.get("generation_config")) if isinstance(each, GenerationConfig))
    config = next(given, getattr(model, "generation_config", None))
    for option, reason in _UNSUPPORTED.items():
        if kwargs.get(option, getattr(config, option, None)) not in (None, "dynamic", "hybrid"):
            raise MeshwrightError(f"generate({option}=...) cannot be used with a split model: {reason}.")


def _require_media(model: Any, kwargs: dict[str, Any]) -> None:
    """The text model of a checkpoint with several parts would take an image, and pay it no attention."""
    is_text_model = type(model.config).__name__.endswith("TextConfig")
    for name in _MEDIA.difference(inspect.signature(own_forward(model)).parameters) if is_text_model else ():
        if kwargs.get(name) is not None:
            raise MeshwrightError(
                f"{type(model).__name__} reads only text, and would ignore {name}. If the checkpoint has "
                "more parts, load it with model_class=transformers.AutoModelForMultimodalLM."
            )


def _check_prompt(config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """An encoder's input is not in the decoder's context."""
    given = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    ids = [each for each in given if isinstance(each, torch.Tensor) and not each.is_floating_point()]
    for prompt in () if config.is_encoder_decoder else (*ids, kwargs.get("inputs_embeds")):
        if prompt is not None and prompt.ndim > 1:
            check_length(config, prompt.shape[1])


def _moved(argument: Any, device: torch.device) -> Any:
    return argument.to(device) if isinstance(argument, torch.Tensor) else argument


def with_cache(
    model: Any, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Names the arguments, and passes the cache that the model would make, so that it stays split."""
    names = list(inspect.signature(forward := own_forward(model)).parameters)
    if len(args) > len(names) or kwargs.keys() & set(names[: len(args)]):
        return args, kwargs
    kwargs = dict(zip(names, args, strict=False)) | kwargs
    if isinstance(kwargs.get("labels"), torch.Tensor) and options.train:
        settle_problem_type(model, kwargs["labels"].dtype)
    # A model that is being trained, or that gets local inputs, makes no cache unless it is asked to.
    is_plain = options.train or options.has_local_inputs
    if is_plain and kwargs.get("use_cache") is None and ("use_cache" in names or model.can_generate()):
        kwargs["use_cache"] = False
    config = model.config.get_text_config(decoder=True)
    wanted = getattr(config, "use_cache", False) if kwargs.get("use_cache") is None else kwargs["use_cache"]
    can_cache = (
        model.can_generate()
        and not model.config.is_encoder_decoder
        and model._supports_default_dynamic_cache()
    )
    if wanted and can_cache and cache_in(kwargs) is None and (name := cache_argument(forward)):
        kwargs[name] = DynamicCache(config=config)
    return (), kwargs
