"""CUDA's autocast rules for the "npu" guise, read from the lists in torch's own header."""

import functools
import re
from pathlib import Path

import torch

from tests.accelerator.standin.memory import TYPE, mapped, tensors_in

_KEY = "AutocastPrivateUse1"
_libraries = [torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")]


def register():
    _libraries[0].fallback(torch.library.fallthrough_kernel, _KEY)
    header = Path(torch.__file__).with_name("include").joinpath("ATen/autocast_mode.h").read_text()
    for policy in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
        listing = re.search(rf"#define AT_FORALL_{policy}\(_\)((.*\\\n)*.*)", header)[1]
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", listing):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            _libraries[1].impl(operator, functools.partial(_cast_and_call, policy, operator), _KEY)


def _is_eligible(tensor):
    return tensor.device.type == TYPE and tensor.is_floating_point() and tensor.dtype != torch.float64


def _cast_and_call(policy, operator, *args, **kwargs):
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY))):
        if policy == "FP32_SET_OPT_DTYPE":
            if _is_eligible(args[0]) and not any(isinstance(each, torch.dtype) for each in args):
                kwargs["dtype"] = kwargs.get("dtype") or torch.float32
            return operator(*args, **kwargs)
        dtypes = {each.dtype for each in tensors_in((args, kwargs)) if _is_eligible(each)}
        is_wide = policy == "FP32" or (policy == "PROMOTE" and torch.float32 in dtypes)
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype(TYPE)
        args, kwargs = mapped(lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs))
        return operator(*args, **kwargs)
