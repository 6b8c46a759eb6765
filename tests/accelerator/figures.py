"""What steady work asks of the stand-in, in numbers."""

from tests.accelerator import standin


def per_call(work):
    """A replay is one of the `launches`, and what it holds are `kernels`."""
    with standin.counting() as counts:
        work()
    kernels = [name for name in counts.launches + counts.replayed if name != "graph:replay"]
    figures = {name: len(getattr(counts, name)) for name in ("launches", "copies", "waits", "late_waits")}
    return figures | {"kernels": len(kernels)}


def per_token(model, ids, short=6, long=8):
    """The difference between a longer and a shorter answer, once the model has given a long one."""

    def answer(tokens):
        return per_call(lambda: model.generate(ids, max_new_tokens=tokens, do_sample=False))

    _, fewer, more = map(answer, (long, short, long))
    return {name: (more[name] - fewer[name]) / (long - short) for name in more}
