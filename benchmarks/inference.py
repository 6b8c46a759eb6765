"""Decoding and prefill on 2 ranks against llama.cpp, a batch against plain transformers, and accuracy.

    python benchmarks/inference.py [MODEL]

MODEL is a Llama in bfloat16, and by default the race model. `make bench` builds llama.cpp.
"""

import contextlib
import json
import subprocess
from functools import partial
from pathlib import Path

import decode
import race
import torch
from transformers import AutoModelForCausalLM
from transformers.utils import cached_file

import meshwright as mw
from meshwright.hf.compat import CACHE

BATCH, ROUNDS = 16, 9
DTYPES = ("bfloat16", "float32")
PEER = Path(__file__).with_name("llama_cpp") / "peer.py"
PEERS_PYTHON = Path(__file__).parents[1] / ".venv-llama" / "bin" / "python"
LLAMA_CPP = {
    f"llama.cpp, {race.BOTH_CORES}": False,
    f"llama.cpp with flash attention, {race.BOTH_CORES}": True,
}


@contextlib.contextmanager
def llama_cpp(name, dtype):
    """Gives a function that puts a question to the peer, on rank 0."""

    def ask(flash, tokens, steps):
        print(json.dumps([flash, decode.prompt(tokens)[0].tolist(), steps]), file=peer.stdin, flush=True)
        logits, seconds = json.loads(peer.stdout.readline())
        return torch.tensor(logits), seconds

    command = [PEERS_PYTHON, PEER, Path(cached_file(name, "model.safetensors")).parent, dtype]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.nullcontext() if mw.rank() else subprocess.Popen(command, **pipes) as peer:
        yield ask


@torch.no_grad()
def prefill(model):
    """As `generate` does it, and llama.cpp: with a cache, and the logits of the last token only."""
    ids = decode.prompt(decode.PREFILL_TOKENS)
    return race.timed(lambda: model(ids, logits_to_keep=1).logits[0, -1].float())


def error(found, exact):
    return float((found.float() - exact).norm() / exact.norm())


def against_llama_cpp(name, dtype, model, tolerance=0.05):
    with llama_cpp(name, dtype) as ask:
        peers = {label: partial(ask, flash, decode.PREFILL_TOKENS, 0) for label, flash in LLAMA_CPP.items()}
        logits, seconds = race.take_turns({race.OURS: partial(prefill, model)} | peers, ROUNDS)
        assert all(error(each[0], logits[race.OURS][0]) < tolerance for each in logits.values()), (
            "another model"
        )
        race.report(f"Prefill of {decode.PREFILL_TOKENS} tokens, {dtype}", seconds)
        sizes = decode.PROMPT_TOKENS, decode.NEW_TOKENS - 1
        peers = {label: partial(ask, flash, *sizes) for label, flash in LLAMA_CPP.items()}
        _, seconds = race.take_turns({race.OURS: partial(decode.decode, model)} | peers, ROUNDS)
        race.report(f"Decoding, per token, {dtype}", seconds)


@torch.no_grad()
def all_logits(model, ids):
    """Of a prompt, and of the same tokens given one by one."""
    cache, steps = None, []
    for token in ids.split(1, 1):
        output = model(token, **{CACHE: cache})
        cache, steps = output[CACHE], [*steps, output.logits]
    return model(ids).logits, torch.cat(steps, 1)


def worker(name):
    plain = {
        dtype: None if mw.rank() else AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        for dtype in DTYPES
    }
    for dtype in reversed(DTYPES):
        model = mw.from_pretrained(name, dtype=dtype, progress=False)
        against_llama_cpp(name, dtype, model)

    models = {race.OURS: model} | {
        f"transformers in {dtype}, {race.BOTH_CORES}": plain[dtype] for dtype in DTYPES
    }
    _, seconds = race.take_turns(
        {label: partial(decode.decode, each, rows=BATCH) for label, each in models.items()}, 3
    )
    race.report(f"Decoding a batch of {BATCH}, per step, bfloat16", seconds)

    ids = model.generate(decode.prompt(8), min_new_tokens=56, max_new_tokens=56, do_sample=False)
    ours = all_logits(model, ids)
    if mw.rank() == 0:
        theirs, exact = (all_logits(plain[dtype], ids) for dtype in DTYPES)
        for title, *found, wanted in zip(("prefill", "decoding"), ours, theirs, exact, strict=True):
            own, other = (error(each, wanted) for each in found)
            print(f"Error of the bfloat16 logits in {title}: {own:.2%}, and transformers' {other:.2%}")
            assert own <= other


if __name__ == "__main__":
    race.main(__file__, worker, dtype=torch.bfloat16)
