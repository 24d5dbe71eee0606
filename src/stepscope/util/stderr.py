"""Makes any text fit to store or show, and says our messages on stderr."""

import os

from stepscope.util.signal_errors import ignoring


def as_unicode(text: str) -> str:
    """Replaces what no encoding can write, such as a byte of a file's name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def printable(text: str) -> str:
    """Escapes text to one plain line, whatever a file or a trace had in it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(message: str) -> None:
    """Writes a message to stderr.

    The descriptor needs no lock, so this is safe after a fork and at exit.
    """
    with ignoring(OSError):
        os.write(2, f"stepscope: {printable(message)}\n".encode())
