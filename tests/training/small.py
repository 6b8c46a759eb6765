"""A language model that needs no transformers, so that workers start quickly."""

import torch
from torch import nn

VOCABULARY = 101
SHAPES = ((5, 6), (3, 9), (7, 4))


class Small(nn.Module):
    """It has a tied head and a layer that no loss needs."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.unused = nn.Embedding(VOCABULARY, 10), nn.Linear(10, 3)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(10), nn.Linear(10, 14), nn.GELU(), nn.Dropout(dropout), nn.Linear(14, 10)
            )
            for _ in range(4)
        )

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits = nn.functional.linear(hidden, self.embed.weight) / 4
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return {"loss": loss, "logits": logits, "other": self.unused(hidden)}


def batch(step, rows, length):
    """The rows have different numbers of valid tokens, so a mean of means would be wrong."""
    ids = torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(step))
    valid = torch.arange(length) < length - torch.arange(rows)[:, None] % max(length - 1, 1)
    return {"input_ids": ids, "labels": ids.masked_fill(~valid, -100)}


def batches():
    return [batch(step, *shape) for step, shape in enumerate(SHAPES)]
