"""From local disk to the capture folder, off the training thread."""

import os
import sys
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

import stepscope
from stepscope.agent import analysis_child
from stepscope.agent.context import Context
from stepscope.agent.drivers import drivers
from stepscope.agent.guard import guarded
from stepscope.agent.machine import Prepare, Stop
from stepscope.agent.window_calls import WindowCalls
from stepscope.backends.protocol import Choice, Export
from stepscope.cluster.identity import distributed_info
from stepscope.errors import StepscopeError, describe
from stepscope.store import capture
from stepscope.watch import gc_timing

STALLED_AFTER_S = 10.0
_SHORTEST_COLLECTION_NS = 100_000
_MOST_COLLECTIONS = 10_000
_SWITCHES = ("record_shapes", "profile_memory", "with_stack", "with_flops", "with_modules")


class Delivery:
    def __init__(self, opening: Prepare, context: Context) -> None:
        self._opening = opening
        self._request = opening.request
        self._config = opening.request.config
        self._context = context
        self._started = time.time()
        # Asked now, since the job may destroy its process groups before we write.
        self._distributed = distributed_info(context.identity)
        self._progress_at: float | None = None
        self._export: Export | None = None
        self._trace = Path()
        self._message = ""
        self._flaw: str | None = None
        self.capture = capture.capture_name(context.run, opening.planned)
        self._backend = ""
        self.prof_dir = context.prof_dir(self._config)
        self.first_step = opening.step
        self.pause_s = 0.0
        self._collections_ns: deque[tuple[int, int]] = deque(maxlen=_MOST_COLLECTIONS)
        self._timing = ExitStack()
        self.calls = WindowCalls(self._config)
        self._usual_step_s = context.pace.usual_step_time
        self.keeps_staging = False
        self.reported = False

    def time_collections(self) -> None:
        """Kineto does not note when Python's garbage collector ran."""
        gc_timing.keep_spans(self._timing, self._collections_ns, _SHORTEST_COLLECTION_NS)

    def stop_listening(self) -> None:
        self.calls.stop()
        self._timing.close()

    def stalled(self) -> str | None:
        """On any thread: why we should stop waiting for this delivery."""
        since, export = self._progress_at, self._export
        if since is None or export is None or monotonic() - since < STALLED_AFTER_S:
            return None
        return f"{self.prof_dir} does not answer. Until it does, the trace is at {export.path}"

    def _progress(self) -> None:
        self._progress_at = monotonic()

    def copy(self, export: Export, choice: Choice, stop: Stop) -> None:
        self._export, self._backend = export, choice.backend
        for warning in (*export.warnings, *self.calls.warnings):
            self._context.ledger.warn(warning)
        try:
            self._trace = self._copy_to(self.prof_dir, export, choice, stop)
        except (OSError, StepscopeError) as error:
            kept = self._keep_locally(export, choice, stop)
            raise StepscopeError(
                f"cannot write to {self.prof_dir} ({describe(error)}). The trace is kept at {kept}"
            ) from None
        finally:
            self._progress_at = None
        last = self.first_step + stop.recorded - 1
        steps = (
            f"steps {self.first_step}-{last}" if stop.recorded > 1 else f"step {self.first_step}"
        )
        flaws = [f"partial: {stop.reason}"] if stop.reason else []
        if self._opening.step != self._opening.planned:
            flaws.append(f"late: planned for step {self._opening.planned}")
        self._flaw = "; ".join(flaws) or None
        self._message = f"saved {steps} to {self._trace}" + (f" ({self._flaw})" if flaws else "")

    def _keep_locally(self, export: Export, choice: Choice, stop: Stop) -> Path:
        try:
            return self._copy_to(self._context.control.local_root / "kept", export, choice, stop)
        except (OSError, StepscopeError):
            self.keeps_staging = True
            return export.path

    def why_no_room(self) -> str | None:
        """For a series, whose later windows nobody else checks."""
        if self._config.window_count == 1:
            return None
        self._progress()
        try:
            capture.check_room(self.prof_dir, self._config.disk_cap_mb)
        except (OSError, StepscopeError) as error:
            return f"cannot write to {self.prof_dir}: {describe(error)}"
        finally:
            self._progress_at = None
        return None

    def analyse_and_report(self) -> None:
        if self._config.async_mode:
            self._report()
        if self._config.analyse:
            with guarded(lambda why: self._context.ledger.warn(f"the analysis failed: {why}")):
                analysis_child.run(self._backend, self._trace, digest=self._wants_digest)
        if not self.reported:
            self._report()

    @property
    def _wants_digest(self) -> bool:
        parsed_as_text = "text" in self._config.experimental_config.export_type
        return self._backend == "kineto" or parsed_as_text

    def _report(self) -> None:
        self.reported = True
        self._context.ledger.outcome(
            self._request.id,
            "saved",
            self._message,
            loud=True,
            capture=self.capture,
            trace=str(self._trace),
            flaw=self._flaw,
        )

    def report_failure(self, why: str) -> None:
        self.reported = True
        self._context.ledger.outcome(self._request.id, "failed", why, capture=self.capture)

    def _copy_to(self, prof_dir: Path, export: Export, choice: Choice, stop: Stop) -> Path:
        self._progress()
        rank = self._context.identity.rank
        name = self.capture
        if self._request.file_name is not None:
            trace = prof_dir / self._request.file_name
            manifest_path = capture.claim_name(trace)
        else:
            folder = capture.claim_folder(prof_dir, name, rank)
            suffix = ".pt.trace.json.gz" if self._config.gzip else ".pt.trace.json"
            ending = f"_{export.path.name}" if export.path.is_dir() else suffix
            name, trace = folder.name, folder / f"rank{rank}{ending}"
            manifest_path = capture.manifest_path(folder, rank)
        manifest = self._manifest(name, trace, export, choice, stop)
        if export.path.is_dir():
            capture.copy_folder(export.path, trace, self._progress)
        else:
            capture.copy_trace(export.path, trace, self._header(manifest), self._progress)
        manifest["cprofile"] = self.calls.save(manifest_path.with_suffix(""))
        capture.write_manifest(manifest_path, manifest)
        return trace

    def _header(self, manifest: capture.Manifest) -> dict[str, Any]:
        ours = {
            "version": capture.VERSION,
            "detail": self._config.detail,
            "usual_step_s": self._usual_step_s,
            "collections_ns": list(self._collections_ns),
        }
        ours |= {key: manifest[key] for key in ("first_step", "steps", "partial")}
        full = self._config.detail == "full"
        switches = {name: 1 for name in _SWITCHES if full and getattr(self._config, name)}
        # HolisticTraceAnalysis takes the first "rank" in the file for the trace's.
        return {
            "distributedInfo": self._distributed,
            "stepscope": ours,
            **switches,
            **self._config.metadata,
        }

    def _manifest(
        self, name: str, trace: Path, export: Export, choice: Choice, stop: Stop
    ) -> capture.Manifest:
        identity = self._context.identity
        versions: dict[str, str] = {
            package: str(getattr(sys.modules[package], "__version__", ""))
            for package in ("torch", "torch_npu")
            if package in sys.modules
        }
        return capture.Manifest(
            version=capture.VERSION,
            capture=name,
            request=self._request.id,
            origin=self._request.origin,
            trigger=self._request.trigger,
            control=str(self._context.control.path),
            config=self._config.as_given(),
            job=identity.job,
            run=self._context.run,
            host=identity.host,
            pid=os.getpid(),
            rank=identity.rank,
            world_size=identity.world_size,
            planned_step=self._opening.planned,
            first_step=self.first_step,
            first_global_step=drivers.global_step(self.first_step),
            steps=stop.recorded,
            late=self._opening.step != self._opening.planned,
            partial=stop.reason is not None,
            reason=stop.reason,
            started=self._started,
            backend=choice.backend,
            activities=list(choice.activities),
            close=choice.close,
            pause_ms=round(self.pause_s * 1e3, 3),
            trace=trace.name,
            cprofile=None,
            warnings=[*choice.notes, *export.warnings, *self.calls.warnings],
            versions={"stepscope": stepscope.__version__, **versions},
        )
