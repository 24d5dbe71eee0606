"""A screen that is drawn again and again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def screen(*, live: bool) -> Iterator[Callable[[Callable[[], str]], None]]:
    """Gives a function that takes the way to make the text, which is not called unless `live`."""
    if not live:
        yield lambda text: None
        return
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False, transient=True) as shown:
        yield lambda text: shown.update(Text(text(), no_wrap=True), refresh=True)
