"""Delivers the ledger's messages. A sender claims one for a single try, and the claim expires.

`<entry>.claim<k>` is the kth try of any sender, and `<entry>.delivered` ends them.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event, Thread

from msgspec import Struct

from stepscope.client.alerts.ledger import DELIVERED, Ledger
from stepscope.client.alerts.message import Message
from stepscope.client.alerts.receivers import Failure, Receiver
from stepscope.errors import StepscopeError, describe
from stepscope.store.files import encode_document, read_document, write_atomically

VERSION = 1
_RENEWED_EVERY_S, _EXPIRES_AFTER_S = 2.0, 10.0
_LOOK_EVERY_S, _FIRST_WAIT_S, _LONGEST_WAIT_S = 0.25, 0.5, 30.0


class Claim(Struct):
    version: int
    time: float
    # Once the try has failed: when the receiver is willing to take the next.
    retry_at: float | None = None


class Delivery(Struct):
    version: int
    time: float


class Outbox:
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

    def waiting_in(self, ledger: Ledger) -> list[tuple[str, Message]]:
        """An incident's messages keep their order, and wait for no other incident's."""
        waiting = (
            [each for each in messages if (ledger.control.path, each[0]) not in self._done_with]
            for messages in ledger.undelivered()
        )
        return [messages[0] for messages in waiting if messages]

    def send(self, ledger: Ledger) -> None:
        self._sending = {key: each for key, each in self._sending.items() if each.is_alive()}
        for name, message in self.waiting_in(ledger):
            if (key := (ledger.control.path, name)) not in self._sending:
                self._untried.add(key)
                deliver = partial(self._deliver, ledger, name, message)
                self._sending[key] = Thread(target=deliver, daemon=True)
                self._sending[key].start()

    def _deliver(self, ledger: Ledger, name: str, message: Message) -> None:
        key, about = (
            (ledger.control.path, name),
            f"the alert for {message['job']} in {message['path']}",
        )
        deadline, wait_s, said = time.monotonic() + self._patience_s, _FIRST_WAIT_S, ""
        try:
            while (claim := self._claim(ledger, name, deadline)) is not None:
                if (failure := self._try(claim, message, key)) is None:
                    ledger.create(name + DELIVERED, Delivery(VERSION, time.time()))
                    claim.unlink(missing_ok=True)
                    self._tell(f"sent {about}: {message['summary']}")
                    return
                self._untried.discard(key)
                if said != (said := str(failure)):
                    self._tell(f"could not send {about}: {said}")
                if failure.has_arrived:
                    ledger.create(name + DELIVERED, Delivery(VERSION, time.time()))
                if failure.is_final:  # Another sender may get through, as from behind no proxy.
                    return
                time.sleep(wait_s)
                wait_s = min(1.5 * wait_s, _LONGEST_WAIT_S)
        except (OSError, StepscopeError) as error:
            self._tell(f"could not send {about}: {describe(error)}")
        finally:
            self._done_with.add(key)
            self._untried.discard(key)

    def _claim(self, ledger: Ledger, name: str, deadline: float) -> Path | None:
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
                ours = ledger.create(f"{name}.claim{number + 1}", Claim(VERSION, time.time()))
                if ours is not None and self._holds(ledger, name, ours):
                    return ours
            elif last is None or last.retry_at is not None:
                self._untried.discard((ledger.control.path, name))
            time.sleep(_LOOK_EVERY_S)
        return None

    def _holds(self, ledger: Ledger, name: str, ours: Path) -> bool:
        """Others may have come and gone since we looked, and have removed a claim of that name."""
        claims = _claims(ledger, name)
        holds = claims.get(max(claims, default=0)) == ours and not ledger.paths(name + DELIVERED)
        for path in set(claims.values()) - {ours} if holds else [ours]:
            with suppress(OSError):
                path.unlink()
        return holds

    def _try(self, claim: Path, message: Message, key: tuple[Path, str]) -> Failure | None:
        is_over = Event()

        def renew() -> None:
            while not is_over.wait(_RENEWED_EVERY_S):
                with suppress(OSError):
                    write_atomically(claim, encode_document(Claim(VERSION, time.time())))

        (renewing := Thread(target=renew, daemon=True)).start()
        try:
            self._receiver.send(message, partial(self._untried.discard, key))
            return None
        except Failure as error:
            failure = error
        finally:
            is_over.set()
            renewing.join()
        retry_at = time.time() + failure.retry_after_s
        self._rests_until = max(self._rests_until, retry_at)
        with suppress(OSError):
            write_atomically(claim, encode_document(Claim(VERSION, time.time(), retry_at)))
        return failure


def _claims(ledger: Ledger, name: str) -> dict[int, Path]:
    numbered = (
        (path.suffix.removeprefix(".claim"), path) for path in ledger.paths(f"{name}.claim*")
    )
    return {int(number): path for number, path in numbered if number.isdecimal()}


def _read(claim: Path) -> Claim | None:
    with suppress(OSError, StepscopeError):
        return read_document(claim, VERSION, Claim)
    return None
