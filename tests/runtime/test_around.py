"""Random scripts around a model, against the same script around the unsplit one."""

import contextlib
import copy
import io
import itertools
import random
import types

import pytest
import torch
from torch import nn

import meshwright as mw
from tests.oracle import Net, X, assert_like_one_device, is_split, weights_of


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second, self.head = Net(), nn.LayerNorm(8), Net(), nn.Linear(8, 4)
        self.settings, self.gain, self.noise, self.gains = types.SimpleNamespace(skip=False), 1.0, 0.0, None

    def forward(self, x):
        hidden = self.norm(self.first(x)) * (next(self.gains) if self.gains else self.gain)
        if self.noise and self.training:
            hidden = hidden + self.noise * torch.randn_like(hidden)
        return self.head(hidden if self.settings.skip else self.second(hidden)).square().mean()


class Script:
    """Each method is a thing that people do. All that it returns is compared."""

    def __init__(self, model, seed, folder):
        self.model, self.random, self.folder = model, random.Random(seed), folder
        self.others, self.hooks, self.seen, self.saved = [], contextlib.ExitStack(), [], None
        self.new_optimizer()

    def new_optimizer(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.5)

    def batch(self):
        return X[: self.random.choice([1, 4, 6])].double()

    def step(self):
        x = self.batch()
        if self.random.random() < 0.5 and is_split(self.model):
            loss = mw.forward_backward(self.model, x)
        else:
            (loss := self.model(x)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def evaluate(self):
        with torch.no_grad():
            return [each(self.batch()) for each in (self.model, *self.others)]

    def change_setting(self):
        name = self.random.choice(["gain", "noise"])
        setattr(self.model, name, self.random.choice([0.0, 0.5, 2.0]) or float(name == "gain"))
        self.model.settings.skip = self.random.random() < 0.3

    def change_mode(self):
        self.model.train(self.random.random() < 0.7)

    def use_iterator(self):
        self.model.gains = None if self.model.gains else itertools.chain([2.0, 0.5], itertools.repeat(1.5))

    def freeze(self):
        self.random.choice([self.model.first, self.model.second.up]).requires_grad_(
            self.random.random() < 0.5
        )

    def keep_copy(self):
        self.model.gains = None
        self.hooks.close()
        self.others = [*self.others[-1:], copy.deepcopy(self.random.choice([self.model, self.model.second]))]

    def go_on_with_copy(self):
        self.keep_copy()
        self.others[-1], self.model = self.model, copy.deepcopy(self.model)
        self.new_optimizer()

    def average(self):
        with torch.no_grad():
            for each in self.model.first.parameters():
                each.mul_(0.9).add_(0.01)

    def new_head(self):
        self.model.head, self.saved = nn.Linear(8, self.random.choice([2, 4])).double(), None
        self.new_optimizer()

    def collect(self):
        self.hooks.close()
        hook = self.model.first.down.register_forward_hook(
            lambda part, args, out: self.seen.append(out.detach())
        )
        self.hooks.enter_context(hook)

    def save(self):
        if is_split(self.model):
            mw.save(self.folder, self.model, self.optimizer)
        states = None if is_split(self.model) else (self.model.state_dict(), self.optimizer.state_dict())
        self.saved = copy.deepcopy(states), torch.get_rng_state()

    def resume(self):
        if self.saved and is_split(self.model):
            mw.load(self.folder, self.model, self.optimizer)
        elif self.saved:
            (weights, state), random_state = copy.deepcopy(self.saved)
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(state)
            torch.set_rng_state(random_state)

    def reload_optimizer(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        self.new_optimizer()
        self.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))

    def run(self):
        names = "change_setting change_mode use_iterator freeze keep_copy go_on_with_copy average"
        names += " new_head collect save save resume resume reload_optimizer"
        results = []
        for _ in range(8):
            getattr(self, self.random.choice(names.split()))()
            results.append(self.step() if self.random.random() < 0.7 else self.evaluate())
        return results, self.evaluate(), weights_of(self.model), self.seen


@pytest.mark.grid(every=4)
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.filterwarnings("ignore:A step is one micro-batch", "ignore:.*keeps changing")
def test_a_random_script_gives_what_it_gives_on_one_device(seed, tmp_path):
    options = {"strategy": ["tensor", "fsdp", "pipeline", "data"][seed % 4], "ranks": 2 + seed % 3 // 2}

    def script(model):
        return Script(model, seed, tmp_path / "checkpoint").run()

    assert_like_one_device(lambda: Model().double(), script, (X.double(),), train=True, **options)
