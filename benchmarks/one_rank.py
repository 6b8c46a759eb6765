"""A mesh of one against the plain model, with one thread: the race model, and a tiny one."""

import os

import decode
import race
import torch
import training

import meshwright as mw

PLAIN, CALLS = "the plain model", 500


def tiny_step(model):
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.ones(8, 32)

    def steps():
        for _ in range(CALLS):
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    return lambda: (None, race.timed(steps)[1] / CALLS * 1000)


if __name__ == "__main__":
    os.environ["MESHWRIGHT_DEVICE"] = "cpu"
    mw.init()
    with race.race_model() as name:
        models = {race.OURS: mw.from_pretrained(name, progress=False), PLAIN: race.plain(name)}
        decode.compare("Decoding, per token", models, decode.decode, 5)
        decode.compare("Prefill", models, decode.prefill, 5)
        models[race.OURS] = mw.from_pretrained(name, train=True, batch=4, seq=128, progress=False)
        race.report(
            "Training step", race.take_turns({k: training.stepper(m) for k, m in models.items()}, 3)[1]
        )
    layer = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU(), torch.nn.Linear(32, 32))
    models = {race.OURS: mw.parallelize(layer, (torch.ones(8, 32),), train=True), PLAIN: layer}
    race.report(
        "1,000 steps of a tiny MLP", race.take_turns({k: tiny_step(m) for k, m in models.items()}, 9)[1]
    )
