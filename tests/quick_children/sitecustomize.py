"""Python imports this in each process that a test starts, because `tests.quick` puts its folder on PYTHONPATH.

Such a process is mostly imports, and the collector would walk their classes again and again, and at exit once more.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)  # The first to be registered runs last.
