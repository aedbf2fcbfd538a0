"""Times the main benchmark cases on a GPU within a few minutes: `make gpu-report`."""

import os

# Many processes share the GPU, and by default the first to use JAX would reserve 75% of its
# memory. The variable is set in `__init__.py` so that it takes effect before any module of
# this package uses JAX.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
