"""Makes all ranks draw rank 0's random numbers for a while, without disturbing streams that are their own."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from meshwright.capture.graph import bytes_of
from meshwright.distributed.world import World
from meshwright.lowering.randomness import random_state, set_random_state


class _Generator(NamedTuple):
    read: Callable[[], bytes]
    write: Callable[[bytes], object]


@contextlib.contextmanager
def drawing_as_first_rank(world: World, in_python_too: bool = False) -> Iterator[None]:
    """A rank that was seeded differently, as for its own data, gets its own state back afterwards."""
    if world.size == 1:
        yield
        return
    generators = [_torchs(device) for device in dict.fromkeys([torch.device("cpu"), world.device])]
    generators += [_PYTHONS, _NUMPYS] * in_python_too
    own = [each.read() for each in generators]
    digests = world.numbers(*map(zlib.crc32, own))
    with contextlib.ExitStack() as stack:
        for generator, state, by_rank in zip(generators, own, zip(*digests, strict=True), strict=True):
            if len(set(by_rank)) > 1 and (first := world.exchange(b"" if world.rank else state)[0]) != state:
                generator.write(first)
                stack.callback(generator.write, state)
        yield


def draw_as_first_rank(world: World) -> None:
    """From here on, with Python's and NumPy's generators too."""
    world.align_random_state()
    for generator in (_PYTHONS, _NUMPYS):
        generator.write(world.exchange(b"" if world.rank else generator.read())[0])


def _torchs(device: torch.device) -> _Generator:
    return _Generator(
        lambda: bytes_of(random_state(device)).tobytes(),
        lambda data: set_random_state(device, torch.frombuffer(bytearray(data), dtype=torch.uint8)),
    )


def _set_pythons(data: bytes) -> None:
    version, words, gauss = msgspec.msgpack.decode(data)
    random.setstate((version, tuple(words), gauss))


def _numpys() -> Any:
    return np.random.get_state(legacy=False)


_encode = partial(msgspec.json.encode, enc_hook=np.ndarray.tolist)
_PYTHONS = _Generator(lambda: msgspec.msgpack.encode(random.getstate()), _set_pythons)
_NUMPYS = _Generator(lambda: _encode(_numpys()), lambda data: np.random.set_state(msgspec.json.decode(data)))
