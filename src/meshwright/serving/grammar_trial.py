"""Run as a child process: compiles the grammar on stdin, so that a crash of the compiler ends only this.

It imports little, and nothing of Meshwright, since a request waits for it.
"""

import resource
import sys
import threading

from llguidance import LLMatcher

_MEMORY_BYTES = 1 << 30
_STACK_BYTES = 1 << 20
"""Less than any thread of the server has."""

if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES if hard < 0 else min(hard, _MEMORY_BYTES), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=LLMatcher.validate_grammar, args=(sys.stdin.read(),)).start()
