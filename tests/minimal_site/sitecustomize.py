"""Hides optional packages from the jobs that tests start, as in a user's minimal installation.

Keras imports them if they are installed, which almost doubles the start-up time of each rank.
"""

import gc
import sys

sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "scipy", "sklearn"]))
gc.set_threshold(100_000)  # importing and tracing create many objects, and little garbage
