"""The border with the user's code: what goes wrong on our side stays on our side."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stepscope.base.signal_errors import is_the_jobs
from stepscope.errors import describe


@contextmanager
def guarded(on_failure: Callable[[str], object]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_the_jobs(error):
            raise
        on_failure(describe(error))
