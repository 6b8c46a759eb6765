"""A model sees the device that it is planned for, although this machine has none."""

import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.testing import assert_close

import meshwright as mw
from meshwright.capture.call import Arguments, State
from meshwright.capture.model import capture
from meshwright.capture.trace import Setting
from meshwright.devices.profiles import load_profile
from meshwright.errors import CaptureError, DeviceError
from meshwright.planning.plan import as_module

MESH = mw.Mesh(tp=2)
TARGETS = pytest.mark.parametrize(("hardware", "kind"), [("h100", "cuda"), ("ascend-910b3", "npu")])


def graph_of(model, *args, kind="cuda", autocast=None, train=False):
    module, call = as_module(model), Arguments(args, {}, State(), kind, train)
    call.autocast = autocast
    return capture(module, call, Setting(MESH, train, device_type=kind))


def kinds(graph):
    return [op.kind.removeprefix("aten.") for op in graph.ops]


def dtypes(graph):
    return [output.dtype for output in graph.outputs]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.sin() if hidden.is_cuda else hidden.cos() if x.is_cpu else hidden.tanh())


@TARGETS
def test_the_model_sees_the_device_of_the_profile(hardware, kind):
    def model(x):
        made = [x, x * 2, torch.ones(3, device=x.device), x.new_zeros(2), torch.tensor([1.0], device=kind)]
        made += [torch.arange(3).to(x.device), torch.ones(2).type_as(x), getattr(x.cpu(), kind)()]
        host = [
            x.cpu(),
            x.to("cpu") + 1,
            torch.ones(2),
            torch.tensor([1, 2]),
            x.cpu()[0],
            x.to(torch.ones(1)),
        ]
        seen = [(t.device.type, getattr(t, f"is_{kind}"), t.is_cpu, t.get_device()) for t in made + host]
        assert seen == [(kind, True, False, 0)] * 8 + [("cpu", False, True, -1)] * 6
        assert x.device == torch.device(kind, 0) and str(x.device) == f"{kind}:0"
        return x + made[4]

    assert mw.plan(model, (torch.ones(4, 4),), mesh=MESH, hardware=hardware).device_type == kind


@pytest.mark.parametrize(("hardware", "taken"), [("h100", "sin"), ("ascend-910b3", "tanh"), (None, "cos")])
def test_a_plan_keeps_its_device_type_and_runs_another_devices_own_branches(hardware, taken, tmp_path):
    model, x = Branching(), torch.randn(4, 8)
    made = mw.plan(model, (x,), mesh=MESH, hardware=hardware, shard={"up.weight": ("tp", None)})
    made.save(tmp_path / "plan.json")
    plan = mw.Plan.load(tmp_path / "plan.json")
    assert taken in kinds(plan._placed.graph) and plan.summary().device_type == made.device_type
    assert "device_type" not in json.loads((tmp_path / "plan.json").read_text())["plan"]["hardware"][0]
    assert_close(mw.simulate(plan, model, (x,)), model(x))


def test_verify_says_whose_branches_it_ran():
    verdict = mw.verify(Branching(), (torch.randn(4, 8),), mesh=MESH, hardware="h100")
    assert verdict.ok and "planned for cuda" in str(verdict)


def test_the_cache_keeps_the_plans_of_device_types_apart(tmp_path):
    found = []
    for kind in ("cuda", "npu"):
        (tmp_path / "same.json").write_text(json.dumps({"base": "h100", "device_type": kind}))
        found.append(
            mw.plan(torch.sin, (torch.ones(4),), mesh=MESH, hardware=tmp_path / "same.json").device_type
        )
    assert found == ["cuda", "npu"]


def test_a_profile_has_its_bases_device_type_or_none(tmp_path):
    rates = {name: getattr(load_profile("h100"), name) for name in load_profile("h100").__struct_fields__}
    path = tmp_path / "own.json"
    for fields, kind in (({"base": "ascend-910b3"}, "npu"), (rates | {"device_type": None}, "cpu")):
        path.write_text(json.dumps({name: each for name, each in fields.items() if each is not None}))
        assert mw.plan(torch.sin, (torch.ones(4),), mesh=MESH, hardware=path).device_type == kind
    path.write_text('{"base": "h100", "device_type": "cuda:0"}')
    with pytest.raises(DeviceError, match="device_type cannot be 'cuda:0'"):
        load_profile(path)


def mixed_precision(x, w):
    y = F.linear(x, w)
    with torch.autocast(x.device.type, enabled=False):
        exact = x @ w
    loss = F.cross_entropy(y, torch.zeros(len(y), dtype=torch.long, device=x.device))
    return y, F.layer_norm(y, (4,)), y.softmax(-1), y.sum(), y**2, y.square(), loss, exact, x.cpu() @ w.cpu()


@pytest.mark.parametrize("kind", ["cuda", "npu"])
@pytest.mark.parametrize("train", [False, True])
def test_autocast_follows_the_targets_rules(kind, train):
    graph = graph_of(
        mixed_precision, torch.ones(4, 4), torch.eye(4), kind=kind, autocast=torch.bfloat16, train=train
    )
    assert dtypes(graph) == ["bfloat16", *["float32"] * 8]


def test_autocast_on_a_cpu_is_the_cpus():
    args = (torch.ones(4, 4), torch.eye(4))
    with torch.autocast("cpu"):
        expected = [str(each.dtype).removeprefix("torch.") for each in mixed_precision(*args)]
    assert dtypes(graph_of(mixed_precision, *args, kind="cpu", autocast=torch.bfloat16)) == expected


@TARGETS
def test_a_model_switches_autocast_by_the_targets_name_alone(hardware, kind):
    def model(x):
        with torch.autocast(kind, torch.float16):
            assert torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
            own = x @ x
        with torch.autocast("cpu", enabled=False):
            outer = x @ x
        with torch.autocast(kind, enabled=False), torch.autocast("cpu", torch.bfloat16):
            return own, outer, x @ x, x.cpu() @ x.cpu()

    with torch.autocast("cpu", torch.bfloat16):
        plan = mw.plan(model, (torch.ones(4, 4),), mesh=MESH, hardware=hardware)
    assert dtypes(plan._placed.graph) == ["float16", "bfloat16", "float32", "bfloat16"]


def test_a_function_with_its_own_backward_is_called_under_the_targets_autocast():
    class Doubled(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(context, x):
            return x * 2

    x = torch.ones(4, 4, requires_grad=True)
    graph = graph_of(lambda x: Doubled.apply(x @ x), x, autocast=torch.float16, train=True)
    assert dtypes(graph) == ["float32"] and graph.ops[-1].get("autocast").name == "float16"


def test_only_what_would_differ_goes_to_the_host():
    def model(x):
        noise = torch.randn(x.shape[0], 4) + torch.empty(4).uniform_()
        return x + noise.to(x.device) + torch.rand_like(x) + torch.arange(4).cuda(), x.sum().cpu()

    graph = graph_of(model, torch.ones(3, 4))
    assert kinds(graph).count("meshwright.draw_on_host") == 2 and "rand" in kinds(graph)
    assert graph.result[2] == (("leaf", 0), ("host", ("leaf", 1)))


def test_a_branch_that_launches_its_own_kernel_gives_way_to_the_cpus_with_a_warning():
    def model(x):
        return x.data_ptr() if x.is_cuda else x.cos()

    with pytest.warns(UserWarning, match="on cuda cannot be captured.*takes a tensor's address"):
        plan = mw.plan(model, (torch.ones(4),), mesh=MESH, hardware="h100")
    assert plan.device_type == "cpu"
    with pytest.raises(CaptureError, match=r"torch\.library\.custom_op"):
        graph_of(model, torch.ones(4), autocast=torch.bfloat16)


@pytest.mark.parametrize("kind", ["cuda", "npu"])
def test_capture_changes_nothing_for_other_threads_or_afterwards(kind):
    def state():
        switches = [
            (torch.is_autocast_enabled(t), torch.get_autocast_dtype(t)) for t in ("cpu", "cuda", "xpu")
        ]
        functions = (torch.is_autocast_enabled, torch.get_autocast_dtype, torch.autocast.__init__)
        return switches, functions, dict(vars(FakeTensor)), torch._C._get_privateuse1_backend_name()

    def elsewhere():
        with pytest.raises(RuntimeError, match="npu"):
            torch.is_autocast_enabled("npu")
        return torch.ones(2).device.type, torch.is_autocast_enabled("cuda")

    def model(x):
        answers = []
        (thread := threading.Thread(target=lambda: answers.append(elsewhere()))).start()
        thread.join()
        raise ValueError(answers[0])

    before = state()
    with pytest.raises(CaptureError, match=r"ValueError: \('cpu', False\)"):
        graph_of(model, torch.ones(4), kind=kind, autocast=torch.bfloat16)
    assert state() == before


def test_operators_of_torchs_own_layers_have_the_same_line_whoever_calls():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(2, 4)
    first = mw.plan(model, (x,), mesh=MESH)
    second = mw.plan(model, (x,), mesh=MESH, hardware="h100")
    assert [op.line for op in first.ops] == [op.line for op in second.ops]
    assert first.ops[0].line.startswith("linear.py:")
