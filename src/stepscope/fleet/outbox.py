"""The alerts that a control folder holds, and their delivery to one receiver."""

import re
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread
from typing import Any, NamedTuple

from msgspec import Struct

from stepscope.errors import StepscopeError, describe
from stepscope.fleet.receivers import DeliveryError, Message, Receiver
from stepscope.store import older
from stepscope.store.control import RUN_NAME, ControlFolder
from stepscope.store.files import encode_document, read_document, write_atomically

VERSION = 2
FOLDER, DELIVERED = "alerts", ".delivered"
_LISTED_EVERY_S, _TOO_OLD_TO_SEND_S = 0.5, 86400.0


class AlertRecord(Struct):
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
    last: AlertRecord


class AlertLog:
    """The incidents of one control folder, and their messages for one receiver.

    `DIR/alerts/<run>-<receiver>-<topic>-<n>.json` is the nth entry about an incident. Nodes agree
    through it, since only one can make that file. It says what is to be told, and not that it has
    been.
    """

    def __init__(self, control: ControlFolder, receiver: str) -> None:
        self.control, self._receiver = control, receiver
        self._name = re.compile(rf"({RUN_NAME.pattern})-{receiver}-(\w+)-(\d+)\.json")
        self._entries: dict[str, AlertRecord] = {}
        self._listed: tuple[float, dict[tuple[str, str], list[int]], set[str]] = 0, {}, set()

    def incidents(self, topic: str) -> list[Incident]:
        found = (
            Incident(run, topic, numbers[-1], self._entry(run, topic, numbers[-1]))
            for (run, its), numbers in self._list()[0].items()
            if its == topic
        )
        return sorted(found, key=lambda incident: incident.last.time)

    def add(self, run: str, topic: str, after: Incident | None, entry: AlertRecord) -> bool:
        """Adds an entry to an incident. Returns False if someone else has just done so."""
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
        """Writes a new file. Returns None if it exists."""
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

    def _entry(self, run: str, topic: str, number: int) -> AlertRecord:
        name = f"{self._stem(run, topic, number)}.json"
        for path in () if name in self._entries else self.paths(name):
            with suppress(OSError, StepscopeError):
                self._entries[name] = entry = read_document(path, VERSION, AlertRecord)
                older.upgrade_alert(entry, number)
        return self._entries.get(name) or AlertRecord(VERSION, 0, "")


MARK_VERSION = 1
_RENEWED_EVERY_S, _EXPIRES_AFTER_S = 2.0, 10.0
_LOOK_EVERY_S, _FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 0.5, 30.0


class Claim(Struct):
    version: int
    time: float
    # Once the try has failed: when the receiver is willing to take the next.
    retry_at: float | None = None


class DeliveryMark(Struct):
    version: int
    time: float


class Outbox:
    """Delivers the ledger's messages. A sender claims one for a single try, and the claim expires.

    `<entry>.claim<k>` is the kth try of any sender, and `<entry>.delivered` ends them.
    """

    def __init__(self, receiver: Receiver, tell: Callable[[str], None], patience_s: float) -> None:
        self._receiver, self._tell, self._patience_s = receiver, tell, patience_s
        # By the folder and the message's name.
        self._sending: dict[tuple[Path, str], Thread] = {}
        self._done_with: set[tuple[Path, str]] = set()
        self._untried: set[tuple[Path, str]] = set()
        self._rests_until = 0.0

    @property
    def is_busy(self) -> bool:
        return any(thread.is_alive() for thread in self._sending.values())

    @property
    def has_tried_all(self) -> bool:
        return not self._untried

    def waiting_in(self, ledger: AlertLog) -> list[tuple[str, Message]]:
        """Lists the messages to send next.

        An incident's messages keep their order, and wait for no other incident's.
        """
        waiting = (
            [each for each in messages if (ledger.control.path, each[0]) not in self._done_with]
            for messages in ledger.undelivered()
        )
        return [messages[0] for messages in waiting if messages]

    def send(self, ledger: AlertLog) -> None:
        self._sending = {key: each for key, each in self._sending.items() if each.is_alive()}
        for name, message in self.waiting_in(ledger):
            if (key := (ledger.control.path, name)) not in self._sending:
                self._untried.add(key)
                deliver = partial(self._deliver, ledger, name, message)
                self._sending[key] = Thread(target=deliver, daemon=True)
                self._sending[key].start()

    def _deliver(self, ledger: AlertLog, name: str, message: Message) -> None:
        key, about = (
            (ledger.control.path, name),
            f"the alert for {message['job']} in {message['path']}",
        )
        deadline, wait_s, said = time.monotonic() + self._patience_s, _FIRST_WAIT_S, ""
        try:
            while (claim := self._claim(ledger, name, deadline)) is not None:
                if (failure := self._try(claim, message, key)) is None:
                    ledger.create(name + DELIVERED, DeliveryMark(MARK_VERSION, time.time()))
                    claim.unlink(missing_ok=True)
                    self._tell(f"sent {about}: {message['summary']}")
                    return
                self._untried.discard(key)
                if said != (said := str(failure)):
                    self._tell(f"could not send {about}: {said}")
                if failure.has_arrived:
                    ledger.create(name + DELIVERED, DeliveryMark(MARK_VERSION, time.time()))
                if failure.is_final:  # Another sender may get through, as from behind no proxy.
                    return
                time.sleep(wait_s)
                wait_s = min(1.5 * wait_s, _LONGEST_WAIT_S)
        except (OSError, StepscopeError) as error:
            self._tell(f"could not send {about}: {describe(error)}")
        finally:
            self._done_with.add(key)
            self._untried.discard(key)

    def _claim(self, ledger: AlertLog, name: str, deadline: float) -> Path | None:
        """Waits for its turn. A claim expires by our own clock, since those of hosts may differ."""
        seen, seen_at = None, time.monotonic()
        while time.monotonic() < deadline and not ledger.paths(name + DELIVERED):
            claims = _claims(ledger, name)
            number, last = max(claims, default=0), _read(claims[max(claims)]) if claims else None
            if (number, last) != seen:
                seen, seen_at = (number, last), time.monotonic()
            if last is not None and last.retry_at is not None:
                is_free = time.time() >= last.retry_at
            else:
                is_free = not claims or time.monotonic() - seen_at > _EXPIRES_AFTER_S
            if is_free and time.time() >= self._rests_until:
                ours = ledger.create(f"{name}.claim{number + 1}", Claim(MARK_VERSION, time.time()))
                if ours is not None and self._holds(ledger, name, ours):
                    return ours
            elif last is None or last.retry_at is not None:
                self._untried.discard((ledger.control.path, name))
            time.sleep(_LOOK_EVERY_S)
        return None

    def _holds(self, ledger: AlertLog, name: str, ours: Path) -> bool:
        # Others may have come and gone since we looked, and have removed a claim of that name.
        claims = _claims(ledger, name)
        holds = claims.get(max(claims, default=0)) == ours and not ledger.paths(name + DELIVERED)
        for path in set(claims.values()) - {ours} if holds else [ours]:
            with suppress(OSError):
                path.unlink()
        return holds

    def _try(self, claim: Path, message: Message, key: tuple[Path, str]) -> DeliveryError | None:
        is_over = Event()

        def renew() -> None:
            while not is_over.wait(_RENEWED_EVERY_S):
                with suppress(OSError):
                    write_atomically(claim, encode_document(Claim(MARK_VERSION, time.time())))

        (renewing := Thread(target=renew, daemon=True)).start()
        try:
            self._receiver.send(message, partial(self._untried.discard, key))
            return None
        except DeliveryError as error:
            failure = error
        finally:
            is_over.set()
            renewing.join()
        retry_at = time.time() + failure.retry_after_s
        self._rests_until = max(self._rests_until, retry_at)
        with suppress(OSError):
            write_atomically(claim, encode_document(Claim(MARK_VERSION, time.time(), retry_at)))
        return failure


def _claims(ledger: AlertLog, name: str) -> dict[int, Path]:
    numbered = (
        (path.suffix.removeprefix(".claim"), path) for path in ledger.paths(f"{name}.claim*")
    )
    return {int(number): path for number, path in numbered if number.isdecimal()}


def _read(claim: Path) -> Claim | None:
    with suppress(OSError, StepscopeError):
        return read_document(claim, MARK_VERSION, Claim)
    return None
