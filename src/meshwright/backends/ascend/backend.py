"""The passes for Ascend."""

from meshwright.backends.ascend.experts import EXPERTS
from meshwright.backends.ascend.fusing import FEWER_LAUNCHES
from meshwright.backends.ascend.paged_attention import with_paged_operators
from meshwright.backends.ascend.quantized import adopt
from meshwright.backends.base import Backend, Pass
from meshwright.backends.common_passes import GROW_CACHE
from meshwright.backends.masked_writes import MASKED_WRITES
from meshwright.backends.transfers import NON_BLOCKING

_PAGED_ATTENTION = Pass(with_paged_operators, is_checked=True, serves_inductor=True)

BACKEND = Backend(
    (*FEWER_LAUNCHES, GROW_CACHE, _PAGED_ATTENTION, EXPERTS, MASKED_WRITES),
    transfers=NON_BLOCKING,
    graph_class="NPUGraph",
    adopt_quantized=adopt,
)
