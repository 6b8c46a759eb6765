"""Schemes that have no reader, and checkpoints that are damaged or disagree with their configs."""

import json
import random
import warnings

import pytest
import torch

from meshwright.errors import LoadError
from meshwright.hf.example_inputs import to_plan
from meshwright.hf.repository import Repository
from tests.quantization.checkpoints import CASES, edited, quantized_in, sources_in

UP = "model.layers.0.mlp.up_proj"


def of_weights(**changes):
    return lambda settings: settings["config_groups"]["group_0"]["weights"].update(changes)


def setting(**changes):
    return lambda settings: settings.update(changes)


@pytest.mark.parametrize(
    ("case", "change", "name"),
    [
        ("gptq_int4", setting(quant_method="aqlm"), "aqlm"),
        ("gptq_int4", setting(quant_method=None), "a scheme without a quant_method"),
        ("gptq_int4", setting(bits=3), "GPTQ of 3 bits"),
        ("gptq_int4", setting(dynamic={"+:.*": {"bits": 2}}), "GPTQ of 2 bits"),
        ("gptq_int4", setting(format="marlin"), "GPTQ in the format marlin"),
        ("gptq_int4", setting(rotation="hadamard"), "GPTQ with rotation"),
        ("awq", setting(version="gemv"), "AWQ in the layout gemv"),
        ("ct_w4a16", of_weights(type="float"), "compressed-tensors with weights of type float and 4 bits"),
        ("ct_w4a16", setting(transform_config={"u": 1}), "compressed-tensors with a transform_config"),
        (
            "ct_w8a8",
            setting(sparsity_config={"format": "sparse-24"}),
            "compressed-tensors in the format sparse",
        ),
        ("fp8_blocks", setting(expert_dtype="fp4"), "FP8 with experts in fp4"),
        ("nf4", setting(load_in_4bit=False, load_in_8bit=True), "bitsandbytes of 8 bits"),
    ],
)
def test_a_scheme_without_a_reader_is_named_before_the_weights_are_looked_for(tmp_path, case, change, name):
    (folder := edited(case, tmp_path, change)).joinpath("model.safetensors").unlink()
    for use in (sources_in, lambda _: to_plan(Repository(str(folder), {}, False), 1, 4, None, False)):
        with pytest.raises(LoadError, match=f"is quantized with {name}.* quantize="):
            use(folder)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("gptq_int4", setting(bits=8), r"scales has shape \[4, 64\], and the config needs \[2, 64\]"),
        ("gptq_int4", setting(group_size=64), "scales has shape"),
        ("gptq_whole_rows", setting(bits=8), "qzeros has shape"),
        ("gptq_int4", setting(quant_method="awq", format=None), "scales has shape"),
        ("gptq_int4", setting(bits="4"), r"is not valid \(Expected `int`, got `str` - at `\$.bits`\)"),
        ("gptq_int4", setting(dynamic={"(": {}}), "is not valid"),
        ("gptq_int4", setting(quant_method="mxfp4"), "none of them is stored as mxfp4 stores it"),
        ("awq", dict.clear, "holds .*qweight.*, and no quantization_config says how"),
        ("fp8_blocks", dict.clear, "float8_e4m3fn.*, and no quantization_config says how"),
        ("nf4", dict.clear, "uint8.*, and no quantization_config says how"),
        ("mxfp4", dict.clear, "holds .*_blocks.*, and no quantization_config says how"),
        ("fp8_blocks", setting(weight_block_size=[16, 16]), "weight_scale_inv has shape"),
        ("ct_w4a16", of_weights(symmetric=False), "it has no .*weight_zero_point"),
        (
            "ct_w4a16_asym",
            of_weights(symmetric=True),
            "has zero points, though the config calls it symmetric",
        ),
        ("ct_w4a16", of_weights(num_bits=8), "weight_packed has shape"),
        ("ct_w8a8", of_weights(type="float"), "weight is stored as torch.int8"),
    ],
)
def test_a_config_that_disagrees_with_the_weights(tmp_path, case, change, message):
    with pytest.raises(LoadError, match=message):
        sources_in(edited(case, tmp_path, change))


@pytest.mark.parametrize(
    ("case", "damage", "message"),
    [
        ("gptq_int4", lambda t: t.pop(f"{UP}.qzeros"), f"it has no {UP}.qzeros"),
        ("gptq_act_order", lambda t: t.pop(f"{UP}.g_idx"), f"it has no {UP}.g_idx"),
        (
            "gptq_act_order",
            lambda t: t[f"{UP}.g_idx"][3].fill_(2),
            f"g_idx of {UP}.* names a group that it lacks",
        ),
        ("awq", lambda t: t[f"{UP}.scales"][1, 5].fill_(torch.nan), f"{UP} in .* not finite"),
        ("awq", lambda t: t.update({f"{UP}.weight": torch.ones(128, 64)}), "both quantized and not"),
        ("awq", lambda t: t.update({"model.layers.0.mlp.act.scales": torch.ones(128)}), "scaled activations"),
        ("fp8_blocks", lambda t: t.pop(f"{UP}.weight_scale_inv"), f"it has no {UP}.weight_scale_inv"),
        ("fp8_blocks", lambda t: t[f"{UP}.weight"].view(torch.uint8)[9, 9].fill_(255), "holds NaN"),
        ("nf4", lambda t: t[f"{UP}.weight.quant_state.bitsandbytes__nf4"].fill_(200), "is damaged"),
        ("mxfp4", lambda t: t["model.layers.0.mlp.experts.down_proj_scales"].fill_(255), "not finite"),
    ],
)
def test_damaged_weights(tmp_path, case, damage, message):
    with pytest.raises(LoadError, match=message):
        for source in quantized_in(edited(case, tmp_path, tensors=damage)).values():
            source.read({})


def places(tree):
    for key, each in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if key != "meta":
            yield tree, key
            yield from places(each) if isinstance(each, dict | list) else ()


@pytest.mark.grid(keep="^(gptq_dynamic|awq|ct_w4a16_asym|fp8_blocks|nf4_double)$")
@pytest.mark.parametrize("case", CASES)
def test_any_change_gives_weights_or_a_load_error(tmp_path, case):
    draws, outcomes = random.Random(case), set()
    values = [None, 0, -1, 1, 3, 8, 2**70, 0.5, True, "", "x", "re:(", [], [0, 0], [1], {}, {"a": 1}]

    def change_setting(settings):
        owner, key = draws.choice(list(places(settings)))
        owner[key] = json.loads(json.dumps(draws.choice(values)))

    def change_tensor(tensors):
        old = tensors.pop(key := draws.choice(sorted(each for each in tensors if "proj" in each)))
        flat = old.flatten()
        noise = torch.randint(256, (old.nbytes,), dtype=torch.uint8).view(old.dtype).view(old.shape)
        new = draws.choice([None, flat[:0], flat[1:], flat[0], old[None], old.double(), noise])
        tensors |= {} if new is None else {key: new.clone()}

    for turn in range(24):
        folder = edited(case, tmp_path, *[(change_setting, None), (None, change_tensor)][turn % 2])
        try:
            with warnings.catch_warnings(action="ignore"):
                for source in quantized_in(folder).values():
                    assert source.read({}).shape == source.shape
            outcomes.add("read")
        except LoadError:
            outcomes.add("refused")
    assert "refused" in outcomes
