"""llama.cpp on 2 threads, for inference.py. It runs in an environment of its own.

    python peer.py FOLDER DTYPE

It answers each line of JSON with one. Only the library's own work is timed, and the choice of the token.
"""

import json
import sys
import tempfile
import time

import llama_cpp
import numpy as np
from convert import convert


def step(model, ids):
    model.eval(ids)
    return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (model.n_vocab(),))


def answer(model, prompt, steps):
    """The prompt's last logits, and the seconds for the prompt or else for each step."""
    model.reset()
    start = time.perf_counter()
    logits = first = step(model, prompt).copy()
    middle = time.perf_counter()
    for _ in range(steps):
        logits = step(model, [int(logits.argmax())])
    seconds = (time.perf_counter() - middle) / steps if steps else middle - start
    return first.tolist(), seconds


if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        convert(*sys.argv[1:], file.name)
        models = [
            llama_cpp.Llama(file.name, n_threads=2, n_threads_batch=2, flash_attn=flash, verbose=False)
            for flash in (False, True)
        ]
        for line in sys.stdin:
            flash, *arguments = json.loads(line)
            print(json.dumps(answer(models[flash], *arguments)), flush=True)
