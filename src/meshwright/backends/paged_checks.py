"""Tries paged attention before it is trusted: a vendor's kernel on long requests.

The first step after a short prompt, on which any kernel is compared with the plain operator, would reach
neither a second page nor a second block of keys.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.backends.kernel_checks import Kernel
from meshwright.backends.paged_attention import paged_attention

_PAGES = 5
_ROUNDINGS = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 4e-2}
"""The error to allow, relative to the result's norm. torch's float32 attention may use TensorFloat-32."""


def checked_kernel(run: Callable[..., Tensor], takes: Callable[..., tuple[Any, ...]] | None = None) -> Kernel:
    """`run` has the operator's arguments, followed by what `takes` makes of them."""
    tried: set[object] = set()

    def attend(*args: Any) -> list[Tensor]:
        query, _, _, _, value_pages, _, _, _, _, requests, sinks, _, softcap = args[:13]
        case = (query.dtype, query.shape[1:], value_pages.shape[1:], requests is None, sinks is None, softcap)
        if case not in tried:
            _try_long_requests(lambda *own: run(*own, *(takes(*own) if takes else ())), *args[:13])
            tried.add(case)
        return [run(*args)]

    return Kernel("paged attention", attend)


def try_on_device(dtype: torch.dtype, device: torch.device) -> None:
    """Raises if a device cannot run the plain operator. In a program, the others would be left waiting."""
    new, pages = (torch.zeros(shape, dtype=dtype, device=device) for shape in ((1, 1, 16), (1, 16, 1, 16)))
    first = torch.zeros(1, dtype=torch.int32, device=device)
    paged_attention(new, new, new, pages, pages, first[None], first, first, first, None, None, 1.0, None)


def _try_long_requests(
    run: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, key_pages: Tensor, *rest: Any
) -> None:
    *_, requests, sinks, scale, softcap = rest
    generator, page = torch.Generator().manual_seed(0), key_pages.shape[1]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(query.device, query.dtype)

    table = torch.randperm(2 * _PAGES, generator=generator, dtype=torch.int32, device="cpu").view(2, _PAGES)
    starts, positions = torch.tensor([[0, page + 1], [_PAGES * page - 2, 3 * page]], device="cpu").int()
    slots = table[[0, 1], positions // page] * page + positions % page
    places = [each.to(query.device) for each in (table, slots, starts, positions)]
    own = None if requests is None else torch.arange(2, dtype=requests.dtype, device=query.device)
    new = [noise(2, *each.shape[1:]) for each in (query, key, value)]
    new[0] *= 2 / (scale * query.shape[2] ** 0.5)  # scores that tell the keys apart
    pages = [noise(2 * _PAGES, page, *each.shape[1:]) for each in (key, value)]
    found, expected = (
        function(*new, *(each.clone() for each in pages), *places, own, sinks, scale, softcap).float().cpu()  # type: ignore[arg-type, call-arg]
        for function in (run, paged_attention)
    )
    if not (found - expected).norm() <= _ROUNDINGS[query.dtype] * expected.norm():
        raise ArithmeticError("it gives another result than the plain operator on long requests")
