import json
import textwrap

import pytest
import torch

from meshwright.hf import example_inputs
from meshwright.hf.repository import Repository
from meshwright.sharding.rules.custom import USERS_RULES
from meshwright.sharding.rules.registry import RULES
from tests.cli.checkpoints import CONFIGS, save_config, save_model

WRONG_RULE = """
    import torch
    import meshwright as mw

    running_sum = torch.ops.command_test.running_sum
    mw.register_rule(running_sum, "m n -> m n")  # wrong: n must stay whole

    def forward(x):
        return running_sum(x.sin()).relu()

    def build():
        return forward, (torch.arange(24.0).view(4, 6),), {}
"""


@torch.library.custom_op("command_test::running_sum", mutates_args=())
def running_sum(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


running_sum.register_fake(torch.empty_like)


@pytest.mark.parametrize("architecture", [name for name in CONFIGS if name != "BertModel"])
def test_the_example_has_the_checkpoints_weights_and_a_loss(architecture, tmp_path):
    saved = save_model(tmp_path, architecture)
    built = example_inputs.to_verify(Repository(str(tmp_path), {}, False), 2, None, None, train=True)
    assert len(list(built.model.parameters())) == len(list(saved.parameters()))  # ties are kept
    loss = built.model(**built.kwargs).loss
    assert loss.requires_grad
    torch.testing.assert_close(loss, saved(**built.kwargs).loss)


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("LlamaForCausalLM", "-n 3 --strategy tensor"),
        ("BertForMaskedLM", "--mesh dp=2,tp=2 --strategy dp=data,tp=tensor --train"),
    ],
)
def test_a_split_model_equals_one_device(architecture, flags, command, tmp_path):
    save_model(tmp_path / "model", architecture)
    outcome = command("verify", "model", *flags.split(), "--json")
    assert outcome.code == 0, outcome
    result = json.loads(outcome.out)
    assert result["ok"] is True and result["operator"] is None
    assert result["output_error"] < 1e-4
    if "--train" in flags:
        assert 0 < result["gradient_error"] < 1e-3


def test_a_wrong_rule_exits_with_1_and_names_the_operator(command, tmp_path, request):
    name = "command_test.running_sum"
    request.addfinalizer(lambda: (RULES.pop(name, None), USERS_RULES.pop(name, None)))
    (tmp_path / "wrong.py").write_text(textwrap.dedent(WRONG_RULE))
    call = ("verify", "wrong.py:build", "-n", 2, "--no-search", "--shard")
    assert command(*call, "x=tp,None").code == 0

    outcome = command(*call, "x=None,tp")
    assert outcome.code == 1
    assert name in outcome.out and "wrong.py:9" in outcome.out
    result = json.loads(command(*call, "x=None,tp", "--json").out)
    assert result["ok"] is False and result["operator"].startswith(name) and result["output_error"] > 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.py:build", "Give -n 2"),
        ("net.py:build -n 3 --mesh tp=2", "has 2 ranks, not 3"),
        ("config-only -n 2", "has no model.safetensors"),
    ],
)
def test_bad_input_exits_with_2(arguments, message, command, tmp_path):
    save_config(tmp_path / "config-only", "LlamaForCausalLM")
    outcome = command("verify", *arguments.split())
    assert (outcome.code, outcome.out) == (2, "")
    assert message in outcome.err
