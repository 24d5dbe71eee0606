"""Now and then samples the DataLoader's workers, but only while training waits for them."""

from time import monotonic

from stepscope.base.signal_errors import ignoring
from stepscope.errors import StepscopeError
from stepscope.sampling import workers
from stepscope.store.run_log import Kind, Period
from stepscope.watch.periods import CallTree

_SMALLEST_WAIT = 0.1


class WorkerSamples:
    def __init__(self) -> None:
        self._request: workers.Request | None = None
        self._not_before = 0.0

    def add_to(self, period: Period, tree: CallTree, every_s: float) -> None:
        """They sample from one call to the next."""
        request, self._request = self._request, None
        times = period.ordinary_us
        if request is not None:
            processes = [process for process in request.close() if process.time_ns]
            period.workers = len({process.pid for process in processes})
            for process in processes:
                nodes = [tree.node(tuple(process.frames[i] for i in s)) for s in process.stacks]
                (thread,) = process.threads
                period.samples += [
                    (nodes[stack], int(Kind.WORKER), state, process.weight_us[sample])
                    for sample, stack, state in zip(
                        thread.sample, thread.stack, thread.state, strict=True
                    )
                ]
            self._not_before = monotonic() + every_s
        elif times and times["data_us"] > _SMALLEST_WAIT * times["wall_us"]:
            self._ask()

    def _ask(self) -> None:
        if monotonic() >= self._not_before and not workers.Request.is_open():
            with ignoring(OSError, StepscopeError):
                (request := workers.Request()).open()
                self._request = request

    def close(self) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.close()
