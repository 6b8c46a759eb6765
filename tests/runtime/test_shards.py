"""A shard never passes for the whole tensor in silence."""

import copy
import io
import warnings

import numpy as np
import pytest
import torch
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file, save_model
from torch import nn
from torch.testing import assert_close

import meshwright as mw
from tests.oracle import Net, X, assert_like_one_device, is_split, on_splits, trained, weights_of

ROWS = {"strategy": "auto", "shard": {"up.weight": ("ranks", None)}, "train": True}


def stepped_with_hook(parameter, hook):
    optimizer = torch.optim.SGD([parameter])
    optimizer.register_step_pre_hook(hook)
    optimizer.step()


def warnings_of(use):
    def script(split, _):
        split(X).sum().backward()
        for _ in range(2):
            use(split.up.weight)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        on_splits(Net, script, **ROWS)
    return said


@pytest.mark.parametrize(
    "use",
    [
        lambda p: p.grad.norm(),
        lambda p: (p**2).sum(),
        lambda p: torch.linalg.vector_norm(p.detach().float().cpu()),
        lambda p: p.data.abs().max(),
        lambda p: p.mean(0),
        lambda p: torch.zeros(p.shape).add_(p.grad).norm(),
        lambda p: np.linalg.norm(p.detach()),
        lambda p: stepped_with_hook(p, lambda *_: print(p.grad.norm())),
        lambda p: p.sum(1).sum(),
        lambda p: p[0],
        lambda p: p.data[2:].zero_(),
        lambda p: p.view(-1)[0],
        lambda p: torch.cat([p.grad.flatten()]).std(),
        lambda p: X @ p.T,
        lambda p: torch._foreach_norm([p.grad]),
        lambda p: nn.init.eye_(p),
        lambda p: nn.init.xavier_uniform_(p),
        lambda p: copy.deepcopy(p).sum(),
        lambda p: torch.autograd.grad(mw.whole(p).sum(), p)[0].sum(),
        lambda p: torch.save(p.detach(), io.BytesIO()),
    ],
)
def test_work_across_the_cut_warns_once_with_the_line(use):
    said = warnings_of(use)
    assert [(each.filename, each.lineno) for each in said] == [(__file__, use.__code__.co_firstlineno)] * 2
    assert "shard of up.weight" in str(said[0].message)


@pytest.mark.parametrize(
    "use",
    [
        lambda p: (p.shape, p.numel(), len(p), repr(p), p.tolist(), p.detach().numpy()),
        lambda p: p.data.mul_(0.5).add_(p.grad.sign(), alpha=-0.1).clamp_(-1, 1),
        lambda p: p.data.div_(p.norm(dim=1, keepdim=True)),
        lambda p: (p[:, 0], p[..., :2].sum(-1)),
        lambda p: p.data.masked_fill_(p < 0, 0),
        lambda p: nn.init.zeros_(p),
        lambda p: torch._foreach_mul_([p.grad], 2),
        lambda p: nn.utils.clip_grad_value_([p], 0.1),
        lambda p: (mw.local(p).norm(), mw.local(p.grad)[0], mw.whole(p.grad).norm()),
        lambda p: [kind([p]).step() for kind in (torch.optim.AdamW, torch.optim.Adagrad)],
    ],
)
def test_work_within_the_shard_is_silent(use):
    assert not warnings_of(use)


def test_shards_are_parameters_of_local_shapes():
    def script(split, _):
        weight = split.up.weight
        split(X).sum().backward()
        assert isinstance(weight, nn.Parameter) and weight.grad is weight.grad
        assert weight.shape == weight.grad.shape == (5, 8)
        assert type(mw.local(weight)) is torch.Tensor and mw.local(weight).data_ptr() == weight.data_ptr()
        assert mw.whole(X) is X and mw.local(X) is X and mw.whole(None) is None
        with pytest.raises(mw.MeshwrightError, match="no longer has its shape"):
            mw.whole(weight.flatten())

    on_splits(Net, script, **ROWS)


@pytest.mark.parametrize("strategy", ["tensor", "data", "fsdp", "pipeline"])
def test_a_penalty_on_whole_weights(strategy):
    def script(model):
        (model(X).sum() + sum(mw.whole(each).norm() for each in model.parameters())).backward()
        return [mw.whole(each.grad * 2) for each in model.parameters()]

    assert_like_one_device(Net, script, ranks=3, train=True, strategy=strategy)


class OnTheHub(Net, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()


class ByParameters(Net):
    def save_pretrained(self, folder, prefix=""):
        save_file(
            {prefix + name: each.data for name, each in self.named_parameters()},
            f"{folder}/model.safetensors",
        )


@pytest.mark.parametrize("kind", [OnTheHub, ByParameters])
@pytest.mark.parametrize("is_part", [False, True])
def test_save_pretrained_writes_whole_tensors(kind, is_part, tmp_path):
    def script(split, original):
        (split[0] if is_part else split).save_pretrained(tmp_path)
        assert_close(
            load_file(tmp_path / "model.safetensors"), (original[0] if is_part else original).state_dict()
        )
        assert_close(split(X), original(X))

    on_splits(lambda: nn.Sequential(kind()) if is_part else kind(), script)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda model, path: torch.save(model.up, path),
        lambda model, path: torch.save(dict(model.named_parameters()), path),
        lambda model, path: save_file(dict(model.named_parameters()), path),
        lambda model, path: save_model(model, str(path)),
    ],
)
def test_other_ways_of_saving_fail(save, tmp_path):
    with pytest.raises(mw.MeshwrightError, match="full_state_dict"):
        on_splits(Net, lambda split, _: save(split, tmp_path / "saved"))


def resumed(model, exchange):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    trained(model, optimizer=optimizer)
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(torch.load(io.BytesIO(exchange(saved.getvalue()))))
    return trained(model, optimizer=optimizer)


def test_each_rank_resumes_from_its_own_optimizer_state():
    assert_like_one_device(Net, lambda model: resumed(model, bytes), train=True, strategy="fsdp")


def test_rank_zeros_optimizer_state_is_refused_on_all_ranks_unless_the_weights_are_whole():
    def script(model):
        return resumed(
            model, lambda own: model._meshwright.world.exchange(own)[0] if is_split(model) else own
        )

    def refused(split, _):
        with pytest.raises(mw.MeshwrightError, match="for the shards of rank 0"):
            script(split)

    assert_like_one_device(Net, script, train=True, strategy="data")
    on_splits(Net, refused, train=True, strategy="fsdp")


def test_rank_zeros_state_is_refused_with_a_ranks_own_groups_too():
    def script(split, original):
        optimizers = [torch.optim.AdamW(each.parameters()) for each in (split, original)]
        for model, optimizer in zip((split, original), optimizers, strict=True):
            trained(model, optimizer=optimizer)
        moments = [
            own.state[each.up.weight]["exp_avg"]
            for each, own in zip((split, original), optimizers, strict=True)
        ]
        assert_close(mw.whole(moments[0]), moments[1])
        torch.save((own := optimizers[0].state_dict())["state"], saved := io.BytesIO())
        first = torch.load(io.BytesIO(split._meshwright.world.exchange(saved.getvalue())[0]))
        with pytest.raises(mw.MeshwrightError, match="for the shards of rank 0"):
            optimizers[0].load_state_dict(own | {"state": first})

    on_splits(Net, script, train=True, strategy="fsdp")


@pytest.mark.parametrize("strategy", ["tensor", "data"])
def test_a_loss_that_differs_between_the_ranks_is_refused(strategy):
    def script(split, _):
        torch.manual_seed(split._meshwright.world.rank)
        nn.Linear(8, 3)(split(X)).sum().backward()
        split(X)

    with pytest.raises(mw.MeshwrightError, match="Rank 1 has passed other gradients back"):
        on_splits(Net, script, train=True, strategy=strategy)


def test_the_unsplit_models_optimizer_state_is_refused():
    def script(split, original):
        trained(original, optimizer=(optimizer := torch.optim.AdamW(original.parameters())))
        torch.optim.AdamW(split.parameters()).load_state_dict(optimizer.state_dict())

    with pytest.raises(mw.MeshwrightError, match=r"for the whole of up\.weight"):
        on_splits(Net, script, train=True)


@pytest.mark.parametrize("strategy", ["tensor", "fsdp", "pipeline"])
@pytest.mark.parametrize(("fused", "unscales"), [(False, False), (True, False), (False, True)])
def test_all_ranks_skip_a_step_that_overflows_on_one(strategy, fused, unscales):
    def script(model):
        optimizer, scaler = (
            torch.optim.AdamW(model.parameters(), 0.01, fused=fused),
            torch.amp.GradScaler("cpu"),
        )
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(X).square().mean()).backward()
            if step == 1 and not (is_split(model) and model._meshwright.world.rank):
                mw.local(model.up.weight.grad)[0, 0] = torch.inf
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return weights_of(model), scaler.get_scale()

    assert_like_one_device(Net, script, train=True, strategy=strategy)


def test_a_step_with_a_closure_or_one_that_fails_leaves_the_shards_as_they_were():
    def script(split, _):
        optimizer = torch.optim.SGD(split.parameters(), lr=0.1)
        optimizer.step(lambda: split(X).sum().backward())
        optimizer.param_groups[0]["lr"] = None
        with pytest.raises(TypeError, match="NoneType"):
            optimizer.step()
        split(X)
        split.up.weight.sum()

    with pytest.warns(UserWarning, match="shard of up.weight"):
        on_splits(Net, script, **ROWS)
