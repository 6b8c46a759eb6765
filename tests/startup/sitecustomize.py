"""Python runs this in every process that a test starts.

Importing torch and transformers makes about a million objects. With its usual threshold, the garbage
collector takes over a third of that time.
"""

import gc

gc.set_threshold(200_000)
