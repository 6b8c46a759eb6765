import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from meshwright.planning.reshards import moves
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("typical_machine")

MESH = mw.Mesh(x=2, y=3)
A, B = torch.randn(6, 5), torch.randn(5, 7)


def propagate(function, *args, mesh=MESH, **options):
    plan = mw.plan(function, args, mesh=mesh, search=False, **options)
    assert_close(mw.simulate(plan, function, args), function(*args))
    assert plan.ops and all(op.validate() for op in plan.ops)
    return plan


def mappings(op):
    return [each.dims_mapping for each in (*op.inputs, *op.outputs)]


def test_shard_op_spreads_to_the_other_tensors():
    matmul = mw.shard_op(torch.matmul, MESH, [("x", "y"), None], chunk_id=3)
    (op,) = propagate(matmul, A, B).ops
    assert mappings(op) == [[0, 1], [1, -1], [0, -1]]
    assert (op.outputs[0].partial, op.chunk_id, op.mesh) == ([1], 3, MESH)
    assert [each.is_annotated for each in op.inputs] == [True, False]
    assert op.implementation == "result's dim 0 split over x, sum split over y"
    assert "chunk 3" in str(op) and "dims_mapping=[0, 1], partial=[]" in str(op)


def test_a_pin_on_a_result_spreads_backwards_into_the_weights():
    class Net(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x).relu()
            mw.shard_tensor(hidden, MESH, (None, "y"))
            return hidden.add_(1)

    linear = propagate(Net(5, 7), A).ops[0]
    assert (linear.tensor("weight").dims_mapping, linear.tensor("bias").dims_mapping) == ([1, -1], [1])
    assert linear.tensor("weight").is_parameter


def test_keyword_arguments_and_each_kind_of_result():
    def run(a, b):
        first = mw.shard_op(
            lambda x, *, y: {"p": x @ y, "n": 3}, MESH, {"y": (None, "x")}, [("y", None), None]
        )
        pair = mw.shard_op(
            lambda x, scale: (x * scale, x.t()), MESH, [None, None], [("x", None), ("x", None)]
        )
        return pair(first(a, y=b)["p"], scale=2)

    assert mappings(propagate(run, A, B).ops[0])[1] == [-1, 0]


def test_a_spec_for_a_list_is_for_each_of_its_tensors():
    (op,) = propagate(mw.shard_op(torch.cat, MESH, [(None, "y")]), [A, A + 1]).ops
    assert mappings(op) == [[-1, 1]] * 3


def test_an_annotation_that_cannot_hold_warns():
    def written(a):
        b = a * 2
        b[0] = 0
        return mw.shard_tensor(b, MESH, ("x", None))

    with pytest.warns(UserWarning, match=r"test_annotations.py:\d+: this annotation has no effect"):
        propagate(written, A)


def test_layouts_meet_by_the_cheapest_collective():
    def kinds(*specs):
        def run(a, b):
            x = mw.shard_tensor(a, MESH, (None, "x")) @ mw.shard_tensor(b, MESH, ("x", None))
            for spec in specs:
                x = mw.shard_tensor(x.neg(), MESH, spec)
            return x

        return [each.kind for each in propagate(run, A, B).summary().collectives]

    assert kinds(("x", None), (None, "x")) == ["reduce-scatter", "all-to-all", "all-gather"]


class Stages(nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second, self.meshes = nn.Linear(5, 8), nn.Linear(8, 3), (first, second)

    def forward(self, x):
        first, second = self.meshes
        hidden = mw.shard_op(lambda x: self.first(x).relu(), first, None, [(None, first.names[0])])(x)
        return mw.shard_op(self.second, second, [(second.names[0], None)], chunk_id=1)(hidden) + hidden.sum()


@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "holders"),
    [
        (mw.Mesh.of([0, 1, 2], ("y",)), mw.Mesh.of([3, 4, 5], ("y",)), [0, 1, 2]),
        (mw.Mesh.of([1, 4], ("x",)), mw.Mesh.of([5], ("y",)), [1, 4]),
    ],
    ids=["rows", "a column and a rank"],
)
def test_operators_and_their_weights_live_on_their_sub_meshes(first, second, holders, search):
    model = Stages(first, second)
    plan = mw.plan(model, (A,), mesh=MESH, search=search)
    linears = [op for op in plan.ops if "linear" in op.name]
    assert [(op.mesh, op.chunk_id) for op in linears] == [(first, 0), (second, 1)]
    assert all(op.validate() for op in plan.ops)
    assert [rank for rank, size in enumerate(plan.summary().weights[0].bytes) if size] == holders
    assert_close(mw.simulate(plan, model, (A[:1],)), model(A[:1]))
    assert mw.verify(model, (A,), mesh=MESH, search=search).ok


@pytest.mark.grid(every=2)
@pytest.mark.parametrize(
    ("mesh", "first", "second", "holders"),
    [
        (mw.Mesh(tp=4), mw.Mesh.of([0, 1], ("tp",)), mw.Mesh.of([2, 3], ("tp",)), [0, 1]),
        (mw.Mesh(tp=6), mw.Mesh.of([1, 3, 5], ("y",)), mw.Mesh.of([2, 3], ("x",)), [1, 3, 5]),
        (mw.Mesh(a=2, b=4), mw.Mesh.of([[2, 3], [6, 7]], ("a", "b")), mw.Mesh(x=8), [2, 3, 6, 7]),
        (mw.Mesh.of([9, 4, 7, 5], ("tp",)), mw.Mesh.of([7, 5], ("tp",)), mw.Mesh.of([9], ("tp",)), [1, 2]),
    ],
    ids=["halves", "a stride and a block", "a square", "other ranks"],
)
def test_a_sub_mesh_need_not_be_a_slice(mesh, first, second, holders, tmp_path):
    model, options = Stages(first, second), {"mesh": mesh, "shard": {"x": (mesh.names[0], None)}}
    mw.plan(model, (A,), **options).save(tmp_path / "plan.json")
    plan = mw.Plan.load(tmp_path / "plan.json")
    assert plan.mesh == mesh and all(op.validate() for op in plan.ops)
    assert [op.mesh.ranks for op in plan.ops if "linear" in op.name] == [first.ranks, second.ranks]
    assert [rank for rank, size in enumerate(plan.summary().weights[0].bytes) if size] == holders
    assert_close(mw.simulate(plan, model, (A[:1],)), model(A[:1]))
    assert mw.verify(model, (A,), **options).ok


def test_pins_by_name_nested_axes_and_empty_shards():
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 9))
    plan = propagate(model, A, shard={"0.w*": (("x", "y"), None)})
    assert plan.summary().weights[0].bytes == (20, 20, 0, 20, 20, 0)
    assert mappings(propagate(model, A, shard={"input": ("y", None)}).ops[-1])[-1] == [1, -1]
    assert mw.verify(model, (A,), mesh=MESH, shard={"0.weight": (("y", "x"), None), "input": ("y", None)}).ok


@pytest.mark.parametrize(
    ("function", "shard", "message"),
    [
        (
            lambda a: mw.shard_tensor(a, MESH, ("x",)),
            {},
            r"test_annotations.py:\d+: .* 1 entries for a tensor of 2",
        ),
        (lambda a: mw.shard_tensor(a, MESH, ("x", "x")), {}, "uses the axis 'x' twice"),
        (lambda a: mw.shard_tensor(a, MESH, ("z", None)), {}, "names the axis 'z'"),
        (lambda a: mw.shard_tensor(a, mw.Mesh(x=2), ("x", None)), {}, "nor a slice of it"),
        (lambda a: mw.shard_tensor(a, mw.Mesh(x=7), ("x", None)), {}, "not within the plan's"),
        (mw.shard_op(torch.neg, MESH, [None, None]), {}, "in_specs has 2 specs for 1"),
        (mw.shard_op(torch.neg, MESH, None, [None, None]), {}, "out_specs has 2 specs for 1"),
        (mw.shard_op(lambda a: "text", MESH), {}, "returns a str"),
        (mw.shard_op(lambda a: (a, 3), MESH, None, [None, ("x",)]), {}, "has a spec for a int"),
        (lambda a: a, {"b*": ("x", None)}, "matches no parameter and no argument"),
    ],
)
def test_a_bad_annotation_is_refused(function, shard, message):
    with pytest.raises(mw.MeshwrightError, match=message):
        mw.plan(function, (A,), mesh=MESH, shard=shard)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dims_mapping": [0]}, "has length 1"),
        ({"dims_mapping": [2, -1]}, "the axis 2 is out of range"),
        ({"dims_mapping": [0, 0]}, "the axis 0 is used twice"),
        ({"mesh": mw.Mesh(x=6)}, "is not the operator's mesh"),
        ({"dims_mapping": [-1, 0]}, "do not agree with the operator's rule"),
    ],
)
def test_validate_names_the_check_the_tensor_and_the_line(change, message):
    (op,) = propagate(lambda a, b: a @ b, A, B, shard={"a": ("x", None)}).ops
    with pytest.raises(mw.MeshwrightError, match=rf"test_annotations.py:\d+\), tensor input:0: .*{message}"):
        op.replace({"input:0": change}).validate()
    assert op.replace({"input:0": change | {"shape": None}}, chunk_id=1).validate() and op.chunk_id == 0


def test_validate_refuses_an_operator_that_lacks_a_tensor():
    (op,) = propagate(lambda a, b: a @ b, A, B, shard={"a": ("x", None)}).ops
    with pytest.raises(mw.MeshwrightError, match="it has 2 tensors, and the operator has 3"):
        op.replace(outputs=()).validate()


def sliced(x, axes, starts, ends):
    for axis, start, end in zip(axes, starts, ends, strict=True):
        x = torch.ops.aten.slice(x, axis, start, end)
    return x


def unsqueezed(x, axis):
    for each in axis:
        x = x.unsqueeze(each)
    return x


PADDLE = {
    "matmul": lambda x, y, trans_x, trans_y: x @ y,
    "elementwise": lambda x, y=1: x + y,
    "sum": lambda x, axis, keep_dim: x.sum(axis, keep_dim),
    "softmax": lambda x, axis: x.softmax(axis),
    "layer_norm": lambda x, w, b, epsilon, begin_norm_axis: F.layer_norm(
        x, (shape := x.shape[begin_norm_axis:]), w.view(shape), b.view(shape)
    ),
    "embedding": lambda ids, table, **_: F.embedding(ids.long(), table),
    "transpose": lambda x, perm: x.permute(perm),
    "reshape": lambda x, shape: x.reshape([size or x.shape[dim] for dim, size in enumerate(shape)]),
    "split": lambda x, axis, num=None, sections=None: x.chunk(num, axis) if num else x.split(sections, axis),
    "concat": lambda *xs, axis: torch.cat(xs, axis),
    "slice": sliced,
    "squeeze": lambda x, axis: x.squeeze(axis) if axis else x.squeeze(),
    "unsqueeze": unsqueezed,
    "flatten": lambda x, start_axis, stop_axis: x.flatten(start_axis, stop_axis),
}


def test_propagation_agrees_with_paddle():
    path = ROOT.parent / "shared/data/paddle_spmd_cases.json"
    if not path.exists():
        pytest.skip("Paddle's cases are not beside the checkout")
    for case in json.loads(path.read_text()):
        mesh = mw.Mesh(**{f"m{axis}": size for axis, size in enumerate(case["mesh_shape"])})
        given, expected = [each["dims_mapping"] for each in case["inputs"]], case["expect"]
        specs = [[None if axis < 0 else mesh.names[axis] for axis in each] for each in given]
        function = mw.shard_op(lambda *xs, case=case: PADDLE[case["op"]](*xs, **case["attrs"]), mesh, specs)
        args = [torch.empty(each["shape"], device="meta") for each in case["inputs"]]
        plan = mw.plan(function, args, mesh=mesh, search=False)
        # Paddle moves at least a rank's shard for each axis that it takes off a dim.
        paddles = sum(
            4
            * math.prod(
                size if axis < 0 else math.ceil(size / mesh.shape[axis])
                for size, axis in zip(arg.shape, have, strict=True)
            )
            for arg, have, want in zip(args, given, expected["inputs"], strict=True)
            for before, after in zip(have, want, strict=True)
            if before not in (-1, after)
        )
        steps = [m for m in moves(plan._placed, plan.mesh) if m.position < len(plan._placed.graph.ops)]
        sent = [plan._costs.largest_bytes(m.value, m.step.before) for m in steps if m.step.communicates]
        assert sum(sent) <= paddles, case
        if not paddles:
            # Paddle's layer norm also returns the mean and the variance.
            results = expected["outputs"][:1] if case["op"] == "layer_norm" else expected["outputs"]
            for tensor, result in zip(plan.ops[-1].outputs, results, strict=True):
                assert (tensor.dims_mapping, tensor.partial) == (
                    result["dims_mapping"],
                    result["partial_on"],
                ), case
