"""torch_npu's own operators. Each is a function of CPU tensors, and one launch on the device."""

import torch

from tests.accelerator.standin.launching import launch
from tests.accelerator.standin.memory import KEY

_library = torch.library.Library("npu", "FRAGMENT")


def operator(schema):
    """Defines `torch.ops.npu.<name>` and `torch_npu.<name>`. Give the function the schema's defaults."""

    def define(function):
        name = _library.define(schema)
        _library.impl(name, lambda *args, **kwargs: launch(name, function, args, kwargs), KEY)
        _library.impl(name, function, "Meta")
        return function

    return define


@operator("npu_rms_norm(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    factor = torch.rsqrt(x.float().pow(2).mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon)
    return (x * factor * gamma).to(x.dtype), factor
