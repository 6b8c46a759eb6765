"""`list` and `build` for Ascend. Builds run against the stand-in in `cann.py`."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.errors import DeviceError
from meshwright.kernels.ascend.op_library import Unsupported, find_library
from meshwright.kernels.descriptor import Kernel, Tensor
from tests.kernels import cann
from tests.launch.helpers import eventually, has_ended, start_time_limits_when

CURRENT, LEGACY, CUSTOM = (
    "built-in/op_impl/ai_core/tbe",
    "op_impl/built-in/ai_core/tbe",
    "op_impl/ai_core/tbe",
)
PINS = {"*.up.weight": ("tp", None), "*.down.weight": (None, "tp")}


class Layer(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up, self.down = nn.Linear(24, hidden, bias=False), nn.Linear(hidden, 24, bias=False)

    def forward(self, x):
        return self.down(self.up(x).relu())


class Net(nn.Module):
    def __init__(self, hidden=64):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(hidden) for _ in range(3)))

    def forward(self, x):
        y = self.layers(x)
        return torch.cat([nn.functional.silu(y), y], 1).t().cumsum(0).tanh()


def save_plan(path, hardware="ascend-910b3", dtype=torch.float16, hidden=64, **options):
    model, x = Net(hidden).to(dtype), torch.ones(8, 24, dtype=dtype)
    mw.plan(model, (x,), mesh=mw.Mesh(tp=2), hardware=hardware, shard=PINS, search=False, **options).save(
        path
    )
    return path


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return save_plan(tmp_path_factory.mktemp("plans") / "plan.json")


@pytest.fixture
def kernels(command):
    def run(*arguments, code=0):
        outcome = command("kernels", *arguments, "--json")
        assert outcome.code == code, outcome.err
        return json.loads(outcome.out)

    return run


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Installs the stand-in. Gives what it was asked to do since the last look."""
    monkeypatch.setenv("TBE_IMPL_PATH", str(cann.install_library(tmp_path / "library")))
    monkeypatch.setenv("PYTHONPATH", str(cann.install_packages(tmp_path / "packages")))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CALLS", str(notes := tmp_path / "calls"))

    def take():
        lines = notes.read_text().splitlines() if notes.exists() else []
        notes.unlink(missing_ok=True)
        return list(map(json.loads, lines))

    return take


def of(listing, operator):
    return [kernel for kernel in listing["kernels"] if kernel["operator"] == operator]


def statuses(result):
    return {each["name"].partition("_")[0]: each["status"] for each in result["kernels"]}


def test_equal_kernels_of_ranks_and_layers_are_one(plan, kernels, command):
    listing = kernels("list", plan)
    assert (listing["soc"], listing["format_mode"]) == ("Ascend910B3", "plain")
    products = [(k["inputs"][1][0]["shape"], k["count"], k["ranks"]) for k in of(listing, "MatMulV2")]
    assert products == [([32, 24], 6, [0, 1]), ([24, 32], 6, [0, 1])]
    assert [(each["operator"], each["count"]) for each in listing["missing"]] == [("aten.cumsum", 2)]
    text = command("kernels", "list", plan).out
    assert "MatMulV2: 2 kernels, 12 calls" in text and "2 x aten.cumsum" in text and "unverified" in text


def test_uneven_shards_have_kernels_of_their_own(kernels, tmp_path):
    listing = kernels("list", save_plan(tmp_path / "odd.json", hidden=65))
    assert [(k["inputs"][0][0]["shape"], k["ranks"]) for k in of(listing, "Relu")] == [
        ([8, 33], [0]),
        ([8, 32], [1]),
    ]


def test_the_mode_and_the_chip_decide_the_formats(plan, kernels):
    def seen(*flags):
        listing = kernels("list", plan, *flags)
        x, weight, _ = (slot[0] for slot in of(listing, "MatMulV2")[0]["inputs"])
        assert weight["ori_shape"] == [32, 24]
        return x["format"], weight["shape"], sum(each["count"] for each in of(listing, "TransData"))

    assert seen() == ("ND", [32, 24], 0)
    assert seen("--format-mode", "private") == ("ND", [2, 2, 16, 16], 0)
    assert seen("--target", "Ascend310P3") == ("FRACTAL_NZ", [2, 2, 16, 16], 24)
    assert seen("--target", "Ascend310P3", "--format-mode", "plain") == ("FRACTAL_NZ", [2, 2, 16, 16], 36)


def test_the_plans_mode_counts_over_the_variable(command, tmp_path, monkeypatch):
    plan = save_plan(tmp_path / "plain.json", "ascend-310p3", format_mode="plain")
    monkeypatch.setenv("MS_FORMAT_MODE", "0")
    _, out, err = command("kernels", "list", plan)
    assert "(plain formats)" in out and "counts over MS_FORMAT_MODE" in err


def test_other_targets_have_other_names_and_gaps(kernels, tmp_path):
    plan = save_plan(tmp_path / "bfloat16.json", "h100", torch.bfloat16)
    listing = kernels("list", plan)
    assert (listing["target"], listing["missing"]) == ("cuda", [])
    assert [each["count"] for each in of(listing, "aten.linear")] == [6, 6]
    listing = kernels("list", plan, "--target", "ascend-910a")
    reasons = {each["operator"]: each["reason"] for each in listing["missing"]}
    assert not listing["kernels"] and "bfloat16" in reasons["aten.linear"]


def test_convolutions_run_in_their_private_formats(kernels, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(3, 20, 3, 2, (1, 0)), nn.BatchNorm2d(20), nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)
    )
    x = torch.ones(2, 3, 9, 9)
    mw.plan(model.eval(), (x,), mesh=mw.Mesh(tp=1), hardware="ascend-910b3").save(tmp_path / "conv.json")
    listing = kernels("list", "conv.json")
    (convolution,) = of(listing, "Conv2D")
    shapes = [slot[0]["shape"] for slot in (*convolution["inputs"], *convolution["outputs"])]
    assert shapes == [[2, 1, 9, 9, 16], [9, 2, 16, 16], [20], [2, 2, 5, 4, 16]]
    assert (convolution["attributes"]["pads"], convolution["attributes"]["strides"]) == (
        [1, 1, 0, 0],
        [1, 1, 2, 2],
    )
    assert not listing["missing"] and of(listing, "BNInfer") and of(listing, "MaxPoolV3")


def test_a_plan_for_two_chips_is_listed_one_at_a_time(command, kernels, tmp_path):
    plan = save_plan(tmp_path / "mixed.json", ["ascend-910b3", "ascend-910b2"])
    assert "Ascend910B3 and Ascend910B2" in command("kernels", "list", plan).err
    assert {
        tuple(each["ranks"]) for each in kernels("list", plan, "--target", "ascend-910b2")["kernels"]
    } == {(1,)}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--target", "tpu"], "--target tpu is not known"),
        (["--target", "ascend-910b"], "A2 family or an older chip"),
        (["--format-mode", "nz"], "not a format mode"),
        (["--target", "cpu", "--format-mode", "private"], "is for Ascend"),
        (["--target", "cpu", "--inputs-only"], "is for Ascend"),
        (["-n", "2"], "-n is for a model"),
        (["--inputs-only", "-o", "net.py"], "Cannot write to"),
        ([], f"system/HiAI/runtime/ops/{LEGACY}"),
    ],
)
def test_refusals(flags, words, plan, command):
    code, _, err = command("kernels", "build", plan, *flags)
    assert code == 2 and words in err


def test_the_library_is_looked_for_in_order(tmp_path, monkeypatch):
    def found():
        return find_library("Ascend910B3", warnings.append).bind(relu)

    x, warnings, opp = Tensor.plain((4,), "float16"), [], tmp_path / "opp"
    relu = Kernel("Relu", ((x,),), ((x,),))
    places = {"TBE_IMPL_PATH": "own", "ASCEND_CUSTOM_OPP_PATH": "custom", "ASCEND_OPP_PATH": "opp"}
    for variable, name in places.items():
        monkeypatch.setenv(variable, str(tmp_path / name))
    with pytest.raises(DeviceError, match=f"(?s)own\n.*custom/{CUSTOM}\n.*opp/{CURRENT}\n.*HiAI.*set_env"):
        found()
    cann.write(opp / "vendors/config.ini", "load_priority=first, second\n")
    for root, package, suffix in [
        (tmp_path / "system/HiAI/runtime/ops" / LEGACY, "impl", ""),
        (tmp_path / "system/Ascend/opp" / LEGACY, "impl", ""),
        (tmp_path / "system/Ascend/ascend-toolkit/latest/opp" / CURRENT, "impl", ""),
        (opp / CURRENT, "impl/ops_legacy", "-legacy"),
        (opp / "vendors/second" / CUSTOM, "second_impl", ""),
        (opp / "vendors/first" / CUSTOM, "first_impl", ""),
        (tmp_path / "custom" / CUSTOM, "custom_impl", ""),
        (tmp_path / "own", "impl", ""),
    ]:
        warnings.clear()
        cann.install_library(root, ["Relu"], package, suffix=suffix)
        binding = found()
        assert (binding.root, binding.module) == (root, f"{package.replace('/', '.')}.dynamic.relu")
        assert bool(warnings) == (root.name != "own")
    with pytest.raises(DeviceError, match="does not describe Ascend310P3"):
        find_library("Ascend310P3", print)


def test_a_kernel_that_the_library_cannot_take_is_not_bent_to_fit(calls):
    library, x = find_library("Ascend910B3", print), (Tensor.plain((4,), "float16"),)
    for kernel, words in [
        (Kernel("Relu", (x,), (x,), (("slope", 0.1),)), "no attribute slope"),
        (Kernel("Relu", (x, x), (x,)), "only 1 input"),
        (Kernel("Relu", ((Tensor.plain((4,), "int64"),),), (x,)), "takes no int64"),
        (Kernel("MatMulV2", (x,), (x,)), "needs the input x2"),
        (Kernel("ConcatD", (x,), (x,)), "needs an attribute concat_dim"),
    ]:
        with pytest.raises(Unsupported, match=words):
            library.bind(kernel)


def test_build_calls_each_function_as_the_op_info_file_says(plan, kernels, calls):
    result = kernels("build", plan)
    assert (result["built"], result["unsupported"], statuses(result)["Tanh"]) == (6, 1, "unsupported")
    assert [tool["status"] for tool in result["tools"]] == ["skipped", "skipped"]
    made = calls()
    by_operator = {call["operator"]: call for call in made}
    assert len(made) == 6 and {call["soc"] for call in made} == {"Ascend910B3"}
    for operator, expected in {
        "MatMulV2": {
            "transpose_x1": False,
            "transpose_x2": True,
            "offset_x": 0,
            "bias": None,
            "offset_w": None,
        },
        "Swish": {"scale": 1.0, "module": "impl.dynamic.swish", "mode": "static"},
        "ConcatD": {"concat_dim": 1, "tuples": ["input_values"], "module": "impl.concat_d"},
        "TransposeD": {"perm": [1, 0]},
    }.items():
        assert {key: by_operator[operator][key] for key in expected} == expected
    for call in made:
        folder, name = Path(result["folder"]), call["kernel_name"]
        assert (folder / f"kernel_meta/{name}.o").read_bytes() == b"ELF" + name.encode()
        for part in ("requests", "op_compiler"):
            assert kernels("check", folder / part / f"{name}.json")["kernels"][0]["name"] == name


def test_only_what_is_damaged_or_changed_is_built_again(plan, kernels, calls, cache_folder, tmp_path):
    kernels("build", plan)
    calls()
    assert kernels("build", plan, "-o", "elsewhere")["cached"] == 6 and not calls()
    assert len(list((tmp_path / "elsewhere/kernel_meta").glob("*.o"))) == 6
    entry = next(path for path in (cache_folder / "ascend-kernels").iterdir() if not path.suffix)
    entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert kernels("build", plan)["built"] == len(calls()) == 1
    with (tmp_path / "library/impl/dynamic/relu.py").open("a") as module:
        module.write("# a new release\n")
    kernels("build", plan)
    assert [call["operator"] for call in calls()] == ["Relu"]


def test_a_failure_loses_no_other_result(plan, kernels, calls, monkeypatch):
    monkeypatch.setenv("FAULTS", "Relu=crash,Swish=raise,ConcatD=short,TransposeD=silent")
    result = kernels("build", plan, code=1)
    details = {each["name"].partition("_")[0]: each["detail"] for each in result["kernels"]}
    words = {"Relu": "crashed", "Swish": "E80012", "ConcatD": "checksum", "TransposeD": "left no"}
    assert all(words[operator] in details[operator] for operator in words), details
    assert (result["ok"], result["built"], result["failed"]) == (False, 2, 4)
    assert "Traceback" in next(Path(result["folder"]).glob("logs/Swish*")).read_text()
    monkeypatch.delenv("FAULTS")
    result = kernels("build", plan)
    assert (result["cached"], result["built"]) == (2, 4)


def test_a_hung_build_is_ended_with_what_it_started(plan, kernels, calls, monkeypatch, tmp_path):
    monkeypatch.setenv("TBE_IMPL_PATH", str(cann.install_library(tmp_path / "small", ["Relu"])))
    monkeypatch.setenv("FAULTS", "Relu=hang")
    notes = tmp_path / "calls"
    start_time_limits_when(monkeypatch, lambda: notes.exists() and "helper" in notes.read_text())
    assert "over 1 s" in kernels("build", plan, "--timeout", "1", code=1)["kernels"][0]["detail"]
    (helper,) = (call["helper"] for call in calls() if "helper" in call)
    eventually(lambda: has_ended(helper), "the build's child to end")


def test_the_compilers_run_once_when_they_are_installed(plan, kernels, calls, monkeypatch, tmp_path):
    def tools(plan, code=0):
        return [
            (tool["status"], tool["detail"])
            for tool in kernels("build", plan, "-o", "out", code=code)["tools"]
        ]

    cann.install_tools(tmp_path / "bin")
    assert [status for status, _ in tools(plan)] == ["built", "built"]
    ran = [(call["tool"], call["soc"], call["kernels"]) for call in calls() if "tool" in call]
    assert ran == [("op_compiler", "Ascend910B3", 6), ("atc", "Ascend910B3", 6)]
    assert [status for status, _ in tools(plan)] == ["cached", "cached"] and not calls()
    monkeypatch.setenv("FAULTS", "op_compiler=exit,atc=partial")
    first, second = tools(save_plan(tmp_path / "other.json", hidden=32), code=1)
    assert "duplicate kernels" in first[1] and "left no ConcatD_" in second[1]
    assert [call["kernels"] for call in calls() if "tool" in call] == [6, 6]  # none of the first plan's


def test_the_inputs_need_no_library(plan, kernels, tmp_path):
    assert kernels("build", plan, "--inputs-only", "-o", "out")["written"] == 7
    listed = {kernel["name"] for kernel in kernels("list", plan)["kernels"]}
    assert {path.stem for path in (tmp_path / "out/op_compiler").iterdir()} == listed
    assert [kernel["operator"] for kernel in kernels("check", "out/singleop.json")["kernels"]].count(
        "MatMulV2"
    ) == 2
