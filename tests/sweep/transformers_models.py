"""A tiny model of each of transformers' architectures, with calls that the unsplit model takes."""

import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.sweep import example_inputs
from tests.sweep.config_overrides import ARGUMENTS, CLASSES, GENERATE_OPTIONS, NEED_DECODER_PROMPT, WIDTHS_OF
from tests.sweep.example_inputs import Size
from tests.sweep.small_configs import WIDTHS, fit_rotary_sections, shrink
from tests.sweep.special_inputs import SPECIAL, special_call
from tests.sweep.subject import (
    NEW_TOKENS,
    NotBuilt,
    Subject,
    backward,
    described,
    forward,
    generate,
    randomized,
)

EXAMPLE, SECONDS = Size(2, 12), (Size(3, 14, stretch=1), Size(3, 14))
_MOST_PARAMETERS = 25e6
_TASKS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "CAUSAL_LM")


def names():
    return sorted(
        modeling_auto.MODEL_MAPPING_NAMES.keys() | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    )


def subject(name):
    failures = []
    for widths in [WIDTHS_OF[name]] if name in WIDTHS_OF else WIDTHS:
        try:
            return _with_calls(name, _model(name, widths))
        except Exception as error:
            failures.append(str(error) if isinstance(error, NotBuilt) else described(error))
    raise NotBuilt(" | ".join(dict.fromkeys(failures)))


def _class_of(name):
    """The one that generates, except for encoders, which have such a head but are not used with it."""
    if name in CLASSES:
        return getattr(transformers, CLASSES[name])
    tasks = _TASKS[:-1] if name in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES else _TASKS
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks]
    found = next(table[name] for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES) if name in table)
    return getattr(transformers, found if isinstance(found, str) else found[0])


def _model(name, widths):
    kind = _class_of(name)
    config = shrink(transformers.AutoConfig.for_model(name, **copy.deepcopy(ARGUMENTS.get(name, {}))), widths)
    with torch.device("meta"):
        empty = kind(copy.deepcopy(config))
    if (count := sum(each.numel() for each in empty.parameters())) > _MOST_PARAMETERS:
        largest, tensor = max(empty.named_parameters(), key=lambda item: item[1].numel())
        raise NotBuilt(f"it still has {count:,} parameters, such as {largest} {list(tensor.shape)}")
    if sections := fit_rotary_sections(empty):
        config.get_text_config().rope_parameters["mrope_section"] = sections
    torch.manual_seed(0)
    return randomized(kind(config))


def _with_calls(name, model):
    example, second = _call(name, model, [EXAMPLE]), _call(name, model, SECONDS)
    backward(copy.deepcopy(model), second)
    if not model.can_generate():
        return Subject(model, example, second)
    prompt = _prompt(name, model, example)
    try:
        generate(copy.deepcopy(model), prompt)
    except Exception as error:
        return Subject(model, example, second, gaps=[f"the unsplit `generate` fails: {described(error)}"])
    return Subject(model, example, second, prompt)


def _call(name, model, sizes):
    """The first that runs, gives finite numbers, and depends on the image or sound that it holds."""
    failures = []
    has_cache = "use_cache" in example_inputs.parameters(model.forward)
    for size in sizes:
        torch.manual_seed(size.batch)
        calls = [special_call(name, model, size)] if name in SPECIAL else example_inputs.calls(model, size)
        for call, medium in calls:
            call = call | ({"use_cache": False} if has_cache else {})
            try:
                _require_oracle(model, call, medium)
                return call
            except Exception as error:
                failures.append(described(error))
    raise NotBuilt(" / ".join(each[:200] for each in dict.fromkeys(failures)))


def _require_oracle(model, call, medium):
    outputs = forward(model, call)
    if not any(each.numel() for each in outputs.values()) or any(
        each.isnan().any() for each in outputs.values()
    ):
        raise NotBuilt("it gives no numbers")
    if medium:
        others = forward(model, call | {medium: 30 * call[medium].flip(-1)})
        if all(torch.equal(outputs[name], others[name]) for name in outputs):
            raise NotBuilt(f"it ignores {medium}")


def _prompt(name, model, example):
    left_out = {"use_cache", "decoder_input_ids"} - (
        {"decoder_input_ids"} if name in NEED_DECODER_PROMPT else set()
    )
    prompt = {key: each for key, each in example.items() if key not in left_out}
    if "input_ids" in prompt and "attention_mask" in prompt and not model.config.is_encoder_decoder:
        prompt["attention_mask"] = prompt["attention_mask"].flip(1)  # a decoder is padded on the left
    if model.config.is_encoder_decoder and model.generation_config.decoder_start_token_id is None:
        prompt["decoder_start_token_id"] = 2
    options = {
        "min_new_tokens": NEW_TOKENS,
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    return prompt | GENERATE_OPTIONS.get(name, options)
