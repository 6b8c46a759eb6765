"""Writes in place act on shards."""

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.capture.call import State
from meshwright.capture.tree import LAYOUTS
from meshwright.checking.threads import run_ranks
from meshwright.runtime.module import engine_of
from meshwright.runtime.parallelize import parallelize_in
from meshwright.sharding.cut import Cut
from meshwright.sharding.layout import REPLICATED, Split, held_units, local_shape
from meshwright.sharding.rule import labelled
from meshwright.sharding.rules.registry import rule

WIDTH, SLOTS = 4, 6


@torch.library.custom_op("writes::attend", mutates_args=("key_pages", "value_pages"))
def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    slots: torch.Tensor,
) -> torch.Tensor:
    key_pages[slots], value_pages[slots] = key, value
    grouped = query.unflatten(1, (key.shape[1], query.shape[1] // key.shape[1]))
    weights = torch.einsum("tkgd,skd->tkgs", grouped, key_pages).softmax(-1)
    return torch.einsum("tkgs,skd->tkgd", weights, value_pages).flatten(1, 2)


attend.register_fake(lambda query, *_: torch.empty_like(query))


@rule("writes::attend")
def attend_rule(op):
    query, rest = [None, ("kv", "group"), None], [None, "kv", None]
    return labelled(op, [query, rest, rest, rest, rest, [None], query], writes_from=range(1, 6))


class Pages:
    def __init__(self, shape):
        self.keys, self.values = torch.zeros(shape).double(), torch.zeros(shape).double()


class Attention(nn.Module):
    def __init__(self, heads, kv_heads):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(8, count * WIDTH) for count in (heads, kv_heads, kv_heads))
        self.out = nn.Linear(heads * WIDTH, 8)

    def forward(self, x, pages=None, slots=None):
        q, k, v = (each(x).unflatten(1, (-1, WIDTH)) for each in (self.q, self.k, self.v))
        if pages is None:
            heads = (each.transpose(0, 1) for each in (q, k, v))
            y = nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(0, 1)
        else:
            attend(q, v, k, pages.keys, pages.values, slots - 1)  # its result is not used, but its write is
            y = attend(q, k, v, pages.keys, pages.values, slots)
            y = y + attend(q, k, v, pages.keys, pages.values, slots)
        return self.out(y.flatten(1))


@pytest.mark.parametrize(
    ("axes", "strategy", "heads", "kv_heads", "cut_by"),
    [
        ({"a": 2}, "tensor", 4, 2, "a"),
        ({"a": 3}, "tensor", 4, 2, "a"),
        ({"a": 3}, "tensor", 2, 1, ""),
        ({"a": 2, "b": 2}, "tensor", 6, 3, "ab"),
        ({"a": 2, "b": 2}, "tensor", 4, 2, "b"),
        ({"a": 2, "b": 2}, {"a": "pipeline", "b": "tensor"}, 4, 2, "b"),
    ],
)
def test_a_custom_operator_writes_to_the_shards_of_its_state(axes, strategy, heads, kv_heads, cut_by):
    torch.manual_seed(0)
    model, mesh, shape = Attention(heads, kv_heads).double(), mw.Mesh(**axes), (SLOTS, kv_heads, WIDTH)
    calls = [(torch.randn(2, 8).double(), torch.tensor(slots)) for slots in ([1, 3], [5, 2])]
    layout = tuple(Split(1, Cut.plain(kv_heads)) if name in cut_by else REPLICATED for name in axes)
    whole = Pages(shape)
    with torch.no_grad():
        expected = [model(x, whole, slots) for x, slots in calls]

    def work(world):
        split = parallelize_in(world, model, calls[0][:1], {}, mesh, None, {"strategy": strategy})
        engine_of(split)._state, at = State((Pages,)), mesh.coordinates(world.rank)
        pages = Pages(local_shape(shape, layout, mesh, at))
        setattr(pages, LAYOUTS, (layout if cut_by else None,) * 2)
        keys, values = pages.keys, pages.values
        torch.testing.assert_close([split(x, pages, slots) for x, slots in calls], expected)
        start, count = next(iter(held_units(layout, mesh, at).values()), (0, kv_heads))
        assert pages.keys is keys
        torch.testing.assert_close(keys, whole.keys[:, start : start + count])
        torch.testing.assert_close(values, whole.values[:, start : start + count])
        source = mw.program_of(split)
        assert source.count("attend_default(") + source.count("attend(") == (3 if count else 0)
        uses = [line for line in source.splitlines()[2:] if "input_1" in line or "input_2" in line]
        assert all("attend" in line for line in uses)

    run_ranks(mesh.size, work)
