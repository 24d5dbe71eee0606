"""This node's part in a run of several ranks: requests go to all, and status comes back."""

import hashlib
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

import msgspec

from stepscope.config.loader import from_data
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.monitor.background import start_thread
from stepscope.monitor.cluster import capture_manifest, kv_stores
from stepscope.monitor.cluster.node import Message, Node, StoreAccess
from stepscope.monitor.cluster.node_status import NodeStatus
from stepscope.monitor.cluster.start_step import reachable_step
from stepscope.monitor.local_run import LocalRun
from stepscope.store import capture
from stepscope.store.access import make_folder
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.status import Status

_SAME_EDIT_S = 3.0
_MANIFEST_WITHIN_S = 1.0
_BUSY = ("warm-up", "recording", "writing")


class Coordinator:
    def __init__(self, local: LocalRun, write: Callable[[str, bytes], None]) -> None:
        self._local, self._context = local, local.context
        store = StoreAccess(kv_stores.shared_store(local.processes, local.first), local.event_log)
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
        """Every node with the file comes to this answer by itself, in time for the first step."""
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
        """Such as one file copied to every node's own folder."""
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
        """A start step for a request that each rank gets from the daemon by itself."""
        key = f"{self._node.run}/daemon-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        ours = self._reachable_step()

        def agree(store: kv_stores.KeyValueStore) -> int:
            # The same text may have been asked for before; those steps have passed.
            for turn in range(10_000):
                if (step := int(store.claim(f"{key}-{turn}", str(ours)))) > self._local.step:
                    return step
            return AS_SOON_AS_POSSIBLE

        return (ours and self._node.store.call(agree)) or AS_SOON_AS_POSSIBLE

    def heartbeat(self, statuses: list[Status], *, wait: bool) -> None:
        """With `wait`, a rank is leaving, and may be the last."""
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
        name = capture_manifest.latest_capture(statuses, request.id)
        if name is None:
            return
        manifest = capture_manifest.from_statuses(name, request.config, statuses)
        if manifest == self._manifest:
            return
        self._manifest = manifest
        path = self._context.prof_dir(request.config) / name / capture.CAPTURE_MANIFEST

        def write() -> None:
            make_folder(path.parent, self._context.control.access)
            write_atomically(path, encode_document(manifest, indent=2))

        # The ranks themselves report what is wrong with the folder.
        self._manifest_writer = start_thread(write, lambda why: None)
