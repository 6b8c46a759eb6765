"""The passes that several backends have."""

from meshwright.backends.base import Pass
from meshwright.backends.fuse import fused
from meshwright.lowering.growing import growing

FUSE_CHAINS = Pass(lambda graph, context: fused(graph))
GROW_CACHE = Pass(
    lambda graph, context: (
        graph if context.whole.train or context.whole.written else growing(graph, context.whole.kept)
    )
)
