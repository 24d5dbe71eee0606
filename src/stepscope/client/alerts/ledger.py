"""Which incidents have been told. Nodes agree through it, since only one can make a file.

`DIR/alerts/<run>-<receiver>-<topic>-<n>.json` opens an incident if n is odd, and else ends one.
"""

import time
from contextlib import suppress
from itertools import count
from pathlib import Path

from msgspec import Struct

from stepscope.errors import StepscopeError
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document, read_document, write_atomically

VERSION = 1
FOLDER = "alerts"


class Entry(Struct):
    version: int
    time: float
    summary: str


class Ledger:
    def __init__(self, control: ControlFolder, run: str, receiver: str, topic: str) -> None:
        self._control, self._stem = control, f"{FOLDER}/{run}-{receiver}-{topic}"
        self._told = next(number for number in count() if not self._paths(number + 1))

    @property
    def is_open(self) -> bool:
        return self._told % 2 == 1

    def last(self) -> Entry:
        with suppress(OSError, StepscopeError, IndexError):
            return read_document(self._paths(self._told)[0], VERSION, Entry)
        return Entry(VERSION, 0, "")

    def claim(self, summary: str) -> bool:
        """Opens the incident, or ends the open one. False if someone else has just done so."""
        name = f"{self._stem}-{self._told + 1}.json"
        content = encode_document(Entry(VERSION, time.time(), summary))
        try:
            with suppress(FileExistsError):
                (self._control.path / FOLDER).mkdir()
            write_atomically(self._control.path / name, content, replace=False)
        except FileExistsError:
            return False
        except OSError:  # One who watches another user's job may only read its folder.
            self._control.make_fallback(FOLDER)
            try:
                write_atomically(self._control.fallback / name, content, replace=False)
            except FileExistsError:
                return False
        return True

    def _paths(self, number: int) -> list[Path]:
        paths = (home / f"{self._stem}-{number}.json" for home in self._control.homes)
        return [path for path in paths if path.exists()]
