"""Run as a child process: exercise one device the way that a worker uses it."""

import importlib
import sys

from meshwright.devices import vendor
from meshwright.doctor.protocol import require, run_and_exit, say

_ELEMENTS = 1 << 20


def _exercise(kind: str, index: int, dtypes: list[str]) -> str:
    say(step="importing torch")
    import torch

    from meshwright.backends.streams import open_stream

    maker, device = vendor(kind), torch.device("cpu")
    if maker.torch_module:
        importlib.import_module(maker.torch_module)
    say(step="opening it")
    if kind != "cpu":
        torch.get_device_module(maker.torch_type).set_device(index)
        device = torch.device(maker.torch_type, index)

    say(step="copying there and back")
    data = torch.randn(_ELEMENTS)
    returned = data.to(device, copy=True).to("cpu", copy=True)
    require(torch.equal(returned, data), "the numbers that came back are not those that were sent")

    # Whole numbers whose sums stay within 256, and so are exact even in bfloat16.
    left, right = torch.randint(-2, 3, (2, 64, 64))
    for name in dtypes:
        say(step=f"multiplying matrices in {name}")
        dtype = getattr(torch, name)
        product = (left.to(device, dtype) @ right.to(device, dtype)).cpu()
        require(torch.equal(product, (left @ right).to(dtype)), "the product is wrong")

    say(step="running a stream with a callback")
    seen = []
    with open_stream(device) as stream:
        sent, back = (stream.host_buffer(data.nbytes).view(data.dtype) for _ in range(2))
        there = torch.empty_like(data, device=device)
        stream.copy(there, sent.copy_(data))
        stream.copy(back, there)
        stream.callback(lambda: seen.append(back.clone()))
        stream.record().synchronize()
        require(seen and torch.equal(seen[0], data), "the callback did not see what was copied before it")
        require(torch.equal(there.cpu(), data), "torch does not see what the stream copied")
    return f"copies, matrix products in {' and '.join(dtypes)}, a stream and a callback"


if __name__ == "__main__":
    run_and_exit(lambda: _exercise(sys.argv[1], int(sys.argv[2]), sys.argv[4:]), float(sys.argv[3]))
