"""The passes that give CUDA fewer launches."""

from meshwright.backends.cuda.support import can_run_triton
from meshwright.backends.fusion import portable
from meshwright.backends.fusion.passes import ADD_AFTER_SUMS, MERGE_LINEARS, Kernels, fusing


def _triton_kernels(train: bool) -> Kernels:
    from meshwright.backends.cuda.fused.selection import kernels_for

    return kernels_for(train)


FEWER_LAUNCHES = (
    ADD_AFTER_SUMS,
    MERGE_LINEARS,
    fusing(_triton_kernels, suits=can_run_triton),
    fusing(lambda _: portable.KERNELS),
)
