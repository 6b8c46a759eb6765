"""The places where TRL's trainers load a model themselves, or use its weights outside its `forward`."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from meshwright.capture.graph import bytes_of
from meshwright.capture.object_kinds import IS_INTERNAL
from meshwright.capture.own_forward import OWN_FORWARD, own_forward
from meshwright.capture.patching import replaced
from meshwright.capture.recorder import current_recorder
from meshwright.distributed.init import current_job
from meshwright.hf.repository import HUB_OPTIONS, Repository
from meshwright.hf.trainers.named_models import lazy_model
from meshwright.lowering.autograd_collectives import DifferentiableGroup
from meshwright.lowering.grad_sync import await_sums, sync_in_backward
from meshwright.runtime.gathered_weights import current_gathered, using
from meshwright.runtime.shard_tensor import whole
from meshwright.sharding.mesh import Mesh
from meshwright.weights import lazy
from meshwright.weights.names import named_weights


class PrecomputesOnEveryRank:
    """TRL has rank 0 write the reference's results to a file, which for data in memory no other rank sees."""

    accelerator: Any

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(type(self.accelerator), "is_main_process", value=True):
            return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]


def is_of_trl(trainer: type) -> bool:
    return bool(_homes(trainer))


@contextlib.contextmanager
def adapting(trainer: type, loading: dict[str, Any]) -> Iterator[None]:
    """Replaces the functions that TRL's modules have imported. `loading` is for models given by name."""
    wrappers: dict[str, Callable[..., Any]] = {
        "create_model_from_path": functools.partial(_create_model, loading),
        "add_fused_lm_head": _add_fused_head,
        "hash_module": _hash,
        # This only silences a warning, and leaves the model with new objects, for which it is captured again.
        "disable_gradient_checkpointing": lambda *_, **__: contextlib.nullcontext(),
    }
    with contextlib.ExitStack() as stack:
        for home in _homes(trainer):
            for name, wrapper in wrappers.items():
                if (original := vars(home).get(name)) and not isinstance(original, functools.partial):
                    stack.enter_context(replaced(home, name, functools.partial(wrapper, original)))
            for name in ("AutoTokenizer", "AutoProcessor"):
                if isinstance(original := vars(home).get(name), type):
                    stack.enter_context(replaced(home, name, _Tokenizers(original, loading)))
        yield


class _Tokenizers:
    """Stands in for an Auto class of transformers, which does not take a GGUF file's name."""

    def __init__(self, original: Any, loading: dict[str, Any]) -> None:
        self._original = original
        self._hub = {key: loading[key] for key in HUB_OPTIONS if key in loading}

    def from_pretrained(self, name: str, **options: Any) -> Any:
        found = Repository(name, self._hub, trust_remote_code=False)
        return found.tokenizer() if found.gguf else self._original.from_pretrained(name, **options)


def _homes(trainer: type) -> list[Any]:
    return [sys.modules[each.__module__] for each in trainer.__mro__ if each.__module__.startswith("trl.")]


def _create_model(loading: dict[str, Any], _: Any, name: str, architecture: Any = None, **given: Any) -> Any:
    """TRL loads the class that the config names, in float32 unless it is told otherwise."""
    given = {key: value for key, value in given.items() if value is not None or key == "dtype"} | loading
    hub = {key: given[key] for key in HUB_OPTIONS if key in given}
    base, adapter = Repository(name, hub, bool(given.get("trust_remote_code"))).base_and_adapter()
    if architecture is None and not adapter:
        architecture = getattr(transformers, (base.config().architectures or [""])[0], None)
    dtype = given.pop("torch_dtype", "float32")
    return lazy_model(name, {"dtype": dtype, "model_class": architecture} | given)


def _add_fused_head(add: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
    """On a split model, the new `forward` takes the place of the one that is captured."""
    _deal_out_tokens(sys.modules[add.__module__])
    if OWN_FORWARD not in vars(model):
        add(model, *args, **kwargs)
        return
    with replaced(model, "forward", own_forward(model)):
        add(model, *args, **kwargs)
        vars(model)[OWN_FORWARD] = model.forward


def _hash(_: Any, model: torch.nn.Module) -> str:
    """With one whole weight in memory at a time."""
    digest = hashlib.sha256()
    for name, weight in named_weights(model).items():
        values = source.read({}) if (source := lazy.source_of(weight)) else whole(weight.detach())
        digest.update(f"{name} {weight.dtype}".encode() + bytes_of(values).tobytes())
    return digest.hexdigest()


@functools.cache
def _deal_out_tokens(home: Any) -> None:
    if function := vars(home).get("_ChunkedLogProbFunction"):
        home._ChunkedLogProbFunction = _ByTokens(function)


class _ByTokens:
    """TRL's fused head, which never holds all the logits. Each rank runs it on a part of the tokens."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def apply(self, hidden: torch.Tensor, weight: Any, bias: Any, *rest: Any) -> Any:
        if recorder := current_recorder():
            recorder.graph_breaks.refuse("hands the head's weight to TRL's own kernel")
        if not current_gathered() or (world := current_job()).size == 1:
            return self._function.apply(hidden, weight, bias, *rest)
        (group,) = world.groups(Mesh(ranks=world.size))
        counts = [len(each) for each in hidden.tensor_split(world.size)]
        shared = [hidden, whole(weight), whole(bias)]
        with using(None):
            for index, each in enumerate(shared):
                if each is not None:  # each rank computes one term of its gradient
                    (shared[index],) = sync_in_backward(await_sums([each]), [each], (), [group])
            own = [
                each.tensor_split(world.size)[world.rank] if isinstance(each, torch.Tensor) else each
                for each in (shared[0], *rest)
            ]
            results = self._function.apply(own[0], *shared[1:], *own[1:])
            gather = functools.partial(DifferentiableGroup(group).gather, partition=(0, 1, (1,), counts))
            return tuple(None if each is None else gather(each) for each in results)


setattr(_ByTokens, IS_INTERNAL, True)
