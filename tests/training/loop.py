"""One training loop, for the whole model and for a split one."""

import torch
from torch.testing import assert_close

import meshwright as mw
from meshwright.capture.trace import loss_in
from meshwright.distributed.thread_world import run_ranks
from meshwright.runtime.module import SplitModule
from meshwright.runtime.parallelize import parallelize_in
from tests import helpers  # noqa: F401


def adamw(model):
    """A large epsilon keeps it from magnifying gradients that are zero but for rounding."""
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, weight_decay=0.1)


def train(model, batches, optimizer=None, plain=False):
    """Each step's loss and norm, and the weights after the last. With `plain`, through `loss.backward()`."""
    optimizer, is_split, log = optimizer or adamw(model), isinstance(model, SplitModule), []
    for batch in batches:
        if is_split and not plain:
            loss = mw.forward_backward(model, **batch)
        else:
            loss = loss_in(model(**batch))
            loss.backward()
        norm = (
            mw.clip_grad_norm_(model, 0.5)
            if is_split
            else torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        )
        optimizer.step()
        optimizer.zero_grad()
        log.append((loss.detach(), norm))
    return log, dict(mw.full_state_dict(model) if is_split else model.state_dict())


def training_on(mesh, model, example, work, **options):
    """`work(split_model)` on each simulated rank of a mesh, or of so many ranks."""
    mesh = mw.Mesh(x=mesh) if isinstance(mesh, int) else mesh
    fill = {name: options.pop(name) for name in ("weights", "init") if name in options}
    options = {"train": True} | options
    return run_ranks(
        mesh.size, lambda world: work(parallelize_in(world, model, (), example, mesh, None, options, **fill))
    )


def assert_all_equal(results, expected, tolerance=2e-6):
    """transformers computes norms and losses in float32, whatever the model's dtype."""
    for result in results:
        assert_close(result, expected, rtol=tolerance, atol=tolerance)
