"""The ranks of one run on one node, and the messages that every rank gets in the same order.

One rank of each node, its leader, talks to the board that the whole job shares. The others read
the node's room, a folder on local disk. So the load on anything shared grows with the nodes.
"""

import fcntl
import hashlib
import json
import os
from collections.abc import Callable
from typing import Any

from stepscope.cluster.boards import Board, FolderBoard, StoreBoard, job_store_is_a_server
from stepscope.cluster.identity import Identity, new_run_name, process_group
from stepscope.errors import describe
from stepscope.store.control import ControlFolder
from stepscope.store.local import make_private

Message = dict[str, Any]


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def shared_board(identity: Identity, control: ControlFolder) -> tuple[Board, bool]:
    """Where the nodes meet, and whether that is also fit to carry their status."""
    if process_group() is not None:
        return StoreBoard(), job_store_is_a_server()
    return FolderBoard(control.path / "status/boards" / _digest(identity.job)), False


class Node:
    def __init__(
        self, identity: Identity, control: ControlFolder, board: Board, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self.board: Board | None = board
        self.run = self.on_board(lambda board: _agree_on_run(identity, board)) or new_run_name()
        self.name = _digest(f"{identity.host} {identity.group} {control.path}")
        root = control.local_root
        self.room = make_private(root / "runs" / f"{self.run}-{self.name}", root)
        self._room = FolderBoard(self.room / "messages")
        self._lock: int | None = os.open(self.room / "leader", os.O_RDWR | os.O_CREAT, 0o600)
        self._next = 1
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

    def on_board(self, action: Callable[[Board], Any]) -> Any:
        """None once the board has failed, after which this node's ranks agree among themselves."""
        if self.board is not None:
            try:
                return action(self.board)
            except Exception as error:
                self.board = None
                self._warn(f"cannot reach the other nodes: {describe(error)}")
        return None

    def send(self, message: Message) -> None:
        """It comes back from `receive`. Of messages with the same id, only the first goes out."""
        self._outbox.append(message | {"node": self.name})

    def receive(self) -> list[Message]:
        messages = []
        while (text := self._fetch(f"message-{self._next}")) is not None:
            self._next += 1
            messages.append(json.loads(text))
            self._outbox = [ours for ours in self._outbox if ours["id"] != messages[-1]["id"]]
        return messages

    def _fetch(self, key: str) -> str | None:
        text = self._room.get(key)
        if text is None and self._outbox:
            ours = json.dumps(self._outbox[0])
            text = self.on_board(lambda board: board.claim(f"{self.run}/{key}", ours)) or ours
        elif text is None and self.leads:
            text = self.on_board(lambda board: board.get(f"{self.run}/{key}"))
        else:
            return text
        return None if text is None else self._room.claim(key, text)


def _agree_on_run(identity: Identity, board: Board) -> str:
    # A store may outlive its workers. A rank that has been here before is in a new run.
    shape = f"{identity.world_size}-{identity.restart}"
    visit = board.take_number(f"visits-{shape}/rank{identity.rank}")
    return board.claim(f"run-{shape}-{visit}", new_run_name())
