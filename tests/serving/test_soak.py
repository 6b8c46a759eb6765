"""Mixed requests with random disconnects, against a cache that is too small for them."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving import servers

SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": {"type": "array", "items": {"type": "integer"}}},
}
WATCHED = {"prompt": "The same question.", "max_tokens": 20, "seed": 1, "temperature": 0.8}


def mixed_request(generator):
    text = (
        generator.choice(["", "A shared beginning. " * 3])
        + generator.randbytes(generator.randint(1, 40)).hex()
    )
    body = {"max_tokens": generator.randint(1, 40), "stream": generator.random() < 0.5}
    extras = [
        {},
        {"n": 3},
        {"temperature": 0},
        {"top_p": 0.8},
        {"stop": ["a", "bc"]},
        {"presence_penalty": 1},
    ]
    body |= generator.choice([*extras, {"response_format": SCHEMA}, {"max_tokens": -1}])
    if generator.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text} | generator.choice([{}, {"echo": True, "logprobs": 2}])


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.exhaustive)])
def test_memory_stays_flat_and_every_page_returns(tiny, count):
    with servers.command(tiny[0], "-n", 2, "--kv-cache-memory", "400kB") as server:
        expected = server.ask("/v1/completions", WATCHED)[1]["choices"]

        def client(seed):
            generator = random.Random(seed)
            path, body = mixed_request(generator)
            if seed % 25 == 0:
                assert server.ask("/v1/completions", WATCHED)[1]["choices"] == expected
            elif generator.random() < 0.3:
                with contextlib.closing(server.send(path, body)):
                    time.sleep(generator.random() * 0.1)
            else:
                status, reply = server.ask(path, body)
                assert status == (200 if body["max_tokens"] > 0 else 400)
                assert status == 400 or not body["stream"] or reply.endswith("[DONE]\n\n")

        sizes = []
        with ThreadPoolExecutor(16) as pool:
            for part in range(5):
                list(pool.map(client, range(part * count // 5, (part + 1) * count // 5)))
                server.await_idle()
                sizes.append([each.memory_info().rss >> 20 for each in server.ranks()])
        metrics = server.metrics()
        print("MiB of each rank:", sizes, metrics)
        assert metrics["kv_pages_free"] == metrics["kv_pages"] and not metrics["requests_total error"]
        assert (
            metrics["preemptions_total"]
            and metrics["requests_total cancelled"]
            and metrics["cached_tokens_total"]
        )
        assert all(last - second < 16 for second, last in zip(sizes[1], sizes[-1], strict=True)), sizes
