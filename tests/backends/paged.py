"""Holds any form of paged attention against attention over each request's dense keys.

Run as a program, it does so for the Triton kernels in the interpreter, or compiles them for real GPUs.
"""

import sys
from unittest import mock

import torch
from torch.testing import assert_close

PAGE, PAGES = 16, 20
CASES = {
    "grouped": {},
    "one head each": {"heads": 3, "kv_heads": 3, "dim": 24},
    "narrower values": {"dim": 24, "value_dim": 8},
    "cap and sinks": {"softcap": 2.0, "has_sinks": True},
    "packed chunks": {"steps": [(0, 0, 5), (3, 130, 3), (0, 47, 1)]},
    "bfloat16": {"dtype": torch.bfloat16},
    "no query heads": {"heads": 0},
}


def dense(query, keys, values, sink, scale, softcap):
    keys, values = (
        each.double().repeat_interleave(len(query) // each.shape[1], 1) for each in (keys, values)
    )
    scores = torch.einsum("hd,khd->hk", query.double(), keys) * scale
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if sink is not None:
        scores = torch.cat([scores, sink[:, None]], 1)
    return torch.einsum("hk,khd->hd", scores.softmax(1)[:, : len(keys)], values)


def check(
    attend,
    heads=6,
    kv_heads=2,
    dim=16,
    value_dim=16,
    softcap=None,
    has_sinks=False,
    steps=((0, 0, 1), (0, 16, 1), (37, 300, 1)),
    dtype=torch.float32,
    device="cpu",
):
    """Each of `steps` is a request: its first visible place, its tokens so far, and its new ones."""
    torch.manual_seed(0)
    table = torch.randperm(len(steps) * PAGES, dtype=torch.int32).view(len(steps), PAGES)
    wholes = [torch.randn(len(steps), PAGES * PAGE, kv_heads, width).to(dtype) for width in (dim, value_dim)]
    tokens = [(row, start, past + n) for row, (start, past, new) in enumerate(steps) for n in range(new)]
    requests, starts, positions = torch.tensor(tokens, dtype=torch.int32).T
    slots = table[requests, positions // PAGE] * PAGE + positions % PAGE
    filled = [each.reshape(-1, PAGE, *each.shape[2:])[table.flatten().argsort()] for each in wholes]
    pages = [each.flatten(0, 1).index_fill(0, slots.long(), 9).view(each.shape).to(device) for each in filled]
    query = torch.randn(len(tokens), heads, 2 * dim).to(dtype)[..., :dim]  # a view, as of a merged product
    sinks = torch.randn(heads).to(dtype) if has_sinks else None
    new = [query, *(each[requests, positions] for each in wholes)]
    places = [table, slots, starts, positions, requests if len(tokens) > len(steps) else None, sinks]
    given = [None if each is None else each.to(device) for each in (*new, *pages, *places)]

    found = attend(*given, 0.3, softcap).cpu()

    assert_close([each.cpu() for each in pages], filled, atol=0, rtol=0)
    assert (found.shape, found.dtype) == ((len(tokens), heads, value_dim), dtype)
    for index, (row, start, position) in enumerate(tokens if heads else ()):
        keys, values = (each[row, start : position + 1] for each in wholes)
        limit = 1e-5 if dtype == torch.float32 else 3e-2
        expected = dense(query[index], keys, values, sinks, 0.3, softcap)
        assert_close(found[index].double(), expected, atol=limit, rtol=limit)


def interpret():
    from meshwright.backends.cuda import paged_kernels

    for name, case in CASES.items():
        for multiprocessors in (1, 100) if name in ("grouped", "cap and sinks") else (100,):
            with mock.patch.object(paged_kernels, "_multiprocessors", return_value=multiprocessors):
                check(paged_kernels.paged_attention, **case)


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget

    from meshwright.backends.cuda import paged_kernels

    def compiled(kernel, architecture, types, constants):
        signature = {n: "constexpr" if n in constants else types.get(n, "i32") for n in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        return triton.compile(source, GPUTarget("cuda", architecture, 32))

    for architecture, dtype, name, dim, flag in [
        (90, torch.bfloat16, "*bf16", 128, False),
        (86, torch.float32, "*fp32", 256, True),
    ]:
        types = dict.fromkeys(["query", "key", "value", "key_pages", "value_pages", "sinks"], name)
        types |= dict.fromkeys(["page_table", "slots", "starts", "positions", "requests"], "*i32")
        types |= {"result": "*fp32", "log_sums": "*fp32", "scale": "fp32", "softcap": "fp32"}
        constants = paged_kernels.constants(32, 8, dim, dim, 128, dtype) | {"IN_PARTS": True}
        constants |= dict.fromkeys(["IS_PACKED", "HAS_SINKS", "CAPS"], flag)
        shared = compiled(paged_kernels.attend, architecture, types, constants).metadata.shared
        assert shared <= 99 << 10, f"{shared} bytes of shared memory are more than a consumer card has"
        constants = {"VALUE_DIM": dim, "VALUE_COLUMNS": dim, "PARTS": 32}
        types = {"partial": "*fp32", "log_sums": "*fp32", "result": name}
        assert compiled(paged_kernels.merge, architecture, types, constants).asm["cubin"]


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_for_gpus}[sys.argv[1]]()
    print("passed")
