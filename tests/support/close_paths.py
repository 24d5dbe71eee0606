"""Marks for tests that depend on how a window closes."""

import pytest
import torch  # noqa: F401 - the fast close is probed in the loaded torch
from harness import long

from stepscope.job.native import fast_close

BOTH_PATHS = pytest.mark.parametrize("close", ["fast", "stock"])
# For a test that takes long on each path.
FAST_PATH_FIRST = pytest.mark.parametrize("close", ["fast", long("stock")])
NEEDS_FAST = pytest.mark.skipif(
    bool(fast_close.why_unavailable()), reason=str(fast_close.why_unavailable())
)
