"""This rank's part in a job of several: requests go to all ranks, and status comes back."""

import hashlib
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from time import monotonic, perf_counter, sleep, time

from stepscope.base.signal_errors import ignoring
from stepscope.base.threads import Thread
from stepscope.cluster import capture_manifest, kv_stores
from stepscope.cluster.node import Message, Node, shared_store
from stepscope.cluster.node_status import NodeStatus
from stepscope.cluster.spool import Spool
from stepscope.cluster.start_step import reachable_step
from stepscope.config.loader import from_data
from stepscope.config.model import AS_SOON_AS_POSSIBLE
from stepscope.config.request import Request
from stepscope.runtime.context import Context
from stepscope.steps.counter import counter
from stepscope.store import capture
from stepscope.store.files import encode_document, write_atomically
from stepscope.store.status import Status

_SAME_EDIT_S = 3.0
_JUST_SAVED_S = 3.0
_HAND_OVER_S = 1.0
_BUSY = ("warm-up", "recording", "writing")


class Coordinator:
    def __init__(self, context: Context, write: Callable[[str, bytes], None]) -> None:
        identity, control = context.identity, context.control
        store, relays = shared_store(identity, control)
        self._context = context
        self._step_times = context.step_times
        self.node = Node(
            identity, control, store, lambda why: context.event_log.warn(why, loud=False)
        )
        self.node_status = NodeStatus(self.node, control, write, relays=relays)
        self.spool = Spool(self.node.local_folder, identity.rank)
        self._known: deque[str] = deque(maxlen=1000)
        self._held: tuple[Request, float] | None = None
        self._last: tuple[Request, str, float] | None = None
        self._unopened_until = 0
        self._manifest: capture.CaptureManifest | None = None
        self._manifest_writer: Thread | None = None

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
        """Every rank with the file comes to this answer by itself, in time for the first step."""
        soon = request.start_step == AS_SOON_AS_POSSIBLE
        request = request.at(counter.count + 1) if soon else request
        self._known.append(request.id)
        if self.node.leads:
            self._send(request)
        return request

    def receive(self, phase: str) -> list[Request | Message]:
        arrived = self._arrivals()
        if self._held is not None and self._release(*self._held, phase):
            self._held = None
            arrived += self._arrivals()
        return arrived

    def _release(self, request: Request, read_at: float, phase: str) -> bool:
        """Returns whether we are done with the request."""
        if request.id in self._known or self._same_edit_on_another_node(request, read_at):
            return True
        if request.start_step == AS_SOON_AS_POSSIBLE:
            start = self._reachable_step()
            # A window that opens on one rank while another still writes would not be aligned.
            states = [phase, *(status.state for status in self.node_status.local())]
            if start is None or counter.count <= self._unopened_until or set(states) & set(_BUSY):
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
        return at_once and node != self.node.name and last.config == request.config

    def _reachable_step(self) -> int | None:
        step_s = self._step_times.fastest_step_time
        if step_s is None and (quiet_s := perf_counter() - counter.ticked_at) > 1:
            step_s = quiet_s
        return None if step_s is None else reachable_step(counter.count, step_s)

    def _send(self, request: Request) -> None:
        self.node.send(
            {
                "id": request.id,
                "config": request.config.as_given(),
                "origin": request.origin,
                "trigger": request.trigger,
                "opens": request.opens,
                "start_step": request.start_step,
                "agreed": request.agreed or request.start_step > counter.count,
            }
        )

    def _arrivals(self) -> list[Request | Message]:
        arrived: list[Request | Message] = []
        for message in self.node.receive():
            item: Request | Message = message
            if "config" in message:
                config = from_data(message["config"])
                item = Request(message["id"], config, message["origin"], message["start_step"])
                item = replace(
                    item, **{key: message[key] for key in ("agreed", "trigger", "opens")}
                )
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
        key = f"{self.node.run}/daemon-{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        ours = self._reachable_step()

        def agree(store: kv_stores.KeyValueStore) -> int:
            # The same text may have been asked for before; those steps have passed.
            for turn in range(10_000):
                if (step := int(store.claim(f"{key}-{turn}", str(ours)))) > counter.count:
                    return step
            return AS_SOON_AS_POSSIBLE

        return (ours and self.node.with_store(agree)) or AS_SOON_AS_POSSIBLE

    def asked_since(self, moment: float) -> int:
        local = self.node_status.local()
        return sum(any(outcome.time >= moment for outcome in status.outcomes) for status in local)

    def heartbeat(self, status: Status, *, leaving: bool = False) -> None:
        self.node_status.report(status)
        self.node.try_to_lead()
        if leaving and any(time() - o.time < _JUST_SAVED_S for o in status.outcomes if o.trace):
            self._wait_to_lead()
        if self.node.leads:
            self._publish_node(wait=leaving)
        if leaving:
            self._leave()

    def _publish_node(self, *, wait: bool) -> None:
        first_node = self._context.identity.rank < self._context.identity.local_size
        collects = first_node if self._last is None else self._last[1] == self.node.name
        self.node_status.publish(collects=collects)
        if collects:
            self._write_capture_manifest(wait=wait)

    def _leave(self) -> None:
        """The local folder goes only once a leader has published every rank's last status."""
        self.node.step_down()
        if self.node_status.all_have_left():
            self.node.try_to_lead()  # Whoever leads instead is leaving too, and comes by here.
            if self.node.leads:
                self._publish_node(wait=True)
                self.node_status.remove_local_folder()
        self.node.leave()

    def _wait_to_lead(self) -> None:
        """A leader that is leaving too may have written the manifest before we had saved."""
        deadline = monotonic() + _HAND_OVER_S
        while not self.node.leads and monotonic() < deadline:
            sleep(0.02)
            self.node.try_to_lead()

    def _write_capture_manifest(self, *, wait: bool) -> None:
        if wait and self._manifest_writer is not None:
            self._manifest_writer.join()
        if self._last is None or (
            self._manifest_writer is not None and self._manifest_writer.is_alive()
        ):
            return
        request = self._last[0]
        finished = self._manifest is not None and self._manifest.complete
        if request.start_step == 0 or (finished and request.config.window_count == 1):
            return
        statuses = self.node_status.everyone()
        name = capture_manifest.latest_capture(statuses, request.id)
        if name is None:
            return
        manifest = capture_manifest.from_statuses(name, request.config, statuses)
        if manifest == self._manifest:
            return
        self._manifest = manifest
        path = self._context.prof_dir(request.config) / name / capture.CAPTURE_MANIFEST

        def write() -> None:
            with ignoring(OSError):  # The ranks themselves report what is wrong with the folder.
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, encode_document(manifest, indent=2))

        if wait:
            write()  # The exit's own wait for this thread is bounded.
        else:
            self._manifest_writer = Thread("stepscope-manifest", write)
