"""Triton's kernels, through its interpreter. Each call is one launch."""

import importlib.abc
import importlib.util
import inspect
import sys

import numpy as np
import torch

from tests.accelerator.standin import timeline
from tests.accelerator.standin.memory import TYPE, mapped, on_host, tensors_in, unobserved

_INTERPRETER = "triton.runtime.interpreter"


def register():
    sys.meta_path.insert(0, _WhenImported())


class _WhenImported(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path=None, target=None):
        if name != _INTERPRETER:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (
            execute(module),
            _launch_in_place(module),
            _mend_bfloat16(module),
        )
        return spec


def _launch_in_place(interpreter):
    real = interpreter.GridExecutor.__call__

    def call(executor, *args, **kwargs):
        tensors = tensors_in((args, kwargs))
        if kwargs.get("warmup") or all(each.device.type != TYPE for each in tensors):
            return real(executor, *args, **kwargs)
        if any(each.is_cpu for each in tensors):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        name = f"triton:{executor.fn.__name__}"
        with unobserved():
            if recording := timeline.recording():
                if callable(executor.grid):
                    named = {key: value for key, value in kwargs.items() if key in executor.arg_names}
                    executor.grid = executor.grid(inspect.getcallargs(executor.fn, *args, **named))
                return recording.add(
                    name, lambda args, kwargs: real(executor, *args, **kwargs), (args, kwargs)
                )
            timeline.enqueue("launches", name)
            return real(executor, *mapped(on_host, args), **mapped(on_host, kwargs))

    interpreter.GridExecutor.__call__ = call
    # Left alone, it would copy each whole storage to the host and back.
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def _mend_bfloat16(interpreter):
    """The interpreter keeps bfloat16 as integers: it truncates where a GPU rounds, and adds the bits."""
    builder, tl, handle = interpreter.InterpreterBuilder, interpreter.tl, interpreter.TensorHandle
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(value):
        if value.dtype.scalar != tl.bfloat16:
            return value
        return handle((np.asarray(value.data).astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(data):
        bits = torch.from_numpy(np.array(data, dtype=np.float32)).bfloat16().view(torch.int16)
        return handle(bits.numpy().view(np.uint16), tl.bfloat16)

    def cast_impl(self, source, target):
        source = widened(source)
        return rounded(source.data) if target.scalar == tl.bfloat16 else cast(self, source, target)

    def binary_op(self, left, right, operation):
        result = binary(self, widened(left), widened(right), operation)
        return (
            rounded(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result
        )

    builder.cast_impl, builder.binary_op = cast_impl, binary_op
    builder.create_dot = lambda self, left, right, *rest: dot(self, widened(left), widened(right), *rest)
    builder.get_bf16 = lambda self, value: rounded([value])
