"""The status of a node's ranks, gathered by its leader, and carried to a folder that lacks it."""

import shutil
from collections.abc import Callable

from msgspec.structs import replace

from stepscope.base.signal_errors import ignoring
from stepscope.cluster.node import Node
from stepscope.errors import StepscopeError
from stepscope.store import status as statuses
from stepscope.store.control import ControlFolder
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.status import Status

_OUTCOMES_KEPT = 8


class NodeStatus:
    def __init__(
        self,
        node: Node,
        control: ControlFolder,
        write: Callable[[str, bytes], None],
        *,
        relays: bool,
    ) -> None:
        """`write` stores a file of the given name among the control folder's node files."""
        self._node = node
        self._control = control
        self._write = write
        self._relays = relays
        self._number: int | None = None
        self._sharing_our_folder: set[int] = set()

    def report(self, status: Status) -> None:
        """Every rank's heartbeat, which goes no further than local disk."""
        brief = replace(status, outcomes=status.outcomes[-_OUTCOMES_KEPT:])
        with ignoring(OSError):  # The last rank to leave may have removed the folder.
            write_atomically(
                self._node.local_folder / f"rank{status.rank}.json", encode_document(brief)
            )

    def local(self) -> list[Status]:
        found: list[Status] = []
        for path in self._node.local_folder.glob("rank*.json"):
            with ignoring(OSError, StepscopeError):
                found += statuses.read_file(path)
        for status in found:
            if statuses.true_state(status) == "dead":
                # Only this host can tell, so we say it for the others.
                status.state = "dead"
                statuses.count_kills(status)
        return found

    def publish(self, *, collects: bool) -> None:
        """For the leader. The one that `collects` also fetches the nodes with other folders."""
        node, run = self._node, self._node.run
        if not (local := self.local()):
            return  # An earlier leader has removed the local folder, and published what was in it.
        if self._number is None:
            self._number = node.with_store(lambda store: store.take_number(f"{run}/nodes"))
        text = encode_document(statuses.NodeFile(statuses.VERSION, local)).decode()
        self._write(f"{run}-{self._number or node.name}.json", text.encode())
        if self._relays and self._number:
            node.with_store(lambda store: store.put(f"{run}/node-{self._number}", text))
        if self._relays and collects:
            for number in range(
                1, 1 + (node.with_store(lambda b: b.numbers_taken(f"{run}/nodes")) or 0)
            ):
                self._fetch(number)

    def _fetch(self, number: int) -> None:
        run = self._node.run
        if number in self._sharing_our_folder:
            return
        if any(
            (home / statuses.NODES / f"{run}-{number}.json").exists()
            for home in self._control.homes
        ):
            self._sharing_our_folder.add(number)
        elif text := self._node.with_store(lambda store: store.get(f"{run}/node-{number}")):
            self._write(f"{run}-{number}.relayed.json", text.encode())

    def everyone(self) -> list[Status]:
        return statuses.read_statuses(self._control, f"{statuses.NODES}/{self._node.run}-*.json")[0]

    def all_have_left(self) -> bool:
        return all(status.state in statuses.GONE for status in self.local())

    def remove_local_folder(self) -> None:
        shutil.rmtree(self._node.local_folder, ignore_errors=True)
