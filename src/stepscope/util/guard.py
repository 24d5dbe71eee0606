"""The border with the user's code: what goes wrong on our side stays on our side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

from stepscope.errors import describe
from stepscope.util.signal_errors import is_the_jobs


@contextmanager
def guarded(on_failure: Callable[[str], object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_the_jobs(error):
            raise
        on_failure(describe(error))


_FIRST_WAIT_S = 0.2
_LONGEST_WAIT_S = 60.0


class Backoff:
    """When to try again after an error.

    The wait doubles with each failure in a row.
    """

    def __init__(self) -> None:
        self.failures = 0
        self.wait_s = 0.0
        self._failed_at = 0.0

    @property
    def due(self) -> bool:
        return not self.failures or monotonic() - self._failed_at >= self.wait_s

    def failed(self) -> None:
        self.failures, self._failed_at = self.failures + 1, monotonic()
        self.wait_s = min(2 * self.wait_s or _FIRST_WAIT_S, _LONGEST_WAIT_S)

    def succeeded(self) -> None:
        self.failures, self.wait_s = 0, 0.0
