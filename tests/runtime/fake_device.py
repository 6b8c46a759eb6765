"""Generates and trains on a device that is not the CPU. Its tensors are fake, and a CPU tensor raises."""

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from transformers import AutoModelForCausalLM, DynamicCache

from meshwright.backends.registry import backend_for
from meshwright.capture.call import Arguments
from meshwright.hf.model import STATE
from meshwright.lowering.group import Group
from meshwright.planning.cost import ACCELERATOR
from meshwright.planning.options import Options
from meshwright.planning.planner import Planner
from meshwright.runtime.programs import ProgramBuilder
from meshwright.runtime.variant import Variant
from meshwright.sharding.layout import local_shape
from meshwright.sharding.mesh import Mesh
from tests.hf.tiny import VOCABULARY, tiny_config

MESH = Mesh(tp=4)


class Shapes(Group):
    """Stands in for a world and its collectives, and gets only shapes and devices right."""

    def __init__(self, rank):
        self.rank, self.index, self.size, self.device = rank, rank, MESH.size, torch.device("npu", 0)

    def all_reduce(self, tensor, overwrite=False):
        assert tensor.device == self.device
        return tensor.clone()

    def all_gather(self, tensor, dim, sizes):
        assert tensor.device == self.device and tensor.shape[dim] == sizes[self.index]
        return [tensor.new_empty(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :]) for size in sizes]


def check(model_type, rank):
    model = AutoModelForCausalLM.from_config(tiny_config(model_type, tie_word_embeddings=True)).eval()
    planner = Planner(model, model.forward, MESH, Options.parse(MESH, strategy="tensor"), (ACCELERATOR,))
    cache, world, searched, seen = DynamicCache(config=model.config), Shapes(rank), None, 0
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    for tokens in (5, 1):
        seen += tokens
        ids, mask = torch.zeros(2, tokens, dtype=torch.long), torch.ones(2, seen, dtype=torch.long)
        call = Arguments((), {"input_ids": ids, "attention_mask": mask, "cache": cache}, STATE, "npu")
        placed = planner.follow(searched, call) if searched else planner.search(call, call, None)
        searched, graph = searched or placed, placed.graph
        with mode:
            call.tensors = [
                each if each.device == world.device else mode.from_tensor(each) for each in call.tensors
            ]
            weights = {
                value.name: torch.empty(
                    local_shape(value.shape, placed.sources[value.name], MESH, (rank,)), device=world.device
                )
                for value in (*graph.parameters, *graph.buffers)
            }
            variant = Variant(
                placed,
                world,
                ProgramBuilder(MESH, rank, world.device, [world], weights.copy, backend_for(world.device)),
            )
            logits = variant.run(call, call.sizes_for(graph)).logits
        assert (logits.device, logits.shape) == (world.device, (2, tokens, VOCABULARY))
        assert cache.layers[0].keys.device == world.device
        assert "cpu" not in variant.source and "meta" not in variant.source


def check_training(rank, **options):
    model = AutoModelForCausalLM.from_config(tiny_config("llama", num_hidden_layers=2, use_cache=False))
    planner = Planner(model, model.forward, MESH, Options.parse(MESH, train=True, **options), (ACCELERATOR,))
    ids, world = torch.zeros(6, 5, dtype=torch.long), Shapes(rank)
    call = Arguments((), {"input_ids": ids, "labels": ids}, STATE, "npu", learns=True)
    placed = planner.search(call, call, None)
    graph, sizes = placed.graph, call.sizes_for(placed.graph)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        call.tensors = [mode.from_tensor(each) for each in call.tensors]
        weights = {
            value.name: torch.empty(
                local_shape(value.shape, placed.sources[value.name], MESH, (rank,)), device=world.device
            ).requires_grad_(value.name in graph.trainable)
            for value in (*graph.parameters, *graph.buffers)
        }
        variant = Variant(
            placed,
            world,
            ProgramBuilder(MESH, rank, world.device, [world], weights.copy, backend_for(world.device)),
        )
        assert variant.step(call, sizes, 1.0).device == world.device
    assert all(weights[name].grad.device == world.device for name in graph.trainable)


if __name__ == "__main__":
    _setup_privateuseone_for_python_backend("npu")
    for model_type, rank in (("llama", 0), ("llama", 3), ("gpt2", 1), ("gemma2", 1)):
        check(model_type, rank)
    check_training(1, strategy="tensor", recompute=True)
    check_training(3, strategy="data", microbatches=2)
    print("passed")
