"""Steps of training against the unsplit model on the same device."""

import torch

import meshwright as mw
from tests.accelerator import standin
from tests.accelerator.case import case
from tests.accelerator.models import plain, prompt, require_bfloat16, saved

STEPS = 3


def train(model, is_split, autocast):
    """The losses, how the weights have changed, and what the last step asked of a stand-in."""
    optimizer, losses = torch.optim.SGD(model.train().parameters(), lr=0.05), []

    def weights():
        state = mw.full_state_dict(model) if is_split else model.state_dict()
        return torch.cat([state[name].cpu().flatten() for name in sorted(state)])

    before = weights()
    for step in range(STEPS):
        ids = prompt(2 * mw.world_size(), 12 + step)["input_ids"]
        with standin.counting() as counts:
            if is_split and not autocast:
                loss = mw.forward_backward(model, input_ids=ids, labels=ids)
            else:
                with torch.autocast(mw.device().type, torch.bfloat16, enabled=autocast):
                    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), weights() - before, counts


def split(path, strategy, **options):
    sizes = {"batch": 2 * mw.world_size(), "seq": 16}
    return mw.from_pretrained(
        path, dtype="float32", train=True, strategy=strategy, progress=False, **sizes, **options
    )


def distance(change, exact):
    return ((change - exact).norm() / exact.norm()).item()


def same_steps(path, strategy, **options):
    losses, change, _ = train(split(path, strategy, **options), True, False)
    expected, exact, _ = train(plain(path), False, False)
    torch.testing.assert_close(losses, expected, atol=0, rtol=1e-4)
    assert distance(change, exact) < 1e-3, strategy
    return distance(change, exact)


@case()
def float32(folder):
    strategy = "fsdp" if mw.world_size() > 1 else "auto"
    return {"error of the update": same_steps(saved(folder), strategy)}


@case(on=("shared", "each"))
def other_strategies(folder):
    """With a single head of keys, so that only one rank has a part of attention."""
    path = saved(folder, num_key_value_heads=1)
    ways = {"tensor": {"recompute": True}, "data": {"microbatches": 2}}
    ways |= {"pipeline": {}} if mw.world_size() == 2 else {}
    return {f"error, {strategy}": same_steps(path, strategy, **ways[strategy]) for strategy in ways}


@case()
def under_autocast(folder):
    require_bfloat16()
    path = saved(folder)
    losses, change, counts = train(split(path, "tensor" if mw.world_size() > 1 else "auto"), True, True)
    expected, exact, _ = train(plain(path), False, False)
    rounding = distance(train(plain(path), False, True)[1], exact)
    torch.testing.assert_close(losses, expected, atol=0, rtol=0.02)
    # An error far below the plain model's would mean that the step had stayed in float32.
    assert rounding / 3 < distance(change, exact) < 3 * rounding
    if standin.guise() and mw.rank() == 0:
        kernel = "flash" if standin.guise() == "cuda" else "fused"
        attention = [name for name in counts.launches if name.startswith("attention")]
        assert attention == [f"attention:{kernel}"] * 2 + [f"attention_backward:{kernel}"] * 2
    return {"error of the update": distance(change, exact), "the plain model's": rounding}
