"""Decoding and prefill on 2 ranks, against transformers' tensor parallelism and one process with 2 threads.

    python benchmarks/decode.py [MODEL]

Without MODEL it runs the race model, and also a long context.
"""

import time
from functools import partial

import race
import torch

import meshwright as mw

PROMPT_TOKENS, NEW_TOKENS, PREFILL_TOKENS, ROUNDS = 8, 32, 256, 9


class Clock:
    def __init__(self):
        self.times = []

    def put(self, ids):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def prompt(tokens, rows=1):
    return torch.arange(100, 100 + rows * tokens).view(rows, tokens)


def decode(model, prompt_tokens=PROMPT_TOKENS, rows=1, **options):
    """The tokens, and the seconds for each after the first."""
    clock, ids = Clock(), prompt(prompt_tokens, rows)
    tokens = model.generate(
        ids, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None, streamer=clock, **options
    )
    return tokens.tolist(), (clock.times[-1] - clock.times[1]) / (NEW_TOKENS - 1)


@torch.no_grad()
def prefill(model):
    logits, seconds = race.timed(lambda: model(prompt(PREFILL_TOKENS)).logits)
    return logits[0, -1].clone(), seconds


def compare(title, models, work, rounds, least=None):
    results, seconds = race.take_turns({label: partial(work, each) for label, each in models.items()}, rounds)
    for each in results.values():
        torch.testing.assert_close(each, results[race.OURS], rtol=1e-3, atol=1e-3)
    race.report(title, seconds, least)


def worker(name):
    bandwidth, flops = race.limits()
    weights = race.multiplied_weights(name)
    models = {race.OURS: mw.from_pretrained(name, dtype=torch.float32, progress=False)}
    if race.is_race(name):
        models[race.THEIR_TP] = race.their_tensor_parallel(name)
        models[race.THEIR_COMPILED] = race.compiled(race.their_tensor_parallel(name))
    models[race.ONE_PROCESS] = race.plain(name) if mw.rank() == 0 else None
    compare("Decoding, per token", models, decode, ROUNDS, 4 * weights / bandwidth)
    compare(
        f"Prefill of {PREFILL_TOKENS} tokens", models, prefill, ROUNDS, 2 * PREFILL_TOKENS * weights / flops
    )
    ends = {label: models[label] for label in (race.OURS, race.ONE_PROCESS)}
    penalized = partial(decode, repetition_penalty=1.1)
    compare("Decoding with a penalty, which needs every logit", ends, penalized, 5, 4 * weights / bandwidth)
    for tokens in (128, 1280) if race.is_race(name) else ():
        compare(f"Decoding after {tokens} tokens", ends, partial(decode, prompt_tokens=tokens), 3)


if __name__ == "__main__":
    race.main(__file__, worker)
