"""Splits one subject as `parallelize` does, on ranks that are threads, and compares it with the whole."""

import copy
import math

import torch

import meshwright as mw
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.parallelize import parallelize_in
from tests.sweep.subject import MASKED, backward, described, forward, generate

OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-3
"""Of the largest magnitude in the tensor."""
NOISE = 1e-6
"""Also allowed: this much for an output, and this share of the model's largest gradient for a gradient."""

OPTIONS = {"strategy": "tensor", "train": True}
"""One split serves all checks: its calls under `no_grad` get programs for inference."""


class Differs(Exception):
    pass


def trial(subject, ranks=(2, 3)):
    """The fields of the subject's row. A fault ends the trial."""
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
                _compare(check(split), expected[name])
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


def _compare(got, expected):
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
            torch.testing.assert_close(got[name], wanted, rtol=0, atol=tolerance, equal_nan=True)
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
