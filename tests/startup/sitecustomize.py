"""Python runs this in every process that a test starts.

Importing torch and transformers makes about a million objects. Left alone, the garbage collector spends half
of a short process's time on them, while they are imported and again at exit.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
