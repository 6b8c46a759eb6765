"""Whether something watches torch's operators, and would miss the work of kernels that bypass them."""

import torch

_ORDINARY_KEYS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def is_observed() -> bool:
    """Whether a tracer, a dispatch mode or a transform such as `vmap` has to see every operator."""
    return bool(torch._C._dispatch_tls_local_include_set().raw_repr() & ~_ORDINARY_KEYS)
