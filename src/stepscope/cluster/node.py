"""The ranks of one run on one node, and the messages that every rank gets in the same order.

One rank of each node, its leader, talks to the store that the whole job shares. The others read
a folder on the node's own disk. So the load on anything shared grows with the nodes.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from time import sleep
from typing import Any

from stepscope.base.backoff import Backoff
from stepscope.cluster.kv_stores import (
    DistributedStore,
    FolderStore,
    KeyValueStore,
    job_store_server,
)
from stepscope.errors import describe
from stepscope.runtime.identity import Identity, new_run_name, process_group
from stepscope.store.control import ControlFolder
from stepscope.store.local import make_private

Message = dict[str, Any]
# After this many failures in a row, a node goes ahead by itself until the store is back.
_PATIENCE = 3


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def shared_store(identity: Identity, control: ControlFolder) -> tuple[KeyValueStore, bool]:
    """Where the nodes meet, and whether that is also fit to carry their status."""
    if process_group() is not None:
        # A file store keeps every value that was ever set, so it is spared our heartbeats.
        return DistributedStore(), job_store_server() is not None
    return FolderStore(control.path / "status/boards" / _digest(identity.job)), False


class Node:
    def __init__(
        self,
        identity: Identity,
        control: ControlFolder,
        store: KeyValueStore,
        warn: Callable[[str], None],
    ) -> None:
        self._warn = warn
        self._store = store
        self._backoff = Backoff()
        self.run = self._agree_on_run(identity)
        self.name = _digest(f"{identity.host} {identity.group} {control.path}")
        root = control.local_root
        self.local_folder = make_private(root / "runs" / f"{self.run}-{self.name}", root)
        self._local = FolderStore(self.local_folder / "messages")
        self._lock: int | None = os.open(
            self.local_folder / "leader", os.O_RDWR | os.O_CREAT, 0o600
        )
        self._next = {"message": 1, "local": 1}
        self._outbox: list[Message] = []
        self.leads = False
        self.try_to_lead()

    def try_to_lead(self) -> None:
        """The kernel frees the lock when its holder dies, and another rank takes over."""
        if not self.leads and self._lock is not None:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            self.leads = True

    def step_down(self) -> None:
        if self.leads and self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        self.leads = False

    def leave(self) -> None:
        lock, self._lock, self.leads = self._lock, None, False
        if lock is not None:
            os.close(lock)

    def with_store(self, action: Callable[[KeyValueStore], Any]) -> Any:
        """None if the store fails, and for a while after that."""
        if not self._backoff.due:
            return None
        try:
            result = action(self._store)
        except Exception as error:
            if not self._backoff.failures:
                self._warn(f"cannot reach the other nodes: {describe(error)}")
            self._backoff.failed()
            return None
        self._backoff.succeeded()
        return result

    def _agree_on_run(self, identity: Identity) -> str:
        # A store may outlive its workers. A rank that has been here before is in a new run.
        shape = f"{identity.world_size}-{identity.restart}"
        visit = self._insist(lambda store: store.take_number(f"visits-{shape}/rank{identity.rank}"))
        ours = new_run_name()
        return (visit and self._insist(lambda b: b.claim(f"run-{shape}-{visit}", ours))) or ours

    def _insist(self, action: Callable[[KeyValueStore], Any]) -> Any:
        while (result := self.with_store(action)) is None and self._backoff.failures <= _PATIENCE:
            sleep(self._backoff.wait_s)
        return result

    def send(self, message: Message) -> None:
        """It comes back from `receive`. Of messages with the same id, only the first goes out."""
        self._outbox.append(message | {"node": self.name})

    def receive(self) -> list[Message]:
        messages = []
        for series, fetch in (("message", self._from_store), ("local", self._from_this_node)):
            while (text := self._fetch(f"{series}-{self._next[series]}", fetch)) is not None:
                self._next[series] += 1
                messages.append(json.loads(text))
                self._outbox = [ours for ours in self._outbox if ours["id"] != messages[-1]["id"]]
        return messages

    def _fetch(self, key: str, fetch: Callable[[str], str | None]) -> str | None:
        if (text := self._local.get(key)) is not None:
            return text
        return None if (text := fetch(key)) is None else self._local.claim(key, text)

    def _from_store(self, key: str) -> str | None:
        key, text = f"{self.run}/{key}", None
        if self._outbox:
            text = self.with_store(lambda store: store.claim(key, json.dumps(self._outbox[0])))
        elif self.leads:
            text = self.with_store(lambda store: store.get(key))
        return text

    def _from_this_node(self, key: str) -> str | None:
        """A series of its own, so that the shared one has no gap when the store is back."""
        alone = self._outbox and self._backoff.failures >= _PATIENCE
        return json.dumps(self._outbox[0]) if alone else None
