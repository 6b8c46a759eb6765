"""The passes for CUDA."""

from meshwright.backends.base import Backend
from meshwright.backends.common import FUSE_CHAINS, GROW_CACHE

BACKEND = Backend((FUSE_CHAINS, GROW_CACHE))
