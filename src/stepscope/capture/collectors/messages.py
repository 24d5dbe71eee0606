"""The peer and the size of each send and receive, which gloo's own events lack."""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import time_ns
from typing import Any

from stepscope.backends.registry import CPU, current_backend
from stepscope.base import dynamo
from stepscope.base.patches import Patch, patch
from stepscope.base.signal_errors import ignoring
from stepscope.capture.collectors.collector import Collector
from stepscope.config.model import Config
from stepscope.runtime.identity import process_group

_MOST_MESSAGES = 50_000


class Messages(Collector):
    name = "messages"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._messages: deque[tuple[int, int, int]] = deque(maxlen=_MOST_MESSAGES)
        self._undo = ExitStack()

    def start(self) -> None:
        if (distributed := process_group()) is None or current_backend() is not CPU:
            return
        # For a group of a Python subclass, C++ would take our wrapper for its override.
        groups = list(distributed.distributed_c10d._world.pg_map)
        if all(type(group) is distributed.ProcessGroup for group in groups):
            for name in ("send", "recv", "recv_anysource"):
                patch(self._undo, distributed.ProcessGroup, name, self._noting)

    def _noting(self, applied: Patch) -> Callable[..., Any]:
        has_a_peer = "anysource" not in applied.original.__name__

        @dynamo.never_compiled
        @functools.wraps(applied.original)
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            if applied.on and not dynamo.is_tracing():
                with ignoring(Exception):
                    peer = process_group().get_global_rank(group, args[1]) if has_a_peer else -1
                    size = sum(tensor.numel() * tensor.element_size() for tensor in args[0])
                    self._messages.append((time_ns(), int(peer), int(size)))
            return applied.original(group, *args, **kwargs)

        return call

    def stop(self) -> None:
        self._undo.close()

    def trace_header(self) -> dict[str, Any]:
        return {"messages": list(self._messages)} if self._messages else {}
