"""The engine without a server, on ranks that the caller has."""

import random

import torch

from meshwright.distributed.thread_world import run_ranks
from meshwright.serving import protocol
from meshwright.serving.engine import Engine
from meshwright.serving.loading import load_for_serving
from meshwright.serving.runner import follow
from meshwright.serving.service import Service
from meshwright.serving.settings import Settings
from tests.serving.models import greedy


def serve_in(world, folder, work, **settings):
    """`work(service)` on rank 0, which steps the engine itself. The others follow."""
    loaded = load_for_serving(world, Settings(model=str(folder), quiet=True, **settings))
    if world.rank:
        return follow(world, loaded.runner)
    engine = Engine(loaded, max_queue=64)
    result = work(Service(loaded, engine))
    engine.close()
    engine.run()
    return result


def serve_on(ranks, folder, work, **settings):
    return run_ranks(ranks, lambda world: serve_in(world, folder, work, **settings))[0]


def started(service, **fields):
    generations = service.complete(protocol.parse({"temperature": 0} | fields, protocol.CompletionBody))
    service.engine.submit(generations)
    return generations


def finish(service, tasks):
    while not all(each.is_done for each in tasks):
        service.engine.step()
    return tasks


def new_tokens(generation):
    return [each.token for each in generation.outputs]


def prompts(lengths, seed=0):
    """Every other one begins as the first does."""
    generator = random.Random(seed)
    first = generator.choices(range(2, 100), k=max(lengths))
    shared = [first[: length - 1] * (index % 2 == 0) for index, length in enumerate(lengths)]
    return [
        own + generator.choices(range(2, 100), k=n - len(own)) for own, n in zip(shared, lengths, strict=True)
    ]


def answer_in_turn(service, texts, tokens, **fields):
    """A request arrives at each step, so that prompts share steps with single tokens."""
    generations = []
    for index, prompt in enumerate(texts):
        generations += started(service, prompt=prompt, max_tokens=tokens + index % 3, logprobs=1, **fields)
        service.engine.step()
    return finish(service, generations)


def assert_as_unsplit(plain, generations, tolerance=3e-4):
    for each in generations:
        tokens, logprobs = greedy(plain, each.tokens[: each.prompt_length], each.params.max_tokens)
        assert not each.error and new_tokens(each) == tokens
        found = torch.tensor([output.logprobs.logprob for output in each.outputs])
        torch.testing.assert_close(found, logprobs.amax(1), atol=tolerance, rtol=0)
