"""Reads pickles that hold only plain data."""

import pickle
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from stepscope.errors import StepscopeError

_MOST_BYTES = 2 << 30
# A byte of a pickle can make an empty set, but real dumps grow about tenfold as they are loaded.
_MOST_GROWTH, _FOR_ANY_SIZE = 60, 128 << 20


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise StepscopeError(f"it refers to code ({module}.{name}), which is never loaded")


def load(path: Path) -> Any:
    if (size := path.stat().st_size) > _MOST_BYTES:
        raise StepscopeError("it is larger than 2 GiB")
    with open(path, "rb") as file:
        try:
            with _growing_by_at_most(_FOR_ANY_SIZE + _MOST_GROWTH * size):
                return _PlainData(file).load()
        except MemoryError:
            raise StepscopeError("it is damaged, or needs more memory than there is") from None
        except StepscopeError:
            raise
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise StepscopeError(f"it is damaged or cut short ({type(error).__name__})") from None


@contextmanager
def _growing_by_at_most(added: int) -> Iterator[None]:
    """The unpickler fills a table as large as any index that the file names."""
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with suppress(OSError):
        pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = pages * resource.getpagesize() + added
        if soft == resource.RLIM_INFINITY or limit < soft:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))
