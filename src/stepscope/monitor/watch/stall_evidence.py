"""Saves where a rank stands as soon as it is overdue, long before a time-out ends the job."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from stepscope import classify
from stepscope.base import processes
from stepscope.base.redaction import redacted
from stepscope.base.units import shortened
from stepscope.channel import messages
from stepscope.host import lineage, pipes
from stepscope.monitor.background import start_thread
from stepscope.monitor.job_process import JobProcess
from stepscope.monitor.stacks import looks
from stepscope.monitor.stacks.samples import Samples
from stepscope.monitor.watch import cann_errors, thread_stacks
from stepscope.monitor.watch.health import Health
from stepscope.monitor.writer import ControlWriter
from stepscope.store import trouble
from stepscope.store.files import encode_document
from stepscope.store.trouble import Stall, shortened_stack

# A dump of 20,000 records, as torchtitan keeps, takes most of a second on an idle machine.
_RECORDER_ANSWERS_WITHIN_S = 5.0
_LAST_ENTRIES, _LONGEST_EXCEPTION, _MOST_CHILDREN = 200, 250, 4


class StallEvidence:
    def __init__(
        self, process: JobProcess, samples: Samples, writer: ControlWriter, health: Health
    ) -> None:
        self._process, self._samples, self._writer, self._health = process, samples, writer, health
        self._begun: tuple[float, float] | None = None
        self._saved_after: float | None = None
        self._was_stalled = False
        self._has_a_stack_after: float | None = None
        self._saving: threading.Thread | None = None
        self.also_save: Callable[[thread_stacks.ThreadStacks], None] = lambda now: None

    @property
    def is_saved(self) -> bool:
        """For the pause that the rank is in."""
        return self._saved_after == self._process.ticked_at

    def poll(self) -> None:
        """Again each time that the stall has doubled, since other ranks may have moved on."""
        ticked_at, quiet_s = self._process.ticked_at, self._health.quiet_s
        if not self._health.overdue:  # It may stall later in this pause, and somewhere else.
            self._begun = self._saved_after = self._has_a_stack_after = None
        begun = self._begun
        is_new = begun is None or begun[0] != ticked_at or quiet_s > 2 * begun[1]
        is_new |= self._health.stalled and not self._was_stalled
        if self._health.overdue and is_new and not (self._saving and self._saving.is_alive()):
            self._begun, self._was_stalled = (ticked_at, quiet_s), self._health.stalled
            self._saving = start_thread(lambda: self._save(ticked_at), self._warn)

    def _save(self, ticked_at: float) -> None:
        process, step, began = self._process, self._process.step, time.time()
        try:
            now = thread_stacks.read(process, self._samples)
            if process.ticked_at != ticked_at or process.has_ended:
                return
            frames = shortened_stack(now.found.training)
            if frames:
                self._has_a_stack_after = ticked_at
            elif self._has_a_stack_after == ticked_at:
                return  # A kill has likely cut this reading short, and the earlier one still holds.
            line = redacted(self._samples.frames.text(frames[-1]).strip()) if frames else ""
            stall = Stall(trouble.VERSION, began, step, frames, line, now.found.peer)
            stall.handling = shortened(redacted(now.found.handling), _LONGEST_EXCEPTION)
            stall.frozen, workers = now.holds_the_gil or now.is_suspended, self._samples.workers
            if classify.activity(tuple(frames)) is classify.Activity.LOADER:
                stall.workers = workers.stacks(workers.living())
            stall.target = pipes.followed(process.pid, self._samples.last_target)
            stall.on_behalf_of = redacted(now.found.on_behalf_of)
            stall.threads = [shortened_stack(each) for each in _others(now.found)[:_MOST_CHILDREN]]
            self._tell_the_health(stall, now.found)
            self._writer.publish_evidence(trouble.STALL, encode_document(stall))
            self.also_save(now)
            cann_errors.save(process, self._writer)
            if not stall.frozen and process.context.identity.world_size > 1:
                self._save_collectives(step)
        finally:
            self._saved_after = ticked_at
            process.on_news()

    def _tell_the_health(self, stall: Stall, found: messages.Threads) -> None:
        """Another thread or a child may do the work that the training thread waits for."""
        progress = self._health.progress
        running = (pid for pid in progress.new_children if processes.state(pid) == "R")
        unread = [] if stall.workers else list(filter(_runs_python, running))[:_MOST_CHILDREN]
        children = [*stall.workers, *self._samples.workers.stacks(unread)]
        progress.stacks_elsewhere = {each.pid: [tuple(each.frames)] for each in children} | {
            self._process.pid: _others(found)
        }
        fetching = [each for each in stall.workers if classify.fetches(tuple(each.frames))]
        targets = [stall.target, *(each.target for each in fetching)]
        is_named = any(target is not None and target[0] == "lock" for target in targets)
        self._health.waits_for_a_lock = is_named or any(w.is_alone_after_a_fork for w in fetching)

    def _save_collectives(self, step: int) -> None:
        """In the form of torch's own dumps."""
        found: messages.Collectives | None = self._process.call(
            messages.Collectives | None, _RECORDER_ANSWERS_WITHIN_S, messages.ReadCollectives
        )
        if found is not None:
            dumps = list(map(json.loads, found.dumps))
            # HCCL has names of its own for the groups.
            groups = {n: g for each in dumps for n, g in (each.get("pg_config") or {}).items()}
            groups |= {name: {"ranks": json.dumps(r)} for name, r in found.groups.items()}
            dump = {
                "version": trouble.VERSION,
                "step": step,
                "pg_config": groups,
                "entries": telling_entries(_joined(dumps)),
            }
            self._writer.publish_evidence(trouble.COLLECTIVES, encode_document(dump))

    def _warn(self, why: str) -> None:
        self._process.event_log.warn(f"some evidence of a stall is missing: {why}", loud=False)


def _others(found: messages.Threads) -> list[classify.Stack]:
    stacks = (tuple(thread.frames) for thread in found.threads if not thread.training)
    return list(filter(looks.may_serve_the_job, stacks))


def _runs_python(pid: int) -> bool:
    with suppress(OSError):
        return lineage.runs_python(pid)
    return False


def _joined(dumps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """An entry that a later dump has again, with its stack, keeps its place."""
    entries = (entry for dump in dumps for entry in dump.get("entries", []))
    return list({(e["process_group"][0], e["record_id"]): e for e in entries}.values())


def telling_entries(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keeps the last ones, the unfinished ones, each group's last, and those that end a batch."""
    last = {(e["process_group"][0], e.get("is_p2p")): index for index, e in enumerate(entries)}
    kept = {*last.values(), *range(len(entries))[-_LAST_ENTRIES:]}
    kept |= {n for n, e in enumerate(entries) if e["profiling_name"].endswith("coalesced")}
    return [e for index, e in enumerate(entries) if index in kept or not e.get("retired")]
