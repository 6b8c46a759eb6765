"""The passes that several backends have."""

from meshwright.backends.base import Pass
from meshwright.backends.fusion.torch_operators import fused
from meshwright.lowering.kv_append import growing

FUSE_CHAINS = Pass(lambda graph, context: fused(graph))
GROW_CACHE = Pass(
    lambda graph, context: (
        graph if context.whole.train or context.whole.written else growing(graph, context.whole.kept)
    )
)
