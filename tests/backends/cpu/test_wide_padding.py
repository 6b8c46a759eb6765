"""A rank that is left with one group of a convolution whose kernel is longer than its input."""

import torch
from torch import nn

import meshwright as mw
from tests.oracle import assert_like_one_device, on_splits, trained

X = torch.randn(3, 2, 14, 16, generator=torch.Generator().manual_seed(0))
OPTIONS = {"train": True, "mesh": mw.Mesh(tp=2), "shard": {"weight": ("tp", None, None, None)}}


def make():
    return nn.Conv2d(2, 2, (65, 1), padding=(32, 0), groups=2)


def test_its_input_is_padded_first_and_it_trains_as_on_one_device():
    programs = on_splits(make, lambda split, _: (split(X), mw.program_of(split))[1], (X,), **OPTIONS)
    assert all("constant_pad_nd" in each for each in programs)
    assert_like_one_device(make, lambda model: trained(model, X), (X,), **OPTIONS)
