"""The command, with real processes and real models."""

import contextlib
import functools
import json
import os
import signal
import subprocess

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import COMMAND, meshwright
from tests.hf.tiny import save_tiny, weight_bytes
from tests.launch.helpers import alive

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = "Why is the sky blue?"


def generate(model, *flags, prompt=PROMPT, **options):
    return meshwright("generate", model, "--prompt", prompt, "--device", "cpu", *flags, **options)


@functools.cache
def one_process(name):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
    )
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": PROMPT}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(PROMPT, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=24, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return ids.tolist(), tokenizer.decode(ids, skip_special_tokens=True), weight_bytes(model)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), AutoTokenizer.from_pretrained(GPT2)
    save_tiny(folder, "gpt2", vocab_size=len(tokenizer), n_layer=1, n_positions=20_000)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.timeout(900)  # a download and four jobs, each under a limit of its own
@pytest.mark.grid(keep="two")
@pytest.mark.parametrize(
    ("name", "most_ranks", "ranks_with_limit", "limit"),
    [(SMOL, 2, 2, 0.6), (SMOL, 4, 2, 0.6), (GPT2, 4, 3, 0.4)],
    ids=["SmolLM2 up to two", "SmolLM2 up to four", "GPT-2 up to four"],
)
def test_tokens_equal_one_process_on_any_number_of_ranks(name, most_ranks, ranks_with_limit, limit):
    ids, text, whole = one_process(name)
    reports = {}
    for ranks in range(1, most_ranks + 1):
        job = generate(name, "-n", ranks, "--dtype", "float32", "--max-new-tokens", 24, "--json")
        assert job.returncode == 0, job.stderr
        result = json.loads(job.stdout)
        assert (result["token_ids"], result["text"]) == (ids, text)
        assert [rank["device"] for rank in result["ranks"]] == ["cpu"] * ranks
        reports[ranks] = result["ranks"]
    for rank in reports[ranks_with_limit]:
        assert rank["param_bytes"] <= limit * whole
        assert reports[1][0]["peak_rss_bytes"] - rank["peak_rss_bytes"] >= (1 - limit) * whole


@pytest.mark.exhaustive
def test_bfloat16_streams_text_and_a_second_job_starts_from_the_cache(cache_folder):
    cold, warm = (generate(SMOL, "-n", 2, "--stop", "blue") for _ in range(2))
    assert cold.stdout == warm.stdout and cold.stdout.endswith("blue\n"), cold.stderr
    assert "Capturing" in cold.stderr and "Choosing" in cold.stderr
    assert "Capturing" not in warm.stderr and "Loading" in warm.stderr


def test_a_seed_gives_what_one_process_samples(tiny):
    prompt = "$(echo é) {0} --raw\r\n😀"
    job = generate(
        tiny, "-n", 2, "--temperature", 0.9, "--seed", 3, "--max-new-tokens", 40, prompt="-", input=prompt
    )
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), AutoModelForCausalLM.from_pretrained(tiny)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    torch.manual_seed(3)
    expected = model.generate(ids, do_sample=True, temperature=0.9, max_new_tokens=40)[0, ids.shape[1] :]
    assert job.stdout == tokenizer.decode(expected, skip_special_tokens=True) + "\n", job.stderr


@pytest.mark.grid(keep="long|mesh|devices")
@pytest.mark.parametrize(
    ("model", "prompt", "flags", "message"),
    [
        ("nobody/nothing", "Hello", ["--offline"], "neither a folder nor a model"),
        (None, "word " * 25_000, [], "context holds 20000"),
        (None, "Hello", ["--memory", "1MiB"], "Too little memory"),
        (None, "Hello", ["--mesh", "tp=3"], "has 3 ranks, not 2"),
        (None, "Hello", ["--device", "ascend"], "ascend"),
    ],
    ids=["unknown model", "long prompt", "memory", "mesh", "devices"],
)
def test_bad_input_gets_one_line_and_exit_2(tiny, model, prompt, flags, message):
    job = generate(model or tiny, "-n", 2, "--quiet", *flags, prompt=prompt)
    assert (job.returncode, job.stdout, len(job.stderr.splitlines())) == (2, "", 1), job.stderr
    assert message in job.stderr


@pytest.mark.grid(keep="worker")
@pytest.mark.parametrize(("victim", "code"), [("launcher", 130), ("worker", 137)])
def test_an_interrupted_job_leaves_nothing(tiny, victim, code):
    command = [
        *COMMAND,
        "generate",
        tiny,
        "--prompt",
        "a",
        "-n",
        "2",
        "--device",
        "cpu",
        "--max-new-tokens",
        "19000",
    ]
    job = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    processes = []
    try:
        assert job.stdout.read(1)  # text streams long before the end
        processes = list(filter(alive, psutil.Process(job.pid).children(True)))
        workers = [each for each in processes if "meshwright.hf" in each.cmdline()]
        shared = [
            each.path for worker in workers for each in worker.memory_maps() if "/dev/shm/" in each.path
        ]
        listening = {c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN"}
        os.kill(*((job.pid, signal.SIGINT) if victim == "launcher" else (workers[-1].pid, signal.SIGKILL)))
        errors = job.communicate(timeout=30)[1].decode()
        assert job.returncode == code and (victim == "worker" or "Traceback" not in errors), errors
        assert listening == {"127.0.0.1"}
        assert shared and not any(map(os.path.exists, shared))
        assert list(filter(alive, psutil.wait_procs(processes, 5)[1])) == []
    finally:
        job.kill()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
