"""Splits one subject as `parallelize` does, on ranks that are threads, and compares it with the whole."""

import copy
import math

import torch
from torch.utils._pytree import tree_map_only

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from tests.sweep.subject import MASKED, Subject, backward, described, forward, generate

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
"""Of the largest magnitude in the tensor."""
NOISE = 1e-6
"""Also allowed: this much for an output, and this share of the model's largest gradient for a gradient."""
FLOAT64_STRICTNESS = 1e4
"""Every tolerance is so many times smaller for a model that has to be compared in float64."""
_NUDGES = 24

OPTIONS = {"strategy": "tensor", "train": True}
"""One split serves all checks: its calls under `no_grad` get programs for inference."""


class Differs(Exception):
    pass


def trial(subject, ranks=(2, 3)):
    """The fields of the subject's row. A fault ends the trial."""
    row = _trial(subject, ranks, strictness=1)
    if row["verdict"] == "wrong" and _rounding_alone_differs(subject):
        wide = tree_map_only(torch.Tensor, _widened, (subject.example, subject.second, subject.prompt))
        model = copy.deepcopy(subject.model).double()
        row = _trial(Subject(model, *wide, subject.gaps), ranks, FLOAT64_STRICTNESS) | {"in_float64": True}
    return row


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _rounding_alone_differs(subject):
    """Whether the unsplit model fails against itself when its weights change in their last digit.

    One input of a ReLU that lies at zero, or one near tie in a max pool, is enough for that.
    """
    results = []
    for seed in range(_NUDGES + 1):
        model, generator = copy.deepcopy(subject.model), torch.Generator().manual_seed(seed)
        for each in model.parameters() if seed else ():
            each.data.mul_(1 + 1e-7 * torch.randn(each.shape, generator=generator))
        results.append(backward(model, subject.second) | _gradients(model))
        try:
            _compare(results[-1], results[0], strictness=1)
        except Differs:
            return True
    return False


def _trial(subject, ranks, strictness):
    checks = {"gradients": lambda model: backward(model, subject.second) | _gradients(model)}
    if subject.prompt:
        checks["generate"] = lambda model: generate(model, subject.prompt)
    else:
        checks["inference"] = lambda model: forward(model, subject.second)
    # A model that keeps state has to see the same calls, in the same order, as its split copy.
    whole = copy.deepcopy(subject.model)
    expected = {name: check(whole) for name, check in checks.items()}
    row, stages = {"generates": bool(subject.prompt), "gaps": subject.gaps}, []

    def work(world):
        model, example = copy.deepcopy((subject.model, subject.example))
        split = parallelize_in(world, model, (), example, None, None, OPTIONS)
        share = _elements(map(mw.local, split.parameters())) / _elements(model.parameters())
        for name, check in checks.items():
            if name != "inference" or world.size == 2:
                stages.append(name)
                _compare(check(split), expected[name], strictness)
        if world.size == 2:
            row["share"] = max(row.get("share", 0), round(share, 3))
            row["pieces"] = _why_in_pieces(split)

    for size in ranks:
        stages.append("parallelize")
        try:
            run_ranks(size, work)
        except Exception as error:
            return row | _fault(error, f"on {size} ranks, {stages[-1]}")
    return row | {"verdict": "equal"}


def _why_in_pieces(split):
    notes = [note for note in mw.plan_of(split).summary().notes if "as written" in note]
    return next((note for note in notes if ": it calls " not in note), "".join(notes[:1]))


def _gradients(model):
    parameters = model.named_parameters()
    return {f"gradient of {name}": mw.whole(each.grad) for name, each in parameters if each.grad is not None}


def _elements(tensors):
    return sum(each.numel() for each in tensors)


def _compare(got, expected, strictness):
    gradients = {name for name in got | expected if name.startswith("gradient of ")}
    if unmatched := got.keys() ^ expected.keys():
        raise Differs(f"only one model has {min(unmatched)}, and {len(unmatched) - 1} more")
    largest = max((_magnitude(expected[name]) for name in gradients), default=0)
    for name, wanted in expected.items():
        tolerance = 0
        if name in gradients:
            tolerance = GRADIENT_TOLERANCE * _magnitude(wanted) + NOISE * largest
        elif wanted.is_floating_point() or wanted.is_complex():
            tolerance = OUTPUT_TOLERANCE * _magnitude(wanted, below=MASKED) + NOISE
        try:
            torch.testing.assert_close(got[name], wanted, rtol=0, atol=tolerance / strictness, equal_nan=True)
        except AssertionError as error:
            raise Differs(f"{name}: {' '.join(str(error).split())}") from None


def _magnitude(tensor, below=math.inf):
    sizes = tensor.to_dense().abs().flatten()
    return float(torch.cat([sizes[sizes < below], sizes.new_zeros(1)]).max())


def _fault(error, stage):
    verdict = (
        "wrong"
        if isinstance(error, Differs)
        else "refused"
        if isinstance(error, mw.MeshwrightError)
        else "crashed"
    )
    return {"verdict": verdict, "detail": f"{stage}: {described(error)}"}
