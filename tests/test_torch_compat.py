"""torch's private names: all are in `torch_compat`, and each does on this torch what we need of it."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.nn.utils import get_total_norm as imported_early
from torch.testing import assert_close
from torch.utils import checkpoint
from torch.utils._device import DeviceContext

from meshwright import torch_compat as compat

COMPAT = Path(compat.__file__)
aten = torch.ops.aten


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_names_in(source):
    optimizer = torch.optim.SGD([torch.ones(1)])
    samples = (torch.ones(1), nn.RNN(1, 1), nn.BatchNorm1d(1), aten.add.Tensor, aten.add, optimizer)
    attributes = {name for each in samples for name in dir(each) if is_private(name)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(node, 'module', None) or ''}.{each.name}".strip(".") for each in node.names]
        elif isinstance(node, ast.Attribute):
            paths = [re.sub(r"\(.*\)", "()", ast.unparse(node))]
            if node.attr in attributes and not paths[0].startswith("self."):
                yield paths[0]
        else:
            continue
        for path in paths:
            root, *names = path.split(".")
            if root in ("torch", "dist") and "aten" not in names and any(map(is_private, names)):
                yield path


def test_no_other_module_names_something_private():
    files = [path for path in COMPAT.parent.rglob("*.py") if path != COMPAT]
    found = {path.name: names for path in files if (names := sorted(private_names_in(path.read_text())))}
    assert len(files) > 100 and not found


@pytest.mark.parametrize(
    "source",
    ["import torch._C", "from torch.utils import _pytree", "torch._C.x", "m._parameters", "op._schema"],
)
def test_the_search_finds_a_private_name(source):
    assert list(private_names_in(source))


def test_each_entry_says_where_it_is_known():
    source = COMPAT.read_text()
    entries = [
        node
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef | ast.Assign | ast.AnnAssign)
        and list(private_names_in(ast.unparse(node)))
        and not ast.unparse(node).startswith("_")
    ]
    lines = source.splitlines()
    texts = ["\n".join(lines[node.lineno - 1 : node.end_lineno]) for node in entries]
    assert len(texts) > 30 and not [text for text in texts if not re.search(r"# .*\b2\.\d+", text)]


class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        raise LookupError


class Noting(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **kwargs or {})


def test_the_switches_of_torch_function():
    loud = compat.make_subclass(Loud, torch.ones(2))
    for switch in (compat.without_subclass_overrides, compat.without_torch_function):
        with switch():
            assert loud.sum().item() == 2
            with compat.with_torch_function(), pytest.raises(LookupError):
                loud.sum()
    quiet = type("Quiet", (torch.Tensor,), {"__torch_function__": compat.NO_TORCH_FUNCTION})
    assert type(compat.make_subclass(quiet, torch.ones(2)) + 1) is torch.Tensor


def test_the_switches_of_the_dispatcher():
    x = torch.ones(2, 2)
    assert not compat.is_observed()
    with Noting() as mode:
        assert compat.is_observed() and compat.dispatch_modes() == [mode]
        for switch in (compat.without_torch_dispatch, compat.without_dispatch_modes):
            with switch():
                x.neg()
        x.abs()
    assert mode.seen == [aten.abs.default]
    with torch.autocast("cpu"), compat.without_autocast(), compat.with_python_dispatcher():
        assert (x @ x).dtype == torch.float32
    with compat.without_view_tracking():
        x.add_(1)
    assert compat.version_of(x) == 0 and compat.version_of(x.add_(1)) == 1


def test_what_is_switched_on():
    def state():
        return compat.is_in_func_transform(), compat.is_in_dual_level(), compat.default_device()

    assert state() == (False, False, None) and compat.is_forward_ad_enabled()
    with forward_ad.dual_level(), DeviceContext("meta"):
        assert state() == (False, True, torch.device("meta"))
    assert torch.vmap(lambda x: x + compat.is_in_func_transform())(torch.zeros(1)).item() == 1


def test_operators():
    assert isinstance(aten.add, compat.OpOverloadPacket) and isinstance(aten.add.Tensor, compat.OpOverload)
    assert compat.schema_of(aten.add_.Tensor).is_mutable
    assert [compat.qualified_name(each) for each in (aten.mm, aten.mm.default)] == [
        "aten::mm",
        "aten.mm.default",
    ]
    assert compat.has_kernel("aten::mm", "CPU") and not compat.has_kernel("aten::cudnn_convolution", "CPU")
    assert compat.autocast_kernel(aten.neg.default, "cpu") is None
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert compat.autocast_kernel(aten.mm.default, "cpu")(x, x).dtype == torch.bfloat16
    assert compat.foreach_norm([x], 2)[0].item() == 2


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn():
    given = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert_close(compat.onednn_linear(*given), nn.functional.linear(*given))


def test_tensors():
    first, second = torch.zeros(1, requires_grad=True), torch.ones(2)
    first.register_hook(print)
    first.register_post_accumulate_grad_hook(repr)
    assert [list(each.values()) for each in compat.gradient_hooks(first)] == [[print], [repr]]
    assert compat.GRAD_DESCRIPTOR.__get__(first) is None
    compat.swap_contents(third := torch.zeros(1), second)
    assert third.tolist() == [1, 1]
    kind = type("Wrapper", (torch.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: NotImplemented)})
    wrapper = compat.make_wrapper_subclass(kind, (2,))
    vars(wrapper)[compat.IS_PARAMETER] = True
    assert compat.is_wrapper(wrapper) and not compat.is_wrapper(first) and isinstance(wrapper, nn.Parameter)
    assert compat.tree_leaves(compat.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_fake_tensors_and_symbolic_sizes():
    with compat.FakeTensorMode():
        fake = torch.ones(2)
        assert isinstance(fake, compat.FakeTensor)
        with pytest.raises(compat.DATA_DEPENDENT_ERRORS):
            fake.nonzero()
    env, source = ShapeEnv(), compat.size_source("size")
    symbol = env.create_symbol(5, source, DimDynamic.DYNAMIC)
    assert compat.expression_of(env.create_symintnode(symbol, hint=5, source=source) * 2) == 2 * symbol
    assert compat.is_functorch_file(torch.vmap.__code__.co_filename)


def test_modules():
    norm = nn.BatchNorm1d(2)
    assert [vars(norm)[name] for name in compat.WEIGHT_TABLES] == list(compat.weight_tables(norm))
    assert compat.parameter_table(norm)["bias"] is norm.bias and "running_var" in compat.buffer_table(norm)
    assert compat.child_table(outer := nn.Sequential(norm)) is vars(outer)[compat.CHILD_TABLE]
    assert type(norm).forward is compat.BATCH_NORM_FORWARD and hasattr(norm, compat.MODULE_CALL)
    with pytest.raises(ValueError, match="2D or 3D"):
        compat.check_batch_norm_input(norm, torch.ones(2))
    norm.register_forward_hook(print)
    norm.register_full_backward_pre_hook(repr)
    assert (compat.hooks_of(norm).in_forward, compat.hooks_of(norm).in_backward) == ([print], [repr])
    with nn.modules.module.register_module_forward_pre_hook(print):
        assert compat.global_hooks().in_forward == [print]
        assert compat.global_hooks().forward_pre in compat.global_hook_tables().values()
    layer = nn.RNN(1, 1)
    compat.parameter_table(layer)["bias_hh_l0"] = new = nn.Parameter(torch.ones(1))
    compat.refresh_flat_weights(layer)
    assert layer._flat_weights[-1] is new


def test_autograd():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            compat.after_backward(lambda: seen.append("after"))
            seen.append((compat.function_of(context), compat.backward_task() != -1))
            return 2 * gradient

    Double.apply(torch.ones((), requires_grad=True)).backward()
    assert seen == [(Double, True), "after"] and compat.backward_task() == -1
    assert issubclass(Double, compat.FUNCTION_BASE) and hasattr(checkpoint, compat.CHECKPOINT_GENERATOR)


def test_the_wrapped_methods_are_the_ones_that_torch_calls(monkeypatch):
    seen = []

    def noting(function):
        return lambda *args, **kwargs: seen.append(function.__name__) or function(*args, **kwargs)

    owners = (nn.Module, torch.amp.GradScaler)
    names = ["_load_from_state_dict", "_unscale_grads_"]
    for owner, name in zip(owners, names, strict=True):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    compat.wrap_state_loading(noting)
    compat.wrap_unscaling(torch.amp.GradScaler, noting)
    layer, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(layer.parameters())
    layer.load_state_dict(layer.state_dict())
    scaler.scale(layer(torch.ones(1))).backward()
    scaler.unscale_(optimizer)
    assert seen == names
    optimizer.register_step_post_hook(print)
    assert [list(each.values()) for each in compat.step_hooks(optimizer)] == [[], [print]]


def test_the_total_norm_is_wrapped_wherever_it_has_been_imported():
    original, layer = imported_early, nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    compat.wrap_total_norm(lambda _: lambda *_: torch.tensor(7.0))
    try:
        norms = [
            imported_early([]),
            nn.utils.get_total_norm([]),
            nn.utils.clip_grad_norm_(layer.parameters(), 1),
        ]
    finally:
        compat.wrap_total_norm(lambda _: original)
    assert norms == [7, 7, 7] and imported_early([torch.ones(4)]) == 2


def test_process_groups_and_pipelines():
    from torch.distributed.pipelining import Schedule1F1B

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        compat.default_store().set("key", "value")
        (before,) = compat.collectives_begun().values()
        dist.all_reduce(torch.ones(1))
        assert list(compat.collectives_begun().values()) == [before + 1]
    finally:
        dist.destroy_process_group()
    stage = SimpleNamespace(stage_index=0, num_stages=2, group_size=2, group_rank=0, submod=None)
    assert sorted(compat.pipeline_order(Schedule1F1B(stage, 2))) == [0, 1]


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="this is not a CUDA build of torch")
def test_the_names_of_cuda_builds():
    assert hasattr(torch._C, "_cuda_endAllocateToPool") and hasattr(torch._C, "_ensureCUDADeviceGuardSet")


@pytest.mark.exhaustive
def test_inductor():
    mode = compat.FakeTensorMode(shape_env=ShapeEnv())
    with mode:
        arguments = [torch.empty(3)]
        module = make_fx(lambda x: (x.sin() + 1,), tracing_mode="real", pre_dispatch=True)(*arguments)
    with compat.inductor_options({}):
        compiled = compat.load_compiled(compat.compile_ahead(module, arguments, mode))
    assert_close(compiled(x := torch.randn(3))[0], x.sin() + 1)
    assert callable(compat.vector_isa_class().check_build)
