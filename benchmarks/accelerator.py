"""Decoding and training on one accelerator, beside plain transformers, on Llama shapes with random weights.

    python benchmarks/accelerator.py [--seconds N] [--json FILE]

The larger model needs 17 GB in TMPDIR. On the tests' stand-in a tiny shape runs, and counts replace times.
"""

import argparse
import contextlib
import functools
import gc
import json
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("USE_HUB_KERNELS", "0")  # or transformers would download some

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

import meshwright as mw
from meshwright.backends.cudnn import without_cudnn_attention

IS_STANDIN = "STANDIN_GUISE" in os.environ
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {"1B": (2048, 8192, 16, 32, 8), "8B": (4096, 14336, 32, 32, 8)}
VOCABULARY, PROMPT_TOKENS, NEW_TOKENS, BATCH, TOKENS, ROUNDS, PROBE_BYTES = (
    128_256,
    32,
    256,
    4,
    1024,
    3,
    1 << 30,
)
if IS_STANDIN:
    SHAPES = {"1B": (64, 128, 2, 4, 2), "8B": (64, 128, 3, 4, 2)}
    VOCABULARY, PROMPT_TOKENS, NEW_TOKENS, BATCH, TOKENS, ROUNDS, PROBE_BYTES = 256, 8, 5, 2, 8, 1, 1 << 16


@dataclass(frozen=True)
class Row:
    title: str
    above: str
    below: str
    """The figure is the ratio of these two times."""
    required: float | None
    aim: float
    style: str = "{:.2f}x"


ROWS = (
    Row("Decoding 1B, against eager transformers", "1B eager", "1B ours", 3, 6),
    Row("Decoding 1B, against compiled transformers", "1B compiled", "1B ours", None, 1),
    Row("Decoding 8B, share of the memory rate", "8B least", "8B ours", 0.6, 0.8, "{:.0%}"),
    Row("Decoding 8B in int4, against bfloat16", "8B ours", "8B int4", None, 2),
    Row("A training step, against the plain model", "step plain", "step ours", 1, 1.2),
)


class Skipped(Exception):
    pass


def timed(work, rounds=ROUNDS, warm_ups=2):
    """Its last result, and the median of its seconds."""
    synchronize, seconds = torch.get_device_module(mw.device()).synchronize, []
    for _ in range(rounds + (1 if IS_STANDIN else warm_ups)):
        synchronize()
        start = time.perf_counter()
        result = work()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds[-rounds:])


def memory_rate():
    """Bytes a second: the better of reading alone, and of reading and writing."""
    source, target = torch.ones(2, PROBE_BYTES // 4, device=mw.device())
    reading = timed(lambda: [source.sum() for _ in range(10)])[1]
    copying = timed(lambda: [target.copy_(source) for _ in range(10)])[1]
    return 10 * PROBE_BYTES / min(reading, copying / 2)


def require(what, needed, free):
    if needed > free:
        raise Skipped(f"it needs {needed / 1e9:.0f} GB of {what}, and {free / 1e9:.0f} GB are free")


def require_memory(needed):
    require("the device's memory", needed, torch.get_device_module(mw.device()).mem_get_info()[0])


def write_model(folder, shape):
    """Draws the weights on the device, a layer at a time. Returns the bytes that a token has to read."""
    sizes = dict(zip(SIZES, SHAPES[shape], strict=True), vocab_size=VOCABULARY, max_position_embeddings=8192)
    config = LlamaConfig(**sizes, tie_word_embeddings=shape == "1B", eos_token_id=None, pad_token_id=0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    total = sum(each.nbytes for each in model.parameters())
    require(f"disk in {folder.parent}", total * 1.05, shutil.disk_usage(folder.parent).free)
    require_memory(total * 1.3)
    files = {name: "-".join(name.split(".")[:3]) + ".safetensors" for name, _ in model.named_parameters()}
    model.config.save_pretrained(folder)
    for file in dict.fromkeys(files.values()):
        tensors = {
            name: torch.empty_like(each, device=mw.device()).normal_(float(each.ndim == 1), 0.02).cpu()
            for name, each in model.named_parameters()
            if files[name] == file
        }
        save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return total - (0 if config.tie_word_embeddings else model.get_input_embeddings().weight.nbytes)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(mw.device())


def ours(folder, **options):
    return mw.from_pretrained(str(folder), dtype="bfloat16", progress=False, **options)


def random_ids(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(0)).to(mw.device())


class Benchmark:
    def __init__(self, scratch):
        self.seconds, self.notes, self.counts, self.rate = {}, [], {}, memory_rate()
        self._scratch, self._tokens, self._losses = scratch, {}, {}

    def folder(self, shape):
        folder = self._scratch / shape
        if f"{shape} least" not in self.seconds:
            self.seconds[f"{shape} least"] = write_model(folder, shape) / self.rate
        return folder

    def decode(self, shape, who):
        """A whole call of `generate`, with its prompt and all that it sets up, by the new token."""
        if who == "compiled" and (IS_STANDIN or mw.device().type != "cuda"):
            raise Skipped("Inductor builds only for real CUDA devices")
        load = {"ours": ours, "int4": functools.partial(ours, quantize="int4")}.get(who, plain)
        model, ids = load(self.folder(shape)), random_ids(1, PROMPT_TOKENS)
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
        if who == "compiled":  # with a static cache, transformers compiles the step and replays it
            options["cache_implementation"] = "static"
        rounds = (1, 1) if (shape, who) == ("8B", "eager") else (ROUNDS, 2)
        # cuDNN's attention would plan again for each of eager decoding's lengths, for minutes in all.
        with without_cudnn_attention() if who == "eager" else contextlib.nullcontext():
            tokens, seconds = timed(lambda: model.generate(ids, **options), *rounds)
        assert tokens.shape[1] == PROMPT_TOKENS + NEW_TOKENS
        if who == "ours":
            self._tokens[shape] = tokens
        elif who == "eager" and shape in self._tokens:
            self._check_tokens(f"{shape} ours", self._tokens[shape], model)
        elif who == "int4":  # all tokens at once take other kernels than one at a time
            self._check_tokens(f"{shape} int4", tokens, model)
        if IS_STANDIN:
            from tests.accelerator.figures import per_token

            self.counts[f"{shape} {who}"] = per_token(model, ids)
        return seconds / NEW_TOKENS

    @torch.no_grad()
    def _check_tokens(self, name, tokens, model):
        """Rounding changes which token is best, but a wrong one would be some four deviations below it."""
        logits = model(tokens).logits[0, PROMPT_TOKENS - 1 : -1].float()
        chosen = logits.gather(1, tokens[0, PROMPT_TOKENS:, None])[:, 0]
        if not ((logits.amax(1) - chosen) / logits.std(1)).max() < 1.5:
            self.seconds.pop(name, None)
            raise AssertionError(f"The tokens of {name} are not those that a forward pass finds best.")

    def step(self, who):
        folder, ids = self.folder("1B"), random_ids(BATCH, TOKENS)
        require_memory(0 if IS_STANDIN else 36e9)
        model = ours(folder, train=True, batch=BATCH, seq=TOKENS) if who == "ours" else plain(folder).train()
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []

        def step():
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.detach())

        seconds = timed(lambda: [step() for _ in range(ROUNDS)], warm_ups=1)[1] / ROUNDS
        self._losses[who] = torch.stack(losses[:2]).float().cpu()
        torch.testing.assert_close(self._losses[who], next(iter(self._losses.values())), rtol=0.02, atol=0)
        if IS_STANDIN:
            from tests.accelerator.figures import per_call

            self.counts[f"step {who}"] = per_call(step)
        return seconds

    def figures(self):
        rows = {}
        for row in ROWS:
            is_known = not IS_STANDIN and {row.above, row.below} <= self.seconds.keys()
            ratio = self.seconds[row.above] / self.seconds[row.below] if is_known else None
            rows[row.title] = {"figure": ratio, "required": row.required, "aim": row.aim}
        times = {} if IS_STANDIN else {"bytes a second": self.rate, "seconds": self.seconds}
        return {"rows": rows, **times, "counts": self.counts, "notes": self.notes}


def show(figures):
    print(f"\n{'':44} {'Figure':>12} {'Required':>9} {'Aim':>6}")
    for row in ROWS:
        figure = figures["rows"][row.title]["figure"]
        cells = ["" if each is None else row.style.format(each) for each in (figure, row.required, row.aim)]
        verdict = "" if figure is None or figure >= row.aim else "below the aim"
        verdict = "BELOW WHAT IS REQUIRED" if verdict and figure < (row.required or 0) else verdict
        print(
            f"{row.title:44} {cells[0] or 'not measured':>12} {cells[1]:>9} {cells[2]:>6}  {verdict}".rstrip()
        )
    counts = figures["counts"]
    for who in ("ours", "eager"):
        if {f"1B {who}", f"8B {who}"} <= counts.keys():  # the stand-in's two shapes differ by one layer
            print(
                f"Kernels a layer, {who}: {counts[f'8B {who}']['kernels'] - counts[f'1B {who}']['kernels']:g}"
            )


def attempt(benchmark, name, work):
    """Whether it went as it should. A program that has fallen back is not the one that we mean to time."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            benchmark.seconds[name], went_well = work(), True
            figure = benchmark.counts[name] if IS_STANDIN else f"{benchmark.seconds[name] * 1000:.2f} ms"
        except Skipped as reason:
            figure, went_well = f"skipped, since {reason}", True
        except Exception:
            figure, went_well = f"FAILED\n{traceback.format_exc()}", name.endswith("compiled")
    own = [each for each in caught if each.filename.startswith((os.path.dirname(mw.__file__), __file__))]
    said = dict.fromkeys(f"\n  Warning: {each.message}" for each in own if each.category is UserWarning)
    benchmark.notes.append(f"{name}: {figure}{''.join(said)}")
    print(benchmark.notes[-1], flush=True)
    gc.collect()
    torch.get_device_module(mw.device()).empty_cache()
    return went_well and not said


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out what would end later")
    parser.add_argument("--json", type=Path, help="a file for the figures, rewritten after each")
    options, start = parser.parse_args(), time.monotonic()
    mw.init()
    if mw.device().type == "cpu" or mw.world_size() > 1:
        sys.exit("This benchmark is one process on one accelerator. `meshwright devices` shows what is here.")
    torch.manual_seed(0)
    went_well = True
    with tempfile.TemporaryDirectory(prefix="meshwright-benchmark-") as scratch:
        benchmark = Benchmark(Path(scratch))
        print("A stand-in has no speed." if IS_STANDIN else f"Memory rate: {benchmark.rate / 1e9:.0f} GB/s")
        # The required rows come first. Each has a guess at its seconds.
        for name, seconds in {
            "1B ours": 20,
            "1B eager": 20,
            "step plain": 10,
            "step ours": 20,
            "8B ours": 60,
            "8B eager": 30,
            "8B int4": 60,
            "1B compiled": 90,
            "8B compiled": 180,
        }.items():
            first, who = name.split()

            def work(first=first, who=who, seconds=seconds):
                if time.monotonic() + seconds > start + options.seconds:
                    raise Skipped("too little time is left; run this script by itself")
                return benchmark.step(who) if first == "step" else benchmark.decode(first, who)

            went_well &= attempt(benchmark, name, work)
            if options.json:
                options.json.write_text(json.dumps(benchmark.figures(), indent=1))
    show(benchmark.figures())
    return 0 if went_well else 1


if __name__ == "__main__":
    sys.exit(main())
