"""The first step of a compiled job on 2 CPU ranks, after `meshwright kernels build` and without it.

python benchmarks/first_step.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import meshwright as mw

COMMAND = [sys.executable, "-m", "meshwright"]
LATER_STEPS = 30


def example():
    """A Llama of 8 layers on 2 x 32 tokens."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "vocab_size": 4096}
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, num_key_value_heads=4, **sizes))
    return model.eval(), (), {"input_ids": torch.randint(4096, (2, 32)), "use_cache": False}


def rank(plan, compiles, result):
    mw.init()
    model, args, kwargs = example()
    split = mw.parallelize(model, args, kwargs, plan=plan, compile=compiles == "True")
    seconds = []
    for _ in range(1 + LATER_STEPS):
        start = time.perf_counter()
        logits = split(*args, **kwargs).logits
        seconds.append(time.perf_counter() - start)
    if mw.rank() == 0:
        torch.save((seconds[0], statistics.median(seconds[1:]), logits), result)


def main(folder):
    def run(cache, *arguments):
        start, env = time.perf_counter(), os.environ | {"MESHWRIGHT_CACHE": str(folder / cache)}
        done = subprocess.run([*COMMAND, *map(str, arguments)], env=env, capture_output=True, text=True)
        assert done.returncode == 0 and "uncompiled" not in done.stderr, done.stderr
        return time.perf_counter() - start

    def job(label, cache, compiles):
        whole = run(cache, "launch", "-n", 2, "--device", "cpu", __file__, plan, compiles, folder / "result")
        first, later, logits = torch.load(folder / "result")
        print(f"{label:24} first step {first:5.1f} s, then {later * 1e3:5.1f} ms, whole job {whole:5.1f} s")
        return first, logits

    plan = folder / "plan.json"
    run("planning", "plan", f"{__file__}:example", "--mesh", "tp=2", "--strategy", "tensor", "-o", plan)
    # The build goes first, so it pays for the header that Inductor precompiles once for each machine.
    print(f"{'kernels build':24} {run('built', 'kernels', 'build', plan, '--target', 'cpu'):.1f} s")
    _, plain = job("uncompiled", "plain", False)
    without, cold = job("compiled, no build", "cold", True)
    after, warm = job("compiled, after build", "built", True)
    assert torch.equal(warm, cold)
    torch.testing.assert_close(warm, plain, rtol=1e-4, atol=1e-5)
    print(f"The first step is {without / after:.1f}x sooner, with the same bits.")


if __name__ == "__main__":
    if sys.argv[1:]:
        rank(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
