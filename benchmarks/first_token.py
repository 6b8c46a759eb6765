"""From the start of the command to the first token of SmolLM2, against a plain transformers script.

python benchmarks/first_token.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

MODEL, PROMPT, ROUNDS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Why is the sky blue?", 9
PLAIN = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
chat = [{"role": "user", "content": sys.argv[2]}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
print(tokenizer.decode(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1]), flush=True)
"""


def first_output(command, cache):
    """The seconds until the command writes anything, and all that it writes."""
    start, env = time.perf_counter(), os.environ | {"MESHWRIGHT_CACHE": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as process:
        first = process.stdout.read(1)
        return time.perf_counter() - start, first + process.stdout.read()


def main():
    plain = [sys.executable, "-c", PLAIN, MODEL, PROMPT]
    ours = [
        sys.executable,
        "-m",
        "meshwright",
        "generate",
        MODEL,
        "--prompt",
        PROMPT,
        "-n",
        "2",
        "--device",
        "cpu",
    ]
    ours += ["--max-new-tokens", "1"]
    commands = {"plain transformers": plain, "Meshwright, cold cache": ours, "Meshwright, warm cache": ours}
    seconds = {label: [] for label in commands}
    expected = first_output(plain, "")[1]  # this also brings the weights to disk
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for label, command in commands.items():
                each, text = first_output(command, cache)
                assert text == expected != b"", (label, text)
                seconds[label].append(each)
    for label, times in seconds.items():
        ratio = statistics.median(times) / statistics.median(seconds["plain transformers"])
        print(
            f"{label:24} {statistics.median(times):5.1f} s ({min(times):.1f} to {max(times):.1f})  "
            f"{ratio:.2f}x"
        )


if __name__ == "__main__":
    main()
