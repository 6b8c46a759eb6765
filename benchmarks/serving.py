"""`meshwright serve` on 2 ranks against `transformers serve` and `llama-server`, and against our `generate`.

    python benchmarks/serving.py [--dtype float32] [PART ...]

The parts are clients, crowd, one and prefix. The servers take turns, and the clients share their two cores.
`make bench` builds llama-server.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS, ROUNDS = 32, 3
OURS = "Meshwright"
LLAMA = Path(__file__).parents[1] / ".venv-llama"
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all"
"""Each is one token, also after a space."""
_random = random.Random(0)


def prompt(tokens):
    return " ".join(_random.choices(WORDS.split(), k=tokens))


@contextlib.contextmanager
def server(*command):
    """Gives its port, once it has answered a request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(log.read().decode())
                time.sleep(0.5)
            asyncio.run(load(port, 4, [prompt(40) for _ in range(4)]))
            yield port
        finally:
            process.terminate()


def is_healthy(port):
    try:
        return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
    except OSError:
        return False


def servers(held, dtype, with_peers):
    python = [sys.executable, "-m"]
    ours = [*python, "meshwright", "serve", MODEL, "-n", 2, "--device", "cpu", "--dtype", dtype]
    ports = {OURS: held.enter_context(server(*ours))}
    if with_peers:
        gguf = converted(dtype, held.enter_context(tempfile.TemporaryDirectory()))
        llama = [LLAMA / "bin/llama-server", "-m", gguf, "-t", 2, "--cache-ram", 0]
        for slots, flash in ((16, "on"), (16, "off"), (64, "off")):
            options = ["--parallel", slots, "-c", 256 * slots, "--flash-attn", flash]
            ports[f"llama-server, {slots} slots, flash attention {flash}"] = held.enter_context(
                server(*llama, *options)
            )
        theirs = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--continuous-batching"]
        # Its bfloat16 is slower than its float32 on a processor without such instructions.
        theirs += ["--device", "cpu", "--dtype", "float32", "--model-timeout", -1]
        theirs += ["--cb-block-size", 32, "--cb-num-blocks", 512, "--cb-max-batch-tokens", 256]
        ports["transformers serve, float32"] = held.enter_context(server(*theirs))
    return ports


def converted(dtype, folder):
    from huggingface_hub import snapshot_download

    source = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    command = [sys.executable, LLAMA / "source/vendor/llama.cpp/convert_hf_to_gguf.py", source]
    command += [
        "--outtype",
        {"bfloat16": "bf16", "float32": "f32"}[dtype],
        "--outfile",
        f"{folder}/model.gguf",
    ]
    env = os.environ | {"PYTHONPATH": str(LLAMA / "source/for-converter")}
    subprocess.run(command, check=True, capture_output=True, env=env)
    return command[-1]


async def ask(port, text, tokens=NEW_TOKENS):
    """The seconds until each piece of text, and the number of new tokens. A full client takes more CPU."""
    body = {"model": MODEL, "prompt": text, "max_tokens": tokens, "temperature": 0, "stream": True}
    data = json.dumps(body | {"stream_options": {"include_usage": True}}).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    start, times, made = time.perf_counter(), [], 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Length: {len(data)}\r\nConnection: close\r\n\r\n".encode() + data)
    assert b" 200 " in await reader.readline(), await reader.read(1000)
    while (line := await reader.readline()) not in (b"", b"0\r\n"):
        if line.startswith(b"data: {"):
            chunk = json.loads(line[6:])
            times += [time.perf_counter() - start for each in chunk["choices"] if each.get("text")]
            made = (chunk.get("usage") or {}).get("completion_tokens", made)
    writer.close()
    return times, made


async def load(port, clients, prompts):
    """Each client sends its next prompt as soon as it has its answer."""

    async def client(own):
        return [await ask(port, each) for each in own]

    start = time.perf_counter()
    answers = await asyncio.gather(*(client(prompts[index::clients]) for index in range(clients)))
    return [each for own in answers for each in own], time.perf_counter() - start


def percentiles(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"{1000 * cuts[49]:7.0f} {1000 * cuts[98]:7.0f}"


def race(ports, clients, requests, rounds):
    rates, times, made = ({label: [] for label in ports} for _ in range(3))
    for _ in range(rounds):
        prompts = [prompt(_random.randint(16, 128)) for _ in range(requests)]
        for label, port in ports.items():
            answers, seconds = asyncio.run(load(port, clients, prompts))
            rates[label].append(sum(count for _, count in answers) / seconds)
            times[label] += [each for each, _ in answers if each]
            made[label] += [count for _, count in answers]
    print(f"{clients} clients: new tokens a second; ms to the first token and between tokens, median and 99%")
    for label, own in rates.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(rates[OURS], own, strict=True))
        gaps = [later - earlier for each in times[label] for earlier, later in itertools.pairwise(each)]
        first, length = [each[0] for each in times[label]], statistics.mean(made[label])
        print(
            f"  {label:46} {statistics.median(own):6.1f} {ratio:5.2f}x {percentiles(first)} "
            f"{percentiles(gaps)}  ({length:.1f} tokens each)",
            flush=True,
        )


def one_client(port, dtype):
    command = [
        sys.executable,
        "-m",
        "meshwright",
        "launch",
        "-n",
        "2",
        "--device",
        "cpu",
        __file__,
        "--dtype",
        dtype,
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        for tokens in (NEW_TOKENS, 128):
            pairs = []
            for _ in range(16):
                text = prompt(_random.randint(16, 128))
                times, made = asyncio.run(ask(port, text, tokens))
                print(json.dumps([text, made]), file=job.stdin, flush=True)
                pairs.append((times[-1], float(job.stdout.readline().split()[-1])))
            ours, theirs = (statistics.median(each) for each in zip(*pairs[1:], strict=True))
            ratio = statistics.median(b / a for a, b in pairs[1:])
            print(
                f"One client, {tokens} new tokens: {ours:.3f} s, and generate {theirs:.3f} s  {ratio:.2f}x",
                flush=True,
            )


def generate_on_request(dtype):
    """The ranks of the job that `one_client` starts."""
    import torch.distributed as dist
    from transformers import AutoTokenizer

    import meshwright as mw

    model, tokenizer = (
        mw.from_pretrained(MODEL, dtype=dtype, progress=False),
        AutoTokenizer.from_pretrained(MODEL),
    )
    while True:
        dist.broadcast_object_list(line := [sys.stdin.readline()])
        if not line[0]:
            return
        text, tokens = json.loads(line[0])
        start = time.perf_counter()
        model.generate(
            **tokenizer(text, return_tensors="pt"),
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            do_sample=False,
        )
        if mw.rank() == 0:
            print(time.perf_counter() - start, flush=True)


def prefix(port):
    pairs = []
    for _ in range(7):
        shared = prompt(1000)
        pairs.append([asyncio.run(ask(port, f"{shared} {prompt(24)}", 4))[0][0] for _ in range(2)])
    new, seen = (1000 * statistics.median(each) for each in zip(*pairs, strict=True))
    ratio = statistics.median(a / b for a, b in pairs)
    print(f"First token of 1,024: {new:.0f} ms, and {seen:.0f} ms if 1,000 were seen before  {ratio:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["clients", "crowd", "one", "prefix"])
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--alone", action="store_true", help="without the other servers")
    options = parser.parse_args()
    if "RANK" in os.environ:
        generate_on_request(options.dtype)
        return
    with contextlib.ExitStack() as held:
        ports = servers(held, options.dtype, not options.alone and {"clients", "crowd"} & set(options.parts))
        if "clients" in options.parts:
            race(ports, 16, 48, ROUNDS)
        if "crowd" in options.parts:
            race(ports, 160, 160, 1)
        if "one" in options.parts:
            one_client(ports[OURS], options.dtype)
        if "prefix" in options.parts:
            prefix(ports[OURS])


if __name__ == "__main__":
    main()
