"""Stands in for torch_npu. Importing torch has already set the device up."""

import importlib.metadata

import torch

__version__ = importlib.metadata.version("torch_npu")


def __getattr__(name):
    return torch.npu if name == "npu" else getattr(torch.ops.npu, name)
