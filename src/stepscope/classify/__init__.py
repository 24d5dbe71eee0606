"""The one classifier of frames and stacks, for the monitor and the analysis alike.

It goes by the code that a stack calls. Names count only where they belong to Python, torch or a
known library, whose names are an interface. The user's own names never decide anything.
"""

from stepscope.base.sync_lines import is_a_sync
from stepscope.classify.activities import (
    COMPUTE,
    Activity,
    activity,
    hook_depth,
    outside_the_model,
    recomputes,
)
from stepscope.classify.doing import doing, in_its_own_process, wakes_as_it_waits
from stepscope.classify.frames import (
    NUMERIC_LIBRARIES,
    Function,
    Origin,
    Place,
    Stack,
    function_of,
    is_a_layer,
    is_a_wrapper,
    is_anonymous,
    is_generated,
    origin,
    package,
    place,
    with_modules,
    without_ours,
)
from stepscope.classify.people import is_idle, is_in_a_debugger, prompts
from stepscope.classify.places import at, where
from stepscope.classify.purposes import Purpose, has_no_gradients, purpose, purposes
from stepscope.classify.waits import (
    fetches,
    in_the_worker,
    is_a_wait,
    is_in_a_collective,
    listens,
    may_poll_the_device,
    may_wait_for_ranks,
    may_wait_for_the_device,
    reads_values,
    waits_for_children,
    worker_depth,
)

__all__ = [
    "COMPUTE",
    "NUMERIC_LIBRARIES",
    "Activity",
    "Function",
    "Origin",
    "Place",
    "Purpose",
    "Stack",
    "activity",
    "at",
    "doing",
    "fetches",
    "function_of",
    "has_no_gradients",
    "hook_depth",
    "in_its_own_process",
    "in_the_worker",
    "is_a_layer",
    "is_a_sync",
    "is_a_wait",
    "is_a_wrapper",
    "is_anonymous",
    "is_generated",
    "is_idle",
    "is_in_a_collective",
    "is_in_a_debugger",
    "listens",
    "may_poll_the_device",
    "may_wait_for_ranks",
    "may_wait_for_the_device",
    "origin",
    "outside_the_model",
    "package",
    "place",
    "prompts",
    "purpose",
    "purposes",
    "reads_values",
    "recomputes",
    "waits_for_children",
    "wakes_as_it_waits",
    "where",
    "with_modules",
    "without_ours",
    "worker_depth",
]
