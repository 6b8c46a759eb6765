"""The passes for Ascend."""

from meshwright.backends.base import Backend
from meshwright.backends.common import GROW_CACHE

BACKEND = Backend((GROW_CACHE,))
