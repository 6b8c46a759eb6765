"""Changed copies of the files that llama.cpp made, written with the gguf package."""

import gguf
import numpy as np
import torch

from meshwright.distributed.thread_world import run_ranks
from meshwright.hf.reading import read_model
from meshwright.hf.repository import Repository
from tests.gguf.make_files import FILES, IDS, KEPT


def edited(path, name="llama", keys=(), tensors=(), keep=lambda key: True):
    """None removes a key or a tensor. A tensor is an array, or its bytes and their type."""
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    fields = {key: each.contents() for key, each in reader.fields.items() if not key.startswith("GGUF.")}
    fields = {key: each for key, each in fields.items() if keep(key)} | dict(keys)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture", name))
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, each in (
        {each.name: (each.data, each.tensor_type) for each in reader.tensors} | dict(tensors)
    ).items():
        if each is not None:
            data, kind = each if isinstance(each, tuple) else (each, None)
            writer.add_tensor(key, np.array(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def values_of(name):
    tensors = gguf.GGUFReader(FILES / f"{name}.gguf").tensors
    return {each.name: np.array(gguf.dequantize(each.data, each.tensor_type)) for each in tensors}


def opened(path, **options):
    return Repository(str(path), options, False)


def unsplit(path, **options):
    """transformers' model with the file's weights, in float32."""
    ((model, sources, _),) = run_ranks(1, lambda world: read_model(world, path, dtype="float32", **options))
    model.load_state_dict({name: each.read({}).float() for name, each in sources.items()}, False, True)
    if model.config.tie_word_embeddings:
        model.tie_weights()
    return model


@torch.no_grad()
def logits_of(model):
    return torch.cat([model(IDS[:, :4]).logits[0, -1:], model(IDS).logits[0, KEPT]])
