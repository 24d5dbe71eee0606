"""The incidents of one control folder, and their messages for one receiver.

`DIR/alerts/<run>-<receiver>-<topic>-<n>.json` is the nth entry about an incident. Nodes agree
through it, since only one can make that file. It says what is to be told, and not that it has been.
"""

import re
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from stepscope.errors import StepscopeError
from stepscope.store.control import RUN_NAME, ControlFolder
from stepscope.store.files import encode_document, read_document, write_atomically

VERSION = 2
FOLDER, DELIVERED = "alerts", ".delivered"
_LISTED_EVERY_S, _TOO_OLD_TO_SEND_S = 0.5, 86400.0


class Entry(Struct):
    """Version 1 has only the first three fields, and was written as its message was sent."""

    version: int
    time: float
    summary: str
    is_open: bool = False
    # None where it only counts one more failure.
    message: dict[str, Any] | None = None
    # The launch that it is about, when that began and failed, and whether it has ended.
    processes: list[str] = []
    commands: list[str] = []
    began: float = 0
    failed_at: float = 0
    is_over: bool = False
    # Launches that fail alike are one incident: how they fail, since when, and how many have.
    failure: str = ""
    first_began: float = 0
    opened_at: float = 0
    count: int = 1
    told_count: int = 1
    told_at: float = 0


class Incident(NamedTuple):
    run: str
    topic: str
    number: int
    last: Entry


class Ledger:
    def __init__(self, control: ControlFolder, receiver: str) -> None:
        self.control, self._receiver = control, receiver
        self._name = re.compile(rf"({RUN_NAME.pattern})-{receiver}-(\w+)-(\d+)\.json")
        self._entries: dict[str, Entry] = {}
        self._listed: tuple[float, dict[tuple[str, str], list[int]], set[str]] = 0, {}, set()

    def incidents(self, topic: str) -> list[Incident]:
        found = (
            Incident(run, topic, numbers[-1], self._entry(run, topic, numbers[-1]))
            for (run, its), numbers in self._list()[0].items()
            if its == topic
        )
        return sorted(found, key=lambda incident: incident.last.time)

    def add(self, run: str, topic: str, after: Incident | None, entry: Entry) -> bool:
        """False if someone else has just added to that incident."""
        name = self._stem(run, topic, after.number + 1 if after else 1)
        if entry.message is not None:
            entry.message["id"] = name
        self._listed = 0, {}, set()
        return self.create(f"{name}.json", entry) is not None

    def undelivered(self) -> list[list[tuple[str, dict[str, Any]]]]:
        """Gives the messages of each incident in their order, with their names."""
        (numbers, names), found = self._list(), defaultdict(list)
        for (run, topic), its in numbers.items():
            for number in its:
                if (name := self._stem(run, topic, number)) + DELIVERED not in names:
                    entry = self._entry(run, topic, number)
                    if entry.message and time.time() - entry.time < _TOO_OLD_TO_SEND_S:
                        found[run, topic].append((name, entry.message))
        return list(found.values())

    def create(self, name: str, document: object) -> Path | None:
        """None if the file exists."""
        content = encode_document(document)
        with suppress(FileExistsError):
            try:
                with suppress(FileExistsError):
                    (self.control.path / FOLDER).mkdir()
                write_atomically(path := self.control.path / FOLDER / name, content, replace=False)
            except FileExistsError:
                raise
            except OSError:  # One who watches another user's job may only read its folder.
                path = self.control.make_fallback(FOLDER) / name
                write_atomically(path, content, replace=False)
            return path
        return None

    def paths(self, pattern: str) -> list[Path]:
        return [path for home in self.control.homes for path in (home / FOLDER).glob(pattern)]

    def _stem(self, run: str, topic: str, number: int) -> str:
        return f"{run}-{self._receiver}-{topic}-{number}"

    def _list(self) -> tuple[dict[tuple[str, str], list[int]], set[str]]:
        if time.monotonic() - self._listed[0] > _LISTED_EVERY_S:
            names, numbers = (
                {each.name for each in self.control.files_in(FOLDER)},
                defaultdict(list),
            )
            for match in filter(None, map(self._name.fullmatch, names)):
                numbers[match[1], match[2]].append(int(match[3]))
            self._listed = time.monotonic(), {key: sorted(n) for key, n in numbers.items()}, names
        return self._listed[1:]

    def _entry(self, run: str, topic: str, number: int) -> Entry:
        name = f"{self._stem(run, topic, number)}.json"
        for path in () if name in self._entries else self.paths(name):
            with suppress(OSError, StepscopeError):
                self._entries[name] = entry = read_document(path, VERSION, Entry)
                if entry.version == 1:
                    entry.is_open, entry.opened_at = number % 2 == 1, entry.time
        return self._entries.get(name) or Entry(VERSION, 0, "")
