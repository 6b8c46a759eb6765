import random

import torch

from meshwright import Mesh
from meshwright.lowering.group import join, part
from meshwright.sharding.cut import Cut


def random_cut(rng, size=None):
    widths = tuple(rng.randint(1, 3) for _ in range(rng.randint(1, 3)))
    return Cut.of(rng.randint(1, 3), size or rng.randint(2, 7), widths)


def runs(cut, parts, index):
    return cut.runs(*Mesh(x=parts).share(0, cut.units, index))


def elements(cut, parts, index):
    return [i for start, length in runs(cut, parts, index) for i in range(start, start + length)]


def test_eight_heads_on_three_ranks_are_three_three_and_two():
    assert [runs(Cut(1, 8, (64,)), 3, index) for index in range(3)] == [
        [(0, 192)],
        [(192, 192)],
        [(384, 128)],
    ]


def test_parts_cover_the_dim_once_and_agree_with_what_a_program_takes():
    rng = random.Random(0)
    for _ in range(200):
        cut, parts = random_cut(rng), rng.randint(1, 9)
        whole = torch.arange(cut.units * cut.unit_size)
        held = [elements(cut, parts, index) for index in range(parts)]
        assert sorted(i for each in held for i in each) == whole.tolist()
        partition = (
            0,
            cut.outer,
            cut.widths,
            [Mesh(x=parts).share(0, cut.units, i)[1] for i in range(parts)],
        )
        pieces = [part(whole, partition, index) for index in range(parts)]
        assert [piece.tolist() for piece in pieces] == held
        assert torch.equal(join(pieces, partition), whole)


def test_composing_deals_the_units_that_the_inner_cut_names():
    rng = random.Random(1)
    for _ in range(200):
        inner = random_cut(rng)
        outer = random_cut(rng, inner.units * inner.unit_size)
        whole = outer.compose(inner)
        expected = sorted(i for unit in elements(inner, 2, 1) for i in elements(outer, outer.units, unit))
        assert elements(whole, 2, 1) == expected
        assert outer.decompose(whole) == inner
