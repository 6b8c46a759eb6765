"""The passes for CUDA."""

from meshwright.backends.base import Backend, Pass
from meshwright.backends.common_passes import FUSE_CHAINS, GROW_CACHE
from meshwright.backends.cuda.experts import EXPERTS
from meshwright.backends.cuda.fusing import FEWER_LAUNCHES
from meshwright.backends.cuda.paged_attention import with_paged_kernels
from meshwright.backends.cuda.quantized.adoption import adopt
from meshwright.backends.cuda.sdpa import SUIT_SDPA
from meshwright.backends.cuda.support import can_run_triton
from meshwright.backends.masked_writes import MASKED_WRITES
from meshwright.backends.transfers import NON_BLOCKING

_PAGED_ATTENTION = Pass(
    with_paged_kernels,
    suits=lambda graph, device: can_run_triton(device),
    is_opaque=True,
    is_checked=True,
    serves_inductor=True,
)

BACKEND = Backend(
    (*FEWER_LAUNCHES, FUSE_CHAINS, GROW_CACHE, _PAGED_ATTENTION, EXPERTS, SUIT_SDPA, MASKED_WRITES),
    transfers=NON_BLOCKING,
    graph_class="CUDAGraph",
    adopt_quantized=adopt,
)
