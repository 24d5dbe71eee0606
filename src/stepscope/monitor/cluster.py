"""This node's part in a run of several ranks: requests go to all, and status comes back."""

import hashlib
import json
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, Protocol

import msgspec
from msgspec.structs import replace

from stepscope.classify import health
from stepscope.config.loader import from_data
from stepscope.config.model import AS_SOON_AS_POSSIBLE, Config, Request
from stepscope.errors import StepscopeError, describe
from stepscope.monitor.background import start_thread
from stepscope.monitor.process import JobProcess, LocalRun
from stepscope.protocol import messages
from stepscope.protocol.context import EventLog
from stepscope.store import capture
from stepscope.store import status as statuses
from stepscope.store.files import encode_document, make_folder, read_snapshot, write_atomically
from stepscope.store.outcome import Outcome
from stepscope.store.status import GONE, Status
from stepscope.util.guard import Backoff
from stepscope.util.signal_errors import ignoring
from stepscope.util.wording import rank_text

# Places where nodes leave short texts for each other. No call ever waits for another node.


_MAX_BYTES = 16 << 20
_ABSENT = "?"
_ANSWER_WITHIN_S = 3.0


class KeyValueStore(Protocol):
    def get(self, key: str) -> str | None: ...

    def put(self, key: str, text: str) -> None: ...

    def claim(self, key: str, text: str) -> str:
        """Sets the key unless another rank has. Returns the text that holds."""

    def take_number(self, key: str) -> int:
        """Returns 1 for the first caller, 2 for the next."""

    def numbers_taken(self, key: str) -> int: ...


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def get(self, key: str) -> str | None:
        try:
            return read_snapshot(f"{self._folder}/{key}", _MAX_BYTES).content.decode()
        except FileNotFoundError:
            return None

    def put(self, key: str, text: str) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        write_atomically(self._folder / key, text.encode())

    def claim(self, key: str, text: str) -> str:
        return text if self._create(key, text) else self.get(key) or text

    def take_number(self, key: str) -> int:
        return next(n for n in count(self.numbers_taken(key) + 1) if self._create(f"{key}/{n}", ""))

    def numbers_taken(self, key: str) -> int:
        return sum(1 for _ in (self._folder / key).glob("[0-9]*"))

    def _create(self, key: str, text: str) -> bool:
        path = self._folder / key
        path.parent.mkdir(parents=True, exist_ok=True)
        with ignoring(FileExistsError):
            write_atomically(path, text.encode(), replace=False)
            return True
        return False


class DistributedStore:
    """The job's own torch.distributed store, which one of its ranks calls for us."""

    def __init__(self, processes: list[JobProcess]) -> None:
        self._processes = processes
        self._failures = 0

    def get(self, key: str) -> str | None:
        # The store's own get waits for the key. This never matches, and tells what is there.
        text = self._call("compare_set", key, _ABSENT, _ABSENT)
        return None if text == _ABSENT else str(text)

    def put(self, key: str, text: str) -> None:
        self._call("set", key, text)

    def claim(self, key: str, text: str) -> str:
        return str(self._call("compare_set", key, "", text))

    def take_number(self, key: str) -> int:
        return int(self._call("add", key, 1))

    def numbers_taken(self, key: str) -> int:
        return int(self._call("add", key, 0))

    def _call(self, method: str, key: str, *arguments: object) -> Any:
        # After a failure it asks another rank, since that one may be frozen.
        if not (there := [each for each in self._processes if each.connection is not None]):
            raise StepscopeError("the job has ended")
        process, named = there[self._failures % len(there)], [f"stepscope/{key}", *arguments]
        try:
            return process.call(Any, _ANSWER_WITHIN_S, messages.CallStore, method, named)
        except StepscopeError:
            self._failures += 1
            raise


def shared_store(processes: list[JobProcess], first: JobProcess) -> KeyValueStore:
    """Picks the store in which the nodes meet. The list may grow later."""
    if first.first_step is not None and first.first_step.store is not None:
        return DistributedStore(processes)
    job = hashlib.sha256(os.fsencode(first.context.identity.peers)).hexdigest()[:12]
    return FolderStore(first.context.control.path / "status/boards" / job)


# The messages that the monitor on every node of a run gets, in the same order.


Message = dict[str, Any]
# After this many failures in a row, a node goes ahead by itself until the store is back.
PATIENCE = 3


class StoreAccess:
    def __init__(self, store: KeyValueStore, event_log: EventLog) -> None:
        self._store, self._event_log = store, event_log
        self.backoff = Backoff()

    def call(self, action: Callable[[KeyValueStore], Any]) -> Any:
        """Calls the store. Returns None if that fails, and for a while after."""
        if not self.backoff.due:
            return None
        try:
            result = action(self._store)
        except Exception as error:
            if not self.backoff.failures:
                self._event_log.warn(f"cannot reach the other nodes: {describe(error)}", loud=False)
            self.backoff.failed()
            return None
        self.backoff.succeeded()
        return result


class Node:
    def __init__(self, run: str, name: str, store: StoreAccess) -> None:
        self.run, self.name, self.store = run, name, store
        self._next = 1
        self._outbox: list[Message] = []

    def send(self, message: Message) -> None:
        """Queues a message for all nodes.

        It comes back from `receive`. Of messages with the same id, only the first goes out.
        """
        self._outbox.append(message | {"node": self.name})

    def receive(self, *, listen: bool, is_the_only_node: bool) -> list[Message]:
        """Sends what is queued, and returns the new messages.

        With nothing to send, it calls the store only if it is to `listen`.
        """
        messages: list[Message] = []
        while not is_the_only_node and (self._outbox or listen) and (text := self._fetch()):
            self._next += 1
            messages.append(json.loads(text))
            self._outbox = [ours for ours in self._outbox if ours["id"] != messages[-1]["id"]]
        if is_the_only_node or self.store.backoff.failures >= PATIENCE:
            messages, self._outbox = messages + self._outbox, []
        return messages

    def _fetch(self) -> Any:
        key = f"{self.run}/message-{self._next}"
        if self._outbox:
            return self.store.call(lambda store: store.claim(key, json.dumps(self._outbox[0])))
        return self.store.call(lambda store: store.get(key))


_OUTCOMES_KEPT = 8
_RELAYED = ".relayed.json"


class NodeStatus:
    """The status of a node's ranks in one file, which is also carried to a folder that lacks it."""

    def __init__(self, node: Node, local: LocalRun, write: Callable[[str, bytes], None]) -> None:
        # `write` stores a file of the given name among the control folder's node files.
        self._node, self._local, self._write = node, local, write
        self._control = local.context.control
        # A file store keeps every value that was ever set, so it is spared our heartbeats.
        first_step = local.first.first_step
        self._relays = first_step is not None and first_step.store == "tcp"
        self._number: int | None = None
        self._sharing_our_folder: set[int] = set()
        self._folder_is_shared = False
        self._looking = Backoff()

    @property
    def all_share_our_folder(self) -> bool:
        """Tells whether all nodes see this control folder.

        Then each node sees every request and every status there, and leaves the store alone.
        """
        return self._folder_is_shared or self._local.has_every_rank

    def publish(self, local: list[Status], *, collects: bool) -> None:
        """Writes the node's status.

        The node that `collects` also fetches those with other folders.
        """
        node, run = self._node, self._node.run
        relays = self._relays and not self.all_share_our_folder
        if relays and self._number is None:
            self._number = node.store.call(lambda store: store.take_number(f"{run}/nodes"))
        brief = [replace(status, outcomes=status.outcomes[-_OUTCOMES_KEPT:]) for status in local]
        text = encode_document(statuses.NodeFile(statuses.VERSION, brief)).decode()
        self._write(f"{run}-{self._number or node.name}.json", text.encode())
        if relays and self._number:
            node.store.call(lambda store: store.put(f"{run}/node-{self._number}", text))
        if relays and collects:
            count = node.store.call(lambda store: store.numbers_taken(f"{run}/nodes"))
            for number in range(1, 1 + (count or 0)):
                self._fetch(number)
        if not self.all_share_our_folder and self._looking.due:
            self._looking.failed()
            self._folder_is_shared = self._has_every_rank()

    def everyone(self) -> list[Status]:
        return health.read_statuses(self._control, f"{statuses.NODES}/{self._node.run}-*.json")[0]

    def _has_every_rank(self) -> bool:
        ranks = set()
        for path in self._control.path.glob(f"{statuses.NODES}/{self._node.run}-*.json"):
            with suppress(OSError, StepscopeError):
                if not path.name.endswith(_RELAYED):
                    ranks |= {status.rank for status in statuses.read_file(path)}
        return len(ranks) >= self._local.context.identity.world_size

    def _fetch(self, number: int) -> None:
        run = self._node.run
        if number in self._sharing_our_folder:
            return
        name = f"{statuses.NODES}/{run}-{number}.json"
        if any((home / name).exists() for home in self._control.homes):
            self._sharing_our_folder.add(number)
        elif text := self._node.store.call(lambda store: store.get(f"{run}/node-{number}")):
            self._write(f"{run}-{number}{_RELAYED}", text.encode())


# For every node's monitor to hear of it and tell its ranks, with time to spare.
LEAD_S = 1.0


def reachable_step(step: int, fastest_step_s: float) -> int:
    """Picks a step that every rank can still reach.

    The job is somewhere inside the step after `step`, and another rank may be one ahead.
    """
    return step + int(LEAD_S / max(fastest_step_s, 1e-6)) + 2


# Which ranks are in a capture, and why the others are not.


def latest_capture(statuses: list[Status], request: str) -> str | None:
    """Returns the newest capture of the request that any rank has saved."""
    outcomes = (o for status in statuses for o in status.outcomes if _is_saved(o, status))
    return max((o.capture for o in outcomes if o.request == request and o.capture), default=None)


def _is_saved(outcome: Outcome, status: Status) -> bool:
    """A rank that is gone adds nothing more to the trace that it has saved."""
    return bool(outcome.trace) and (outcome.kind == "saved" or status.state in GONE)


def _capture_manifest(name: str, config: Config, statuses: list[Status]) -> capture.CaptureManifest:
    world_size = statuses[0].world_size
    by_rank = {status.rank: status for status in statuses}
    saved, flawed, missing = [], defaultdict(list), defaultdict(list)
    complete = True
    selected = set(config.rank_list if config.is_rank else range(world_size))
    for rank in sorted(selected & set(range(world_size))):
        status = by_rank.get(rank)
        outcomes = [o for o in status.outcomes if o.capture == name] if status else []
        if status and outcomes and _is_saved(outcomes[-1], status):
            saved.append(rank)
            if flaw := outcomes[-1].flaw:
                flawed[flaw].append(rank)
        elif outcomes and outcomes[-1].kind == "failed":
            missing[outcomes[-1].message].append(rank)
        elif status is None or status.state in GONE:
            missing["not seen" if status is None else status.state].append(rank)
            complete &= status is not None
        else:
            missing[f"not finished: {status.state}"].append(rank)
            complete = False
    return capture.CaptureManifest(
        version=capture.VERSION,
        capture=name,
        world_size=world_size,
        complete=complete,
        saved=rank_text(saved),
        late_or_partial={why: rank_text(ranks) for why, ranks in flawed.items()},
        missing={why: rank_text(ranks) for why, ranks in missing.items()},
        not_selected=rank_text(set(range(world_size)) - selected),
    )


_SAME_EDIT_S = 3.0
_MANIFEST_WITHIN_S = 1.0
_BUSY = ("warm-up", "recording", "writing")


class Coordinator:
    def __init__(self, local: LocalRun, write: Callable[[str, bytes], None]) -> None:
        self._local, self._context = local, local.context
        store = StoreAccess(shared_store(local.processes, local.first), local.event_log)
        self._node = Node(local.context.run, local.node, store)
        self._node_status = NodeStatus(self._node, local, write)
        self._known: deque[str] = deque(local.first.hello.requests, maxlen=1000)
        self._held: tuple[Request, float] | None = None
        self._last: tuple[Request, str, float] | None = None
        self._unopened_until = 0
        self._manifest: capture.CaptureManifest | None = None
        self._manifest_writer: threading.Thread | None = None

    def propose(self, request: Request) -> None:
        if not request.opens:
            self._send(request)
            return
        if self._held is not None and request.trigger is not None:
            return  # A window is about to open anyway.
        if self._held is not None:
            why = "no window opens: a newer request replaced it"
            self._context.event_log.outcome(self._held[0].id, "dropped", why)
        self._held = request, monotonic()

    def propose_at_launch(self, request: Request) -> Request:
        """Picks the start of a request that was there at launch.

        Every node with the file comes to this answer by itself, in time for the first step.
        """
        first_step, soon = self._local.first.first_step, request.start_step == AS_SOON_AS_POSSIBLE
        request = request.at(first_step.step + 1) if soon and first_step else request
        self._known.append(request.id)
        self._send(request)
        return request

    def ask_for_stacks(self, request: str) -> None:
        if not self._node_status.all_share_our_folder:
            self._node.send({"id": f"stacks-{request}", "stacks": request})

    def receive(self, *, listen: bool) -> list[Request | Message]:
        listen = listen or self._held is not None or not self._node_status.all_share_our_folder
        arrived = self._arrivals(listen=listen)
        if self._held is not None and self._release(*self._held):
            self._held = None
            arrived += self._arrivals(listen=False)
        return arrived

    def _release(self, request: Request, read_at: float) -> bool:
        """Returns whether we are done with the request."""
        if request.id in self._known or self._same_edit_on_another_node(request, read_at):
            return True
        if request.start_step == AS_SOON_AS_POSSIBLE:
            start = self._reachable_step()
            # A window that opens on one rank while another still writes would not be aligned.
            is_busy = any(process.facts.state in _BUSY for process in self._local.living)
            if start is None or self._local.step <= self._unopened_until or is_busy:
                return False
            request = request.at(start)
        self._send(request)
        return True

    def _same_edit_on_another_node(self, request: Request, read_at: float) -> bool:
        """Tells the same edit on another node, such as one file copied to every node's
        own folder.
        """
        if self._last is None:
            return False
        last, node, received_at = self._last
        at_once = abs(read_at - received_at) < _SAME_EDIT_S
        return at_once and node != self._node.name and last.config == request.config

    def _reachable_step(self) -> int | None:
        step_s = self._local.fastest_step_s
        if step_s is None and (quiet_s := self._local.quiet_s) > 1:
            step_s = quiet_s
        return None if step_s is None else reachable_step(self._local.step, step_s)

    def _send(self, request: Request) -> None:
        agreed = request.agreed or request.start_step > self._local.step
        self._node.send(vars(request) | {"agreed": agreed, "config": request.config.given})

    def _arrivals(self, *, listen: bool) -> list[Request | Message]:
        arrived: list[Request | Message] = []
        is_alone = self._local.has_every_rank
        for message in self._node.receive(listen=listen, is_the_only_node=is_alone):
            item: Request | Message = message
            if "config" in message:
                config = vars(from_data(message["config"]))
                item = msgspec.convert(message | {"config": config}, Request)
            if message["id"] in self._local.first.hello.requests:
                arrived.clear()  # An earlier monitor has dealt with all before it.
            if isinstance(item, Request) and item.opens:
                self._last, self._manifest = (item, message["node"], monotonic()), None
                soon = item.config.start_step == AS_SOON_AS_POSSIBLE
                self._unopened_until = item.start_step if soon else 0
            if message["id"] not in self._known:
                self._known.append(message["id"])
                arrived.append(item)
        return arrived

    def align(self, text: str) -> int:
        """Picks a start step for a request that each rank gets from the daemon by itself."""
        key = f"{self._node.run}/daemon-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        ours = self._reachable_step()

        def agree(store: KeyValueStore) -> int:
            # The same text may have been asked for before; those steps have passed.
            for turn in range(10_000):
                if (step := int(store.claim(f"{key}-{turn}", str(ours)))) > self._local.step:
                    return step
            return AS_SOON_AS_POSSIBLE

        return (ours and self._node.store.call(agree)) or AS_SOON_AS_POSSIBLE

    def heartbeat(self, statuses: list[Status], *, wait: bool) -> None:
        """Publishes the statuses and the capture's manifest.

        With `wait`, a rank is leaving, and may be the last.
        """
        identity = self._context.identity
        first_node = identity.rank < identity.local_size
        collects = first_node if self._last is None else self._last[1] == self._node.name
        self._node_status.publish(statuses, collects=collects)
        if wait and self._manifest_writer is not None:
            self._manifest_writer.join(_MANIFEST_WITHIN_S)
        if collects and not (self._manifest_writer and self._manifest_writer.is_alive()):
            self._write_capture_manifest()
        if wait and self._manifest_writer is not None:
            self._manifest_writer.join(_MANIFEST_WITHIN_S)

    def _write_capture_manifest(self) -> None:
        if self._last is None:
            return
        request = self._last[0]
        finished = self._manifest is not None and self._manifest.complete
        if request.start_step == 0 or (finished and request.config.window_count == 1):
            return
        statuses = self._node_status.everyone()
        name = latest_capture(statuses, request.id)
        if name is None:
            return
        manifest = _capture_manifest(name, request.config, statuses)
        if manifest == self._manifest:
            return
        self._manifest = manifest
        path = self._context.prof_dir(request.config) / name / capture.CAPTURE_MANIFEST

        def write() -> None:
            make_folder(path.parent, self._context.control.access)
            write_atomically(path, encode_document(manifest, indent=2))

        # The ranks themselves report what is wrong with the folder.
        self._manifest_writer = start_thread(write, lambda why: None)
