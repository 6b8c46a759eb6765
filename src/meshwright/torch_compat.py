"""Every private name of torch that Meshwright uses, under a name of our own.

Each entry says on which versions of torch it is known to work. `tests/test_torch_compat.py` tries each one,
and fails if another module names something private. Where torch has a public way, use that and add nothing
here. Modules of torch that are slow to import are imported in the functions that need them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dispatch import python as python_dispatcher
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor  # 2.10 to 2.14
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode  # 2.10 to 2.14
from torch.autograd import forward_ad
from torch.autograd import function as autograd_function
from torch.nn import Module
from torch.nn.modules import batchnorm
from torch.nn.utils import clip_grad, parametrize
from torch.utils import _device, _python_dispatch, checkpoint
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode  # 2.10 to 2.14
from torch.utils._pytree import tree_leaves as tree_leaves  # 2.10 to 2.14
from torch.utils._pytree import tree_map_only as tree_map_only  # 2.10 to 2.14

from meshwright.devices import host

Function = Callable[..., Any]

# Switches of the dispatcher. Each is a context manager.

without_subclass_overrides = torch._C.DisableTorchFunctionSubclass  # 2.10 to 2.14
without_torch_function = torch._C.DisableTorchFunction  # 2.10 to 2.14
with_torch_function = torch._C._EnableTorchFunction  # 2.10 to 2.14
without_torch_dispatch = torch._C._DisableTorchDispatch  # 2.10 to 2.14
without_dispatch_modes = _python_dispatch._disable_current_modes  # 2.10 to 2.14
without_autocast = torch._C._DisableAutocast  # 2.10 to 2.14
without_view_tracking = torch._C._AutoDispatchBelowADInplaceOrView  # 2.10 to 2.14
with_python_dispatcher = python_dispatcher.enable_python_dispatcher  # 2.10 to 2.14

# What is switched on in this thread.

dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack  # 2.10 to 2.14
is_in_func_transform = torch._C._are_functorch_transforms_active  # 2.10 to 2.14
is_forward_ad_enabled = torch._C._is_fwd_grad_enabled  # 2.10 to 2.14; off inside an autograd Function

_ORDINARY_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def is_observed() -> bool:  # 2.10 to 2.14
    """Whether a tracer, a dispatch mode or a transform such as `vmap` has to see every operator."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY_KEYS)


def is_in_dual_level() -> bool:  # 2.10 to 2.14
    return forward_ad._current_level >= 0


def default_device() -> torch.device | None:  # 2.10 to 2.14
    """Unlike `torch.get_default_device`, this also works inside a torch function mode."""
    return _device.CURRENT_DEVICE


# Operators.

OpOverload = torch._ops.OpOverload  # 2.10 to 2.14
OpOverloadPacket = torch._ops.OpOverloadPacket  # 2.10 to 2.14
foreach_norm = torch._foreach_norm  # 2.10 to 2.14


def schema_of(operator: Any) -> Any:  # 2.10 to 2.14
    return operator._schema


def qualified_name(operator: Any) -> str:  # 2.10 to 2.14
    """Of an overload, of a packet of overloads, or of what `torch.library.custom_op` returns."""
    return getattr(operator, "_qualified_op_name", None) or str(getattr(operator, "_opoverload", operator))


def has_kernel(name: str, dispatch_key: str) -> bool:  # 2.10 to 2.14
    """A kernel that serves every device counts too."""
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, dispatch_key)


def autocast_kernel(operator: Any, device_type: str) -> Function | None:  # 2.10 to 2.14
    """The operator with the casts that the device's autocast has for it, if there are any."""
    key = torch._C._parse_dispatch_key(f"Autocast{torch._C._dispatch_key_for_device(device_type)}")
    name = operator.name()
    has_rule = (
        key is not None
        and torch._C._dispatch_has_kernel(name)
        and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)
        and not torch._C._dispatch_kernel_for_dispatch_key_is_fallthrough(name, key)
    )
    return functools.partial(operator._op_dk, key) if has_rule else None


@functools.cache
def onednn_is_faster() -> bool:
    """Whether `onednn_linear` beats torch's default, MKL, which uses AVX-512 on Intel's processors only."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AuthenticAMD" in host.read_text(host.system_path("/proc/cpuinfo"))
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:  # 2.10 to 2.14
    result: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return result


# Tensors.

make_subclass = Tensor._make_subclass  # 2.10 to 2.14
make_wrapper_subclass = Tensor._make_wrapper_subclass  # 2.10 to 2.14
swap_contents = torch._C._swap_tensor_impl  # 2.10 to 2.14; `swap_tensors` refuses a weakly referenced tensor
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl  # 2.10 to 2.14
DATA_DESCRIPTOR = vars(torch._C.TensorBase)["data"]  # 2.10 to 2.14
GRAD_DESCRIPTOR = vars(torch._C.TensorBase)["grad"]  # 2.10 to 2.14
IS_PARAMETER = "_is_param"  # 2.10 to 2.14; with this attribute, any tensor passes for an `nn.Parameter`


def version_of(tensor: Tensor) -> int:  # 2.10 to 2.14
    """Grows with each write in place. It stays 0 for a tensor of inference mode, which has no counter."""
    return 0 if tensor.is_inference() else tensor._version


def is_wrapper(tensor: Tensor) -> bool:  # 2.10 to 2.14
    """Whether it is of a class that runs its operators itself, and so may have no memory of its own."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python))


def gradient_hooks(tensor: Tensor) -> tuple[dict[int, Function], dict[int, Function]]:  # 2.10 to 2.14
    """The tables of `register_hook` and of `register_post_accumulate_grad_hook`."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


# Fake tensors and symbolic sizes.

DATA_DEPENDENT_ERRORS = (  # 2.10 to 2.14
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
FAKE_TENSOR_LOGGER = logging.getLogger(fake_tensor.__name__)  # 2.10 to 2.14


def expression_of(size: Any) -> Any:  # 2.10 to 2.14
    """The sympy expression of a symbolic size. The public `node.expr` simplifies it again on each call."""
    return size.node._expr


def size_source(name: str) -> Any:  # 2.10 to 2.14
    """A `ShapeEnv` asks where each of its symbols comes from."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource(name)


def install_cuda_device_guard() -> None:  # 2.10 to 2.14; needed before 2.13
    torch._C._ensureCUDADeviceGuardSet()


def is_functorch_file(filename: str) -> bool:  # 2.10 to 2.14
    return "_functorch" in filename


# Modules. The public iterators leave out empty places and repeats, and cannot be written through.

WEIGHT_TABLES = ("_parameters", "_buffers")  # 2.10 to 2.14
CHILD_TABLE = "_modules"  # 2.10 to 2.14
MODULE_CALL = "_call_impl"  # 2.10 to 2.14; the function that runs a module's hooks and its `forward`
BATCH_NORM_FORWARD = batchnorm._BatchNorm.forward  # 2.10 to 2.14


class Hooks(NamedTuple):
    """Each field is a table of torch's own, by the hooks' handles. `any(hooks)` tells whether one is set."""

    forward_pre: dict[int, Function]
    forward: dict[int, Function]
    backward_pre: dict[int, Function]
    backward: dict[int, Function]

    @property
    def in_forward(self) -> list[Function]:
        return [*self.forward_pre.values(), *self.forward.values()]

    @property
    def in_backward(self) -> list[Function]:
        return [*self.backward_pre.values(), *self.backward.values()]


def parameter_table(module: Module) -> dict[str, Any]:  # 2.10 to 2.14
    return module._parameters


def buffer_table(module: Module) -> dict[str, Any]:  # 2.10 to 2.14
    return module._buffers


def child_table(module: Module) -> dict[str, Any]:  # 2.10 to 2.14
    return module._modules


def weight_tables(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:  # 2.10 to 2.14
    return module._parameters, module._buffers


def hooks_of(module: Module) -> Hooks:  # 2.10 to 2.14
    return Hooks(
        module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    )


def global_hooks() -> Hooks:  # 2.10 to 2.14
    """Those that torch runs around every module."""
    scope = torch.nn.modules.module
    return Hooks(
        scope._global_forward_pre_hooks,
        scope._global_forward_hooks,
        scope._global_backward_pre_hooks,
        scope._global_backward_hooks,
    )


def global_hook_tables() -> dict[str, object]:  # 2.10 to 2.14
    """By name: those of `global_hooks`, and the tables that hold their options."""
    scope, prefixes = vars(torch.nn.modules.module), ("_global_forward", "_global_backward")
    return {name: each for name, each in scope.items() if name.startswith(prefixes)}


def check_batch_norm_input(norm: Any, input: Tensor) -> None:  # 2.10 to 2.14
    norm._check_input_dim(input)


def refresh_flat_weights(layer: torch.nn.RNNBase) -> None:  # 2.10 to 2.14
    """Points a recurrent layer's list of weights at its present parameters."""
    weights = [dict.get(layer._parameters, name) for name in layer._flat_weights_names]
    refs = [each if each is None else weakref.ref(each) for each in weights]
    layer._flat_weights[:], layer._flat_weight_refs[:] = weights, refs


def wrap_state_loading(wrap: Callable[[Function], Function]) -> None:  # 2.10 to 2.14
    """Wraps, for the whole process, the method that `load_state_dict` calls on each module."""
    Module._load_from_state_dict = wrap(Module._load_from_state_dict)  # type: ignore[method-assign]


# Autograd.

FUNCTION_BASE = autograd_function._SingleLevelFunction  # 2.10 to 2.14
IS_APPLY_NATIVE = inspect.isbuiltin(torch.autograd.Function.apply)  # false on 2.10 to 2.13, true on 2.14
CHECKPOINT_GENERATOR = (
    "_checkpoint_without_reentrant_generator_impl"  # 2.14
    if hasattr(checkpoint, "_checkpoint_without_reentrant_generator_impl")
    else "_checkpoint_without_reentrant_generator"  # 2.10 to 2.13
)
"""Its name in `torch.utils.checkpoint`. A checkpoint that is not reentrant runs between its two steps."""

backward_task = torch._C._current_graph_task_id  # 2.10 to 2.14; -1 outside a backward pass


def after_backward(callback: Callable[[], None]) -> None:  # 2.10 to 2.14
    """From inside a backward pass: calls `callback` when that has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def function_of(context: Any) -> Any:  # 2.10 to 2.14
    """The `torch.autograd.Function` that a context was made for."""
    return context._forward_cls


# Optimizers and clipping.


def step_hooks(optimizer: torch.optim.Optimizer) -> tuple[Any, Any]:  # 2.10 to 2.14
    """The ordered tables of the hooks before and after a step. The public way cannot choose the order."""
    return optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks


def wrap_unscaling(scaler_class: Any, wrap: Callable[[Function], Function]) -> None:  # 2.10 to 2.14
    """Wraps the method that finds overflows, if this `GradScaler` class has one of its own."""
    if own := vars(scaler_class).get("_unscale_grads_"):
        scaler_class._unscale_grads_ = wrap(own)


def wrap_total_norm(wrap: Callable[[Function], Function]) -> None:  # 2.10 to 2.14
    """Wraps the norm that `clip_grad_norm_` uses, which is also `torch.nn.utils.get_total_norm`.

    Modules that have imported it already get the wrapped function too, under the name that they gave it.
    """
    original = clip_grad._get_total_norm
    wrapped = wrap(original)
    for module in list(sys.modules.values()):
        scope = getattr(module, "__dict__", {})
        for name in [name for name, value in list(scope.items()) if value is original]:
            scope[name] = wrapped


# Process groups, pipelines and CUDA graphs.


def default_store() -> Any:  # 2.10 to 2.14
    """The store that the job was started with. A group's `get_group_store` gives a prefixed view of it."""
    return torch.distributed.distributed_c10d._get_default_store()


def collectives_begun() -> dict[str, int]:  # 2.10 to 2.14
    """By the name of each process group whose library counts them."""
    counts: dict[str, int] = {}
    groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    for group in groups:
        with contextlib.suppress(RuntimeError):
            counts[group.group_name] = group._get_sequence_number_for_group()
    return counts


def pipeline_order(schedule: Any) -> Any:  # 2.10 to 2.14
    """Each rank's actions under a `Schedule1F1B`. The interleaved schedules have this as an attribute."""
    return schedule._get_pipeline_order()


def end_allocating_to_pool(device: torch.device, pool: Any) -> None:  # present in CUDA builds of 2.10 to 2.14
    torch._C._cuda_endAllocateToPool(device.index, pool)


# Inductor.


def compile_ahead(module: Any, arguments: Sequence[Any], mode: FakeTensorMode) -> bytes:  # 2.10 to 2.14
    """Compiles an FX graph whose arguments are fakes of `mode`. `load_compiled` takes the result."""
    from torch._guards import TracingContext, tracing
    from torch._inductor import standalone_compile

    with tracing(TracingContext(mode)):
        artifact: Any = standalone_compile(
            module, list(arguments), dynamic_shapes="from_tracing_context", aot=True
        )
    # No buffer is donated, but torch then leaves this None, and would refuse a second backward pass.
    artifact.inner_fn.compiled_fn.serialize().runtime_metadata.bw_donated_idxs = []
    data: bytes = artifact.serialize()
    return data


def load_compiled(data: bytes) -> Any:  # 2.10 to 2.14
    from torch._inductor.standalone_compile import AOTCompiledArtifact

    return AOTCompiledArtifact.deserialize(data).inner_fn.compiled_fn


@contextlib.contextmanager
def inductor_options(options: dict[str, Any]) -> Iterator[None]:  # 2.10 to 2.14
    """Also keeps a backward pass from writing over what it has saved, so that it can run twice."""
    from torch._functorch import config as autograd_config
    from torch._inductor import config

    with config.patch(options), autograd_config.patch(donated_buffer=False):
        yield


def vector_isa_class() -> Any:  # 2.10 to 2.14
    """Its `check_build` tries one of the processor's vector extensions in a child process."""
    from torch._inductor.cpu_vec_isa import VecISA

    return VecISA


@contextlib.contextmanager
def own_parametrization_cache() -> Iterator[None]:  # 2.10 to 2.14
    """What `parametrize.cached` holds is out of sight meanwhile, and what is added to it is dropped."""
    cache, parametrize._cache = parametrize._cache, {}
    try:
        yield
    finally:
        parametrize._cache = cache
